//! The inner service's readiness is awaited after admission, and by nothing else.

use std::{
    future::{Pending, pending},
    task::{Context, Poll},
    time::Duration,
};

use axum::{Router, body::Body, extract::Request, response::Response};
use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceExt, buffer::Buffer, limit::ConcurrencyLimit};
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, ClientIp, Clock, InFlightLimitLayer, LeakyBucket, Memory,
    Quota, RateLimitLayer, breaker::State,
};

use crate::support::*;

/// A service whose `poll_ready` always gives this answer.
#[derive(Clone)]
struct Stuck<E>(Poll<E>);

const NEVER_READY: Stuck<!> = Stuck(Poll::Pending);

impl<E: Clone> Service<Request> for Stuck<E> {
    type Response = Response;
    type Error = E;
    type Future = Pending<Result<Response, E>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), E>> {
        self.0.clone().map(Err)
    }

    fn call(&mut self, _: Request) -> Self::Future {
        panic!("called a service that was not ready");
    }
}

/// Routes to `$layer` directly around `$inner`. `Router::layer` would hide the inner readiness.
macro_rules! around {
    ($layer:expr, $inner:expr) => {
        Router::new().fallback_service($layer.layer($inner))
    };
}

fn request() -> Request {
    get("/").body(Body::empty()).unwrap()
}

fn breaker() -> CircuitBreaker {
    let settings = CircuitBreaker::builder().consecutive_failures(1).timeout(SECOND);
    settings.clock(Clock::tokio()).build().unwrap()
}

#[cfg(feature = "policy")]
fn policy(fields: &str) -> tower_weir::PolicyLayer {
    let policy = format!("rules: [{{name: a, {fields}}}]").parse().unwrap();
    tower_weir::PolicyLayer::builder().clock(Clock::tokio()).build(policy).unwrap()
}

