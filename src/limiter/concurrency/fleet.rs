//! The caps on Redis, and their fallback when Redis fails.

use std::sync::Arc;

use super::{
    local::Queued,
    permit::{Acquiring, Cap, Granted, Permit},
};
use crate::{
    backend::redis::{Leased, Leases},
    key::Key,
    model::Reason,
    util::{clock::SECOND, semaphore::Arrival},
};

/// How often the front of a queue polls Redis, which does not signal a released permit.
const POLL_INTERVAL: u64 = SECOND / 50;

/// One request that is acquiring its leases.
pub(super) struct LeaseRequest {
    leases: Arc<Leases>,
    queued: Queued,
    permit: Permit,
}

impl LeaseRequest {
    pub(super) fn start(leases: &Arc<Leases>, queued: Queued, key: Option<&Key>) -> Acquiring {
        let lease_request = Self { leases: leases.clone(), queued, permit: Permit::empty() };
        Acquiring::Later(Box::pin(lease_request.finish(key.cloned())))
    }

    async fn finish(mut self, key: Option<Key>) -> Granted {
        if let Some(key) = &key {
            self.take_or_queue(Cap::PerKey, Some(key)).await?;
        }
        self.take_or_queue(Cap::Shared, None).await?;
        Ok(self.permit)
    }

    async fn take_or_queue(&mut self, cap: Cap, key: Option<&Key>) -> Result<(), Reason> {
        let (local, clock) = (self.queued.in_flight.clone(), self.queued.clock.clone());
        let (queue, name) = (&local.fleet_queues[cap as usize], key.map_or(&[][..], Key::bytes));
        if !queue.is_in_use(name) && self.take(cap, key).await? {
            return Ok(());
        }
        let behind_front = self.queued.settings.depth.checked_sub(1).ok_or(cap.reason())?;
        let front = match queue.get(name).enter(1, behind_front) {
            Arrival::Queued(waiter) => {
                let size = |queued: &Queued| (1, queued.settings.depth.saturating_sub(1));
                self.queued.wait_with_size(waiter, size).await
            }
            arrival => arrival.slot().await,
        };
        let _front = front.ok_or(cap.reason())?;
        let mut retry_delay = 0;
        loop {
            let deadline = self.queued.deadline();
            let attempt = async {
                clock.sleep(std::mem::replace(&mut retry_delay, POLL_INTERVAL)).await;
                self.queued.refresh();
                self.take(cap, key).await
            };
            if clock.timeout_at(deadline, attempt).await.unwrap_or(Err(cap.reason()))? {
                self.permit.waited = self.queued.waited().max(1);
                return Ok(());
            }
        }
    }

    /// Returns false if the cap is full for now.
    async fn take(&mut self, cap: Cap, key: Option<&Key>) -> Result<bool, Reason> {
        let max = match self.queued.max(cap) {
            None => return Ok(true),
            Some(0) => return Err(cap.reason()),
            Some(max) => max,
        };
        match self.leases.take(key.map(Key::bytes), max, self.queued.settings.on_failure).await {
            Leased::Granted(lease) => self.permit.other.push(Box::new(lease)),
            Leased::Full => return Ok(false),
            Leased::Allowed => {}
            Leased::Unavailable => return Err(Reason::StoreUnavailable),
            Leased::CountLocally(max) => match self.queued.in_flight.semaphore(key).enter(max, 0) {
                Arrival::Admitted(slot) => self.permit.slots[cap as usize] = Some(slot),
                _ => return Ok(false),
            },
        }
        Ok(true)
    }
}
