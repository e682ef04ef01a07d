//! The keys that a limit has recently rejected. Among several limits, such a key is checked first,
//! so that its flood charges the others nothing.
//!
//! It only affects the order, so it may be lossy: a key overwrites the previous one in its cell.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::util::{
    clock::{Clock, SECOND},
    hash::KeyHasher,
};

const CELLS: usize = 4_096;
/// A cell's low 34 bits hold its expiry in seconds, and its high 30 the key's hash.
const EXPIRY: u64 = (1 << 34) - 1;

#[derive(Default)]
pub(super) struct RecentRejections {
    hasher: KeyHasher,
    cells: OnceLock<Box<[AtomicU64]>>,
}

impl RecentRejections {
    /// Records `key` for one to two seconds longer than `wait`, so that a flooding key is still
    /// recorded when its allowance is replenished.
    pub(super) fn insert(&self, key: &[u8], wait: u64, clock: &Clock) {
        let cells = self.cells.get_or_init(|| (0..CELLS).map(|_| AtomicU64::new(0)).collect());
        let (hash, expiry) = (self.hash(key), (clock.now() + wait) / SECOND + 2);
        cells[hash as usize % CELLS].store(hash & !EXPIRY | expiry.min(EXPIRY), Relaxed);
    }

    pub(super) fn contains(&self, key: &[u8], clock: impl FnOnce() -> Clock) -> bool {
        let Some(cells) = self.cells.get() else { return false };
        let hash = self.hash(key);
        let cell = cells[hash as usize % CELLS].load(Relaxed);
        cell & !EXPIRY == hash & !EXPIRY && clock().now() / SECOND < cell & EXPIRY
    }

    fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.digest(key).to_hash()
    }
}
