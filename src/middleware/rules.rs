//! The rules of a layer or a policy, and the selection of them that applies to one request.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{breaker::BreakerRule, concurrency::CapRule, load_shed::ShedRule, rate::RateRule};
use crate::limiter::load_shed::Priority;

#[derive(Clone)]
pub(crate) struct Rules {
    pub(crate) rates: Vec<Arc<RateRule>>,
    pub(crate) caps: Vec<Arc<CapRule>>,
    pub(crate) breakers: Vec<Arc<BreakerRule>>,
    pub(crate) shed: Option<Arc<ShedRule>>,
    pub(super) all: Selection,
}

/// The rules that apply to a request, as indices into the three lists of [`Rules`].
#[derive(Clone, Default)]
pub(crate) struct Selection {
    pub(crate) rates: SmallVec<u32, 4>,
    pub(crate) caps: SmallVec<u32, 4>,
    pub(crate) breakers: SmallVec<u32, 4>,
    /// `None` if shedding does not apply.
    pub(crate) priority: Option<Priority>,
}

#[derive(Clone)]
pub(crate) enum RuleSource {
    /// All the rules apply to every request.
    Fixed(Arc<Rules>),
    #[cfg(feature = "policy")]
    Selected(Arc<dyn RuleSelector>),
}

/// Selects rules for each request, and calls [`Rules::apply`] with them.
#[cfg(feature = "policy")]
pub(crate) trait RuleSelector: Send + Sync {
    fn select_and_apply(&self, head: &mut http::request::Parts) -> super::service::Verdict;
}

impl From<Arc<Rules>> for RuleSource {
    fn from(rules: Arc<Rules>) -> Self {
        Self::Fixed(rules)
    }
}

impl Rules {
    pub(crate) fn new(
        rates: Vec<Arc<RateRule>>,
        caps: Vec<Arc<CapRule>>,
        breakers: Vec<Arc<BreakerRule>>,
        shed: Option<Arc<ShedRule>>,
    ) -> Arc<Self> {
        let list_indices = |len: usize| (0..len as u32).collect();
        let all = Selection {
            rates: list_indices(rates.len()),
            caps: list_indices(caps.len()),
            breakers: list_indices(breakers.len()),
            priority: shed.as_ref().map(|_| Priority::Normal),
        };
        Arc::new(Self { rates, caps, breakers, shed, all })
    }

    pub(crate) fn shed_rule(&self) -> &Arc<ShedRule> {
        self.shed.as_ref().expect("these rules have shedding")
    }
}

impl Selection {
    /// Whether no cap, shedding or breaker follows the rate limits.
    #[inline]
    pub(super) fn has_only_rate_limits(&self) -> bool {
        self.caps.is_empty() && self.breakers.is_empty() && self.priority.is_none()
    }

    #[inline]
    pub(super) fn sole_cap(&self) -> Option<usize> {
        match *self.caps {
            [index]
                if self.rates.is_empty() && self.breakers.is_empty() && self.priority.is_none() =>
            {
                Some(index as usize)
            }
            _ => None,
        }
    }

    /// The index of the rate limit, if that is the only rule.
    #[inline]
    pub(super) fn sole_rate_limit(&self) -> Option<usize> {
        match *self.rates {
            [index] if self.has_only_rate_limits() => Some(index as usize),
            _ => None,
        }
    }
}