#[tokio::test(start_paused = true)]
async fn one_clients_waiting_requests_do_not_delay_another_client() {
    let four_at_once = || {
        let slow = open().route("/hang", axum::routing::get(pending::<()>));
        ConcurrencyLimit::new(slow, 4)
    };
    let leaky = Memory::new(LeakyBucket::default(), Quota::per_second(1).burst(9));
    let leaky = RateLimitLayer::new(ClientIp::peer(), leaky.clock(Clock::tokio()));
    let queue = InFlightLimitLayer::per_key(ClientIp::peer(), 1).queue(9, 60 * SECOND);
    let lookup = limit(ClientIp::peer(), 99).plan_lookup(60 * SECOND, |head| {
        let wait = if head.uri == "/hang" { 30 * SECOND } else { Duration::ZERO };
        sleep(wait).map(|()| Ok::<Option<Quota>, !>(None))
    });
    let cases = [
        ("a leaky bucket", around!(leaky, four_at_once())),
        ("a queue", around!(queue, four_at_once())),
        ("a plan lookup", around!(lookup, four_at_once())),
        #[cfg(feature = "policy")]
        (
            "a policy",
            around!(policy("limits: 1/s burst 9, algorithm: leaky-bucket"), four_at_once()),
        ),
    ];
    for (name, app) in cases {
        let waiting = [(); 9].map(|()| tokio::spawn(send(&app, get("/hang"))));
        sleep(50 * MS).await;
        let other = timeout(MS, status(&app, from("192.0.2.1"))).await;
        assert_eq!(other, Ok(200), "{name}");
        waiting.iter().for_each(|task| task.abort());
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_request_reserves_nothing_in_the_inner_service() {
    let mut service = limit(ClientIp::peer(), 1).layer(ConcurrencyLimit::new(open(), 1));
    for expected in [200, 429] {
        let response = ServiceExt::<Request>::ready(&mut service).await.unwrap().call(request());
        let response = response.await.unwrap();
        assert_eq!(response.status(), expected);
    }
    let other = service.clone().oneshot(from("192.0.2.1").body(Body::empty()).unwrap());
    assert_eq!(timeout(MS, other).await.unwrap().unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn every_layer_refuses_at_once_around_a_service_that_is_never_ready() {
    let open_breaker = breaker();
    open_breaker.force_open();
    let cases = [
        (around!(limit(ClientIp::peer(), 0), NEVER_READY), 429),
        (around!(InFlightLimitLayer::new(0), NEVER_READY), 503),
        (around!(CircuitBreakerLayer::new(open_breaker), NEVER_READY), 503),
        #[cfg(feature = "policy")]
        (around!(policy("limits: 0/s"), NEVER_READY), 429),
    ];
    for (app, expected) in cases {
        assert_eq!(timeout(MS, status(&app, get("/"))).await, Ok(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_breaker_around_a_full_buffer_times_out_and_then_refuses_at_once() {
    let (breaker, mut buffer) = (breaker(), Buffer::new(NEVER_READY, 1));
    let mut backlog = Vec::new();
    while let Ok(ready) = timeout(MS, buffer.ready()).await {
        backlog.push(ready.unwrap().call(request()));
    }
    let service = CircuitBreakerLayer::new(breaker.clone()).layer(buffer);
    for expected in [(504, SECOND), (503, Duration::ZERO)] {
        let start = Instant::now();
        let response = timeout(9 * SECOND, service.clone().oneshot(request())).await;
        assert_eq!((response.unwrap().unwrap().status().as_u16(), start.elapsed()), expected);
        assert_eq!(breaker.state(), State::Open);
    }
}

#[tokio::test(start_paused = true)]
async fn one_timeout_covers_the_wait_for_readiness_and_the_call() {
    let slow = || ConcurrencyLimit::new(Router::new().fallback(|| sleep(700 * MS)), 1);
    let apps = [
        around!(CircuitBreakerLayer::new(breaker()), slow()),
        #[cfg(feature = "policy")]
        around!(policy("breaker: {timeout: 1s}"), slow()),
    ];
    for app in apps {
        let start = Instant::now();
        let timed = async |_| (status(&app, get("/")).await, start.elapsed().as_millis());
        assert_eq!(join_all((0..2).map(timed)).await, [(200, 700), (504, 1_000)]);
    }
}

#[tokio::test(start_paused = true)]
async fn admitted_and_exempt_requests_still_wait_for_the_inner_service() {
    let slow = || ConcurrencyLimit::new(Router::new().fallback(|| sleep(SECOND)), 1);
    let apps = [
        around!(limit(ClientIp::peer(), 9), slow()),
        around!(limit(ClientIp::peer(), 0).exempt(|_| true), slow()),
        around!(InFlightLimitLayer::new(9), slow()),
        around!(CircuitBreakerLayer::new(CircuitBreaker::default()), slow()),
    ];
    for app in apps {
        let start = Instant::now();
        let timed = async |_| (status(&app, get("/")).await, start.elapsed().as_secs());
        assert_eq!(join_all((0..3).map(timed)).await, [(200, 1), (200, 2), (200, 3)]);
    }
}

#[tokio::test]
async fn a_readiness_error_is_the_calls_error_and_frees_the_permit() {
    let mut service = InFlightLimitLayer::new(1).layer(Stuck(Poll::Ready("closed")));
    for _ in 0..2 {
        let ready = service.ready().await.expect("a layer is always ready");
        assert_eq!(ready.call(request()).await.err(), Some("closed"));
    }
}

#[tokio::test]
async fn a_request_dropped_while_it_waits_for_readiness_frees_its_permit() {
    let layer = InFlightLimitLayer::new(1);
    let (stuck, free) = (around!(layer, NEVER_READY), open().layer(layer));
    let mut waiting = Box::pin(send(&stuck, get("/")));
    assert!(waiting.as_mut().now_or_never().is_none());
    assert_eq!(status(&free, get("/")).await, 503);
    drop(waiting);
    assert_eq!(status(&free, get("/")).await, 200);
}
