//! What an algorithm provides for one limit on one key. Times are in microseconds.

use super::choice::AlgorithmConfig;
use crate::{
    model::{Allowance, Limit, Op, OpContext, Reservation},
    util::clock::FOREVER,
};

/// Usage stops growing here, which keeps every sum exact in a 64-bit float.
pub(super) const MAX_USED: u64 = 1 << 39;

/// The input to each limit of a key: whether there is room for `cost` at `now`.
#[derive(Clone, Copy)]
pub(crate) struct Query {
    pub(crate) config: AlgorithmConfig,
    pub(crate) now: u64,
    pub(crate) cost: u32,
    /// See [`OpContext::is_guess`].
    pub(crate) is_guess: bool,
}

impl Query {
    /// An operation with no cost of its own is answered for a cost of 1.
    #[inline]
    pub(crate) fn new(config: AlgorithmConfig, op: &Op, context: &OpContext, now: u64) -> Self {
        let cost = match (*op, context.reservation) {
            (Op::Acquire { cost, .. } | Op::Quote { cost }, _) => cost,
            (_, Some(Reservation::Close { next_cost, .. })) => next_cost,
            _ => 1,
        };
        Self { config: config.for_op(op), now, cost, is_guess: context.is_guess }
    }
}

/// Changes the charge made at `time` from `charged` to `actual`.
#[derive(Clone, Copy)]
pub(crate) struct Adjustment {
    pub(super) time: u64,
    pub(super) charged: u64,
    pub(super) actual: u64,
}

/// The stored usage of one limit on one key.
pub(crate) trait LimitState: Send + Sized + 'static {
    type Snapshot: Snapshot;

    fn new(limit: Limit) -> Self;

    /// The limit that it was last charged under.
    fn limit(&self) -> Limit;

    fn read(&self, limit: Limit, query: &Query) -> Self::Snapshot;

    /// Adds `query.cost` to what `read` just returned, and returns the snapshot afterwards.
    fn charge(&mut self, limit: Limit, query: &Query, before: Self::Snapshot) -> Self::Snapshot;

    fn settle(&mut self, limit: Limit, query: &Query, adjustment: Adjustment);

    /// The time from which it equals a new state, or 0 if it has no usage.
    fn expires(&self, config: AlgorithmConfig) -> u64;
}

/// A limit's usage at one moment. Memory and Redis both derive their decisions from it.
pub(crate) trait Snapshot: Copy + Default {
    /// Whether there is room for `query.cost`.
    fn fits(&self, limit: Limit, query: &Query) -> bool;

    fn allowance(&self, limit: Limit, query: &Query) -> Allowance;

    /// The time until `query.cost` fits, given that it does not now.
    fn wait(&self, limit: Limit, query: &Query) -> u64;

    /// The delay of the request that was just charged.
    fn delay(&self, _: Limit, _: &Query) -> u64 {
        0
    }

    /// The time under which that charge is recorded, before any delay.
    fn charge_time(&self, query: &Query) -> u64;

    /// How much counts against the limit now.
    fn used(&self, limit: Limit) -> u64;

    /// What counted in the previous period. Only a calendar limit keeps it.
    fn previous_used(&self) -> u64 {
        0
    }

    /// How much would have to be refunded for `query.cost` to fit.
    fn deficit(&self, limit: Limit, query: &Query) -> i64 {
        (self.used(limit) + u64::from(query.cost)) as i64 - limit.count_u64() as i64
    }

    /// The time of the oldest charge that can still count.
    fn counts_since(&self, limit: Limit, query: &Query) -> u64;

    /// When a [debt](super::debt) of `query.cost`, which does not fit, can be charged.
    fn room_at(&self, _: Limit, query: &Query) -> u64 {
        query.now
    }

    /// The snapshot after the `rest` of a debt is charged at `time`. `self` must have been read for
    /// a cost of `rest + query.cost`.
    fn repaid(self, _: Limit, _: &Query, _rest: u32, _time: u64) -> Self {
        self
    }
}

#[inline]
pub(super) fn allowance(limit: Limit, remaining: u32, next: u64, reset: u64) -> Allowance {
    let (next, reset) = (next.min(FOREVER), reset.min(FOREVER));
    Allowance {
        period: limit.period,
        limit: limit.burst.into(),
        remaining: remaining.into(),
        next,
        reset,
    }
}

#[inline]
pub(super) fn product(a: impl Into<u64>, b: impl Into<u64>) -> u128 {
    u128::from(a.into()) * u128::from(b.into())
}

#[inline]
pub(super) fn remaining_of(capacity: u32, used: u64) -> u32 {
    u64::from(capacity).saturating_sub(used) as u32
}
