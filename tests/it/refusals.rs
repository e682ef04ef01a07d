//! What every refusal must get right for caches and for each protocol.

use std::future::pending;

use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{HeaderValue, Response, StatusCode, request::Builder},
    response::IntoResponse,
};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Bytes};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, Clock, InFlightLimitLayer, Reason, Rejection, Responder,
    key::{self, OnMissing},
};

use crate::support::*;

/// Not a `Router`, which would itself strip the body from a response to HEAD.
type Bare = BoxCloneService<Request, Response<Body>, !>;

macro_rules! bare {
    ($layer:expr) => {{
        let hanging = service_fn(|_: Request| pending::<Result<Response<Body>, !>>());
        Bare::new($layer.layer(hanging).map_response(|response| response.map(Body::new)))
    }};
}

fn open_breaker() -> CircuitBreakerLayer {
    let breaker = CircuitBreaker::default();
    breaker.force_open();
    CircuitBreakerLayer::new(breaker)
}

/// A service for each way to be refused, and its status.
fn refusers() -> Vec<(Bare, u16)> {
    let spent = || limit(key::global(), 0);
    let text = Responder::new().body(HeaderValue::from_static("text/plain"), |_| "Wait.");
    let teapot =
        Responder::new().response(|_, _| Response::builder().status(418).body("tea").unwrap());
    let keyed = limit(key::header("x-api-key").unwrap(), 1).on_missing_key(OnMissing::Refuse);
    let impatient = CircuitBreaker::builder().timeout(SECOND).clock(Clock::tokio());
    #[cfg(feature = "policy")]
    let policy = "rules: [{name: a, limits: 0/s, status: 403, message: No.}]".parse().unwrap();
    vec![
        (bare!(spent()), 429),
        (bare!(spent().responder(text)), 429),
        (bare!(spent().responder(teapot)), 418),
        (bare!(keyed), 400),
        (bare!(InFlightLimitLayer::new(0)), 503),
        (bare!(InFlightLimitLayer::new(0).queue(1, SECOND)), 503),
        (bare!(open_breaker()), 503),
        (bare!(CircuitBreakerLayer::new(impatient.build().unwrap())), 504),
        #[cfg(feature = "policy")]
        (bare!(tower_weir::PolicyLayer::builder().build(policy).unwrap()), 403),
    ]
}

async fn ask(service: Bare, request: Builder) -> Response<Body> {
    service.oneshot(request.body(Body::empty()).unwrap()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn no_refusal_may_be_cached() {
    for (service, status) in refusers() {
        let refusal = ask(service, get("/")).await;
        assert_eq!(refusal.status(), status);
        assert_eq!(header(&refusal, "cache-control"), "no-store", "{status}");
    }
    let from_a_handler = Rejection::new(Reason::RateLimited, Some(SECOND)).into_response();
    assert_eq!(header(&from_a_handler, "cache-control"), "no-store");

    let app: Router = open().layer(limit(key::global(), 1));
    assert_eq!(header(&send(&app, get("/")).await, "cache-control"), "", "it was admitted");
}

#[tokio::test(start_paused = true)]
async fn no_answer_to_head_has_a_body() {
    let fallback = open_breaker().fallback(|_| async { Response::new("cached") });
    for (service, status) in refusers().into_iter().chain([(bare!(fallback), 200)]) {
        let refusal = ask(service, get("/").method("HEAD")).await;
        assert_eq!(refusal.status(), status);
        assert_eq!(text(refusal).await, "", "{status}");
    }
}

#[tokio::test]
async fn a_refusal_whose_status_forbids_a_body_has_none() {
    for status in [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED] {
        let layer = limit(key::global(), 0).responder(Responder::new().status(status));
        let refusal = ask(bare!(layer), get("/")).await;
        assert_eq!((refusal.status(), refusal.body().is_end_stream()), (status, true));
    }
}

#[tokio::test]
async fn a_refused_head_over_http2_is_a_clean_429() {
    let (listener, address) = listen().await;
    let empty = service_fn(|_| async { Ok::<_, !>(Response::<Full<Bytes>>::default()) });
    let service = TowerToHyperService::new(limit(key::global(), 0).layer(empty));
    tokio::spawn(async move {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        server.serve_connection(stream, service).await
    });
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let request = Request::head(format!("http://{address}/")).body(Body::empty()).unwrap();
    let refusal = client.request(request).await.unwrap();
    assert_eq!(refusal.status(), 429);
    assert!(refusal.into_body().collect().await.unwrap().to_bytes().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_grpc_refusal_has_the_requests_own_content_type() {
    let types = [
        "application/grpc",
        "application/grpc+json",
        "application/grpc+proto",
        "application/grpc-web+json",
        "application/grpc-web-text+proto",
    ];
    for content_type in types {
        for (service, status) in refusers() {
            let call = get("/").method("POST").header("content-type", content_type);
            let refusal = ask(service, call).await;
            assert_eq!(header(&refusal, "content-type"), content_type, "{status}");
            assert!(refusal.status() == 200 && refusal.headers().contains_key("grpc-status"));
        }
    }
}
