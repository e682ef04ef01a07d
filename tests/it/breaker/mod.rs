mod clients;

use std::{
    future::pending,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::Body,
    extract::{Path, Request},
    http::{HeaderMap, Response, StatusCode},
    routing,
};
use futures_util::{FutureExt, stream};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::{advance, sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, Clock, Reason,
    breaker::{Builder, CallError, Observed, Outcome, State},
    key,
};

use crate::support::*;

/// Opens for 5 s at the first failure, and closes at the first good probe.
fn touchy() -> Builder {
    CircuitBreaker::builder().consecutive_failures(1).probes(1).clock(Clock::tokio())
}

async fn panics() {
    panic!("on purpose");
}

fn app(layer: CircuitBreakerLayer) -> Router {
    let answer = |Path(status)| async move { StatusCode::from_u16(status).unwrap() };
    let slow = move |status| sleep(8 * SECOND).then(move |()| answer(status));
    let grpc = |code: String| {
        HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())])
    };
    let trailers = move |Path(code)| async move {
        Body::new(Body::from("data").with_trailers(async move { Some(Ok(grpc(code))) }))
    };
    Router::new()
        .route("/{status}", routing::get(answer))
        .route("/slow/{status}", routing::get(slow))
        .route("/grpc/{code}", routing::get(move |Path(code)| async move { grpc(code) }))
        .route("/trailers/{code}", routing::get(trailers))
        .route("/hang", routing::get(pending::<()>))
        .route("/panic", routing::get(panics))
        .route(
            "/broken",
            routing::get(|| async { Body::from_stream(stream::iter([Ok("a"), Err("cut")])) }),
        )
        .route("/limited", routing::get(|| async {}).layer(limit(key::global(), 0)))
        .route("/full", routing::get(|| async {}).layer(tower_weir::InFlightLimitLayer::new(0)))
        .layer(layer)
}

fn around(settings: Builder) -> (Router, CircuitBreaker) {
    let breaker = settings.build().unwrap();
    (app(CircuitBreakerLayer::new(breaker.clone())), breaker)
}

