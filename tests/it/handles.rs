//! The direct handles of caps, breakers and shedders reach their layer's state.

use std::sync::{Arc, Mutex};

use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, ClientIp, InFlightLimitLayer, KeyExtractor, Priority,
    ShedLayer, key,
};

use crate::support::*;

#[tokio::test]
async fn an_address_in_text_names_a_client_of_a_cap() {
    let extractor = key::query("user").or(ClientIp::peer().ipv6_prefix(56).unwrap());
    let by_address = InFlightLimitLayer::per_key(ClientIp::peer(), 1);
    let by_fallback = InFlightLimitLayer::per_key(extractor, 1);
    let _first = by_address.limiter().try_acquire("192.0.2.7").await.unwrap();
    let _second = by_fallback.limiter().acquire(key::fallback("2001:db8::1")).await.unwrap();
    let build_requests = || ["192.0.2.7", "2001:db8:0:1::1"].map(from);
    assert_eq!(statuses(&open().layer(by_address), build_requests()).await, [429, 200]);
    assert_eq!(statuses(&open().layer(by_fallback), build_requests()).await, [200, 429]);
}

#[tokio::test]
async fn an_address_in_text_names_a_circuit() {
    let breaker = CircuitBreaker::default();
    let app = open().layer(CircuitBreakerLayer::new(breaker.clone()).per_key(ClientIp::peer()));
    breaker.for_key("192.0.2.7").force_open();
    assert_eq!(statuses(&app, ["192.0.2.7", "192.0.2.8"].map(from)).await, [503, 200]);
}

#[tokio::test]
async fn an_address_in_text_names_a_client_of_a_shedder() {
    let keys = Arc::new(Mutex::new(Vec::new()));
    let recorded = keys.clone();
    let layer = ShedLayer::new()
        .on_decision(move |event| recorded.lock().unwrap().push(event.key.unwrap().clone()));
    let shedder = layer.shedder();
    shedder.call("192.0.2.7", Priority::Normal, async { Ok::<_, ()>(()) }).await.unwrap();
    send(&open().layer(layer), from("192.0.2.7")).await;
    let keys = keys.lock().unwrap();
    assert_eq!(keys[0], keys[1]);
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn an_address_in_text_names_a_circuit_of_a_policy_after_a_failed_reload() {
    let policy = "rules: [{ name: api, breaker: { key: ip } }]".parse().unwrap();
    let layer = tower_weir::PolicyLayer::builder().build(policy).unwrap();
    let invalid =
        "rules: [{ name: api, breaker: { key: route } }, { name: b, key: user, limits: 1/s }]";
    assert!(layer.reload(invalid.parse().unwrap()).is_err());
    layer.breaker("api").unwrap().for_key("192.0.2.7").force_open();
    let app = open().layer(layer);
    assert_eq!(statuses(&app, ["192.0.2.7", "192.0.2.8"].map(from)).await, [503, 200]);
}

#[tokio::test]
async fn a_shedder_follows_later_setters_of_its_layer() {
    let layer = ShedLayer::new();
    let shedder = layer.shedder();
    let layer = layer.initial(100);
    assert_eq!(shedder.limit(), 100);
    let layer = layer.bounds(1..=50).unwrap().clock(&tower_weir::ManualClock::new());
    assert_eq!(shedder.limit(), 50);
    assert_eq!(layer.clone().initial(7).shedder().limit(), 7);
    assert_eq!(shedder.limit(), 50, "a reconfigured clone is a separate layer");

    let handler = move || async move { shedder.in_flight().to_string() };
    let app = axum::Router::new().fallback(handler).layer(layer);
    assert_eq!(text(send(&app, get("/")).await).await, "1");
}

#[tokio::test]
async fn a_cap_limiter_follows_later_setters_of_its_layer() {
    let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 5);
    let limiter = layer.limiter().with_max(9);
    let app = open().layer(layer.total(1).name("exports"));
    let _permit = limiter.try_acquire("192.0.2.7").await.unwrap();
    assert_eq!(status(&app, get("/")).await, 503);
    assert_eq!(limiter.try_acquire("192.0.2.8").await.unwrap_err().limit(), Some("exports"));
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_keeps_the_name_of_a_cap_and_applies_to_an_earlier_limiter() {
    let server = server::Server::start();
    let store = tower_weir::RedisStore::builder(server.url()).timeout(5 * SECOND).build().unwrap();
    let layer = InFlightLimitLayer::new(1).name("exports");
    let limiter = layer.limiter();
    let app = open().layer(layer.redis(&store, "stored").unwrap());
    let _permit = limiter.try_acquire("").await.unwrap();
    assert_eq!(violated(send(&app, get("/")).await).await, ["exports"]);
    let unnamed = tower_weir::InFlightLimiter::new(1).redis(&store, "stored").unwrap();
    assert_eq!(unnamed.try_acquire("").await.unwrap_err().limit(), Some("stored"));
}
