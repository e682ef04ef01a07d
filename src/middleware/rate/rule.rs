//! One rate limit of a layer: a limiter, and the closures that read a request for it.

use super::{
    charge::{ChargeTracker, register_estimate},
    plan::PlanLookup,
    recent_rejections::RecentRejections,
};
use crate::{
    backend::Backend, key::KeyExtractor, limiter::rate::Limiter, middleware::options::Options,
    telemetry::Reporter,
};
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{request::Parts, response};

type FromHead<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
type ResponseTest = Arc<dyn Fn(&response::Parts) -> bool + Send + Sync>;

#[derive(Clone)]
pub(crate) struct RateRule {
    pub(crate) limiter: Limiter<dyn Backend>,
    pub(crate) options: Options,
    pub(super) key: Arc<dyn KeyExtractor>,
    pub(super) planner: Option<FromHead<PlanLookup>>,
    pub(super) cost: Option<FromHead<u32>>,
    /// Whether the cost is an estimate, for the handler to settle.
    pub(crate) is_estimate: bool,
    pub(crate) count_if: Option<ResponseTest>,
    pub(crate) ban: Duration,
    pub(crate) exposes_decision: bool,
    pub(super) recent_rejections: Arc<RecentRejections>,
    charge_tracker: OnceLock<Arc<ChargeTracker>>,
}

impl RateRule {
    pub(super) fn new(key: Arc<dyn KeyExtractor>, limiter: Limiter<dyn Backend>) -> Self {
        Self {
            limiter,
            options: Options::default(),
            key,
            planner: None,
            cost: None,
            is_estimate: false,
            count_if: None,
            ban: Duration::ZERO,
            exposes_decision: false,
            recent_rejections: Arc::default(),
            charge_tracker: OnceLock::new(),
        }
    }

    /// Whether a handler or a response may change its charges.
    #[inline]
    pub(crate) fn has_open_charges(&self) -> bool {
        self.is_estimate || self.count_if.is_some()
    }

    pub(super) fn charge_tracker(&self) -> &ChargeTracker {
        self.charge_tracker.get_or_init(|| ChargeTracker::new(self.backend()))
    }

    #[inline]
    pub(crate) fn reporter(&self) -> &Reporter {
        &self.limiter.reporter
    }

    /// Call it after any change to the rule, so that `Charge::of` knows the rule's current name.
    pub(super) fn register_name(&self) {
        if self.is_estimate {
            register_estimate(&self.limiter.reporter);
        }
    }

    pub(super) fn rename(&mut self, name: &str) {
        self.reporter_mut().rename(name);
    }

    pub(super) fn reporter_mut(&mut self) -> &mut Reporter {
        Arc::make_mut(&mut self.limiter.reporter)
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &self.limiter.pool.backend
    }
}
