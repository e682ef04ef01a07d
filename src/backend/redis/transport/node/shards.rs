//! The health of a node that may be a proxy over shards. An error reply there may concern one
//! shard only, so a check of all shards decides the health, and not the count of failed calls.

use std::time::Duration;

use tokio::time::Instant;

use super::{replies::MAX_CONSECUTIVE_FAILURES, state::Node};
use crate::backend::redis::transport::{health::Health, proxy::ShardStatus};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ShardState {
    /// Some shards are down and others are up.
    pub(super) is_degraded: bool,
    /// Calls fail although every shard accepts writes, so a probe must try their script.
    pub(super) needs_probe: bool,
    /// Whether a call has failed since the latest check was sent.
    has_new_failure: bool,
    last_check: Option<Instant>,
}

impl Node {
    /// Counts a call that got an error reply. Fails with `cause` if the node is now down.
    pub(super) fn record_error_reply(&mut self, cause: &str) -> Result<(), String> {
        let may_be_proxy = !self.is_in_cluster
            && self.link.as_mut().is_some_and(|link| !link.proxy_detector.is_single_server());
        if !may_be_proxy {
            return self.count_failure(cause);
        }
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        self.shards.has_new_failure = true;
        Ok(())
    }

    /// Checks the shards after a failure and while degraded, at most once per `CHECK_INTERVAL`.
    pub(super) fn send_shard_check_if_due(&mut self) {
        let shards = &mut self.shards;
        if (shards.has_new_failure || shards.is_degraded)
            && shards.last_check.is_none_or(|sent| sent.elapsed() >= CHECK_INTERVAL)
            && let Some(link) = &mut self.link
        {
            shards.has_new_failure = false;
            shards.last_check = Some(Instant::now());
            link.check_shards();
        }
    }

    /// Fails with the cause if the node is now down.
    pub(super) fn record_shard_status(&mut self, status: ShardStatus) -> Result<(), String> {
        if self.is_recovering {
            return Ok(());
        }
        match status {
            ShardStatus::AllDown(cause) => return Err(cause),
            ShardStatus::SomeDown(cause) => {
                self.consecutive_failures = 0;
                self.shards.is_degraded = true;
                self.set_health(Health::Degraded { cause });
            }
            ShardStatus::AllUp if self.consecutive_failures >= MAX_CONSECUTIVE_FAILURES => {
                self.consecutive_failures = 0;
                self.shards.needs_probe = true;
            }
            // The sample may have missed the shard on which calls still fail.
            ShardStatus::AllUp if self.shards.has_new_failure => {}
            ShardStatus::AllUp => {
                if std::mem::take(&mut self.shards.is_degraded) {
                    self.set_health(Health::Up);
                }
            }
        }
        self.requeue_retries();
        Ok(())
    }
}
