//! A semaphore for each key. A key with no holders or waiters takes no memory.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, OnceLock},
    task::{Context, Poll, ready},
};

use hashbrown::HashTable;

use super::queue::{SlotCount, Ticket};
use crate::util::{
    hash::{KeyDigest, KeyHasher},
    sync::lock,
};

const SHARDS: usize = 16;

#[derive(Default)]
pub(crate) struct Semaphores {
    hasher: KeyHasher,
    shards: OnceLock<[Arc<Shard>; SHARDS]>,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<HashTable<Entry>>);

struct Entry {
    digest: KeyDigest,
    /// How many `Semaphore`s point at it. The entry is removed when the last is dropped.
    handle_count: usize,
    shared: Arc<SemaphoreState>,
}

#[derive(Default)]
struct SemaphoreState {
    slots: SlotCount,
    /// Its shard and its digest. `None` if it belongs to no key.
    location: Option<(Arc<Shard>, KeyDigest)>,
}

/// A handle to one key's slots or, by `default`, to slots that belong to no key.
#[derive(Default)]
pub(crate) struct Semaphore(Arc<SemaphoreState>);

pub(crate) enum Arrival {
    Admitted(Slot),
    Queued(Waiter),
    Full,
}

impl Arrival {
    /// The slot, after any wait. `None` if the queue was full, or a resize evicted the waiter.
    pub(crate) async fn slot(self) -> Option<Slot> {
        match self {
            Self::Admitted(slot) => Some(slot),
            Self::Queued(waiter) => waiter.await,
            Self::Full => None,
        }
    }
}

impl Semaphores {
    pub(crate) fn get(&self, key: &[u8]) -> Semaphore {
        let digest = self.hasher.digest(key);
        let shard = &self.shards.get_or_init(Default::default)[digest.to_shard_index(SHARDS)];
        let mut table = lock(&shard.0);
        let entry = table
            .entry(digest.to_hash(), |entry| entry.digest == digest, |entry| entry.digest.to_hash())
            .or_insert_with(|| {
                let location = Some((shard.clone(), digest));
                let shared = Arc::new(SemaphoreState { slots: SlotCount::default(), location });
                Entry { digest, handle_count: 0, shared }
            });
        let entry = entry.into_mut();
        entry.handle_count += 1;
        Semaphore(entry.shared.clone())
    }

    /// Whether anyone holds or waits for a slot of `key`.
    #[inline]
    pub(crate) fn is_in_use(&self, key: &[u8]) -> bool {
        self.shards.get().is_some_and(|shards| self.contains_key(shards, key))
    }

    #[inline(never)]
    fn contains_key(&self, shards: &[Arc<Shard>; SHARDS], key: &[u8]) -> bool {
        let digest = self.hasher.digest(key);
        lock(&shards[digest.to_shard_index(SHARDS)].0)
            .find(digest.to_hash(), |entry| entry.digest == digest)
            .is_some()
    }

    /// How many keys are in use.
    pub(crate) fn len(&self) -> usize {
        self.shards.get().into_iter().flatten().map(|shard| lock(&shard.0).len()).sum()
    }
}

impl Semaphore {
    /// Another handle to slots that belong to no key.
    pub(crate) fn share(&self) -> Self {
        debug_assert!(self.0.location.is_none());
        Self(self.0.clone())
    }

    /// Takes one of `max` slots, or else joins a queue of up to `depth` waiters.
    pub(crate) fn enter(self, max: u32, depth: u32) -> Arrival {
        let slots = &self.0.slots;
        if slots.try_take(max) {
            return Arrival::Admitted(Slot(self));
        }
        if max == 0 || depth == 0 {
            return Arrival::Full;
        }
        match slots.join(max, depth) {
            Some(ticket) => Arrival::Queued(Waiter { semaphore: Some(self), ticket }),
            None => Arrival::Full,
        }
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        let Some((shard, digest)) = &self.0.location else { return };
        let mut table = lock(&shard.0);
        let Ok(mut entry) = table.find_entry(digest.to_hash(), |entry| entry.digest == *digest)
        else {
            return;
        };
        entry.get_mut().handle_count -= 1;
        if entry.get().handle_count == 0 {
            entry.remove();
            if table.num_buckets() > 16 * (table.len() + 1) {
                table.shrink_to_fit(|entry| entry.digest.to_hash());
            }
        }
    }
}

/// One of a semaphore's slots, released when dropped.
pub(crate) struct Slot(Semaphore);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.0.slots.release();
    }
}

/// A queue entry, removed when dropped. It resolves to `None` if a [`resize`](Self::resize) has
/// evicted it.
pub(crate) struct Waiter {
    /// `None` once it has resolved.
    semaphore: Option<Semaphore>,
    ticket: Ticket,
}

impl Waiter {
    /// Sets this waiter's `max`, and its queue's `depth`.
    pub(crate) fn resize(&self, max: u32, depth: u32) {
        if let Some(semaphore) = &self.semaphore {
            semaphore.0.slots.resize(&self.ticket, max, depth);
        }
    }
}

impl Future for Waiter {
    type Output = Option<Slot>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Slot>> {
        let granted = ready!(Pin::new(&mut self.ticket.granted).poll(cx)).is_ok();
        Poll::Ready(self.semaphore.take().filter(|_| granted).map(Slot))
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(semaphore) = &self.semaphore {
            semaphore.0.slots.leave(&mut self.ticket);
        }
    }
}
