//! One connection, and the calls in flight on it. Replies come in the order of the calls.

mod checks;

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use redis::{Pipeline, RedisError, RedisResult, Value, aio::MultiplexedConnection};
use tokio::time::Instant;

use self::checks::Check;
use super::{
    call::{self, MAX_JOBS, SCRIPT_COUNT, script_index},
    credentials::Login,
    dial::Endpoint,
    exchange::JobOutcome,
    job::Job,
    proxy::{ProxyDetector, ShardStatus},
    renewal::LoginRenewal,
    shared::Transport,
};
use crate::util::sync::BoxFuture;

pub(super) struct Link {
    transport: Arc<Transport>,
    connection: MultiplexedConnection,
    address: String,
    is_in_cluster: bool,
    pending_batches: VecDeque<PendingBatch>,
    has_script: [bool; SCRIPT_COUNT],
    pub(super) proxy_detector: ProxyDetector,
    /// `None` without a `credentials` callback.
    login_renewal: Option<LoginRenewal>,
    /// `None` once the server has denied `INFO`.
    next_eviction_check: Option<Instant>,
}

/// Commands that were written together.
struct PendingBatch {
    kind: BatchKind,
    replies: BoxFuture<RedisResult<Vec<Value>>>,
}

enum BatchKind {
    Calls(ScriptCalls),
    Check(Check),
    Ping,
}

pub(super) struct ScriptCalls {
    pub(super) jobs: Vec<Job>,
    /// How many of the jobs each call holds.
    pub(super) sizes: Vec<usize>,
    pub(super) sent: Instant,
}

pub(super) enum BatchResult {
    /// With one reply for each call.
    Calls(ScriptCalls, Vec<Value>),
    Shards(ShardStatus),
    /// The server lacks what the cause names, so its replies cannot be trusted.
    Unsupported(String),
    Other,
    Disconnected(RedisError),
}

impl Link {
    /// Connects to `endpoint`, and sends the checks that precede the first job.
    pub(super) fn open(
        transport: &Arc<Transport>,
        endpoint: &Endpoint,
        login: Option<Login>,
        is_in_cluster: bool,
    ) -> BoxFuture<Result<Self, String>> {
        let (transport, endpoint) = (transport.clone(), endpoint.clone());
        let dialing = endpoint.dial(login.as_ref());
        let proxy_detector = if is_in_cluster {
            ProxyDetector::default()
        } else {
            ProxyDetector::start(&endpoint, login.as_ref())
        };
        Box::pin(async move {
            let mut link = Self {
                connection: dialing.await?,
                transport,
                address: endpoint.address(),
                is_in_cluster,
                pending_batches: VecDeque::new(),
                has_script: [false; SCRIPT_COUNT],
                proxy_detector,
                login_renewal: login.map(|login| LoginRenewal::new(&endpoint, login)),
                next_eviction_check: Some(Instant::now()),
            };
            link.send_initial_checks();
            Ok(link)
        })
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.pending_batches.is_empty()
    }

    /// Returns false if the connection has closed.
    pub(super) fn ping(&mut self) -> bool {
        let mut pipeline = redis::pipe();
        pipeline.cmd("PING");
        self.send_batch(pipeline, BatchKind::Ping).is_none()
    }

    /// Sends all of `queue`. If the connection has closed, returns false and keeps the unsent jobs.
    pub(super) fn send(&mut self, queue: &mut Vec<Job>) -> bool {
        self.send_periodic_checks(queue);
        // A call must name each key once. The sort is stable, so one key's jobs stay in order.
        queue.sort_by_cached_key(|job| {
            (job.is_asking, script_index(job), job.digest, job.stem.clone())
        });
        let mut rest = std::mem::take(queue).into_iter();
        while rest.len() > 0 {
            let size = if rest.as_slice()[0].is_asking { 1 } else { MAX_JOBS };
            let regular_count =
                rest.as_slice().iter().take(size).filter(|job| !job.is_asking).count();
            if let Some(BatchKind::Calls(unsent)) =
                self.send_calls(rest.by_ref().take(regular_count.max(1)).collect())
            {
                queue.extend(unsent.jobs.into_iter().chain(rest));
                return false;
            }
        }
        true
    }

    fn send_calls(&mut self, jobs: Vec<Job>) -> Option<BatchKind> {
        let (mut pipeline, mut sizes, shares_calls) =
            (redis::pipe(), Vec::new(), self.proxy_detector.is_single_server());
        if jobs[0].is_asking {
            pipeline.cmd("ASKING");
        }
        let can_share_call = |a: &Job, b: &Job| {
            if shares_calls { script_index(a) == script_index(b) } else { a.has_key_of(b) }
        };
        for call in jobs.chunk_by(can_share_call) {
            // EVAL loads the script for the calls behind it, on the one shard that needs it.
            let has_script = std::mem::replace(&mut self.has_script[script_index(&call[0])], true);
            let is_retry = call.iter().any(|job| job.retry_count > 0);
            pipeline.add_command(call::build_command(call, has_script && !is_retry));
            sizes.push(call.len());
        }
        let calls = ScriptCalls { jobs, sizes, sent: Instant::now() };
        self.send_batch(pipeline, BatchKind::Calls(calls))
    }

    /// Returns `kind` if the connection has closed, in which case nothing was sent.
    fn send_batch(&mut self, pipeline: Pipeline, kind: BatchKind) -> Option<BatchKind> {
        let mut connection = self.connection.clone();
        let replies =
            async move { connection.send_packed_commands(&pipeline, 0, pipeline.len()).await };
        let mut replies: BoxFuture<_> = Box::pin(tokio::task::unconstrained(replies));
        // The first poll queues it. No reply can come yet, since the socket is on this thread.
        if replies.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            return Some(kind);
        }
        self.pending_batches.push_back(PendingBatch { kind, replies });
        None
    }

    /// The result of the oldest pending batch. Pending forever while there is none.
    pub(super) async fn receive_result(&mut self) -> BatchResult {
        let replies = poll_fn(|cx| {
            let Some(batch) = self.pending_batches.front_mut() else { return Poll::Pending };
            Poll::Ready(ready!(batch.replies.as_mut().poll(cx)))
        });
        let mut replies = match replies.await {
            Ok(replies) => replies,
            Err(error) => return BatchResult::Disconnected(error),
        };
        match self.pending_batches.pop_front().map(|batch| batch.kind) {
            Some(BatchKind::Calls(calls)) => {
                replies.drain(..replies.len().saturating_sub(calls.sizes.len()));
                BatchResult::Calls(calls, replies)
            }
            Some(BatchKind::Check(check)) => self.record_check(check, replies),
            Some(BatchKind::Ping) | None => BatchResult::Other,
        }
    }

    /// Lets every waiting request continue without its reply, which is still read if it arrives.
    pub(super) fn stop_waiting(&self) {
        for batch in &self.pending_batches {
            if let BatchKind::Calls(calls) = &batch.kind {
                calls.jobs.iter().for_each(Job::stop_waiting);
            }
        }
    }

    /// Closes the connection. Jobs in flight may have run, so only idempotent ones that are owed
    /// return to `queue`. Returns whether any job was in flight.
    pub(super) fn close(self, queue: &mut Vec<Job>) -> bool {
        let mut had_jobs = false;
        for batch in self.pending_batches {
            let BatchKind::Calls(calls) = batch.kind else { continue };
            had_jobs = true;
            for job in calls.jobs {
                if job.ticket.is_owed() && job.work.is_idempotent() {
                    queue.push(job);
                } else {
                    job.finish(JobOutcome::Unknown);
                }
            }
        }
        had_jobs
    }
}
