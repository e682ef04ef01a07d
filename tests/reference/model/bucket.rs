//! The level of a token or leaky bucket, replayed from the list of charges.
//!
//! One unit of cost weighs `period`, and the level drains by `count` in each microsecond.

use super::{
    Account, Algorithm, Bound, Limit, View,
    calendar::PeriodEnd,
    charge::{Change, Charge},
};

impl Account {
    /// The rate at which `limit` drains. After a change of count, it may be any count so far.
    pub(super) fn find_drain_rate(&self, index: usize, limit: Limit, bound: Bound) -> u64 {
        match bound {
            Bound::Lower => self.histories[index].max_count.max(limit.count),
            Bound::Upper => self.histories[index].min_count.min(limit.count),
        }
    }

    /// The level at `time` of `limit`, which is at `index` in its plan.
    pub(super) fn replay_bucket(
        &self,
        index: usize,
        limit: Limit,
        time: u64,
        view: View,
        bound: Bound,
    ) -> u128 {
        let is_leaky_upper = self.algorithm == Algorithm::LeakyBucket && bound == Bound::Upper;
        let (mut events, mut excluded) = (Vec::new(), 0);
        for charge in &self.charges {
            // A charge outside the view is subtracted for the lower bound, and left out of the
            // replay for the upper one. A leaky bucket may have kept a refunded slot.
            let has_refund = charge.changes.iter().any(|change| change.delta < 0);
            if charge.find_share(view, bound) == 0 {
                match bound {
                    Bound::Lower => excluded += charge.amount,
                    Bound::Upper if is_leaky_upper && has_refund => {}
                    Bound::Upper => continue,
                }
            }
            for change in charge.changes.iter().filter(|change| change.applies_to(bound)) {
                if change.delta > 0 || !is_leaky_upper || self.is_last_slot(charge, change) {
                    events.push((change.select_moment(bound, self.now), change.delta));
                }
            }
        }
        events.sort_unstable();
        events.push(((time, 0), -(excluded as i64)));
        let rate = i128::from(self.find_drain_rate(index, limit, bound));
        let (mut level, mut last_time) = (0_i128, 0);
        for ((event_time, _), delta) in events {
            level = (level - i128::from(event_time - last_time) * rate).max(0);
            level = (level + i128::from(delta) * i128::from(limit.period)).max(0);
            last_time = event_time;
        }
        level.unsigned_abs()
    }

    /// Whether `refund` is for the last slot of the queue, before any of that slot has passed.
    fn is_last_slot(&self, charge: &Charge, refund: &Change) -> bool {
        let admission = charge.changes[0].earliest;
        let is_between = |other: &Change| {
            other.earliest < refund.earliest && other.latest.is_none_or(|it| it > admission)
        };
        // A delay that crosses the end of a calendar period keeps its slot.
        let crosses_period = matches!(charge.changes[0].period_end, PeriodEnd::Known { earliest: end @ 1.., .. } if end <= admission.0 + super::MAX_DELAY);
        refund.earliest.0 <= charge.release_time
            && !crosses_period
            && !self.charges.iter().flat_map(|charge| &charge.changes).any(is_between)
    }
}
