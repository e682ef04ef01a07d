//! Estimates how much of a key's quota this instance admits in the lifetime of one batch.

/// What was admitted in the lifetime that began at `since`, and in the one before.
#[derive(Default)]
pub(super) struct Demand {
    since: u64,
    current: u64,
    previous: u64,
}

impl Demand {
    #[inline]
    pub(super) fn add(&mut self, cost: u32, lifetime: u64, now: u64) {
        if now >= self.since + 2 * lifetime {
            *self = Self { since: now, current: 0, previous: 0 };
        } else if now >= self.since + lifetime {
            *self = Self { since: self.since + lifetime, current: 0, previous: self.current };
        }
        self.current += u64::from(cost);
    }

    pub(super) fn settle(&mut self, charged: u32, actual: u32) {
        self.current = (self.current + u64::from(actual)).saturating_sub(charged.into());
    }

    /// The estimate for the last `lifetime`, just after an [`add`](Self::add).
    pub(super) fn estimate(&self, lifetime: u64, now: u64) -> u64 {
        let overlap = lifetime - now.saturating_sub(self.since).min(lifetime);
        self.current.saturating_add(self.previous.saturating_mul(overlap) / lifetime)
    }
}
