//! Drives a service with no runtime and no socket, from request to the end of the body.

use std::{
    future::{Ready, ready},
    hint::black_box,
    net::{IpAddr, SocketAddr},
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::{ConnectInfo, Request},
    http::{HeaderValue, Response, header},
};
use tower::{Layer, Service};
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};

pub const PLENTY: u32 = 1_000_000_000;

/// Answers at once, with a content type and a short body.
#[derive(Clone)]
pub struct Hello;

impl Service<Request> for Hello {
    type Response = Response<Body>;
    type Error = !;
    type Future = Ready<Result<Response<Body>, !>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    #[inline(never)]
    fn call(&mut self, request: Request) -> Self::Future {
        black_box(request);
        let mut response = Response::new(Body::from("Hello!"));
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        ready(Ok(response))
    }
}

pub fn request(peer: IpAddr) -> Request {
    let mut request = Request::new(Body::default());
    request.extensions_mut().insert(ConnectInfo(SocketAddr::new(peer, 40_000)));
    request
}

/// Returns the status.
#[inline(always)]
pub fn call<S, B>(service: &mut S, request: Request) -> u16
where
    S: Service<Request, Response = Response<B>>,
    B: HttpBody,
{
    let cx = &mut Context::from_waker(Waker::noop());
    assert!(service.poll_ready(cx).is_ready());
    let mut future = pin!(service.call(request));
    let response = loop {
        // Only a contended async lock makes it wait, and spinning is the quickest way through that.
        if let Poll::Ready(result) = future.as_mut().poll(cx) {
            break result.ok().expect("the service failed");
        }
    };
    let (head, body) = response.into_parts();
    let mut body = pin!(body);
    while let Poll::Ready(Some(frame)) = body.as_mut().poll_frame(cx) {
        black_box(&frame);
    }
    black_box(&head).status.as_u16()
}

/// Each thread has a clone of the service, as each connection would.
pub fn drive<'a, S, B>(
    service: S,
    status: u16,
    request: impl Fn(usize) -> Request + Sync + 'a,
) -> Box<dyn Fn(std::ops::Range<usize>) + Sync + 'a>
where
    S: Service<Request, Response = Response<B>> + Clone + Sync + 'a,
    B: HttpBody,
{
    Box::new(move |range| {
        let mut service = service.clone();
        range.for_each(|at| assert_eq!(call(&mut service, request(at)), status));
    })
}

/// tower_governor with `use_headers()`, allowing `count` a minute.
pub fn governed(
    count: u32,
) -> GovernorLayer<
    tower_governor::key_extractor::PeerIpKeyExtractor,
    governor::middleware::StateInformationMiddleware,
    Body,
> {
    let period = Duration::from_mins(1) / count;
    GovernorLayer::new(
        GovernorConfigBuilder::default()
            .period(period)
            .burst_size(count)
            .use_headers()
            .finish()
            .unwrap(),
    )
}

pub fn around<L: Layer<Hello>>(layer: L) -> L::Service {
    layer.layer(Hello)
}
