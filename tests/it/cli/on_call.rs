//! `weir usage`, `block` and `reset`, beside a service on the same Redis.

use axum::Router;
use tower_weir::{PolicyLayer, key};

use super::{Ran, weir};
use crate::support::{server::Server, *};

const RULES: &str = "
client_ip: { ipv6_prefix: 56 }
rules:
  - { name: api, paths: [/api], key: user or ip, limits: [2/min, 9/day], plans: { pro: 50/min, staff: unlimited } }
  - { name: pair, paths: [/pair], key: 'header:x-key and method and ip or header:x-org or query:org', limits: 2/min }
  - { name: token, paths: [/token], key: 'header:authorization or query:token', limits: 2/min }
  - { name: site, paths: [/site], key: 'header:host', limits: 2/min }
  - { name: all, paths: [/all], key: global, limits: 2/min }
  - { name: order, paths: ['/orders/{id}'], key: route, limits: 2/min, dry_run: true }
  - { name: local, paths: [/local], store: memory, limits: 2/min }
";

struct Shop {
    redis: Server,
    policy: String,
    app: Router,
}

impl Shop {
    fn start() -> Self {
        let redis = Server::start();
        let policy = format!("store: {{ redis: '{}', timeout: 2s }}{RULES}", redis.url());
        let builder =
            PolicyLayer::builder().key("user", key::header("x-user").unwrap()).plan(|_| None);
        Self { app: open().layer(builder.build(policy.parse().unwrap()).unwrap()), redis, policy }
    }

    fn weir(&self, command: &str, rest: &str) -> Ran {
        weir(&format!("{command} p {rest}"), &[("p", self.policy.as_bytes())])
    }
}

#[tokio::test]
async fn a_key_is_found_as_a_person_would_type_it() {
    let shop = Shop::start();
    for (request, typed) in [
        (from("192.0.2.7").uri("/api"), "api 192.0.2.7"),
        (from("192.0.2.8").uri("/api"), "api ip=192.0.2.8:443"),
        (from("2001:db8:0:ff::1").uri("/api"), "api 2001:db8::/56"),
        (get("/api").header("x-user", "alice"), "api alice"),
        (get("/api").header("x-user", "192.0.2.7"), "api user=192.0.2.7"),
        (get("/pair").header("x-key", "k=="), "pair k== get 10.0.0.1"),
        (get("/pair?org=acme"), "pair query:org=acme"),
        (get("/pair").header("x-org", "acme"), "pair header:X-Org=acme"),
        (get("/pair").header("x-org", "zeta"), "pair x-org=zeta"),
        (from("2001:db8:0:ff::1").uri("/token"), "token ip=2001:db8::/56"),
        (get("/site").header("host", "A.test"), "site a.TEST."),
        (get("/all"), "all"),
        (get("/orders/1"), "order /orders/2"),
    ] {
        shop.weir("usage", typed).says("2/min: 0 used of 2");
        assert_eq!(status(&shop.app, request).await, 200);
        shop.weir("usage", typed).says("2/min: 1 used of 2");
    }
    shop.weir("usage", "api alice").says("user alice under rule api").says("9/day: 1 used");
    shop.weir("usage", "api alice --plan pro").says("50/min: 1 used of 50");
}

#[tokio::test]
async fn a_block_refuses_the_client_until_a_reset() {
    let shop = Shop::start();
    shop.weir("reset", "api 192.0.2.7").says("Found nothing to reset for ip 192.0.2.7");
    shop.weir("block", "api 192.0.2.7 --for 2h").says("Blocked ip 192.0.2.7").says("banned for ");
    let refusal = send(&shop.app, from("192.0.2.7").uri("/api")).await;
    assert!((7_100..=7_200).contains(&header(&refusal, "retry-after").parse().unwrap()));
    assert_eq!(status(&shop.app, from("192.0.2.8").uri("/api")).await, 200);
    shop.weir("reset", "api 192.0.2.7").says("Reset ip 192.0.2.7").says("banned for ");
    wait_until_async("it is served", async || {
        status(&shop.app, from("192.0.2.7").uri("/api")).await == 200
    })
    .await;
}

#[test]
fn what_it_cannot_do_is_an_error_that_names_the_cause() {
    let mut shop = Shop::start();
    shop.weir("reset", "login ann").fails("the policy has \"api\", \"pair\"");
    shop.weir("reset", "local 192.0.2.7").fails("each instance's memory");
    shop.weir("reset", "api").fails("counts by `user or ip`");
    shop.weir("reset", "api ip=ann").fails("for ip one address");
    shop.weir("block", "api ip=2001:db8::/32").fails("not a range");
    shop.weir("block", "api 192.0.2.0/24").fails("not a range");
    shop.weir("block", "order /orders/1").fails("is a dry run");
    shop.weir("usage", "order /carts/1").fails("matches none");
    shop.weir("reset", "pair acme").fails("as in query:org=VALUE");
    shop.weir("usage", "api ann --plan gold").fails("no plan named \"gold\"");
    shop.weir("block", "api ann --plan staff").fails("is unlimited");
    shop.redis.kill();
    shop.weir("block", "api ann").fails("cannot reach the policy's Redis");
}
