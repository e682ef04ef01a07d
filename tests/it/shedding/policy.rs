use tokio::time::sleep;
use tower_weir::{Clock, Policy, PolicyLayer};

use super::{slow, start};
use crate::support::*;

const POLICY: &str = "
shedding: { max: 1 }
exempt: { paths: ['/healthz/{ms}'] }
rules:
  - { name: checkout, paths: ['/checkout/{ms}'], priority: high }
  - { name: all, limits: 3/min, priority: low }
";

fn build(policy: &str) -> PolicyLayer {
    PolicyLayer::builder().clock(Clock::tokio()).build(policy.parse().unwrap()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_first_priority_decides_and_a_shed_request_costs_nothing() {
    let policy = build(POLICY);
    let app = slow().layer(policy.clone());
    start(&app, get("/export/4000")).await;
    let requests = [get("/export/0"), get("/export/0"), get("/healthz/0"), get("/checkout/0")];
    assert_eq!(statuses(&app, requests).await, [503, 503, 200, 200]);
    let left = policy.limiter("all").unwrap().peek("10.0.0.1").await;
    assert_eq!(left.allowance().unwrap().remaining(), 1);
}

#[tokio::test(start_paused = true)]
async fn seats_and_waiters_outlive_a_reload_and_take_its_bounds() {
    let policy = build("shedding: { max: 1 }");
    let app = slow().layer(policy.clone());
    start(&app, get("/a/4000")).await;
    let waiter = start(&app, get("/a/500")).await;
    policy.reload("shedding: { min: 2 }".parse().unwrap()).unwrap();
    sleep(150 * MS).await;
    let shedder = policy.shedder().unwrap();
    assert_eq!((shedder.limit(), shedder.in_flight()), (2, 2));
    assert_eq!(waiter.await.unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn around_authentication_a_request_takes_one_seat() {
    let policy = build("shedding: { max: 1 }");
    let app = slow().layer(policy.around(tower::layer::util::Identity::new()));
    assert_eq!(status(&app, get("/a/5")).await, 200);
}

#[test]
fn mistakes_are_named() {
    for (policy, cause) in [
        ("rules: [{ name: a, priority: high }]", "add `shedding: {}`"),
        ("shedding: {}\nrules: [{ name: a, priority: urgent }]", "high"),
        ("shedding: { min: 9, max: 5 }", "min is 9"),
        ("shedding: { initial: 9, max: 5 }", "initial is 9"),
        ("shedding: { limit: 9 }", "limit"),
    ] {
        let error = policy.parse::<Policy>().unwrap_err().to_string();
        assert!(error.contains(cause), "{policy}: {error}");
    }
}
