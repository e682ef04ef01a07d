//! Limits in this process while Redis cannot be asked, continuing from Redis's latest replies.

use std::time::Duration;

use smallvec::SmallVec;

use super::cache::{Budget, CachedAllowances};
use crate::{
    algorithm::AlgorithmConfig,
    backend::{Backend, memory::Memory},
    model::{Decision, Limit, Op, OpContext, Reason},
    util::clock::SECOND,
};

/// Set in the stamp of a charge that the fallback made.
pub(super) const LOCAL_STAMP: u64 = 1 << 63;
/// Clear in such a stamp, and free for [`LateCharges`](super::late_charges::LateCharges).
pub(super) const LATE_STAMP: u64 = 1 << 62;

pub(super) struct Fallback {
    /// The local counts. It also holds the limiter's quota.
    pub(super) memory: Memory,
    pub(super) instance_count: u32,
}

pub(super) fn reject_as_unavailable() -> Decision {
    Decision { wait: SECOND, ..Decision::refuse(Reason::StoreUnavailable) }
}

impl Fallback {
    /// Answers a charge or a read. Both the local count and the `cached` replies must allow it.
    #[expect(clippy::too_many_arguments)]
    pub(super) fn decide(
        &self,
        config: AlgorithmConfig,
        key: &[u8],
        limits: &[Limit],
        op: Op,
        context: &OpContext,
        cached: Option<&mut CachedAllowances>,
        now: u64,
    ) -> Decision {
        let cost = if let Op::Acquire { cost, .. } | Op::Quote { cost } = op { cost } else { 1 };
        if limits.iter().any(|limit| cost.max(1) > limit.burst) {
            return self.apply(key, limits, Op::Quote { cost }, context);
        }
        let compute_budget = |instance_count| match &cached {
            Some(cached) => cached.compute_budget(config, limits, cost, instance_count, now),
            None => Budget::Remaining(u64::MAX),
        };
        let mut decision = match compute_budget(self.instance_count) {
            Budget::Rejected(rejection) => rejection,
            Budget::Remaining(remaining) => {
                let mut decision = self.apply(key, limits, op, context);
                let is_charged = decision.is_admitted() && matches!(op, Op::Acquire { .. });
                let charged = if is_charged { cost } else { 0 };
                decision.allowance.remaining =
                    decision.allowance.remaining.min(remaining - u64::from(charged));
                if is_charged {
                    cached
                        .into_iter()
                        .for_each(|cached| cached.adjust_fallback_usage(limits, 0, cost));
                    return decision;
                }
                decision
            }
        };
        match (decision.reason, self.instance_count) {
            // It is too much only for this instance's share, so waiting will help.
            (Some(Reason::TooCostly), _) => decision = reject_as_unavailable(),
            // Unless the whole quota is known to be used, Redis may admit it at any moment.
            (Some(Reason::RateLimited), 2..) => match compute_budget(1) {
                Budget::Rejected(rejection) => {
                    (decision.wait, decision.allowance.next) = (rejection.wait, rejection.wait);
                }
                Budget::Remaining(_) => decision = decision.with_short_wait(),
            },
            _ => {}
        }
        decision
    }

    /// Applies `op` to the local count, under this instance's share of each limit.
    pub(super) fn apply(
        &self,
        key: &[u8],
        limits: &[Limit],
        mut op: Op,
        context: &OpContext,
    ) -> Decision {
        // A client that has used up a share may be well inside its real quota.
        if let (Op::Acquire { ban, .. } | Op::Settle { ban, .. }, 2..) =
            (&mut op, self.instance_count)
        {
            *ban = Duration::ZERO;
        }
        if let Op::Settle { stamp, .. } = &mut op {
            *stamp &= !LOCAL_STAMP;
        }
        let to_share = |limit: &Limit| {
            let share = limit.with_count(limit.count_u64().div_ceil(self.instance_count.into()));
            if limit.is_calendar() {
                share
            } else {
                Limit { burst: limit.burst.div_ceil(self.instance_count), ..share }
            }
        };
        let shares: SmallVec<Limit, 2> = limits.iter().map(to_share).collect();
        let decision = self.memory.decide(key, &shares, &op, context);
        Decision { stamp: decision.stamp & !LATE_STAMP | LOCAL_STAMP, ..decision }
    }

    pub(super) fn reset(&self, key: &[u8], limits: &[Limit]) {
        if self.memory.stats().keys > 0 {
            let _ = self.apply(key, limits, Op::Reset, &OpContext::NONE);
        }
    }
}
