use std::{collections::VecDeque, future::pending, sync::Arc};

use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    time::Instant,
};

use super::shards::ShardState;
use crate::backend::redis::transport::{
    dial::Endpoint,
    health::Health,
    job::{Job, Readiness, Work},
    link::{BatchResult, Link},
    shared::Transport,
};

/// A message from a node to the router.
pub(crate) enum RouterMessage {
    /// The job must be routed again by the current topology.
    Reroute(Job),
    Redirect(Job, Box<Redirect>),
    /// The node is down, so a failover may have changed the topology.
    Rediscover,
}

/// A cluster's MOVED or ASK reply.
pub(crate) struct Redirect {
    /// The node that replied.
    pub(crate) source: Endpoint,
    /// The `host:port` in the reply.
    pub(crate) target: String,
    pub(crate) is_ask: bool,
}

pub(crate) struct Node {
    pub(super) transport: Arc<Transport>,
    pub(super) endpoint: Endpoint,
    pub(super) is_in_cluster: bool,
    pub(super) inbox: UnboundedReceiver<Job>,
    pub(super) router: UnboundedSender<RouterMessage>,
    pub(super) link: Option<Link>,
    /// The jobs to send next.
    pub(super) queue: Vec<Job>,
    /// Jobs that wait for the outcome of the job in their `follows`.
    pub(super) blocked_jobs: VecDeque<Job>,
    /// Settlements, refunds and releases that Redis did not run, to be sent again after a delay.
    pub(super) retry_queue: Vec<Job>,
    pub(super) is_up: bool,
    /// The node is down. Only a successful probe marks it up, and a late reply does not.
    pub(super) is_recovering: bool,
    /// Failed calls since the last successful one.
    pub(super) consecutive_failures: u32,
    /// Disconnections since the last reply.
    pub(super) consecutive_disconnects: u32,
    /// The work of the latest failed call, so that a probe runs the same script.
    pub(super) failed_work: Option<Work>,
    /// The start of the current run of replies that took longer than the timeout.
    pub(super) slow_since: Option<Instant>,
    pub(super) shards: ShardState,
}

impl Node {
    pub(crate) fn new(
        transport: Arc<Transport>,
        endpoint: Endpoint,
        is_in_cluster: bool,
        inbox: UnboundedReceiver<Job>,
        router: UnboundedSender<RouterMessage>,
    ) -> Self {
        Self {
            transport,
            endpoint,
            is_in_cluster,
            inbox,
            router,
            link: None,
            queue: Vec::new(),
            blocked_jobs: VecDeque::new(),
            retry_queue: Vec::new(),
            is_up: false,
            is_recovering: false,
            consecutive_failures: 0,
            consecutive_disconnects: 0,
            failed_work: None,
            slow_since: None,
            shards: ShardState::default(),
        }
    }

    pub(super) fn set_health(&mut self, health: Health) {
        self.is_up = matches!(health, Health::Up | Health::Degraded { .. });
        // A closed inbox means that the router has removed this node from the health state.
        if !self.inbox.is_closed() {
            self.transport.health.set(&self.endpoint.address(), Some(health));
        }
    }

    /// Moves blocked jobs from `queue` to `blocked_jobs`, and unblocked jobs back.
    pub(super) fn update_blocked_jobs(&mut self) {
        let mut ready = Vec::new();
        while let Some(mut job) = self.blocked_jobs.pop_front() {
            match job.check_readiness() {
                Readiness::Ready => ready.push(job),
                Readiness::Unnecessary => {}
                Readiness::Waiting => {
                    self.blocked_jobs.push_front(job);
                    break;
                }
            }
        }
        // The rest keep their order, so that no request overtakes the release before it.
        let must_wait = |job: &mut Job| !matches!(job.check_readiness(), Readiness::Ready);
        self.blocked_jobs.extend(self.queue.extract_if(.., must_wait));
        self.queue.splice(..0, ready);
    }

    /// Moves `retry_queue` to the front of `queue`.
    pub(super) fn requeue_retries(&mut self) {
        self.queue.splice(..0, self.retry_queue.drain(..));
    }

    /// Drops the connection. Returns whether any job was in flight.
    pub(super) fn drop_link(&mut self) -> bool {
        let had_jobs = self.link.take().is_some_and(|link| link.close(&mut self.retry_queue));
        self.requeue_retries();
        had_jobs
    }
}

/// The result of the oldest batch on `link`. Pending forever if `link` is `None`.
pub(super) async fn receive_result(link: &mut Option<Link>) -> BatchResult {
    match link {
        Some(link) => link.receive_result().await,
        None => pending().await,
    }
}
