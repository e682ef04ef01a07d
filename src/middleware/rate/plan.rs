//! The quota of one request, as its plan gives it.

use std::sync::Arc;

use crate::{
    backend::Backend, limiter::rate::Limiter, model::Quota, telemetry::Throttle,
    util::sync::BoxFuture,
};

/// Where a request's plan came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PlanSource {
    Current,
    /// The lookup failed, and a cache held an expired plan.
    LastKnown,
    /// The lookup failed, so the layer's own quota stands in. The client may be entitled to more.
    Guess,
}

pub(super) struct Plan {
    /// `None` is the layer's own.
    pub(super) quota: Option<Arc<Quota>>,
    pub(super) source: PlanSource,
}

pub(super) enum PlanLookup {
    Ready(Plan),
    Pending(BoxFuture<Plan>),
}

/// Turns what the application's closures return into plans that the backend can run.
pub(super) struct PlanValidator<A> {
    limiter: Limiter<A>,
    throttle: Throttle,
}

impl<A: Backend> PlanValidator<A> {
    pub(super) fn new(limiter: Limiter<A>) -> Self {
        Self { limiter, throttle: Throttle::default() }
    }

    pub(super) fn validate<const BURST: bool>(
        &self,
        quota: Option<Quota<BURST>>,
        source: PlanSource,
    ) -> Plan {
        match quota.map(|quota| self.limiter.accept(quota)).transpose() {
            Ok(quota) => Plan { quota: quota.map(Arc::new), source },
            Err(error) => self.guess(&error.to_string()),
        }
    }

    /// Logs `cause`, which must not name the client.
    pub(super) fn guess(&self, cause: &str) -> Plan {
        if let Some(count) = self.throttle.due() {
            tracing::warn!(count, "{cause}; the layer's own quota applies instead");
        }
        Plan { quota: None, source: PlanSource::Guess }
    }
}
