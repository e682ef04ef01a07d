//! A concurrent map from keys to values, with a bounded length. It is split into small shards, so
//! that growing or sweeping one never blocks a request for long.

mod eviction;

use std::sync::{
    Mutex, MutexGuard, OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use hashbrown::HashTable;

use super::{
    hash::{KeyDigest, KeyHasher},
    sync::lock,
};

/// At `max_len` this fills three quarters of 4,096 buckets, which leaves room for uneven shards.
const KEYS_PER_SHARD: usize = 3_072;
/// A smaller table still gets this many, so that `max_len` can be raised while it is in use.
const MIN_SHARDS: usize = 256;
const MAX_SHARDS: usize = 1 << 16;

/// The [`eviction_priority`](Evictable::eviction_priority) from which a value is evicted only if a
/// wide sample holds no other kind.
pub(crate) const PROTECTED: u64 = 1 << 32;

pub(crate) trait Evictable {
    /// What the methods need beside the value, such as the time.
    type Context: Copy;

    /// Whether removing the value changes nothing. It is then dropped under its shard's lock.
    fn is_expired(&self, context: Self::Context) -> bool;

    /// The value with the lowest priority in a sample is evicted. 0 means that nothing is lost.
    fn eviction_priority(&self, context: Self::Context) -> u64;
}

/// The size of an in-memory table, and what its cap has cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Keys held now.
    pub keys: usize,
    /// Keys dropped to stay under the cap while they still had usage.
    pub evicted: u64,
    /// How many of the `evicted` keys were limited or banned.
    pub forgiven: u64,
}

type Entries<V> = HashTable<(KeyDigest, V)>;

#[repr(align(64))]
struct Shard<V>(Mutex<Entries<V>>);

pub(crate) struct KeyTable<V> {
    pub(crate) hasher: KeyHasher,
    /// Allocated at the first access.
    shards: OnceLock<Box<[Shard<V>]>>,
    max_len: AtomicUsize,
    len: AtomicUsize,
    last_sweep: AtomicU64,
    sweep_cursor: AtomicUsize,
    evicted_count: AtomicU64,
    forgiven_count: AtomicU64,
}

/// One key's position in a table. Its shard stays locked until this is dropped.
pub(crate) struct LockedEntry<'a, V> {
    table: &'a KeyTable<V>,
    entries: MutexGuard<'a, Entries<V>>,
    digest: KeyDigest,
}

impl<V: Evictable> KeyTable<V> {
    /// `max_len` is at least 1.
    pub(crate) fn new(max_len: usize) -> Self {
        Self {
            hasher: KeyHasher::default(),
            shards: OnceLock::new(),
            max_len: max_len.into(),
            len: AtomicUsize::new(0),
            last_sweep: AtomicU64::new(0),
            sweep_cursor: AtomicUsize::new(0),
            evicted_count: AtomicU64::new(0),
            forgiven_count: AtomicU64::new(0),
        }
    }

    #[inline]
    fn shards(&self) -> &[Shard<V>] {
        self.shards.get_or_init(|| {
            // Doubling the count keeps each shard three quarters full at `max_len`.
            let full_count = self.max_len.load(Relaxed).div_ceil(KEYS_PER_SHARD).min(MAX_SHARDS);
            let count = full_count * MIN_SHARDS.div_ceil(full_count).next_power_of_two();
            (0..count).map(|_| Shard(Mutex::default())).collect()
        })
    }

    #[inline]
    pub(crate) fn lock_entry(&self, digest: KeyDigest) -> LockedEntry<'_, V> {
        let shards = self.shards();
        let entries = lock(&shards[digest.to_shard_index(shards.len())].0);
        LockedEntry { table: self, entries, digest }
    }

    /// Calls `update` with the key's value, which `create` makes if there is none.
    pub(crate) fn upsert<T>(
        &self,
        digest: KeyDigest,
        context: V::Context,
        create: impl FnOnce() -> V,
        update: impl FnOnce(&mut V) -> T,
    ) -> T {
        let mut entry = self.lock_entry(digest);
        if let Some(value) = entry.get_mut() {
            return update(value);
        }
        let mut value = create();
        let result = update(&mut value);
        entry.insert(value, context);
        result
    }

    /// Calls `visit` with every entry, under its shard's lock.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(KeyDigest, &mut V)) {
        for shard in self.shards.get().into_iter().flatten() {
            lock(&shard.0).iter_mut().for_each(|(digest, value)| visit(*digest, value));
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            keys: self.len.load(Relaxed).min(self.max_len.load(Relaxed)),
            evicted: self.evicted_count.load(Relaxed),
            forgiven: self.forgiven_count.load(Relaxed),
        }
    }
}

impl<V: Evictable> LockedEntry<'_, V> {
    #[inline]
    pub(crate) fn get_mut(&mut self) -> Option<&mut V> {
        let found = self.entries.find_mut(self.digest.to_hash(), |entry| entry.0 == self.digest);
        found.map(|entry| &mut entry.1)
    }

    /// Adds a key that is absent, and evicts another if the table is then too long.
    pub(crate) fn insert(self, value: V, context: V::Context) {
        let Self { table, mut entries, digest } = self;
        if entries.len() == entries.capacity() {
            table.remove_expired(&mut entries, context);
            fit_to_len(&mut entries);
        }
        entries.insert_unique(digest.to_hash(), (digest, value), |entry| entry.0.to_hash());
        let is_over = table.len.fetch_add(1, Relaxed) >= table.max_len.load(Relaxed);
        drop(entries);
        if is_over {
            table.evict_other_than(digest, context);
        }
    }
}

/// Reallocates a shard for its length. Left alone it would double once removals had used up its
/// empty buckets, though it held no more keys than before.
fn fit_to_len<V>(entries: &mut Entries<V>) {
    let fitted = HashTable::with_capacity(entries.len() + entries.len() / 16 + 1);
    for entry in std::mem::replace(entries, fitted) {
        entries.insert_unique(entry.0.to_hash(), entry, |entry| entry.0.to_hash());
    }
}
