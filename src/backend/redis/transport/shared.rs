//! The state that a store's callers share with its thread.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use super::{
    backlog::Backlog,
    credentials::Credentials,
    health::Monitor,
    job::{Job, LeaseOp, Work},
};
use crate::backend::redis::name::Digest;

/// The stem and digest of a lease's key, and the operation that renews it.
type Renewal = (Arc<str>, Digest, LeaseOp);

/// Work that the store's thread does for a limiter, about once a second.
pub(crate) trait MaintenanceTask: Send + Sync {
    fn run(&self);
}

pub(crate) struct Transport {
    /// How long a node may send no reply while calls are pending.
    pub(super) timeout: Duration,
    pub(crate) lease: Duration,
    pub(super) credentials: Option<Credentials>,
    pub(crate) health: Monitor,
    pub(crate) backlog: Backlog,
    /// The start of the names of keys that only test the server.
    pub(crate) probe_stem: Arc<str>,
    /// For each node's address, a key that it owns.
    pub(crate) probe_keys: Mutex<BTreeMap<String, Digest>>,
    /// The leases to renew, by id.
    pub(crate) leases: Mutex<HashMap<u128, Renewal>>,
    pub(crate) maintenance_tasks: Mutex<Vec<Weak<dyn MaintenanceTask>>>,
    /// See [`Backend::on_flush`](crate::Backend::on_flush).
    pub(crate) flush_hooks: Mutex<Vec<Weak<dyn Fn() + Send + Sync>>>,
}

impl Transport {
    pub(crate) fn new(
        prefix: &str,
        stem: &str,
        timeout: Duration,
        lease: Duration,
        credentials: Option<Credentials>,
    ) -> Arc<Self> {
        let (health, probe_stem) = (Monitor::new(prefix), format!("{stem}probe:").into());
        let (backlog, probe_keys, leases, maintenance_tasks, flush_hooks) = Default::default();
        Arc::new(Self {
            timeout,
            lease,
            credentials,
            health,
            backlog,
            probe_stem,
            probe_keys,
            leases,
            maintenance_tasks,
            flush_hooks,
        })
    }

    /// `None` if the backlog is full, or if Redis is down and the work is not owed.
    pub(crate) fn job(&self, stem: &Arc<str>, digest: Digest, work: Work) -> Option<Job> {
        if self.health.is_down() && !work.is_owed() {
            return None;
        }
        let Some(ticket) = self.backlog.admit(work.is_owed()) else {
            self.health.record_error("too many requests are waiting for Redis");
            return None;
        };
        Some(Job::new(stem, digest, work, ticket))
    }
}
