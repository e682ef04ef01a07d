use std::time::Duration;

use crate::model::{Decision, Limit, Reason};

/// One key's usage under one limit, from [`Limiter::usage`](crate::Limiter::usage).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The count and the period that these figures are for.
    pub of: Limit,
    /// The most that can be spent at once: a window's count, or a bucket's burst.
    pub limit: u64,
    /// What counts against it now, with any debt. It can be more than the limit.
    pub used: u64,
    /// The time until none of that counts, and any ban is over.
    pub reset: Duration,
    /// For a calendar limit, the total of the period before the current one, to invoice it by. A
    /// late refund reduces it. `None` for any other limit.
    pub previous: Option<u64>,
}

impl Usage {
    /// From a peek at the one limit. `None` if the store did not answer it.
    pub(crate) fn new(of: Limit, peek: Decision) -> Option<Self> {
        let allowance = peek.allowance().filter(|_| !peek.is_fallback)?;
        let used = match peek.reason {
            None | Some(Reason::RateLimited) if !peek.has_usage => {
                allowance.limit.saturating_sub(allowance.remaining)
            }
            _ => peek.used,
        };
        let previous = of.is_calendar().then_some(peek.previous_used);
        Some(Self { of, limit: allowance.limit, used, reset: allowance.reset(), previous })
    }

    /// `used - limit`, or 0. A settlement or a lowered quota can leave a key over its limit.
    pub fn overage(&self) -> u64 {
        self.used.saturating_sub(self.limit)
    }
}
