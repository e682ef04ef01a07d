//! The token bucket, and the leaky bucket, which adds a delay to the same arithmetic.
//!
//! The state is a debt: each token adds `period`, and each microsecond subtracts `count`. This
//! needs no division, so no fraction is lost, and the debt stays valid when `count` changes.

use super::{
    choice::{AlgorithmConfig, Kind},
    limit_state::{Adjustment, LimitState, MAX_USED, Query, Snapshot, allowance, product},
};
use crate::model::{Allowance, Limit};

/// Packed, since the alignment of `u128` would add 16 bytes to every key.
#[repr(Rust, packed(8))]
pub(crate) struct Bucket {
    limit: Limit,
    debt: u128,
    /// When `debt` starts to drain.
    since: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct BucketSnapshot {
    pub(crate) debt: u128,
    /// Now, or a later time if the clock has stepped back.
    pub(crate) since: u64,
    /// How much debt drains in a microsecond.
    pub(crate) rate: u32,
}

impl LimitState for Bucket {
    type Snapshot = BucketSnapshot;

    #[inline]
    fn new(limit: Limit) -> Self {
        Self { limit, debt: 0, since: 0 }
    }

    #[inline]
    fn limit(&self) -> Limit {
        self.limit
    }

    #[inline(always)]
    fn read(&self, limit: Limit, query: &Query) -> BucketSnapshot {
        // Debt from a faster plan drains at that plan's rate, as its expiry already assumes.
        let rate = self.limit.count.max(limit.count);
        let drained = product(query.now.saturating_sub(self.since), rate);
        BucketSnapshot {
            debt: { self.debt }.saturating_sub(drained),
            since: query.now.max(self.since),
            rate,
        }
    }

    #[inline(always)]
    fn charge(&mut self, limit: Limit, query: &Query, before: BucketSnapshot) -> BucketSnapshot {
        let since = before.since;
        let debt = before.debt + product(query.cost, limit.period);
        *self = Self { limit, debt, since };
        BucketSnapshot { debt, since, rate: limit.count }
    }

    fn settle(
        &mut self,
        limit: Limit,
        query: &Query,
        Adjustment { time, charged, actual }: Adjustment,
    ) {
        let BucketSnapshot { mut debt, since, rate } = self.read(limit, query);
        let difference = product(actual.abs_diff(charged), limit.period);
        if actual > charged {
            debt = (debt + difference).min(product(MAX_USED, limit.period));
        } else if query.config.kind == Kind::TokenBucket {
            debt = debt.saturating_sub(difference);
        } else {
            // Later requests already have their release times, so only the last slot can be
            // refunded, and only the part of it that has not elapsed.
            let slot = product(charged, limit.period);
            if debt > slot + product(time.saturating_sub(since), rate) {
                return;
            }
            let unspent = slot.saturating_sub(product(since.saturating_sub(time), rate));
            debt = debt.saturating_sub(unspent.min(difference));
        }
        *self = Self { limit, debt, since };
    }

    #[inline]
    fn expires(&self, _: AlgorithmConfig) -> u64 {
        match self.debt {
            0 => 0,
            debt => self.since.saturating_add(div_ceil(debt, self.limit.count.max(1).into())),
        }
    }
}

/// Divides, rounding up and saturating at `u64::MAX`.
#[inline]
fn div_ceil(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(small) => small.div_ceil(divisor),
        Err(_) => dividend.div_ceil(divisor.into()).try_into().unwrap_or(u64::MAX),
    }
}

impl BucketSnapshot {
    /// The largest debt at which a request's delay is within `max_delay`.
    #[inline]
    fn max_backlog(limit: Limit, query: &Query) -> Option<u128> {
        (query.config.kind == Kind::LeakyBucket)
            .then(|| product(query.config.max_delay, limit.count))
    }

    /// The debt that must drain before the cost fits.
    #[inline]
    fn excess(&self, limit: Limit, query: &Query) -> u128 {
        let required = self.debt + product(query.cost, limit.period);
        let excess = required.saturating_sub(product(limit.burst, limit.period));
        Self::max_backlog(limit, query)
            .map_or(excess, |max_backlog| excess.max(self.debt.saturating_sub(max_backlog)))
    }

    /// The time from now until `debt` has drained.
    #[inline]
    fn time_to_drain(&self, debt: u128, query: &Query) -> u64 {
        if debt == 0 {
            return 0;
        }
        div_ceil(debt, self.rate.max(1).into()).saturating_add(self.since.saturating_sub(query.now))
    }
}

impl Snapshot for BucketSnapshot {
    #[inline]
    fn fits(&self, limit: Limit, query: &Query) -> bool {
        self.excess(limit, query) == 0
    }

    #[inline]
    fn allowance(&self, limit: Limit, query: &Query) -> Allowance {
        // A request of cost 1 passes while the debt is at most `ceiling - period`.
        let mut ceiling = product(limit.burst, limit.period);
        if let Some(max_backlog) = Self::max_backlog(limit, query) {
            ceiling = ceiling.min(max_backlog + u128::from(limit.period));
        }
        let remaining = div_ceil((ceiling + 1).saturating_sub(self.debt), limit.period).max(1) - 1;
        let next = match ceiling.checked_sub(product(remaining + 1, limit.period)) {
            Some(target) => self.time_to_drain(self.debt.saturating_sub(target), query),
            None => 0,
        };
        allowance(limit, remaining as u32, next, self.time_to_drain(self.debt, query))
    }

    fn wait(&self, limit: Limit, query: &Query) -> u64 {
        self.time_to_drain(self.excess(limit, query), query)
    }

    #[inline]
    fn delay(&self, limit: Limit, query: &Query) -> u64 {
        if query.config.kind != Kind::LeakyBucket {
            return 0;
        }
        let ahead = self.debt.saturating_sub(product(query.cost, limit.period));
        div_ceil(ahead, self.rate.max(1).into())
    }

    #[inline]
    fn charge_time(&self, query: &Query) -> u64 {
        query.now
    }

    fn used(&self, limit: Limit) -> u64 {
        div_ceil(self.debt, limit.period)
    }

    fn deficit(&self, limit: Limit, query: &Query) -> i64 {
        div_ceil(self.excess(limit, query), limit.period) as i64
    }

    fn counts_since(&self, _: Limit, _: &Query) -> u64 {
        0
    }
}
