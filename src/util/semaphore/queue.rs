//! The count of slots taken, and the queue of waiters.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use tokio::sync::oneshot;

use crate::util::sync::lock;

/// `SlotCount::state` has the slots taken in its low half and the waiters in its high half, so that
/// taking and releasing need no lock while nobody waits.
const WAITER: u64 = 1 << 32;

#[derive(Default)]
pub(super) struct SlotCount {
    state: AtomicU64,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    /// Each waiter's `max` and its grant channel, by ticket number.
    waiting: BTreeMap<u64, (u32, oneshot::Sender<()>)>,
}

/// A queue entry. `granted` receives a value with the slot, and closes if the entry is evicted.
pub(super) struct Ticket {
    number: u64,
    pub(super) granted: oneshot::Receiver<()>,
}

impl SlotCount {
    /// Takes one of `max` slots, unless all are taken or anyone waits.
    pub(super) fn try_take(&self, max: u32) -> bool {
        let take = |state| (state < u64::from(max)).then(|| state + 1);
        self.state.try_update(SeqCst, SeqCst, take).is_ok()
    }

    pub(super) fn release(&self) {
        if self.state.fetch_sub(1, SeqCst) >= WAITER {
            self.grant(&mut lock(&self.queue));
        }
    }

    /// `None` if `depth` others are already waiting.
    pub(super) fn join(&self, max: u32, depth: u32) -> Option<Ticket> {
        let (grant, granted) = oneshot::channel();
        let mut queue = lock(&self.queue);
        queue.issued += 1;
        let number = queue.issued;
        queue.waiting.insert(number, (max, grant));
        self.state.fetch_add(WAITER, SeqCst);
        self.grant(&mut queue);
        if queue.waiting.len() > depth as usize {
            queue.waiting.remove(&number);
            self.state.fetch_sub(WAITER, SeqCst);
            return None;
        }
        Some(Ticket { number, granted })
    }

    /// Removes `ticket` from the queue, or releases its slot if one has just been granted.
    pub(super) fn leave(&self, ticket: &mut Ticket) {
        let mut queue = lock(&self.queue);
        if queue.waiting.remove(&ticket.number).is_some() {
            self.state.fetch_sub(WAITER, SeqCst);
            // The next waiter may have a larger `max`.
            self.grant(&mut queue);
        } else if ticket.granted.try_recv().is_ok() {
            drop(queue);
            self.release();
        }
    }

    /// Sets one waiter's `max`, and the queue's `depth`. The newest waiters beyond it are evicted.
    pub(super) fn resize(&self, ticket: &Ticket, max: u32, depth: u32) {
        let mut queue = lock(&self.queue);
        queue.waiting.entry(ticket.number).and_modify(|waiter| waiter.0 = max);
        self.grant(&mut queue);
        while queue.waiting.len() > depth as usize {
            queue.waiting.pop_last();
            self.state.fetch_sub(WAITER, SeqCst);
        }
    }

    /// Hands the free slots to the front of the queue.
    fn grant(&self, queue: &mut Queue) {
        let take = |max| move |state| (state % WAITER < u64::from(max)).then(|| state + 1 - WAITER);
        while let Some(first) = queue.waiting.first_entry()
            && self.state.try_update(SeqCst, SeqCst, take(first.get().0)).is_ok()
        {
            // A ticket leaves the queue before its receiver is dropped, so this send succeeds.
            let _ = first.remove().1.send(());
        }
    }
}
