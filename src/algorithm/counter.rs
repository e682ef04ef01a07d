//! The sliding counter, and the fixed window, which is the same with no previous window.

use super::{
    choice::{AlgorithmConfig, Kind},
    limit_state::{
        Adjustment, LimitState, MAX_USED, Query, Snapshot, allowance, product, remaining_of,
    },
};
use crate::model::{Allowance, Limit};

pub(crate) struct Counter {
    limit: Limit,
    counts: CounterSnapshot,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CounterSnapshot {
    /// A time in the current window.
    pub(crate) time: u64,
    pub(crate) previous: u64,
    pub(crate) current: u64,
}

impl LimitState for Counter {
    type Snapshot = CounterSnapshot;

    fn new(limit: Limit) -> Self {
        Self { limit, counts: CounterSnapshot { time: 0, previous: 0, current: 0 } }
    }

    fn limit(&self) -> Limit {
        self.limit
    }

    #[inline]
    fn read(&self, limit: Limit, query: &Query) -> CounterSnapshot {
        let stored = self.counts;
        let time = stored.time.max(query.now);
        match time / limit.period - stored.time / limit.period {
            0 => CounterSnapshot { time, ..stored },
            1 if query.config.kind == Kind::SlidingCounter => {
                CounterSnapshot { time, previous: stored.current, current: 0 }
            }
            _ => CounterSnapshot { time, previous: 0, current: 0 },
        }
    }

    #[inline]
    fn charge(&mut self, limit: Limit, query: &Query, before: CounterSnapshot) -> CounterSnapshot {
        let counts = CounterSnapshot { current: before.current + u64::from(query.cost), ..before };
        *self = Self { limit, counts };
        counts
    }

    fn settle(
        &mut self,
        limit: Limit,
        query: &Query,
        Adjustment { time, charged, actual }: Adjustment,
    ) {
        let mut counts = self.read(limit, query);
        let count = match (counts.time / limit.period).checked_sub(time / limit.period) {
            Some(0) => &mut counts.current,
            Some(1) if query.config.kind == Kind::SlidingCounter => &mut counts.previous,
            _ => return,
        };
        *count = (*count + actual).saturating_sub(charged).min(MAX_USED);
        *self = Self { limit, counts };
    }

    fn expires(&self, config: AlgorithmConfig) -> u64 {
        let CounterSnapshot { time, previous, current } = self.counts;
        let end = time + self.counts.time_left(self.limit);
        match (previous, current) {
            (0, 0) => 0,
            (_, 1..) if config.kind == Kind::SlidingCounter => end + self.limit.period,
            _ => end,
        }
    }
}

impl CounterSnapshot {
    /// The time until the window ends.
    fn time_left(&self, limit: Limit) -> u64 {
        limit.period - self.time % limit.period
    }

    /// The time from now until usage is at most `max_used`. The current usage must be above it.
    fn time_until(&self, max_used: u64, limit: Limit, query: &Query) -> u64 {
        let window_end = self.time.saturating_sub(query.now) + self.time_left(limit);
        // The longest time left in a window at which the previous window's `count` weighs at most
        // `room`.
        let max_time_left = |count: u64, room: u64| {
            let max_time_left = (product(room + 1, limit.period) - 1).checked_div(count.into());
            max_time_left.unwrap_or(u128::MAX).min(limit.period.into()) as u64
        };
        match max_used.checked_sub(self.current) {
            Some(room) => window_end.saturating_sub(max_time_left(self.previous, room)),
            None if query.config.kind == Kind::FixedWindow => window_end,
            None => window_end + limit.period - max_time_left(self.current, max_used),
        }
    }
}

impl Snapshot for CounterSnapshot {
    #[inline]
    fn fits(&self, limit: Limit, query: &Query) -> bool {
        self.used(limit) + u64::from(query.cost) <= limit.count.into()
    }

    #[inline]
    fn allowance(&self, limit: Limit, query: &Query) -> Allowance {
        let used = self.used(limit);
        let (next, reset) = match used {
            0 => (0, 0),
            _ => (self.time_until(used - 1, limit, query), self.time_until(0, limit, query)),
        };
        allowance(limit, remaining_of(limit.count, used), next, reset)
    }

    fn wait(&self, limit: Limit, query: &Query) -> u64 {
        self.time_until(limit.count.saturating_sub(query.cost).into(), limit, query)
    }

    #[inline]
    fn charge_time(&self, _: &Query) -> u64 {
        self.time
    }

    /// `current + floor(previous * left / period)`.
    #[inline]
    fn used(&self, limit: Limit) -> u64 {
        match self.previous {
            0 => self.current,
            previous => {
                self.current
                    + (product(previous, self.time_left(limit)) / u128::from(limit.period)) as u64
            }
        }
    }

    fn counts_since(&self, limit: Limit, query: &Query) -> u64 {
        let window_count = if query.config.kind == Kind::SlidingCounter { 2 } else { 1 };
        (self.time + self.time_left(limit)).saturating_sub(window_count * limit.period)
    }

    fn room_at(&self, limit: Limit, _: &Query) -> u64 {
        self.time + self.time_left(limit)
    }

    fn repaid(self, limit: Limit, query: &Query, rest: u32, time: u64) -> Self {
        let snapshot = Counter { limit, counts: self }.read(limit, &Query { now: time, ..*query });
        Self { current: snapshot.current + u64::from(rest), ..snapshot }
    }
}
