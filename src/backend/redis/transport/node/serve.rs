//! The event loop of a node that is up.

use std::{pin::pin, time::Duration};

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep};

use super::state::{Node, receive_result};
use crate::backend::redis::transport::{credentials, job::keep_only_owed, link::Link};

/// An idle connection is pinged this often. That keeps it open through firewalls, and finds a dead
/// node before a request does.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// After every reply has exceeded the timeout for this long, a probe on a second connection
/// distinguishes a slow server from a long queue on this connection.
const MAX_SLOW_DURATION: Duration = Duration::from_secs(2);
const MAX_RECEIVED_JOBS: usize = 4_096;

impl Node {
    /// Returns the cause once the node is down, or `None` once the router has removed it.
    /// `waiting_since` is when requests began to wait for a connection, if it has none.
    pub(super) async fn serve(&mut self, mut waiting_since: Option<Instant>) -> Option<String> {
        let timeout = self.transport.timeout;
        let step = (timeout / 16).clamp(Duration::from_millis(1), Duration::from_millis(50));
        let (mut dialing, mut tick) = (None, pin!(sleep(step)));
        let (mut last_activity, mut was_busy) = (Instant::now(), false);
        let (mut fetching, mut probing, mut is_overdue) = (None, None, false);
        loop {
            self.update_blocked_jobs();
            if let Some(link) = &mut self.link
                && !link.send(&mut self.queue)
                && let Err(cause) = self.handle_disconnect("the connection was closed")
            {
                return Some(cause);
            }
            if self.link.is_none() && fetching.is_none() && dialing.is_none() {
                fetching = Some(credentials::fetch(self.transport.credentials.as_ref()));
                waiting_since.get_or_insert_with(Instant::now);
            }
            if is_overdue {
                keep_only_owed(&mut self.queue, 0);
            }
            self.send_shard_check_if_due();
            if self.shards.needs_probe
                || self.slow_since.is_some_and(|since| since.elapsed() > MAX_SLOW_DURATION)
            {
                probing.get_or_insert_with(|| Box::pin(self.probe(Duration::ZERO)));
            }
            let is_busy = self.link.as_ref().is_none_or(Link::is_busy);
            if is_busy && !was_busy {
                last_activity = Instant::now();
                if tick.deadline() > last_activity + step {
                    tick.as_mut().reset(last_activity + step);
                }
            }
            was_busy = is_busy;

            tokio::select! {
                biased;
                result = receive_result(&mut self.link) => {
                    last_activity = Instant::now();
                    if let Err(cause) = self.handle_result(result) {
                        return Some(cause);
                    }
                }
                Some(fetched) = OptionFuture::from(fetching.as_mut()) => {
                    (last_activity, fetching) = (Instant::now(), None);
                    match fetched {
                        Ok(login) => {
                            let Self { transport, endpoint, is_in_cluster, .. } = self;
                            dialing = Some(Link::open(transport, endpoint, login, *is_in_cluster));
                        }
                        Err(cause) => return Some(cause),
                    }
                }
                Some(dialed) = OptionFuture::from(dialing.as_mut()) => {
                    (last_activity, dialing) = (Instant::now(), None);
                    (waiting_since, is_overdue) = (None, false);
                    match dialed {
                        Ok(link) => self.link = Some(link),
                        Err(cause) => return Some(cause),
                    }
                }
                Some(probe_result) = OptionFuture::from(probing.as_mut()) => {
                    probing = None;
                    let was_slow = self.slow_since.take().is_some();
                    let was_failing = std::mem::take(&mut self.shards.needs_probe);
                    if let Err(cause) = probe_result
                        && (was_slow || was_failing)
                        && !self.shards.is_degraded
                    {
                        return Some(cause);
                    }
                }
                () = &mut tick => {
                    // A late tick means that this thread stalled, so that time is not counted.
                    let now = Instant::now();
                    let stall = (now - tick.deadline()).saturating_sub(step / 4);
                    last_activity = now.min(last_activity + stall);
                    if is_busy && fetching.is_none() && now - last_activity >= timeout {
                        return Some(format!("no reply within {timeout:?}"));
                    }
                    // A slow fetch is not an outage, but requests wait only for `timeout`.
                    if self.transport.credentials.is_some()
                        && waiting_since.take_if(|since| now - *since >= timeout).is_some()
                    {
                        self.transport.health.record_error(&credentials::describe_timeout(timeout));
                        is_overdue = true;
                    }
                    if !is_busy && now - last_activity >= KEEPALIVE_INTERVAL {
                        self.link.take_if(|link| !link.ping());
                    }
                    let is_waiting =
                        is_busy || !self.blocked_jobs.is_empty() || !self.retry_queue.is_empty();
                    // While a shard is down, each shard check triggers the retry.
                    if !self.shards.is_degraded {
                        self.requeue_retries();
                    }
                    let next =
                        if is_waiting { now + step } else { last_activity + KEEPALIVE_INTERVAL };
                    tick.as_mut().reset(next.max(now + step));
                }
                count = self.inbox.recv_many(&mut self.queue, MAX_RECEIVED_JOBS) => {
                    if count == 0 {
                        return None;
                    }
                }
            }
        }
    }
}
