//! One in-flight cap of a layer: a limiter, and the closures that read a request for it.

use std::sync::Arc;

use http::request::Parts;

use crate::{
    key::{Key, KeyExtractor},
    limiter::concurrency::{Acquiring, Granted, InFlightLimiter, Permit, PermitRequest},
    middleware::options::{Keyed, Options},
    model::Rejection,
    telemetry::Reporter,
};

type CapPlanner = Arc<dyn Fn(&Parts) -> Option<u32> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct CapRule {
    pub(crate) limiter: InFlightLimiter,
    pub(crate) options: Options,
    pub(super) key: Option<Arc<dyn KeyExtractor>>,
    pub(super) planner: Option<CapPlanner>,
}

impl CapRule {
    /// `None` if the request is exempt.
    #[inline]
    pub(crate) fn acquire(&self, head: &Parts) -> Option<Acquiring> {
        if self.options.exempts(head) {
            return None;
        }
        let mut key = Key::new();
        let keyed = self.key.as_ref().map_or(Keyed::Skipped, |extractor| {
            self.options.key(&**extractor, head, &mut key, &self.limiter.reporter)
        });
        let key = match keyed {
            Keyed::Counted | Keyed::Anonymous => Some(&key),
            Keyed::Skipped => None,
            Keyed::Rejected(reason) => return Some(Acquiring::Now(Err(reason))),
        };
        let plan = self.planner.as_ref().and_then(|plan| plan(head));
        Some(self.limiter.start(PermitRequest { key, plan, settings: self.limiter.settings }))
    }

    /// Gives the result to the metrics, the hook and the log.
    #[inline]
    pub(crate) fn report_result(
        &self,
        granted: Granted,
        head: &Parts,
    ) -> Result<Permit, Rejection> {
        let reporter = &self.limiter.reporter;
        let key =
            self.key.as_deref().and_then(|key| self.options.key_for_hook(key, head, reporter));
        self.limiter.report_result(granted, Some(head), key.as_ref())
    }

    pub(super) fn rename(&mut self, name: &str) {
        self.reporter_mut().rename(name);
        self.limiter.is_named = true;
    }

    pub(super) fn reporter_mut(&mut self) -> &mut Reporter {
        Arc::make_mut(&mut self.limiter.reporter)
    }
}
