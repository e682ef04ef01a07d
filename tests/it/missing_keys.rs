//! Requests that lack their layer's key.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    http::{StatusCode, request::Builder},
};
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, InFlightLimitLayer, KeyExtractor,
    key::{self, OnMissing, Peer},
};

use crate::support::*;

fn build_extractor() -> impl KeyExtractor + Clone {
    key::header("x-api-key").unwrap()
}

#[tokio::test]
async fn keyless_clients_have_separate_allowances() {
    let layer = limit(build_extractor(), 1);
    let app = open().layer(layer.clone());
    for index in 1..=8 {
        assert_eq!(status(&app, from(&format!("192.0.2.{index}")).method("OPTIONS")).await, 200);
    }
    assert_eq!(status(&app, from("192.0.2.1").header("x-api-key", "")).await, 429);
    assert_eq!(status(&app, from("192.0.2.1").header("x-api-key", "192.0.2.1")).await, 200);

    let head = from("192.0.2.2").body(()).unwrap().into_parts().0;
    let _ = layer.limiter().reset(key::fallback("192.0.2.1")).await;
    let _ = layer.limiter().reset(layer.key(&head)).await;
    let requests = ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(from);
    assert_eq!(statuses(&app, requests).await, [200, 200, 429]);
}

#[tokio::test(start_paused = true)]
async fn keyless_clients_are_never_banned_by_default() {
    for (on_missing, expected) in [(OnMissing::default(), 200), (OnMissing::Share, 429)] {
        let layer = limit(build_extractor(), 1).ban(3_600 * SECOND).on_missing_key(on_missing);
        let app = open().layer(layer);
        assert_eq!(statuses(&app, [get("/"), get("/")]).await, [200, 429]);
        tokio::time::advance(61 * SECOND).await;
        assert_eq!(status(&app, get("/")).await, expected, "{on_missing:?}");
    }
}

#[tokio::test]
async fn repeated_fields_and_requests_with_no_address_share_one_allowance() {
    let extractor = build_extractor().or(key::query("key")).or(key::cookie("key"));
    let app = open().layer(limit(extractor, 1));
    let requests = [
        from("192.0.2.1").header("x-api-key", "a").header("x-api-key", "a"),
        from("192.0.2.2").header("x-api-key", "").header("x-api-key", "a"),
        from("192.0.2.3").uri("/?key=a&key=b"),
        from("192.0.2.4").header("cookie", "key=a; key=b"),
        Builder::new().extension(Peer::Unix),
        Builder::new(),
        from("192.0.2.1"),
    ];
    assert_eq!(statuses(&app, requests).await, [200, 429, 429, 429, 429, 429, 200]);
}

#[tokio::test]
async fn the_substitute_address_does_not_collide_with_an_or_branch() {
    let layer = limit(build_extractor().or(key::extension(|ip: &IpAddr| *ip)), 1);
    let app = open().layer(layer.clone());
    let ip: IpAddr = "192.0.2.7".parse().unwrap();
    let build_requests = || [get("/").extension(ip), from("192.0.2.7")];
    assert_eq!(statuses(&app, build_requests()).await, [200, 200]);
    let _ = layer.limiter().reset(key::fallback(key::fallback("192.0.2.7"))).await;
    assert_eq!(statuses(&app, build_requests()).await, [429, 200]);
}

#[tokio::test]
async fn a_cap_counts_keyless_clients_by_address_and_reports_that_key() {
    let keys = Arc::new(Mutex::new(Vec::new()));
    let recorded = keys.clone();
    let layer = InFlightLimitLayer::per_key(build_extractor(), 1)
        .on_decision(move |event| recorded.lock().unwrap().push(event.key.unwrap().reveal()));
    let app = open().layer(layer);
    let _unread_response = send(&app, from("192.0.2.1")).await;
    assert_eq!(statuses(&app, ["192.0.2.1", "192.0.2.2"].map(from)).await, [429, 200]);
    assert_eq!(*keys.lock().unwrap(), ["192.0.2.1", "192.0.2.1", "192.0.2.2"]);
}

#[tokio::test]
async fn a_keyed_breaker_has_one_circuit_for_keyless_requests() {
    let breaker = CircuitBreaker::builder().consecutive_failures(1).build().unwrap();
    let layer = CircuitBreakerLayer::new(breaker).per_key(build_extractor()).clients(key::global());
    let app = Router::new().fallback(|| async { StatusCode::BAD_GATEWAY }).layer(layer);
    assert_eq!(statuses(&app, ["192.0.2.1", "192.0.2.2"].map(from)).await, [502, 503]);
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn a_policy_counts_keyless_clients_by_its_client_ip() {
    let policy = "
client_ip: { trusted_proxies: [10.0.0.0/8], ipv6_prefix: 56 }
rules: [{ name: api, key: 'header:x-api-key', limits: 1/min, on_missing_key: ip }]";
    let layer = tower_weir::PolicyLayer::builder().build(policy.parse().unwrap()).unwrap();
    let app = open().layer(layer.clone());
    let build_request = |client| get("/").header("x-forwarded-for", client);
    let clients = ["192.0.2.1", "192.0.2.2", "2001:db8:0:1::1", "2001:db8:0:2::1"];
    assert_eq!(statuses(&app, clients.map(build_request)).await, [200, 200, 200, 429]);
    let _ = layer.limiter("api").unwrap().reset(key::fallback("2001:db8:0:3::1")).await;
    assert_eq!(statuses(&app, clients.map(build_request)).await, [429, 429, 200, 429]);
}

#[cfg(feature = "policy")]
#[test]
fn a_policy_description_says_how_keyless_requests_are_counted() {
    for (fields, expected) in [
        ("key: 'header:k'", Some("are counted by address.")),
        ("key: 'header:k and ip', on_missing_key: share", Some("share one allowance.")),
        ("key: 'header:k or ip'", None),
    ] {
        let yaml = format!("rules: [{{ name: api, limits: 1/min, {fields} }}]");
        let description = yaml.parse::<tower_weir::Policy>().unwrap().to_string();
        let prefix = "  Requests that lack the key ";
        assert_eq!(description.lines().find_map(|line| line.strip_prefix(prefix)), expected);
    }
}
