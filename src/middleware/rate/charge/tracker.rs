//! The open charges of one pool that need a timer, or must be settled at a shutdown.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use super::open::OpenCharge;
use crate::{
    backend::Backend,
    util::{
        clock::{Clock, SECOND},
        sync::lock,
    },
};

pub(crate) struct ChargeTracker {
    /// By address.
    charges: Mutex<HashMap<usize, Weak<OpenCharge>>>,
    /// Whether the task that ticks them is running. It ends once none is left.
    has_timer: AtomicBool,
    /// The backend holds this weakly.
    flush_hook: Arc<dyn Fn() + Send + Sync>,
    this: Weak<Self>,
}

/// Held by the timer's task. It also clears `has_timer` if the runtime ends or a callback panics.
struct TimerGuard(Option<Arc<ChargeTracker>>);

impl ChargeTracker {
    pub(crate) fn new(backend: &(impl Backend + ?Sized)) -> Arc<Self> {
        let tracker = Arc::new_cyclic(|this: &Weak<Self>| {
            let tracker = this.clone();
            let flush_hook = Arc::new(move || {
                let charges = tracker.upgrade().map(|tracker| tracker.list_charges());
                charges.iter().flatten().for_each(|charge| charge.flush());
            });
            Self {
                charges: Mutex::default(),
                has_timer: false.into(),
                flush_hook,
                this: this.clone(),
            }
        });
        backend.on_flush(Arc::downgrade(&tracker.flush_hook));
        tracker
    }

    pub(super) fn insert(&self, charge: Weak<OpenCharge>, clock: &Clock) {
        lock(&self.charges).insert(charge.as_ptr().addr(), charge);
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.has_timer.swap(true, SeqCst)
        {
            let (mut guard, clock) = (TimerGuard(self.this.upgrade()), clock.clone());
            let mut sleep = clock.sleep(SECOND);
            runtime.spawn(async move {
                while let Some(tracker) = &guard.0 {
                    sleep.await;
                    sleep = clock.sleep(SECOND);
                    tracker.list_charges().iter().for_each(|charge| charge.tick(clock.now()));
                    if tracker.stop_timer_if_empty() {
                        guard.0 = None;
                    }
                }
            });
        }
    }

    pub(super) fn remove(&self, charge: &Weak<OpenCharge>) {
        lock(&self.charges).remove(&charge.as_ptr().addr());
    }

    pub(super) fn has_timer(&self) -> bool {
        self.has_timer.load(SeqCst)
    }

    /// In the order of admission, since the order of settlements decides which of them make debt.
    fn list_charges(&self) -> Vec<Arc<OpenCharge>> {
        let mut charges = Vec::from_iter(lock(&self.charges).values().filter_map(Weak::upgrade));
        charges.sort_unstable_by_key(|charge| charge.record.reservation_id);
        charges
    }

    fn stop_timer_if_empty(&self) -> bool {
        let mut charges = lock(&self.charges);
        if charges.is_empty() {
            charges.shrink_to_fit();
            self.has_timer.store(false, SeqCst);
        }
        charges.is_empty()
    }
}

impl Drop for TimerGuard {
    fn drop(&mut self) {
        if let Some(tracker) = &self.0 {
            tracker.has_timer.store(false, SeqCst);
        }
    }
}
