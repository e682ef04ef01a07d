//! The probe loop of a node that is down.

use std::{pin::pin, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{
    shards::ShardState,
    state::{Node, RouterMessage, receive_result},
};
use crate::{
    backend::redis::transport::{
        backlog::Ticket,
        call, credentials,
        health::{Health, describe_error},
        job::{Job, Work, keep_only_owed},
        link::{BatchResult, Link},
    },
    util::{hash::random, sync::lock},
};

const MIN_PROBE_DELAY: Duration = Duration::from_millis(100);
const MAX_PROBE_DELAY: Duration = Duration::from_secs(1);

impl Node {
    /// Returns once the node is up again, or `None` once the router has removed it.
    pub(super) async fn recover(&mut self, mut cause: String) -> Option<()> {
        self.is_recovering = true;
        let (mut delay, down_since) = (MIN_PROBE_DELAY, Instant::now());
        let link = loop {
            self.transport.health.record_error(&cause);
            self.set_health(Health::Down { cause });
            let _ = self.router.send(RouterMessage::Rediscover);
            self.link.iter().for_each(Link::stop_waiting);
            keep_only_owed(&mut self.queue, 0);
            // Jitters the delay by 20%, so that instances do not probe together.
            let jittered = delay.mul_f64(0.8 + (random() % 200) as f64 / 1_000.0);
            match self.run_while_down(self.probe(jittered)).await? {
                Ok(link) => break link,
                // Requests may be waiting for a short pause to end.
                Err(next) if down_since.elapsed() < MAX_PROBE_DELAY => cause = next,
                Err(next) => (cause, delay) = (next, MAX_PROBE_DELAY.min(2 * delay)),
            }
        };
        self.close_link().await;
        (self.link, self.consecutive_failures, self.slow_since) = (Some(link), 0, None);
        self.queue.iter_mut().for_each(|job| job.retry_count = 0);
        (self.consecutive_disconnects, self.is_recovering) = (0, false);
        self.shards = ShardState::default();
        self.set_health(Health::Up);
        Some(())
    }

    /// Fails new requests and reads late replies, until `work` is done.
    async fn run_while_down<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            let retained_count = self.queue.len();
            tokio::select! {
                done = &mut work => return Some(done),
                result = receive_result(&mut self.link) => drop(self.handle_result(result)),
                job = self.inbox.recv() => self.queue.push(job?),
            }
            keep_only_owed(&mut self.queue, retained_count);
        }
    }

    /// Opens a connection after `delay`, and returns it if a write succeeds within the timeout.
    /// The existing connection is not used, since it may be half-open.
    pub(super) fn probe(
        &self,
        delay: Duration,
    ) -> impl Future<Output = Result<Link, String>> + use<> {
        let (transport, endpoint) = (self.transport.clone(), self.endpoint.clone());
        let (work, is_in_cluster) = (Work::probe(self.failed_work.as_ref()), self.is_in_cluster);
        async move {
            sleep(delay).await;
            let login = credentials::fetch(transport.credentials.as_ref()).await?;
            let mut link = Link::open(&transport, &endpoint, login, is_in_cluster).await?;
            let key = lock(&transport.probe_keys).get(&endpoint.address()).copied();
            let key = key.filter(|_| is_in_cluster).unwrap_or_else(|| random().into());
            link.send(&mut vec![Job::new(&transport.probe_stem, key, work, Ticket::free())]);
            let outcome = async {
                loop {
                    match link.receive_result().await {
                        BatchResult::Calls(calls, mut replies) => {
                            let reply = replies.pop().unwrap_or_default();
                            return match call::parse_decisions(&calls.jobs, reply) {
                                Ok(_) => Ok(()),
                                Err(error) if is_in_cluster && error.redirect_node().is_some() => {
                                    Err(format!("the node redirects its own slot: {error}"))
                                }
                                Err(error) => Err(describe_error(&error)),
                            };
                        }
                        BatchResult::Disconnected(error) => return Err(describe_error(&error)),
                        BatchResult::Unsupported(cause) => return Err(cause),
                        BatchResult::Shards(_) | BatchResult::Other => {}
                    }
                }
            };
            match timeout(transport.timeout, outcome).await {
                Ok(outcome) => outcome.map(|()| link),
                Err(_) => Err(format!("no reply within {:?}", transport.timeout)),
            }
        }
    }

    /// Reads the outstanding replies, each within the timeout, and then drops the connection.
    pub(super) async fn close_link(&mut self) {
        while self.link.as_ref().is_some_and(Link::is_busy)
            && let Ok(result) =
                timeout(self.transport.timeout, receive_result(&mut self.link)).await
        {
            let _ = self.handle_result(result);
        }
        self.drop_link();
    }
}
