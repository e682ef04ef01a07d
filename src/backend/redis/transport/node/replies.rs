//! Handles a node's replies. Each method fails with the cause if the node is now down.

use redis::{RedisError, Value};
use tokio::time::Instant;

use super::state::{Node, Redirect, RouterMessage};
use crate::backend::redis::transport::{
    call,
    exchange::JobOutcome,
    health::{Health, describe_error},
    job::Job,
    link::{BatchResult, ScriptCalls},
};

/// One failed call may concern one key only.
pub(super) const MAX_CONSECUTIVE_FAILURES: u32 = 3;
const MAX_RETRIES: u8 = 8;
/// The codes of transient errors after which a script has written nothing.
const NOT_EXECUTED_CODES: [&str; 10] = [
    "READONLY",
    "LOADING",
    "BUSY",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "TRYAGAIN",
    "OOM",
    "NOAUTH",
    "MISCONF",
    "NOREPLICAS",
];
/// What twemproxy replies when it cannot connect to a shard, so that the call was not sent.
const SHARD_REFUSED_CONNECTION: &str = "Connection refused";

impl Node {
    pub(super) fn handle_result(&mut self, result: BatchResult) -> Result<(), String> {
        match result {
            BatchResult::Calls(calls, replies) => self.handle_replies(calls, replies),
            BatchResult::Shards(status) => {
                self.consecutive_disconnects = 0;
                self.record_shard_status(status)
            }
            BatchResult::Unsupported(cause) => {
                // Recorded before the jobs in flight resolve, because `ping` then reads it.
                self.transport.health.record_error(&cause);
                self.drop_link();
                Err(cause)
            }
            BatchResult::Other => {
                self.consecutive_disconnects = 0;
                Ok(())
            }
            BatchResult::Disconnected(error) => self.handle_disconnect(&describe_error(&error)),
        }
    }

    /// Handles a closed connection. If it was idle, no request fails.
    pub(super) fn handle_disconnect(&mut self, cause: &str) -> Result<(), String> {
        self.consecutive_disconnects += 1;
        if self.drop_link() {
            self.transport.health.record_error(cause);
            self.count_failure(cause)?;
        }
        if self.consecutive_disconnects < MAX_CONSECUTIVE_FAILURES {
            Ok(())
        } else {
            Err(cause.into())
        }
    }

    pub(super) fn count_failure(&mut self, cause: &str) -> Result<(), String> {
        self.consecutive_failures += 1;
        if self.consecutive_failures < MAX_CONSECUTIVE_FAILURES {
            Ok(())
        } else {
            Err(cause.into())
        }
    }

    fn handle_replies(&mut self, calls: ScriptCalls, replies: Vec<Value>) -> Result<(), String> {
        let (ScriptCalls { jobs, sizes, sent }, now) = (calls, Instant::now());
        self.transport.health.record_latency(now - sent);
        self.consecutive_disconnects = 0;
        let (mut jobs, mut result) = (jobs.into_iter(), Ok(()));
        for (size, reply) in sizes.into_iter().zip(replies) {
            let decisions = call::parse_decisions(&jobs.as_slice()[..size], reply);
            let call = jobs.by_ref().take(size);
            match decisions {
                Ok(decisions) => {
                    if !self.is_up && !self.is_recovering {
                        self.set_health(Health::Up);
                    }
                    self.consecutive_failures = 0;
                    call.zip(decisions)
                        .for_each(|(job, decision)| job.finish(JobOutcome::Answered(decision)));
                }
                Err(error) => result = result.and(self.retry_or_fail(call, &error)),
            }
        }
        let is_slow = now - sent > self.transport.timeout;
        self.slow_since = is_slow.then(|| self.slow_since.unwrap_or(now));
        result
    }

    /// Sends jobs again if the error shows that they did not run, and fails them if not.
    fn retry_or_fail(
        &mut self,
        jobs: impl Iterator<Item = Job>,
        error: &RedisError,
    ) -> Result<(), String> {
        let cause = describe_error(error);
        let code = error.code().unwrap_or_default();
        let target = error.redirect_node().filter(|_| self.is_in_cluster);
        let shared_call = self.link.as_mut().filter(|_| cause.to_uppercase().contains("CROSSSLOT"));
        let is_retryable = code == "NOSCRIPT" || target.is_some() || shared_call.is_some();
        if let Some(link) = shared_call {
            link.proxy_detector.has_colocated_keys = false;
        }
        let did_not_run = is_retryable
            || NOT_EXECUTED_CODES.contains(&code)
            || error.detail() == Some(SHARD_REFUSED_CONNECTION);
        let mut failure = None;
        for mut job in jobs {
            if is_retryable && job.retry_count < MAX_RETRIES {
                job.retry_count += 1;
                if let Some((target, _)) = target {
                    let (source, target) = (self.endpoint.clone(), target.into());
                    let redirect = Redirect { source, target, is_ask: code == "ASK" };
                    let _ = self.router.send(RouterMessage::Redirect(job, redirect.into()));
                } else {
                    self.queue.push(job);
                }
                continue;
            }
            failure.get_or_insert_with(|| {
                let cause = if is_retryable {
                    let address = self.endpoint.address();
                    format!("{MAX_RETRIES} redirects or retries ended at {address}: {error}")
                } else {
                    cause.clone()
                };
                // Recorded before the job resolves, because `ping` then reads it.
                self.transport.health.record_error(&cause);
                cause
            });
            self.failed_work = Some(job.work);
            if !did_not_run {
                job.finish(JobOutcome::Unknown);
            } else if job.ticket.is_owed() {
                job.stop_waiting();
                job.retry_count = 0;
                self.retry_queue.push(job);
            } else {
                job.finish(JobOutcome::NotRun);
            }
        }
        match failure {
            Some(cause) => self.record_error_reply(&cause),
            None => Ok(()),
        }
    }
}
