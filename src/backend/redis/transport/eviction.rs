//! Reports whether Redis may evict keys, and when it does. An evicted key loses its usage and its
//! ban, and no reply shows that.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{Pipeline, Value, from_redis_value};
use tokio::time::Instant;

use crate::{telemetry::Throttle, util::sync::lock};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// How long a server that is no longer read counts towards the gauge.
#[cfg(feature = "metrics")]
const POLICY_LIFETIME: Duration = Duration::from_secs(60);
/// How long its eviction count is kept, so that evictions during an outage are counted afterwards.
const COUNT_LIFETIME: Duration = Duration::from_hours(1);

/// `INFO` runs in a script, because a proxy forwards that to the key's shard, while twemproxy
/// closes the connection at a plain `INFO`. The reply is empty if `INFO` is denied.
const SCRIPT: &str = "\
local sections = {}
for index, name in ipairs({ 'server', 'memory', 'stats' }) do
  sections[index] = redis.pcall('INFO', name)
  if type(sections[index]) ~= 'string' then return '' end
end
return table.concat(sections)";

/// `key` selects the server, and is not accessed.
pub(super) fn build_check(key: &[u8]) -> Pipeline {
    let mut pipeline = redis::pipe();
    pipeline.cmd("EVAL").arg(SCRIPT).arg(1).arg(key);
    pipeline
}

struct Reading {
    can_evict: bool,
    evicted_key_count: u64,
    time: Instant,
}

pub(super) struct EvictionMonitor {
    prefix: Arc<str>,
    /// The latest reading of each server process, by `run_id`. A proxy has several.
    readings: Mutex<HashMap<String, Reading>>,
    eviction_log: Throttle,
}

impl EvictionMonitor {
    pub(super) fn new(prefix: &str) -> Self {
        let (readings, eviction_log) = Default::default();
        Self { prefix: prefix.into(), readings, eviction_log }
    }

    /// Records the reply of `node` to [`build_check`]. Returns false if the server denies `INFO` or
    /// reports no policy, so that further checks are useless.
    pub(super) fn record_reply(&self, node: &str, reply: Value) -> bool {
        let Ok(info) = from_redis_value::<String>(reply) else { return true };
        let find_field =
            |name: &str| info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        let store = &*self.prefix;
        let Some(policy) = find_field("maxmemory_policy") else {
            tracing::debug!(store, node, "INFO is unavailable, so evictions are not reported");
            return false;
        };
        // Every key has a TTL, so the volatile policies evict them too.
        let can_evict = policy != "noeviction" && find_field("maxmemory") != Some("0");
        let evicted_key_count =
            find_field("evicted_keys").and_then(|count| count.parse().ok()).unwrap_or(0);
        let reading = Reading { can_evict, evicted_key_count, time: Instant::now() };

        let mut readings = lock(&self.readings);
        readings.retain(|_, reading| reading.time.elapsed() < COUNT_LIFETIME);
        let previous = readings.insert(find_field("run_id").unwrap_or(node).into(), reading);
        drop(readings);

        if can_evict && previous.as_ref().is_none_or(|previous| !previous.can_evict) {
            tracing::warn!(
                store,
                node,
                policy,
                evicted_keys = evicted_key_count,
                "Redis may evict keys, which erases usage and bans: set maxmemory-policy noeviction"
            );
        }
        let count = previous
            .map_or(0, |previous| evicted_key_count.saturating_sub(previous.evicted_key_count));
        if count > 0 && self.eviction_log.due().is_some() {
            tracing::error!(store, node, count, "Redis evicted keys: usage and bans may be lost");
        }
        #[cfg(feature = "metrics")]
        self.publish_metrics(count);
        true
    }

    #[cfg(feature = "metrics")]
    fn publish_metrics(&self, new_eviction_count: u64) {
        let can_evict = lock(&self.readings)
            .values()
            .any(|reading| reading.can_evict && reading.time.elapsed() < POLICY_LIFETIME);
        let labels = [("store", self.prefix.clone())];
        metrics::gauge!("weir_redis_eviction_enabled", &labels).set(u8::from(can_evict));
        metrics::counter!("weir_redis_evicted_keys_total", &labels).increment(new_eviction_count);
    }
}