#[tokio::test(start_paused = true)]
async fn what_counts_as_a_failure() {
    let failures = ["/500", "/panic", "/broken", "/grpc/14", "/trailers/13", "/hang"];
    let others =
        ["/200", "/404", "/429", "/grpc/5", "/grpc/12", "/trailers/0", "/limited", "/full"];
    for path in failures.into_iter().chain(others) {
        let (app, breaker) = around(touchy().timeout(SECOND));
        let _ = tokio::spawn(send(&app, get(path)).then(|it| it.into_body().collect())).await;
        assert_eq!(breaker.state() == State::Open, failures.contains(&path), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_opens_refuses_probes_and_closes() {
    let changes = Arc::new(Mutex::new(Vec::new()));
    let sink = changes.clone();
    let settings = touchy().timeout(SECOND).on_change(move |it| sink.lock().unwrap().push(it.to));
    let (app, _) = around(settings);
    assert_eq!(status(&app, get("/hang")).await, 504);
    advance(SECOND).await;
    let refusal = send(&app, get("/200")).await;
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (503, "4"));
    advance(4 * SECOND).await;
    assert_eq!(statuses(&app, ["/200"; 2].map(get)).await, [200; 2]);
    assert_eq!(*changes.lock().unwrap(), [State::Open, State::HalfOpen, State::Closed]);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_gives_no_verdict_frees_its_slot() {
    let breaker = touchy().build().unwrap();
    let app = app(CircuitBreakerLayer::new(breaker.clone()).classify(|observed| match observed {
        Observed::Response(head) if head.status == 418 => Outcome::Ignore,
        other => other.outcome(),
    }));
    send(&app, get("/500")).await;
    advance(5 * SECOND).await;
    assert!(send(&app, get("/hang")).now_or_never().is_none());
    assert_eq!(statuses(&app, ["/418", "/limited"].map(get)).await, [418, 429]);
    let _hanging = tokio::spawn(send(&app, get("/hang")));
    sleep(9 * SECOND).await;
    assert_eq!((status(&app, get("/200")).await, breaker.state()), (503, State::HalfOpen));
    advance(SECOND).await;
    assert_eq!((status(&app, get("/200")).await, breaker.state()), (200, State::Closed));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_streams_for_ever_still_closes_it() {
    let (app, breaker) = around(touchy());
    send(&app, get("/500")).await;
    advance(5 * SECOND).await;
    let _streaming = send(&app, get("/trailers/0")).await;
    assert_eq!(breaker.state(), State::HalfOpen);
    advance(10 * SECOND).await;
    assert_eq!(breaker.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn results_from_an_earlier_state_change_nothing() {
    for (open_for, state) in [(20, State::Open), (5, State::HalfOpen)] {
        let (app, breaker) = around(touchy().open_for(open_for * SECOND));
        let slow =
            ["/slow/200", "/slow/500"].map(|path| tokio::spawn(send(&app, get(path)).map(drop)));
        sleep(MS).await;
        send(&app, get("/500")).await;
        sleep(6 * SECOND).await;
        assert_eq!(breaker.state(), state);
        futures_util::future::join_all(slow).await;
        assert_eq!(breaker.state(), state);
        sleep(12_001 * MS).await;
        assert_eq!(status(&app, get("/200")).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_calls_open_it_even_when_callers_give_up() {
    let (app, breaker) = around(touchy().min_calls(4).slow_calls(2 * SECOND, 0.5));
    assert_eq!(statuses(&app, ["/200", "/slow/200", "/200"].map(get)).await, [200; 3]);
    assert!(timeout(2 * SECOND, send(&app, get("/hang"))).await.is_err());
    assert_eq!(breaker.state(), State::Closed);
    assert!(timeout(3 * SECOND, send(&app, get("/hang"))).await.is_err());
    assert_eq!(breaker.state(), State::Open);
}

#[tokio::test]
async fn the_fallback_the_handle_and_a_dry_run() {
    let breaker = CircuitBreaker::default();
    let layer = CircuitBreakerLayer::new(breaker.clone());
    let dry = app(layer.clone().dry_run(true));
    let app =
        app(layer.fallback(|head| async move { Response::new(format!("cached {}", head.uri)) }));
    breaker.force_open();
    assert_eq!(text(send(&app, get("/201")).await).await, "cached /201");
    assert_eq!(status(&dry, get("/201")).await, 201);
    breaker.force_closed();
    assert_eq!(statuses(&app, ["/500"; 30].map(get)).await, [500; 30]);
    breaker.reset();
    assert_eq!(statuses(&app, ["/500"; 20].map(get)).await, [500; 20]);
    assert_eq!(breaker.state(), State::Open);
}

#[tokio::test]
async fn each_host_has_its_own_circuit_around_a_hyper_client() {
    let (well, (listener, gone)) = (serve(open()).await, listen().await);
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let breaker = touchy().build().unwrap();
    let host = key::from_fn(|head| Some(head.uri.authority()?.to_string()));
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    let client = CircuitBreakerLayer::new(breaker.clone()).per_key(host).layer(client);
    let call = async |host| {
        let request = Request::get(format!("http://{host}/")).body(Body::empty()).unwrap();
        client.clone().oneshot(request).await.ok().map(|response| response.status().as_u16())
    };
    assert_eq!(
        [call(gone).await, call(gone).await, call(well).await],
        [None, Some(503), Some(200)]
    );
    assert_eq!(breaker.for_key(gone.to_string()).state(), State::Open);
    breaker.force_open();
    assert_eq!(
        [well.to_string(), "new".into()].map(|it| breaker.for_key(it).state()),
        [State::Open; 2]
    );
}

#[test]
fn circuits_per_key_are_bounded_and_open_ones_are_kept() {
    let breaker = CircuitBreaker::builder().max_keys(50).build().unwrap();
    breaker.for_key("down").force_open();
    let flood =
        allocation_counter::measure(|| (0..20_000).for_each(|key| drop(breaker.for_key(key))));
    assert!(flood.bytes_max < 60_000, "{flood:?}");
    assert_eq!(breaker.for_key("down").state(), State::Open);
}

#[tokio::test(start_paused = true)]
async fn it_wraps_any_future() {
    let breaker = touchy().timeout(SECOND).build().unwrap();
    let no_row = breaker.call_with(async { Err::<(), _>("no row") }, |_| Outcome::Success).await;
    assert_eq!(no_row, Err(CallError::Failed("no row")));
    assert_eq!(breaker.call(async { Ok::<_, ()>(7) }).await, Ok(7));
    for reason in [Reason::TimedOut, Reason::CircuitOpen] {
        let result = breaker.call(pending::<Result<(), ()>>()).await;
        std::assert_matches!(result, Err(CallError::Rejected(it)) if it.reason() == reason);
    }
    breaker.reset();
    let handle = breaker.clone();
    assert!(
        tokio::spawn(async move { handle.call(panics().map(Ok::<_, ()>)).await }).await.is_err()
    );
    assert_eq!(breaker.state(), State::Open);
}

#[test]
fn bad_settings_name_the_value() {
    let cases = [
        (touchy().failure_rate(50.0), "failure_rate is 50"),
        (touchy().failure_rate(0.0), "failure_rate is 0"),
        (touchy().slow_calls(SECOND, f64::NAN), "slow-call rate is NaN"),
        (touchy().probes(0), "probes is 0"),
        (touchy().window(std::time::Duration::ZERO), "window is 0"),
        (touchy().max_open_for(SECOND), "max_open_for is 1s"),
    ];
    for (settings, expected) in cases {
        assert!(settings.build().unwrap_err().to_string().contains(expected), "{expected}");
    }
}
