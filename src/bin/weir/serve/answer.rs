//! Answers one call: a gateway's question, or a probe for health or metrics.

use std::{
    collections::HashSet,
    future::{Ready, ready},
    sync::Mutex,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderName, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{Either, Empty, Full};
use metrics_exporter_prometheus::PrometheusHandle;
use tower_layer::Layer;
use tower_service::Service;
use tower_weir::{PolicyLayer, ResponseBody, key::Peer, policy::PolicyService};

use super::gateway::{self, Gateway, Unreadable};

type Body = Either<ResponseBody<Empty<Bytes>>, Full<Bytes>>;

pub struct Answerer {
    gateway: Gateway,
    policy: PolicyService<Pass>,
    metrics: PrometheusHandle,
    /// The headers whose lack has been logged.
    logged: Mutex<HashSet<HeaderName>>,
}

impl Answerer {
    pub fn new(gateway: Gateway, policy: &PolicyLayer, metrics: PrometheusHandle) -> Self {
        Self { gateway, policy: policy.layer(Pass), metrics, logged: Mutex::default() }
    }

    pub async fn answer<B>(&self, request: Request<B>, peer: Peer) -> Response<Body> {
        // The gateway's own path is ignored, so nothing that it forwards can be a probe.
        if !gateway::is_forwarded(request.headers()) {
            match request.uri().path() {
                "/healthz" => return plain(StatusCode::OK, "ok\n".into()),
                "/metrics" => return plain(StatusCode::OK, self.metrics.render()),
                _ => {}
            }
        }
        let mut request = request.map(drop);
        let mut response = match gateway::restore(&mut request) {
            Ok(()) => {
                request.extensions_mut().insert(peer);
                let Ok(response) = self.policy.clone().call(request).await;
                response.map(Either::Left)
            }
            Err(Unreadable::Target) => {
                plain(StatusCode::BAD_REQUEST, "this is not a valid path\n".into())
            }
            Err(Unreadable::Header(name)) => {
                let problem = format!("the gateway must send exactly one {name} header");
                if self.logged.lock().is_ok_and(|mut logged| logged.insert(name)) {
                    tracing::warn!("answered 400: {problem}");
                }
                plain(StatusCode::BAD_REQUEST, problem + "\n")
            }
        };
        self.gateway.adapt(&mut response);
        response
    }
}

fn plain(status: StatusCode, text: String) -> Response<Body> {
    let response =
        Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4");
    response.body(Either::Right(text.into())).expect("these parts are valid")
}

/// Stands where a service would, and tells the gateway to let the request through.
#[derive(Clone)]
struct Pass;

impl Service<Request<()>> for Pass {
    type Response = Response<Empty<Bytes>>;
    type Error = !;
    type Future = Ready<Result<Self::Response, !>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        let mut response = Response::new(Empty::new());
        *response.status_mut() = StatusCode::NO_CONTENT;
        ready(Ok(response))
    }
}
