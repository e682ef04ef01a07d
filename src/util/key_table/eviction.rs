//! Removes a table's expired entries, and the least valuable ones when it is too long.

use std::sync::atomic::Ordering::Relaxed;

use super::{Entries, Evictable, KeyTable, PROTECTED, Shard, fit_to_len};
use crate::util::{clock::SECOND, hash::KeyDigest, sync::lock};

/// How many entries an eviction chooses among.
const SAMPLE_SIZE: usize = 5;
/// How many it examines before it evicts a [`PROTECTED`] one.
const WIDE_SAMPLE_SIZE: usize = 128;
/// With the default number of shards, each is swept every 10 s.
const SWEEP_INTERVAL: u64 = SECOND / 32;

impl<V: Evictable> KeyTable<V> {
    /// Evicts one entry of a sample that starts in the shard of `inserted`.
    pub(super) fn evict_other_than(&self, inserted: KeyDigest, context: V::Context) {
        // Claiming the excess first keeps racing insertions from evicting more than they added.
        let claim = |len| (len > self.max_len.load(Relaxed)).then(|| len - 1);
        if self.len.try_update(Relaxed, Relaxed, claim).is_err() {
            return;
        }
        while let Some((priority, digest)) = self.select_victim(inserted, context) {
            if self.evict(digest, priority) {
                return;
            }
        }
        self.len.fetch_add(1, Relaxed);
    }

    fn select_victim(&self, inserted: KeyDigest, context: V::Context) -> Option<(u64, KeyDigest)> {
        let shards = self.shards();
        let (before, after) = shards.split_at(inserted.to_shard_index(shards.len()));
        let (mut victim, mut sample_size) = (None, 0);
        for shard in after.iter().chain(before) {
            let entries = lock(&shard.0);
            let (mask, start) = (entries.num_buckets() - 1, (inserted.to_hash() >> 32) as usize);
            let sample =
                (0..=mask).filter_map(|offset| entries.get_bucket((start + offset) & mask));
            for (digest, value) in sample.filter(|entry| entry.0 != inserted) {
                let candidate = (value.eviction_priority(context), *digest);
                let lowest =
                    *victim.insert(victim.map_or(candidate, |lowest| candidate.min(lowest)));
                sample_size += 1;
                let required_size =
                    if lowest.0 < PROTECTED { SAMPLE_SIZE } else { WIDE_SAMPLE_SIZE };
                if lowest.0 == 0 || sample_size >= required_size {
                    return victim;
                }
            }
        }
        victim
    }

    /// Returns false if the key is gone. It leaves `len` to the caller, and drops the value outside
    /// the lock.
    fn evict(&self, digest: KeyDigest, priority: u64) -> bool {
        let mut entries = self.lock_entry(digest).entries;
        let Ok(entry) = entries.find_entry(digest.to_hash(), |entry| entry.0 == digest) else {
            return false;
        };
        let _value = entry.remove().0;
        // A table with fewer keys than shards would otherwise retain a buffer in every shard.
        if entries.is_empty() {
            *entries = Entries::new();
        }
        drop(entries);
        self.evicted_count.fetch_add((priority > 0).into(), Relaxed);
        self.forgiven_count.fetch_add((priority >= PROTECTED).into(), Relaxed);
        true
    }

    /// Changes the bound, which is at least 1, and keeps the entries with the highest priorities.
    pub(crate) fn set_max_len(&self, max_len: usize, context: V::Context) {
        if self.max_len.swap(max_len, Relaxed) <= max_len {
            return;
        }
        let mut candidates = Vec::new();
        self.for_each(|digest, value| candidates.push((value.eviction_priority(context), digest)));
        let Some(excess @ 1..) = candidates.len().checked_sub(max_len) else { return };
        for &(priority, digest) in &*candidates.select_nth_unstable(excess).0 {
            if self.evict(digest, priority) {
                self.len.fetch_sub(1, Relaxed);
            }
        }
    }

    /// Removes expired entries at intervals of `now`. Requests share this work, so there is no task.
    #[inline]
    pub(crate) fn sweep_if_due(&self, now: u64, context: V::Context) {
        let last = self.last_sweep.load(Relaxed);
        if now.abs_diff(last) >= SWEEP_INTERVAL
            && self.last_sweep.compare_exchange(last, now, Relaxed, Relaxed).is_ok()
        {
            self.sweep_next_shards(context);
        }
    }

    /// Sweeps the next shard, or up to 16 if they are nearly empty.
    #[cold]
    pub(crate) fn sweep_next_shards(&self, context: V::Context) {
        let Some(shards) = self.shards.get() else { return };
        for _ in 0..16 {
            let index = self.sweep_cursor.fetch_add(1, Relaxed) % shards.len();
            if self.sweep_shard(&shards[index], context) > 64 {
                break;
            }
        }
    }

    /// Returns its length before the sweep.
    fn sweep_shard(&self, shard: &Shard<V>, context: V::Context) -> usize {
        let mut entries = lock(&shard.0);
        let len = entries.len();
        self.remove_expired(&mut entries, context);
        if entries.len() * 8 < entries.num_buckets() && entries.len() < len {
            fit_to_len(&mut entries);
        }
        len
    }

    pub(super) fn remove_expired(&self, entries: &mut Entries<V>, context: V::Context) {
        let len = entries.len();
        entries.retain(|entry| !entry.1.is_expired(context));
        if entries.len() < len {
            let subtract = |total: usize| Some(total.saturating_sub(len - entries.len()));
            let _ = self.len.try_update(Relaxed, Relaxed, subtract);
        }
    }
}
