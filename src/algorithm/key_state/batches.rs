//! Prefetched batches. A batch is charged to the limits when it is granted, and listed here until
//! its holder commits what was spent. One that is never committed keeps counting against the
//! limits, but is left out of the reported usage.

use super::{KeyState, Operation};
use crate::{
    algorithm::{
        choice::Family,
        limit_state::{Adjustment, LimitState, Snapshot},
        reservations::Uncommitted,
        stamp,
    },
    model::{BatchOp, Decision, Limit, MAX_BATCH_LIFETIME, MIN_BATCHES_PER_PERIOD},
};

/// With this many uncommitted batches, a key grants no more.
const MAX_BATCHES: usize = 512;

impl<S: LimitState> KeyState<S> {
    fn batches(&self) -> &[Uncommitted] {
        self.extra().map_or(&[], |extra| &extra.reservations.batches)
    }

    fn sum_batches(&self, is_included: impl Fn(u64) -> bool) -> u64 {
        let included = self.batches().iter().filter(|batch| is_included(batch.time));
        included.map(|batch| u64::from(batch.amount)).sum()
    }

    /// Whether an `Acquire` must be rejected even if the limits' states have room for it.
    pub(super) fn is_held_back(&self, batch: Option<BatchOp>, operation: &Operation<'_>) -> bool {
        let (query, wall_query) = (&operation.query, operation.wall_query());
        if let Some(BatchOp::Reserve { lifetime }) = batch {
            let ends_first = |&limit: &Limit| {
                self.periods(limit, &wall_query).current.end <= wall_query.now + u64::from(lifetime)
            };
            if self.batches().len() >= MAX_BATCHES || operation.calendars.iter().any(ends_first) {
                return true;
            }
        }
        // A batch leaves a sliding window by the time of its grant, but may have been spent later.
        let is_full = |&limit: &Limit| {
            let lifetime = (limit.period / MIN_BATCHES_PER_PERIOD).min(MAX_BATCH_LIFETIME);
            let recently_expired = self.sum_batches(|time| {
                (time + limit.period..time + limit.period + lifetime).contains(&query.now)
            });
            self.read(limit, query).deficit(limit, query) + recently_expired as i64 > 0
        };
        !self.batches().is_empty()
            && query.config.family() == Family::Log
            && query.cost > 0
            && operation.ordinary.iter().any(is_full)
    }

    /// Lists the charge that was just made as a batch.
    pub(super) fn reserve_batch(&mut self, operation: &Operation<'_>) {
        let (query, limits) = (&operation.query, operation.limits);
        let mut batch = Uncommitted::new(query.cost, query.now, limits);
        // A calendar period's total is reported for one more period.
        batch.expires += batch.expires - batch.time;
        self.extra_mut().reservations.batches.push(batch);
    }

    /// Returns whether the batch was listed.
    pub(super) fn remove_batch(&mut self, granted_at: u64, amount: u32) -> bool {
        let is_match = |batch: &Uncommitted| batch.time == granted_at && batch.amount == amount;
        let index = self.batches().iter().position(is_match);
        index.map(|index| self.extra_mut().reservations.batches.remove(index)).is_some()
    }

    /// Moves `spent` from the charge with `stamp` to the time `last_use`, in each sliding window.
    pub(super) fn redate_batch(
        &mut self,
        stamp: u64,
        spent: u32,
        last_use: u64,
        operation: &Operation<'_>,
    ) {
        let (query, (time, _)) = (&operation.query, stamp::unpack(stamp));
        let last_use = last_use.min(query.now);
        if query.config.family() != Family::Log || last_use <= time || spent == 0 {
            return;
        }
        for &limit in operation.ordinary {
            let mut amount = u64::from(spent);
            if time + limit.period > query.now {
                amount = amount.min(self.read(limit, query).used(limit));
            }
            let state = self.state_mut(limit, query.config);
            state.settle(limit, query, Adjustment { time, charged: amount, actual: 0 });
            state.settle(limit, query, Adjustment { time: last_use, charged: 0, actual: amount });
        }
    }

    /// Subtracts the batches from the usage in `decision`, which is that of the last limit.
    pub(super) fn exclude_batches(&self, decision: &mut Decision, operation: &Operation<'_>) {
        if self.batches().is_empty() {
            return;
        }
        let (current, previous) = if let Some(&limit) = operation.calendars.last() {
            let periods = self.periods(limit, &operation.wall_query());
            let start = operation.to_key_time(periods.current_start());
            let previous_start = match periods.previous.used {
                0 => start,
                _ => operation.to_key_time(periods.previous_start()),
            };
            (
                self.sum_batches(|time| time >= start),
                self.sum_batches(|time| (previous_start..start).contains(&time)),
            )
        } else if let Some(&limit) = operation.ordinary.last() {
            let start = self.read(limit, &operation.query).counts_since(limit, &operation.query);
            (self.sum_batches(|time| time >= start), 0)
        } else {
            return;
        };
        decision.subtract_usage(current, previous);
    }
}
