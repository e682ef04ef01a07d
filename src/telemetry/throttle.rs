use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::util::clock::{Clock, SECOND};

/// Allows one log line every ten seconds.
#[derive(Default)]
pub(crate) struct Throttle {
    clock: Clock,
    next: AtomicU64,
    occurrence_count: AtomicU64,
}

impl Throttle {
    /// Counts an occurrence. If a line is due, returns the number of occurrences since the last.
    pub(crate) fn due(&self) -> Option<u64> {
        self.occurrence_count.fetch_add(1, Relaxed);
        let now = self.clock.now();
        let due =
            now >= self.next.load(Relaxed) && self.next.swap(now + 10 * SECOND, Relaxed) <= now;
        due.then(|| self.occurrence_count.swap(0, Relaxed))
    }
}
