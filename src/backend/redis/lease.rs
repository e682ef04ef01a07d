//! In-flight permits that hold across instances, as leases that the store's thread renews.

use std::sync::Arc;

use super::{
    name::{Digest, Names},
    store::RedisStore,
    transport::{Exchange, LeaseAction, LeaseOp, Work},
};
use crate::{
    backend::failure::OnFailure,
    util::{hash::random, sync::lock},
};

/// The caps of one limiter.
pub(crate) struct Leases {
    store: RedisStore,
    per_key: Names,
    shared: Names,
}

pub(crate) enum Leased {
    Granted(Lease),
    Full,
    // The results of the failure modes.
    Allowed,
    Unavailable,
    CountLocally(u32),
}

/// Released when dropped.
pub(crate) struct Lease {
    store: RedisStore,
    stem: Arc<str>,
    digest: Digest,
    op: LeaseOp,
    /// The request that acquires the lease. Redis may have granted it even if no reply arrived.
    acquisition: Arc<Exchange>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.store.0.transport.leases).remove(&self.op.id);
        let release = Work::Lease(LeaseOp { action: LeaseAction::Release, ..self.op });
        self.store.enqueue_settlement(
            &self.stem,
            self.digest,
            release,
            Some(self.acquisition.clone()),
        );
    }
}

impl Leases {
    pub(crate) fn new(store: &RedisStore, name: &str) -> Self {
        let names = |kind| store.0.names.within(name, kind);
        Self { store: store.clone(), per_key: names("in-flight"), shared: names("in-flight-total") }
    }

    /// Acquires one of `max` permits of `key`, or of the shared cap if `key` is `None`.
    pub(crate) async fn take(
        &self,
        key: Option<&[u8]>,
        max: u32,
        on_failure: Option<OnFailure>,
    ) -> Leased {
        let (store, names) =
            (&self.store, if key.is_some() { &self.per_key } else { &self.shared });
        let (id, digest) =
            (u128::from(random()) << 64 | u128::from(random()), names.of(key.unwrap_or_default()));
        let millis = store.0.transport.lease.as_millis() as u32;
        let op = LeaseOp { action: LeaseAction::Take, id, max, millis };
        if let Some(reply) = store.send_request(&names.stem, digest, Work::Lease(op)) {
            let (stem, acquisition) = (names.stem.clone(), reply.0.clone());
            let lease = Lease { store: store.clone(), stem, digest, op, acquisition };
            match reply.await {
                Some(reply) if reply.decision.is_admitted() => {
                    let renewal =
                        (names.stem.clone(), digest, LeaseOp { action: LeaseAction::Renew, ..op });
                    lock(&store.0.transport.leases).insert(id, renewal);
                    return Leased::Granted(lease);
                }
                Some(_) => return Leased::Full,
                None => {}
            }
        }
        store.count_fallback();
        match store.select_failure_mode(on_failure) {
            OnFailure::Local => Leased::CountLocally(store.share(max)),
            OnFailure::Allow => Leased::Allowed,
            OnFailure::Refuse => Leased::Unavailable,
        }
    }
}
