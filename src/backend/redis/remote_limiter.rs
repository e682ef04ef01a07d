//! Connects one limiter's [`Client`] to a store's transport and to the real clock.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{
    client::{BatchCall, Client, Command},
    name::Names,
    prefetch::BatchRequest,
    store::RedisStore,
    transport::{Exchange, JobOutcome, MaintenanceTask, Reply, Work},
};
use crate::{
    model::Op,
    util::{clock::Clock, hash::KeyDigest, sync::lock},
};

pub(super) struct RemoteLimiter {
    pub(super) client: Client,
    pub(super) store: RedisStore,
    pub(super) name: Arc<str>,
    pub(super) clock: Clock,
    names: Names,
    /// Requests since the last report that did not wait for Redis, and those that did.
    decision_counts: [AtomicU64; 2],
}

impl RemoteLimiter {
    pub(super) fn new(store: &RedisStore, name: &str, client: Client) -> Arc<Self> {
        let limiter = Arc::new(Self {
            names: store.0.names.within(name, client.config.kind.name()),
            client,
            store: store.clone(),
            name: name.into(),
            clock: Clock::default(),
            decision_counts: Default::default(),
        });
        let task: Weak<Self> = Arc::downgrade(&limiter);
        lock(&store.0.transport.maintenance_tasks).push(task);
        limiter
    }

    /// `None` if it cannot be sent, and the failure mode applies.
    pub(super) fn send(&self, key: &[u8], command: Command) -> Option<Reply> {
        self.store.send_request(&self.names.stem, self.names.of(key), command.into())
    }

    /// Sends a settlement that nobody waits for, after the charge that it `follows`, if any.
    pub(super) fn enqueue(&self, key: &[u8], command: Command, follows: Option<Arc<Exchange>>) {
        self.store.enqueue_settlement(
            &self.names.stem,
            self.names.of(key),
            command.into(),
            follows,
        );
    }

    #[cold]
    pub(super) fn send_batch_call(
        self: &Arc<Self>,
        key: &[u8],
        digest: KeyDigest,
        call: BatchCall,
    ) {
        match call {
            BatchCall::Commit(command) => self.enqueue(key, command, None),
            BatchCall::Reserve(batch) => self.reserve_batch(key, digest, batch),
        }
    }

    /// Sends `batch`, and on the store's thread awaits its grant and then its expiry or a flush.
    fn reserve_batch(self: &Arc<Self>, key: &[u8], digest: KeyDigest, batch: BatchRequest) {
        // A batch is requested only after a reply, so the thread is running.
        let Ok(driver) = self.store.driver() else { return };
        let opened = self.store.0.transport.backlog.open_batch();
        let (this, name_digest) = (self.clone(), self.names.of(key));
        let reply = opened.as_ref().and_then(|_| {
            self.store.send_request(&self.names.stem, name_digest, batch.to_command().into())
        });
        driver.runtime.spawn(async move {
            let Self { client, clock, names, .. } = &*this;
            let outcome = match reply {
                Some(reply) => reply.0.wait_for_outcome().await,
                None => JobOutcome::NotRun,
            };
            let (mut ticket, flushes) = opened.unzip();
            // The commit inherits the batch's ticket, so that a flush waits for it.
            let mut commit = |call| {
                if let (BatchCall::Commit(command), Some(ticket)) = (call, ticket.take()) {
                    this.store.send_with_ticket(&names.stem, name_digest, command.into(), ticket);
                }
            };
            let reply = if let JobOutcome::Answered(reply) = &outcome { Some(reply) } else { None };
            let expires = client.record_grant(digest, &batch, reply, clock.now(), &mut commit);
            if let (Some(expires), Some(mut flushes)) = (expires, flushes) {
                clock.timeout_at(expires, flushes.changed()).await;
                client.expire_batch(digest, &batch, clock.now(), &mut commit);
            }
            // A batch that may have been granted, and cannot be committed, counts as lost.
            if let Some(mut ticket) = ticket
                && !matches!(outcome, JobOutcome::Unknown)
            {
                ticket.mark_delivered();
            }
        });
    }

    #[inline]
    pub(super) fn count_decision(&self, op: Op, has_waited: bool) {
        if cfg!(feature = "metrics") && matches!(op, Op::Acquire { .. }) {
            self.decision_counts[usize::from(has_waited)].fetch_add(1, Relaxed);
        }
    }
}

impl MaintenanceTask for RemoteLimiter {
    fn run(&self) {
        self.client.sweep(self.clock.now());
        lock(&self.store.0.late_charges).remove_expired(self.clock.now());
        #[cfg(feature = "metrics")]
        for (count, waited) in self.decision_counts.iter().zip(["false", "true"]) {
            metrics::counter!("weir_redis_decisions_total", "limiter" => self.name.clone(), "waited" => waited)
                .increment(count.swap(0, Relaxed));
        }
    }
}

impl From<Command> for Work {
    fn from(Command { config, quota, op, context }: Command) -> Self {
        Self::Limit { config, quota, op, context }
    }
}
