//! A policy's rules on Redis.

use axum::Router;
use tower_weir::PolicyLayer;

use super::*;

fn app(url: &str, rules: &[&str]) -> Router {
    let store = format!("store: {{redis: '{url}', timeout: 60s, on_failure: refuse}}");
    let policy = format!("{store}\nrules: [{}]", rules.join(", ")).parse().unwrap();
    open().layer(PolicyLayer::builder().build(policy).unwrap())
}

/// Three rules, and a fourth with these fields.
fn four(url: &str, fields: &str) -> Router {
    let rules = [
        &format!("{{name: a, {fields}}}"),
        "{name: b, limits: 999/day, algorithm: token-bucket}",
        "{name: c, limits: 999/day, algorithm: sliding-counter, cost: 2}",
        "{name: d, limits: 999/day, key: global}",
    ];
    app(url, &rules)
}

#[tokio::test]
async fn four_rules_cost_one_round_trip_or_two_with_a_leaky_bucket() {
    let trips = async |fields| several::round_trips(|url| four(url, fields)).await;
    let cases = ["limits: 9/h", "limits: 9/h, ban: 1h", "limits: 9/h, algorithm: leaky-bucket"];
    assert_eq!(join_all(cases.map(trips)).await, [1, 1, 2]);
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
async fn four_rules_reach_a_cluster_together() {
    several::claims_reach_a_cluster_together(|url| four(url, "limits: 9/h")).await;
}

async fn flood_in_both_orders(url: &str) {
    for (round, key_first) in [true, false].into_iter().enumerate() {
        let key = format!("{{name: key{round}, key: 'header:x-key', limits: 10/min, ban: 1h}}");
        let org = format!("{{name: org{round}, key: 'header:x-org', limits: 100/min}}");
        let rules = if key_first { [&*key, &*org] } else { [&*org, &*key] };
        several::a_flood_on_one_key_spares_its_organisation(app(url, &rules)).await;
    }
}

#[tokio::test]
async fn a_flood_on_one_key_spares_its_organisation() {
    let server = Server::start();
    flood_in_both_orders(&server.url()).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
async fn a_flood_on_one_key_spares_its_organisation_on_a_cluster() {
    let cluster = server::Cluster::start();
    flood_in_both_orders(&cluster.url()).await;
}

#[tokio::test]
async fn requests_that_another_rule_refuses_earn_no_ban() {
    let server = Server::start();
    let rules = ["{name: banning, limits: 10/min, ban: 1h}", "{name: tight, limits: 2/min}"];
    let (both, lenient) = (app(&server.url(), &rules), app(&server.url(), &rules[..1]));
    several::requests_that_another_limit_refuses_earn_no_ban(both, lenient).await;
}

#[tokio::test]
async fn a_refusal_gives_the_longest_wait_whether_or_not_it_is_remembered() {
    let server = Server::start();
    let app = app(&server.url(), &["{name: minute, limits: 1/min}", "{name: day, limits: 1/day}"]);
    assert_eq!(status(&app, get("/")).await, 200);
    for _ in 0..3 {
        let refusal = send(&app, get("/")).await;
        assert!(header(&refusal, "retry-after").parse::<u32>().unwrap() > 86_000);
        assert_eq!(violated(refusal).await, ["day"]);
    }
}

#[tokio::test]
async fn a_cap_on_redis_can_have_a_queue() {
    let server = Server::start();
    let rules = ["{name: a, concurrency: {max: 1, queue: 1, max_wait: 20s}}"];
    let (one, two) = (app(&server.url(), &rules), app(&server.url(), &rules));
    leases::one_waits_and_one_is_refused(&one, &two).await;
}

/// Spends 3 under a fixed window of `old`, and returns what is left after one more under `new`.
async fn left_after_change(old: &str, new: &str) -> String {
    let server = Server::start();
    let [old, new] = [old, new].map(|period| {
        let rule = format!("{{name: a, algorithm: fixed-window, limits: 1000/{period}}}");
        app(&server.url(), &[&rule])
    });
    assert_eq!(statuses(&old, ["/"; 3].map(get)).await, [200; 3]);
    header(&send(&new, get("/")).await, "x-ratelimit-remaining").to_string()
}

#[tokio::test]
async fn a_running_fixed_window_carries_into_a_calendar_month_or_year() {
    assert_eq!(left_after_change("30day", "month").await, "996");
    assert_eq!(left_after_change("365day", "year").await, "996");
    assert_eq!(left_after_change("1month", "month").await, "996");
    assert_eq!(left_after_change("1year", "year").await, "996");
}
