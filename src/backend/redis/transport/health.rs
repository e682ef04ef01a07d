//! Tracks the health of each node, and reports it in the log and the metrics.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use redis::RedisError;
use tokio::sync::Notify;

use super::eviction::EvictionMonitor;
use crate::{telemetry::Throttle, util::sync::lock};

/// The state of a [`RedisStore`](crate::RedisStore).
///
/// Needs feature `redis`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// No call has succeeded or failed yet. It connects on first use.
    Unknown,
    /// Requests go to Redis.
    Up,
    /// Some nodes of a cluster, or some shards behind a proxy, are down. Only their keys follow the
    /// failure mode.
    Degraded {
        /// The latest error of one of them.
        cause: String,
    },
    /// Requests follow the failure mode, until a probe succeeds.
    Down {
        /// The latest error.
        cause: String,
    },
}

pub(crate) struct Monitor {
    prefix: Arc<str>,
    /// By address. Only a proxy can be `Degraded`.
    nodes: Mutex<BTreeMap<String, Health>>,
    is_down: AtomicBool,
    errors: Throttle,
    latest_cause: Mutex<String>,
    /// The list that was logged last, so that a reconnection does not repeat it.
    missing_commands: Mutex<String>,
    pub(super) eviction: EvictionMonitor,
    /// Notified when a node is up again.
    pub(crate) recoveries: Notify,
}

impl Monitor {
    pub(super) fn new(prefix: &str) -> Self {
        let (nodes, is_down, errors, latest_cause, missing_commands) = Default::default();
        let eviction = EvictionMonitor::new(prefix);
        Self {
            prefix: prefix.into(),
            nodes,
            is_down,
            errors,
            latest_cause,
            missing_commands,
            eviction,
            recoveries: Notify::new(),
        }
    }

    pub(crate) fn get(&self) -> Health {
        aggregate_health(&lock(&self.nodes))
    }

    pub(crate) fn latest_cause(&self) -> String {
        lock(&self.latest_cause).clone()
    }

    /// Whether every node is down, so that requests fail without creating a job.
    pub(crate) fn is_down(&self) -> bool {
        self.is_down.load(SeqCst)
    }

    /// Sets the health of `node`, or removes the node if `health` is `None`.
    pub(crate) fn set(&self, node: &str, health: Option<Health>) {
        let mut nodes = lock(&self.nodes);
        let before = match &health {
            Some(health) => nodes.insert(node.into(), health.clone()),
            None => nodes.remove(node),
        };
        self.is_down.store(matches!(aggregate_health(&nodes), Health::Down { .. }), SeqCst);
        drop(nodes);
        let store = &*self.prefix;
        match (before, health) {
            (Some(Health::Down { .. }), Some(Health::Down { .. })) => {}
            (_, Some(Health::Down { cause })) => {
                tracing::error!(store, node, cause, "Redis is down: the failure mode applies");
            }
            (Some(Health::Degraded { .. }), Some(Health::Degraded { .. })) => {}
            (_, Some(Health::Degraded { cause })) => {
                tracing::error!(
                    store,
                    node,
                    cause,
                    "a shard is down: the failure mode applies to its keys"
                );
            }
            (_, Some(Health::Up)) => {
                tracing::info!(store, node, "Redis is up");
                self.recoveries.notify_waiters();
            }
            _ => {}
        }
        self.publish_state();
    }

    /// Counts and logs a failure, without changing the health.
    pub(crate) fn record_error(&self, cause: &str) {
        self.count("weir_redis_errors_total", 1);
        cause.clone_into(&mut lock(&self.latest_cause));
        if !self.is_down()
            && let Some(count) = self.errors.due()
        {
            tracing::warn!(store = &*self.prefix, cause, count, "a call to Redis failed");
        }
    }

    pub(super) fn report_missing_commands(&self, commands: String) {
        let previous = std::mem::replace(&mut *lock(&self.missing_commands), commands.clone());
        if previous != commands {
            let store = &*self.prefix;
            tracing::warn!(
                store,
                commands,
                "the server or its ACL lacks commands that scripts use"
            );
        }
    }

    pub(super) fn record_lost(&self, count: u64) {
        self.count("weir_redis_lost_total", count);
        tracing::warn!(store = &*self.prefix, count, "settlements may not have reached Redis");
    }

    pub(super) fn publish_state(&self) {
        #[cfg(feature = "metrics")]
        metrics::gauge!("weir_redis_down", "store" => self.prefix.clone())
            .set(u8::from(matches!(self.get(), Health::Down { .. } | Health::Degraded { .. })));
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(super) fn record_latency(&self, latency: Duration) {
        #[cfg(feature = "metrics")]
        metrics::histogram!("weir_redis_latency_seconds", "store" => self.prefix.clone())
            .record(latency);
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn count(&self, metric: &'static str, count: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(metric, "store" => self.prefix.clone()).increment(count);
    }
}

fn aggregate_health(nodes: &BTreeMap<String, Health>) -> Health {
    let is_down = |health: &&Health| matches!(health, Health::Down { .. });
    let is_degraded = |health: &&Health| matches!(health, Health::Degraded { .. });
    match nodes.values().find(is_down).or_else(|| nodes.values().find(is_degraded)).cloned() {
        Some(Health::Down { cause }) if !nodes.values().all(|health| is_down(&health)) => {
            Health::Degraded { cause }
        }
        Some(unhealthy) => unhealthy,
        None if nodes.values().any(|health| *health == Health::Up) => Health::Up,
        None => Health::Unknown,
    }
}

pub(super) fn describe_error(error: &RedisError) -> String {
    match error.code() {
        Some("MOVED") => format!("{error} (for a cluster, use a redis+cluster:// URL)"),
        _ => error.to_string(),
    }
}
