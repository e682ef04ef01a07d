//! The caps in this process, and the wait in their queues.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use tokio::sync::watch;

use super::permit::{Acquiring, Cap, Granted, Permit};
use crate::{
    key::Key,
    util::{
        clock::Clock,
        semaphore::{Arrival, Semaphore, Semaphores, Slot, Waiter},
    },
};

#[derive(Clone, Copy, Default)]
pub(crate) struct CapSettings {
    pub(crate) per_key: Option<u32>,
    pub(crate) total: Option<u32>,
    pub(crate) depth: u32,
    pub(crate) max_wait: u64,
    #[cfg(feature = "redis")]
    pub(crate) on_failure: Option<crate::backend::redis::OnFailure>,
}

/// What the clones of a limiter share.
#[derive(Default)]
pub(crate) struct InFlight {
    pub(crate) own: Semaphores,
    shared: Semaphore,
    /// The queues for the caps on Redis, indexed by [`Cap`]. Whoever holds a queue's one slot is
    /// at its front, and polls Redis.
    #[cfg(feature = "redis")]
    pub(crate) fleet_queues: [Semaphores; 2],
    /// Brings a reloaded policy's settings to the requests that are waiting.
    pub(crate) reloads: watch::Sender<CapSettings>,
}

/// One request for a permit.
#[derive(Clone, Copy)]
pub(crate) struct PermitRequest<'a> {
    /// `None` skips the cap for each key.
    pub(crate) key: Option<&'a Key>,
    /// The key's cap, if its plan has one.
    pub(crate) plan: Option<u32>,
    pub(crate) settings: CapSettings,
}

impl CapSettings {
    pub(super) fn max(&self, cap: Cap, plan: Option<u32>) -> Option<u32> {
        match cap {
            Cap::PerKey => self.per_key.map(|max| plan.unwrap_or(max)),
            Cap::Shared if self.per_key.is_none() => plan.or(self.total),
            Cap::Shared => self.total,
        }
    }
}

impl InFlight {
    /// The semaphore of `key`, or with `None` the shared one.
    pub(crate) fn semaphore(&self, key: Option<&Key>) -> Semaphore {
        key.map_or_else(|| self.shared.share(), |key| self.own.get(key.bytes()))
    }

    pub(crate) fn acquire(
        self: &Arc<Self>,
        permit_request: &PermitRequest<'_>,
        clock: &Clock,
        dry_run: bool,
    ) -> Acquiring {
        let (mut permit, PermitRequest { key, plan, settings }) =
            (Permit::empty(), *permit_request);
        for (cap, key) in
            key.map(|key| (Cap::PerKey, Some(key))).into_iter().chain([(Cap::Shared, None)])
        {
            let Some(max) = settings.max(cap, plan) else { continue };
            match self.semaphore(key).enter(max, settings.depth) {
                Arrival::Admitted(slot) => permit.slots[cap as usize] = Some(slot),
                Arrival::Full => return Acquiring::Now(Err(cap.reason())),
                Arrival::Queued(waiter) if dry_run => {
                    // It stays in the queue, so that later requests see the depth that enforcement
                    // would give.
                    permit.other.push(Box::new(waiter));
                    return Acquiring::Now(Ok(Permit { waited: 1, ..permit }));
                }
                Arrival::Queued(waiter) => {
                    let queued = Queued::new(self, permit_request, clock);
                    return Acquiring::Later(Box::pin(queued.finish(permit, cap, waiter)));
                }
            }
        }
        Acquiring::Now(Ok(permit))
    }
}

/// A request that is waiting. One timeout covers both queues.
pub(crate) struct Queued {
    pub(crate) in_flight: Arc<InFlight>,
    reloads: watch::Receiver<CapSettings>,
    pub(crate) settings: CapSettings,
    plan: Option<u32>,
    pub(crate) clock: Clock,
    start: u64,
}

impl Queued {
    pub(crate) fn new(
        in_flight: &Arc<InFlight>,
        permit_request: &PermitRequest<'_>,
        clock: &Clock,
    ) -> Self {
        Self {
            in_flight: in_flight.clone(),
            reloads: in_flight.reloads.subscribe(),
            settings: permit_request.settings,
            plan: permit_request.plan,
            clock: clock.clone(),
            start: clock.now(),
        }
    }

    async fn finish(mut self, mut permit: Permit, cap: Cap, waiter: Waiter) -> Granted {
        permit.slots[cap as usize] = Some(self.wait(cap, waiter).await.ok_or(cap.reason())?);
        if let (Cap::PerKey, Some(max)) = (cap, self.settings.total) {
            let slot = match self.in_flight.semaphore(None).enter(max, self.settings.depth) {
                Arrival::Admitted(slot) => Some(slot),
                Arrival::Queued(waiter) => self.wait(Cap::Shared, waiter).await,
                Arrival::Full => None,
            };
            permit.slots[Cap::Shared as usize] = Some(slot.ok_or(Cap::Shared.reason())?);
        }
        Ok(Permit { waited: self.waited().max(1), ..permit })
    }

    async fn wait(&mut self, cap: Cap, waiter: Waiter) -> Option<Slot> {
        self.wait_with_size(waiter, |queued| {
            (queued.max(cap).unwrap_or(u32::MAX), queued.settings.depth)
        })
        .await
    }

    /// `None` if it times out, or a reload evicts it from a shorter queue. After a reload, `size`
    /// gives the semaphore's size and depth.
    pub(crate) async fn wait_with_size(
        &mut self,
        mut waiter: Waiter,
        size: impl Fn(&Self) -> (u32, u32),
    ) -> Option<Slot> {
        loop {
            let ended = {
                let mut timeout =
                    self.clock.sleep(self.deadline().saturating_sub(self.clock.now()));
                let mut reloaded = pin!(self.reloads.changed());
                poll_fn(|cx| {
                    if let Poll::Ready(slot) = pin!(&mut waiter).poll(cx) {
                        Poll::Ready(Some(slot))
                    } else if reloaded.as_mut().poll(cx).is_ready() {
                        Poll::Ready(None)
                    } else {
                        timeout.as_mut().poll(cx).map(|()| Some(None))
                    }
                })
                .await
            };
            if let Some(slot) = ended {
                return slot;
            }
            self.settings = *self.reloads.borrow();
            let (max, depth) = size(self);
            waiter.resize(max, depth);
        }
    }

    /// Applies the settings of a reload, if there has been one.
    #[cfg(feature = "redis")]
    pub(crate) fn refresh(&mut self) {
        if self.reloads.has_changed().is_ok_and(|changed| changed) {
            self.settings = *self.reloads.borrow_and_update();
        }
    }

    pub(super) fn max(&self, cap: Cap) -> Option<u32> {
        self.settings.max(cap, self.plan)
    }

    pub(crate) fn deadline(&self) -> u64 {
        self.start + self.settings.max_wait
    }

    pub(crate) fn waited(&self) -> u64 {
        self.clock.now().saturating_sub(self.start)
    }
}
