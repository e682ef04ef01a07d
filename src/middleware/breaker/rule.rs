//! One breaker of a layer: its handle, and the closures that read a request and classify a
//! response.

use std::sync::Arc;

use http::{HeaderMap, request::Parts, response};

use super::client;
use crate::{
    key::{Key, KeyExtractor},
    limiter::breaker::{Attempt, CircuitBreaker, Outcome},
    middleware::{
        options::{Keyed, Options},
        rejected::Fallback,
    },
    model::Rejection,
    response::grpc::is_server_error as is_grpc_server_error,
    telemetry::Reporter,
};

type Classifier = Arc<dyn Fn(Observed<'_>) -> Outcome + Send + Sync>;

/// An event of a call, which a layer's classifier maps to an [`Outcome`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Observed<'a> {
    /// The service answered with this head.
    Response(&'a response::Parts),
    /// A response that was classified as a success ended with these trailers.
    Trailers(&'a HeaderMap),
    /// The service or its body returned an error or panicked.
    Error,
}

impl Observed<'_> {
    /// The default classification: errors, 5xx and gRPC's server errors are failures.
    #[inline]
    pub fn outcome(self) -> Outcome {
        let failed = match self {
            Self::Response(head) => {
                head.status.is_server_error() || is_grpc_server_error(&head.headers)
            }
            Self::Trailers(trailers) => is_grpc_server_error(trailers),
            Self::Error => true,
        };
        if failed { Outcome::Failure } else { Outcome::Success }
    }
}

#[derive(Clone)]
pub(crate) struct BreakerRule {
    pub(crate) breaker: CircuitBreaker,
    pub(crate) options: Options,
    pub(super) key: Option<Arc<dyn KeyExtractor>>,
    /// `None` tells clients apart by their peer address.
    pub(super) clients: Option<Arc<dyn KeyExtractor>>,
    pub(super) classifier: Option<Classifier>,
    pub(crate) fallback: Option<Fallback>,
}

impl BreakerRule {
    /// `None` if the request is exempt, or skipped for lack of its key.
    pub(crate) fn attempt(&self, head: &Parts) -> Option<Result<Attempt, Rejection>> {
        if self.options.exempts(head) {
            return None;
        }
        let client = client::identify(self.clients.as_deref(), head);
        let Some(extractor) = &self.key else {
            return Some(self.breaker.attempt(None, client, Some(head)));
        };
        let mut key = Key::new();
        match self.options.key(&**extractor, head, &mut key, self.reporter()) {
            Keyed::Counted | Keyed::Anonymous => {
                Some(self.breaker.attempt(Some(&key), client, Some(head)))
            }
            Keyed::Skipped => None,
            Keyed::Rejected(reason) => Some(Err(self.reporter().reject(reason, head))),
        }
    }

    pub(crate) fn classify(&self, observed: Observed<'_>) -> Outcome {
        self.classifier.as_ref().map_or_else(|| observed.outcome(), |classify| classify(observed))
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.breaker.reporter
    }

    pub(super) fn rename(&mut self, name: &str) {
        self.breaker.rename(name);
    }

    pub(super) fn reporter_mut(&mut self) -> &mut Reporter {
        Arc::make_mut(&mut self.breaker.reporter)
    }
}
