//! Forms that a new user writes, which must compile and mean what they say.

use std::time::Duration;

use axum::{Router, body::Body, http::Response};
use tower::{Layer, Service};
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, InFlightLimitLayer, ManualClock, Quota, RateLimitLayer,
    ResponseBody, ResponseFuture,
};

use crate::support::*;

#[tokio::test]
async fn a_const_quota_of_any_period_on_per_ip_with_a_test_clock() {
    const LOGINS: Quota = Quota::per(5, Duration::from_mins(15));
    let clock = ManualClock::new();
    let app = open().layer(RateLimitLayer::per_ip(LOGINS).clock(&clock));
    assert_eq!(statuses(&app, ["/"; 6].map(get)).await, [200, 200, 200, 200, 200, 429]);
    for (seconds, expected) in [(899, 429), (1, 200)] {
        clock.advance(seconds * SECOND);
        assert_eq!(status(&app, get("/")).await, expected);
    }
}

#[tokio::test]
async fn every_layer_has_the_same_future_and_body() {
    let rate = || RateLimitLayer::per_ip(Quota::per_minute(1));
    let request = || get("/").body(Body::empty()).unwrap();
    let futures: [ResponseFuture<Router, Body>; 4] = [
        rate().layer(open()).call(request()),
        rate().and(rate()).layer(open()).call(request()),
        InFlightLimitLayer::new(1).layer(open()).call(request()),
        CircuitBreakerLayer::new(CircuitBreaker::default()).layer(open()).call(request()),
    ];
    for future in futures {
        let response: Response<ResponseBody<Body>> = future.await.unwrap();
        assert_eq!(text(response.map(Body::new)).await, "ok");
    }
}
