//! `weir serve`, called as a gateway would call it.

use std::{
    fs,
    net::TcpStream,
    process::{Child, Command},
};

use axum::{extract::Request, http::request::Builder, response::Response};
use tower_weir::PolicyLayer;

use super::weir;
use crate::support::{server::*, *};

pub const TRUSTING: &str = "client_ip: { trusted_proxies: [127.0.0.1] }\n";

/// A process that listens on loopback, and is killed when dropped.
pub struct Listening(pub Child);

impl Listening {
    pub fn start(command: &mut Command, port: u16) -> Self {
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let this = Self(child);
        wait_until("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        this
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

pub struct Serving {
    pub process: Listening,
    pub port: u16,
    dir: tempfile::TempDir,
}

impl Serving {
    pub fn start(gateway: &str, policy: &str) -> Self {
        let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
        fs::write(dir.path().join("policy"), policy).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
        command.args([
            "serve",
            "policy",
            "--gateway",
            gateway,
            "--listen",
            &format!("127.0.0.1:{port}"),
        ]);
        command.current_dir(&dir).stderr(fs::File::create(dir.path().join("log")).unwrap());
        Self { process: Listening::start(&mut command, port), port, dir }
    }

    fn at(&self, path: &str) -> Builder {
        Request::get(format!("http://127.0.0.1:{}{path}", self.port))
    }

    fn about(&self, method: &str, uri: &str, client: &str) -> Builder {
        let request = self.at("/").header("x-forwarded-method", method);
        request.header("x-forwarded-uri", uri).header("x-forwarded-for", client)
    }

    async fn ask(&self, uri: &str, client: &str) -> u16 {
        call(self.about("GET", uri, client), ()).await.status().as_u16()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }
}

fn code(response: Response) -> u16 {
    response.status().as_u16()
}

#[tokio::test]
async fn it_decides_the_forwarded_request_and_not_the_call() {
    let rules =
        "rules: [{ name: a, paths: [/login], methods: [POST], hosts: [shop.test], limits: 1/min }]";
    let weir = Serving::start("caddy", &format!("{TRUSTING}{rules}"));
    let ask = async |method, uri, host, client| {
        code(call(weir.about(method, uri, client).header("x-forwarded-host", host), ()).await)
    };
    assert_eq!(ask("POST", "/login?a=<b>", "shop.test", "192.0.2.1").await, 204);
    assert_eq!(ask("POST", "//LOGIN", "shop.test:443", "192.0.2.1").await, 429);
    assert_eq!(ask("GET", "/login", "shop.test", "192.0.2.1").await, 204);
    assert_eq!(ask("POST", "/login", "other.test", "192.0.2.1").await, 204);
    assert_eq!(ask("POST", "/login", "shop.test", "192.0.2.2").await, 204);
}

#[tokio::test]
async fn a_gateway_that_the_policy_does_not_trust_names_no_client() {
    let weir = Serving::start("traefik", "rules: [{ name: a, limits: 1/min }]");
    assert_eq!([weir.ask("/", "192.0.2.1").await, weir.ask("/", "192.0.2.2").await], [204, 429]);
    assert!(weir.log().contains("trusted_proxies"), "{}", weir.log());
}

#[tokio::test]
async fn no_refusal_and_no_unreadable_call_looks_like_a_pass() {
    let weir =
        Serving::start("apisix", &format!("{TRUSTING}rules: [{{ name: a, limits: 1/min }}]"));
    let grpc = || weir.about("POST", "/", "192.0.2.1").header("content-type", "application/grpc");
    assert_eq!([code(call(grpc(), ()).await), code(call(grpc(), ()).await)], [204, 429]);
    for request in [
        weir.at("/"),
        weir.at("/").header("x-forwarded-uri", "/"),
        weir.about("GET", "/a#b", "192.0.2.2"),
        weir.about("GET", "/", "192.0.2.2").header("x-forwarded-uri", "/other"),
    ] {
        assert_eq!(code(call(request, ()).await), 400);
    }
}

#[tokio::test]
async fn health_and_metrics_answer_only_direct_calls() {
    let weir = Serving::start("nginx", &format!("{TRUSTING}rules: [{{ name: a, limits: 1/min }}]"));
    assert_eq!(weir.ask("/metrics", "192.0.2.1").await, 204);
    let forwarded = call(weir.at("/healthz").header("x-forwarded-for", "192.0.2.1"), ()).await;
    assert_eq!((header(&forwarded, "x-weir-status"), forwarded.status().as_u16()), ("400", 403));
    assert_eq!(code(call(weir.at("/healthz"), ()).await), 200);
    let metrics = text(call(weir.at("/metrics"), ()).await).await;
    assert!(
        metrics.contains(r#"limiter="a",layer="rate_limit",outcome="admitted",dry_run="false"} 1"#)
    );
}

#[test]
fn a_rule_that_cannot_work_stops_it_with_its_name_and_the_reason() {
    for (fields, cause) in [
        ("concurrency: { max: 1 }", "concurrency needs to see the response"),
        ("breaker: {}", "breaker needs"),
        ("count_statuses: [401]", "count_statuses needs"),
        ("refund_statuses: [5xx]", "refund_statuses needs"),
        ("estimate: 1", "estimate needs code"),
        ("plans: { pro: 9/s }", "plans needs"),
        ("cost: size", "the cost size needs"),
        ("key: user or ip", "the key user needs"),
        ("key: route", "the key route needs paths"),
        ("status: 200", "status 200 would not"),
        ("status: 418", "status 418 would not"),
    ] {
        let policy = format!("rules: [{{ name: odd, limits: 1/s, {fields} }}]");
        weir("serve p --gateway nginx --listen 127.0.0.1:0", &[("p", policy.as_bytes())])
            .fails(&format!("rule \"odd\" cannot work through forward-auth: {cause}"));
    }
    weir("serve p --gateway caddy --listen 127.0.0.1:0", &[("p", b"shedding: {}")])
        .fails("shedding needs");
}

#[tokio::test]
async fn it_reloads_and_keeps_the_old_policy_if_the_new_one_cannot_work() {
    let policy = |fields| format!("{TRUSTING}rules: [{{ name: a, {fields} }}]");
    let weir = Serving::start("caddy", &policy("limits: 1/min"));
    assert_eq!(weir.ask("/", "192.0.2.1").await, 204);
    fs::write(weir.dir.path().join("policy"), policy("limits: 9/min, breaker: {}")).unwrap();
    wait_until_async("it refuses", async || {
        weir.log().contains("cannot work through forward-auth")
    })
    .await;
    assert_eq!(weir.ask("/", "192.0.2.1").await, 429);
    fs::write(weir.dir.path().join("policy"), policy("limits: 2/min")).unwrap();
    wait_until_async("it reloads", async || weir.log().contains("policy reloaded")).await;
    assert_eq!([weir.ask("/", "192.0.2.1").await, weir.ask("/", "192.0.2.1").await], [204, 429]);
}

#[tokio::test]
async fn it_finishes_a_delayed_call_before_it_stops() {
    let rule = "{ name: a, algorithm: leaky-bucket, limits: 1/2s burst 2, max_delay: 5s }";
    let mut weir = Serving::start("caddy", &format!("{TRUSTING}rules: [{rule}]"));
    assert_eq!(weir.ask("/", "192.0.2.1").await, 204);
    let delayed = tokio::spawn(call(weir.about("GET", "/", "192.0.2.1"), ()));
    let metrics = async || text(call(weir.at("/metrics"), ()).await).await;
    wait_until_async("it is delayed", async || metrics().await.contains("delayed")).await;
    for signal in ["-HUP", "-TERM"] {
        assert!(
            Command::new("kill")
                .args([signal, &weir.process.0.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
    }
    assert_eq!(code(delayed.await.unwrap()), 204);
    wait_until_async("it stops", async || weir.process.0.try_wait().unwrap().is_some()).await;
    assert!(weir.process.0.wait().unwrap().success());
}

#[tokio::test]
async fn it_shares_counts_with_a_rust_service_on_the_same_policy() {
    let redis = Server::start();
    let store = format!("store: {{ redis: '{}', timeout: 5s }}", redis.url());
    let policy = format!("{store}\n{TRUSTING}rules: [{{ name: a, limits: 3/min }}]");
    let weir = Serving::start("caddy", &policy);
    let app = open().layer(PolicyLayer::builder().build(policy.parse().unwrap()).unwrap());
    assert_eq!(statuses(&app, [from("192.0.2.1"), from("192.0.2.1")]).await, [200, 200]);
    assert_eq!([weir.ask("/", "192.0.2.1").await, weir.ask("/", "192.0.2.1").await], [204, 429]);
    assert_eq!(status(&app, from("192.0.2.1")).await, 429);
}
