use std::sync::Arc;

use super::config::key_expr::Extractor;
use crate::{
    algorithm::Kind,
    backend::{Backend, Memory},
    middleware::{
        breaker::CircuitBreakerLayer, concurrency::InFlightLimitLayer, rate::RateLimitLayer,
    },
};

pub(super) type AnyRateLimit = RateLimitLayer<Extractor, Arc<dyn Backend>>;

/// The layers built from one of the file's rules, each with its index in the policy's `Rules`.
#[derive(Clone, Default)]
pub(super) struct Layers {
    pub(super) rate: Option<(u32, AnyRateLimit)>,
    pub(super) cap: Option<(u32, InFlightLimitLayer)>,
    pub(super) breaker: Option<(u32, CircuitBreakerLayer)>,
    /// A second handle to the rate limit's table, for the next policy.
    pub(super) memory: Option<Arc<Memory>>,
    pub(super) on_redis: bool,
}

impl Layers {
    pub(super) fn kind(&self) -> Option<Kind> {
        self.memory.as_ref().map(|memory| memory.kind())
    }

    /// Whether this has state that `next`, the rule of the same name, does not reuse.
    pub(super) fn has_state_dropped_by(&self, next: &Self) -> bool {
        self.kind().is_some_and(|kind| next.kind() != Some(kind))
            || self.cap.is_some() && next.cap.is_none()
            || self.breaker.is_some() && next.breaker.is_none()
    }
}
