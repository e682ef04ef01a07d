//! The ban and each limit's allowance in Redis's latest replies, from which the fallback continues.

use smallvec::SmallVec;

use crate::{
    algorithm::{AlgorithmConfig, Kind},
    backend::redis::script::ServerReply,
    model::{Allowance, Decision, Limit, MAX_LIMITS, Reason},
    util::key_table::PROTECTED,
};

#[derive(Default)]
pub(crate) struct CachedAllowances {
    /// One for each period or calendar, the most recently reported last.
    limits: SmallVec<CachedAllowance, 1>,
    banned_until: u64,
}

struct CachedAllowance {
    allowance: Allowance,
    /// The `count` of the limit and the `max_delay` that it was reported under.
    leak_settings: (u32, u64),
    received: u64,
    /// What the fallback has admitted since.
    fallback_usage: u64,
}

/// What the cached replies leave to the fallback.
pub(crate) enum Budget {
    /// `u64::MAX` if they say nothing, or have expired.
    Remaining(u64),
    Rejected(Decision),
}

impl CachedAllowances {
    pub(super) fn is_banned(&self, now: u64) -> bool {
        now < self.banned_until
    }

    /// The largest share of a limit that is used, from 1 to [`PROTECTED`], or 0 if all have expired.
    pub(super) fn used_share(&self, now: u64) -> u64 {
        let live =
            self.limits.iter().filter(|cached| now < cached.received + cached.allowance.reset);
        let share = |cached: &CachedAllowance| {
            let Allowance { limit, remaining, .. } = cached.allowance;
            let used = u128::from(limit.saturating_sub(remaining));
            (used * u128::from(PROTECTED) / u128::from(limit.max(1))).max(1) as u64
        };
        live.map(share).max().unwrap_or(0)
    }

    pub(super) fn record(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        reply: &ServerReply,
        now: u64,
    ) {
        self.banned_until = if reply.ban > 0 { now + reply.ban } else { 0 };
        for limit in limits {
            let period = limit.identity();
            let Some(&allowance) = reply.allowances.iter().find(|found| found.period == period)
            else {
                continue;
            };
            self.limits.retain(|cached| cached.allowance.period != period);
            if self.limits.len() == 2 * MAX_LIMITS {
                self.limits.remove(0);
            }
            let leak_settings = (limit.count, config.max_delay);
            self.limits.push(CachedAllowance {
                allowance,
                leak_settings,
                received: now,
                fallback_usage: 0,
            });
        }
    }

    fn select<'a>(
        &'a mut self,
        limits: &'a [Limit],
    ) -> impl Iterator<Item = &'a mut CachedAllowance> {
        let is_listed = |period| limits.iter().any(|limit| limit.identity() == period);
        self.limits.iter_mut().filter(move |cached| is_listed(cached.allowance.period))
    }

    /// The unspent part of a batch has been released.
    pub(super) fn credit(&mut self, amount: u32) {
        self.limits.iter_mut().for_each(|cached| cached.allowance.credit(amount));
    }

    /// This instance has changed a charge in Redis from `charged` to `actual`.
    pub(super) fn settle(&mut self, limits: &[Limit], charged: u32, actual: u32) {
        for CachedAllowance { allowance, .. } in self.select(limits) {
            let increase = actual.saturating_sub(charged);
            allowance.remaining = allowance.remaining.saturating_sub(increase.into());
            allowance.credit(charged.saturating_sub(actual));
        }
    }

    /// The fallback has changed a charge of its own from `charged` to `actual`.
    pub(crate) fn adjust_fallback_usage(&mut self, limits: &[Limit], charged: u32, actual: u32) {
        for cached in self.select(limits) {
            cached.fallback_usage =
                cached.fallback_usage.saturating_add(actual.into()).saturating_sub(charged.into());
        }
    }

    /// Whether one of `instance_count` instances may admit `cost`. A ban lasts until its end, and
    /// every limit must have room.
    pub(crate) fn compute_budget(
        &self,
        config: AlgorithmConfig,
        limits: &[Limit],
        cost: u32,
        instance_count: u32,
        now: u64,
    ) -> Budget {
        let (mut remaining, mut rejection) = (u64::MAX, None::<Decision>);
        for limit in limits {
            let is_same = |cached: &&CachedAllowance| cached.allowance.period == limit.identity();
            // What a leaky bucket holds depends on its settings, and cannot be converted.
            let is_comparable = |cached: &&CachedAllowance| {
                config.kind != Kind::LeakyBucket
                    || cached.leak_settings == (limit.count, config.max_delay)
            };
            let Some(cached) = self.limits.iter().find(is_same).filter(is_comparable) else {
                continue;
            };
            match cached.compute_budget(limit, cost, instance_count, now) {
                Budget::Remaining(amount) => remaining = remaining.min(amount),
                Budget::Rejected(decision)
                    if rejection.is_none_or(|other| other.wait < decision.wait) =>
                {
                    rejection = Some(decision);
                }
                Budget::Rejected(_) => {}
            }
        }
        if let (true, Some(first)) = (self.is_banned(now), limits.first()) {
            let (wait, limit) =
                (self.banned_until - now, get_capacity(first).div_ceil(instance_count.into()));
            let allowance = Allowance {
                period: first.identity(),
                limit,
                remaining: 0,
                next: wait,
                reset: wait,
            };
            return Budget::Rejected(Decision {
                wait,
                allowance,
                ..Decision::refuse(Reason::Banned)
            });
        }
        rejection.map_or(Budget::Remaining(remaining), Budget::Rejected)
    }
}

fn get_capacity(limit: &Limit) -> u64 {
    if limit.is_calendar() { limit.count_u64() } else { limit.burst.into() }
}

impl CachedAllowance {
    /// The instance has its share of what remained. The rest of its share of `limit` is replenished
    /// evenly, from when Redis said that more would come until it said that all would have.
    fn compute_budget(&self, limit: &Limit, cost: u32, instance_count: u32, now: u64) -> Budget {
        let Self { allowance, received, fallback_usage, .. } = *self;
        let (start, end) =
            (received + allowance.next.min(allowance.reset), received + allowance.reset);
        if now >= end {
            return Budget::Remaining(u64::MAX);
        }
        let share = |amount: u64| amount.div_ceil(instance_count.into());
        // Usage carries over to another count of the same period.
        let used = allowance.limit.saturating_sub(allowance.remaining);
        let (capacity, initial) =
            (share(get_capacity(limit)), share(get_capacity(limit).saturating_sub(used)));
        let (replenishable, span) = (u128::from(capacity - initial), u128::from(end - start));
        let replenished = match now.checked_sub(start) {
            Some(elapsed) => {
                (replenishable * u128::from(elapsed) / span + 1).min(replenishable) as u64
            }
            None => 0,
        };
        let remaining = (initial + replenished).saturating_sub(fallback_usage);
        if u64::from(cost) <= remaining {
            return Budget::Remaining(remaining);
        }
        let needed = u128::from(fallback_usage) + u128::from(cost) - u128::from(initial);
        let retry_at = if needed <= replenishable {
            start + ((needed - 1) * span).div_ceil(replenishable) as u64
        } else {
            end
        };
        let wait = retry_at.saturating_sub(now).max(1);
        let allowance =
            Allowance { remaining, next: wait, reset: end - now, limit: capacity, ..allowance };
        Budget::Rejected(Decision { wait, allowance, ..Decision::refuse(Reason::RateLimited) })
    }
}
