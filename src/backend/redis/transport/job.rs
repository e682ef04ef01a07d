//! One operation on one key, on its way to Redis.

use std::{sync::Arc, time::Duration};

use super::{
    backlog::Ticket,
    exchange::{Exchange, JobOutcome},
};
use crate::{
    algorithm::{AlgorithmConfig, Kind, TokenBucket},
    backend::redis::{name::Digest, script::ServerReply},
    model::{BatchOp, Op, OpContext, Quota, Reservation},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeaseAction {
    Take,
    /// Ignores the cap, so that a running request is counted again after Redis has lost it.
    Renew,
    Release,
}

#[derive(Clone, Copy)]
pub(crate) struct LeaseOp {
    pub(crate) action: LeaseAction,
    pub(crate) id: u128,
    pub(crate) max: u32,
    pub(crate) millis: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Limit { config: AlgorithmConfig, quota: Quota, op: Op, context: OpContext },
    Lease(LeaseOp),
}

impl Work {
    /// Jobs can share a call if they share this. `None` is a lease.
    pub(super) fn script(&self) -> Option<Kind> {
        if let Self::Limit { config, .. } = self { Some(config.kind) } else { None }
    }

    /// Whether it must reach Redis even if nobody waits for it.
    pub(crate) fn is_owed(&self) -> bool {
        match self {
            Self::Limit { op: Op::Settle { charged, actual, ban, .. }, context, .. } => {
                let is_renewal = matches!(context.reservation, Some(Reservation::Open { .. }));
                !(is_renewal && charged == actual && ban.is_zero())
            }
            Self::Limit { .. } => false,
            Self::Lease(op) => op.action == LeaseAction::Release,
        }
    }

    /// Whether running it twice has the effect of running it once: a lease's operations, and the
    /// commit of a batch.
    pub(super) fn is_idempotent(&self) -> bool {
        match self {
            Self::Limit { context, .. } => matches!(context.batch, Some(BatchOp::Commit { .. })),
            Self::Lease(_) => true,
        }
    }

    /// A write that lasts a millisecond, by the same script as `like`. A replica, a full server
    /// and a narrow ACL all refuse it.
    pub(crate) fn probe(like: Option<&Self>) -> Self {
        let config = match like {
            Some(Self::Lease(_)) => {
                return Self::Lease(LeaseOp {
                    action: LeaseAction::Renew,
                    id: 0,
                    max: 1,
                    millis: 1,
                });
            }
            Some(Self::Limit { config, .. }) => *config,
            None => TokenBucket.into(),
        };
        let op = Op::Acquire { cost: 1, max_delay: Duration::MAX, ban: Duration::ZERO };
        let quota = Quota::per(u32::MAX, Duration::from_millis(1));
        Self::Limit { config, quota, op, context: OpContext::default() }
    }
}

/// Dropping a job tells whoever waits for it that it did not run.
pub(crate) struct Job {
    pub(super) stem: Arc<str>,
    pub(super) digest: Digest,
    pub(super) work: Work,
    pub(super) ticket: Ticket,
    pub(crate) exchange: Option<Arc<Exchange>>,
    /// The charge or the lease that this job changes, if its answer had not come in time.
    pub(crate) follows: Option<Arc<Exchange>>,
    /// How often a reply has said that it did not run.
    pub(super) retry_count: u8,
    /// Its slot is moving, and it must go after `ASKING`.
    pub(super) is_asking: bool,
}

pub(super) enum Readiness {
    Ready,
    Waiting,
    Unnecessary,
}

impl Job {
    pub(crate) fn new(stem: &Arc<str>, digest: Digest, work: Work, ticket: Ticket) -> Self {
        let (stem, exchange, follows) = (stem.clone(), None, None);
        Self { stem, digest, work, ticket, exchange, follows, retry_count: 0, is_asking: false }
    }

    pub(super) fn has_key_of(&self, other: &Self) -> bool {
        self.digest == other.digest && self.stem == other.stem
    }

    pub(super) fn finish(mut self, outcome: JobOutcome) {
        if let Some(exchange) = self.exchange.take() {
            exchange.resolve(outcome);
        }
        if let JobOutcome::Answered(_) = outcome {
            self.ticket.mark_delivered();
        }
    }

    /// Lets the request go on without the answer.
    pub(super) fn stop_waiting(&self) {
        if let Some(exchange) = &self.exchange {
            exchange.stop_waiting();
        }
    }

    /// Whether it can go. A settlement takes its stamp from the charge that it follows.
    pub(super) fn check_readiness(&mut self) -> Readiness {
        let Some(earlier) = &self.follows else { return Readiness::Ready };
        match (earlier.outcome(), &mut self.work) {
            (None, _) => return Readiness::Waiting,
            (Some(JobOutcome::Answered(ServerReply { decision: charge, .. })), work)
                if charge.is_admitted() =>
            {
                if let Work::Limit { op: Op::Settle { stamp, .. }, context, .. } = work {
                    *stamp = charge.stamp;
                    context.reservation.take_if(|_| charge.reservation_lifetime == 0);
                }
            }
            (Some(JobOutcome::Unknown), Work::Lease(_)) => {}
            // With no stamp it cannot be sent, so it counts as lost.
            (Some(JobOutcome::Unknown), _) => return Readiness::Unnecessary,
            _ => {
                self.ticket.mark_delivered();
                return Readiness::Unnecessary;
            }
        }
        self.follows = None;
        Readiness::Ready
    }
}

/// For a node that is down: fails the jobs from `from` on, but for those that are owed, which wait
/// with nobody waiting for them.
pub(super) fn keep_only_owed(jobs: &mut Vec<Job>, from: usize) {
    jobs.extract_if(from.., |job| !job.ticket.is_owed()).for_each(drop);
    jobs[from..].iter().for_each(Job::stop_waiting);
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(exchange) = &self.exchange {
            exchange.resolve(JobOutcome::NotRun);
        }
    }
}
