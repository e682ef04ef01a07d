//! The sliding window, and the sliding log, which is the same with unlimited slots.

mod entries;

use super::{
    choice::AlgorithmConfig,
    limit_state::{Adjustment, LimitState, MAX_USED, Query, Snapshot, allowance, remaining_of},
};
use crate::model::{Allowance, Limit};
pub(crate) use entries::Log;

#[derive(Clone, Copy, Default)]
pub(crate) struct LogSnapshot {
    pub(crate) used: u64,
    /// The times of the first and last live entries, or 0 if there are none.
    pub(crate) oldest: u64,
    pub(crate) newest: u64,
    /// The time of the entry whose expiry makes room for the cost, if it does not fit.
    pub(crate) blocker: u64,
    /// The index of the first live entry, which only `Log` itself uses.
    pub(crate) start: usize,
}

/// Whether charges at these two times share an entry.
#[inline]
fn shares_entry(earlier: u64, later: u64, limit: Limit, slots: u32) -> bool {
    let gap = later - earlier;
    // The product rules out most gaps without a division.
    gap == 0
        || limit.count > slots
            && gap.saturating_mul(slots.into()) < limit.period + u64::from(slots)
            && gap <= later % limit.period.div_ceil(slots.into())
}

impl Log {
    /// The snapshot of the entries after `expired_until`, of which the first is not.
    fn read_live(&self, expired_until: u64) -> LogSnapshot {
        if self.newest <= expired_until {
            return LogSnapshot { used: 0, oldest: 0, newest: 0, blocker: 0, start: self.len() };
        }
        let start = self.search(1, |entry| entry.time <= expired_until);
        let (used, oldest) = (self.used - self.sum_before(start), self.get(start).time);
        LogSnapshot { used, oldest, newest: self.newest, blocker: 0, start }
    }

    /// The time of the live entry whose expiry frees `excess`.
    fn find_blocker(&self, start: usize, live_used: u64, excess: u64) -> u64 {
        let expired = self.used - live_used;
        self.get(self.search(start, |entry| entry.sum - expired < excess)).time
    }

    /// Returns the entry's time, which is never before that of the one ahead of it.
    #[inline]
    fn append(&mut self, time: u64, amount: u64, limit: Limit, slots: u32) -> u64 {
        let time = time.max(self.newest);
        self.push(time, amount, shares_entry(self.newest, time, limit, slots));
        time
    }

    /// Takes `amount` out of the entry at `index`. If that holds less, the rest was added by a
    /// settlement and is in later entries, or was debt that another charge's refund has paid, and
    /// so is in earlier ones.
    fn refund(&mut self, index: usize, mut amount: u64) {
        while amount > 0
            && let Some(last) = self.len().checked_sub(1)
        {
            let index = index.min(last);
            let taken = amount.min(self.get(index).sum - self.sum_before(index));
            self.adjust(index, -taken.cast_signed());
            amount -= taken;
        }
    }
}

impl LimitState for Log {
    type Snapshot = LogSnapshot;

    #[inline]
    fn new(limit: Limit) -> Self {
        Self::empty(limit)
    }

    #[inline]
    fn limit(&self) -> Limit {
        Limit { period: self.period, count: self.count, burst: self.count }
    }

    #[inline(always)]
    fn read(&self, limit: Limit, query: &Query) -> LogSnapshot {
        let Self { used, oldest, newest, .. } = *self;
        let mut snapshot = LogSnapshot { used, oldest, newest, blocker: 0, start: 0 };
        if oldest + limit.period <= query.now {
            snapshot = self.read_live(query.now - limit.period);
        }
        let excess = (snapshot.used + u64::from(query.cost)).saturating_sub(limit.count.into());
        if excess > 0 && snapshot.used > 0 {
            snapshot.blocker = self.find_blocker(snapshot.start, snapshot.used, excess);
        }
        snapshot
    }

    #[inline(always)]
    fn charge(&mut self, limit: Limit, query: &Query, before: LogSnapshot) -> LogSnapshot {
        self.count = limit.count;
        if before.start > 0 {
            self.drop_front(before.start);
        }
        let newest = self.append(query.now, query.cost.into(), limit, query.config.slots);
        LogSnapshot { used: self.used, oldest: self.oldest, newest, blocker: 0, start: 0 }
    }

    fn settle(&mut self, limit: Limit, query: &Query, adjustment: Adjustment) {
        let (Adjustment { time, charged, actual }, slots) = (adjustment, query.config.slots);
        if time + limit.period <= query.now {
            return;
        }
        self.count = limit.count;
        self.drop_front(self.read(limit, query).start);
        // The charge is in the first entry that is not older than it. That holds whatever counts
        // have merged entries since.
        let index = self.search(0, |entry| entry.time < time);
        if actual < charged {
            return self.refund(index, charged - actual);
        }
        let increase = (actual - charged).min(MAX_USED.saturating_sub(self.used));
        if increase > 0 && index == self.len() {
            self.append(time, increase, limit, slots);
        } else if increase > 0 {
            if !shares_entry(time, self.get(index).time, limit, slots) {
                self.insert(index, time);
            }
            self.adjust(index, increase.cast_signed());
        }
    }

    #[inline]
    fn expires(&self, _: AlgorithmConfig) -> u64 {
        if self.used == 0 { 0 } else { self.newest + self.period }
    }
}

impl Snapshot for LogSnapshot {
    #[inline]
    fn fits(&self, limit: Limit, query: &Query) -> bool {
        self.used + u64::from(query.cost) <= limit.count.into()
    }

    #[inline]
    fn allowance(&self, limit: Limit, query: &Query) -> Allowance {
        let until_expiry = |time: u64| match self.used {
            0 => 0,
            _ => (time + limit.period).saturating_sub(query.now),
        };
        let (next, reset) = (until_expiry(self.oldest), until_expiry(self.newest));
        allowance(limit, remaining_of(limit.count, self.used), next, reset)
    }

    fn wait(&self, limit: Limit, query: &Query) -> u64 {
        (self.blocker + limit.period).saturating_sub(query.now)
    }

    #[inline]
    fn charge_time(&self, query: &Query) -> u64 {
        self.newest.max(query.now)
    }

    fn used(&self, _: Limit) -> u64 {
        self.used
    }

    fn counts_since(&self, limit: Limit, query: &Query) -> u64 {
        let slots = query.config.slots;
        let slot_width = if limit.count > slots { limit.period.div_ceil(slots.into()) } else { 0 };
        (query.now + 1).saturating_sub(limit.period + slot_width)
    }

    fn room_at(&self, limit: Limit, _: &Query) -> u64 {
        self.blocker + limit.period
    }

    fn repaid(self, limit: Limit, query: &Query, rest: u32, time: u64) -> Self {
        let fits_beside = u64::from(rest) + u64::from(query.cost) <= limit.count.into();
        let blocker = if fits_beside { self.blocker } else { time };
        Self { used: self.used + u64::from(rest), newest: time.max(self.newest), blocker, ..self }
    }
}
