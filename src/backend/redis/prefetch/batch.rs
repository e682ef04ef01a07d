//! One batch: how large and long-lived it may be, and the commands that reserve and commit it.

use std::time::Duration;

use crate::{
    algorithm::{AlgorithmConfig, Kind, stamp},
    backend::redis::{client::Command, script::ServerReply},
    model::{
        Allowance, BatchOp, Limit, MAX_BATCH_LIFETIME, MIN_BATCHES_PER_PERIOD, Op, OpContext, Quota,
    },
};

/// An instance holds at most 1/1,024 of the smallest count, so fifty hold under 5% of it.
const SHARES_PER_COUNT: u32 = 1_024;
/// A key is prefetched only if an instance's share is worth this many requests.
pub(super) const MIN_REQUESTS_PER_SHARE: u32 = 4;
/// Redis grants a batch only if the key has room for this many of them, since the instance's own
/// estimate of the room may be out of date.
const MIN_BATCHES_OF_ROOM: u64 = 16;

/// The settings under which batches are taken.
#[derive(Clone, Copy)]
pub(crate) struct BatchTerms {
    pub(crate) config: AlgorithmConfig,
    pub(crate) quota: Quota,
    pub(crate) quota_hash: u64,
    /// In microseconds, from when a batch is requested.
    pub(crate) lifetime: u64,
    /// The most that one instance holds for one key.
    pub(super) max_unspent: u32,
}

impl BatchTerms {
    /// `None` if the algorithm cannot be prefetched, or the limits are too small for it.
    pub(crate) fn new(config: AlgorithmConfig, limits: &[Limit], quota_hash: u64) -> Option<Self> {
        let batches_per_period = match config.kind {
            Kind::SlidingWindow => MIN_BATCHES_PER_PERIOD.max(config.slots.into()),
            Kind::FixedWindow => MIN_BATCHES_PER_PERIOD,
            _ if limits.iter().all(Limit::is_calendar) => MIN_BATCHES_PER_PERIOD,
            _ => return None,
        };
        let max_unspent = limits.iter().map(Limit::count).min()? / SHARES_PER_COUNT;
        let shortest_period = limits.iter().map(Limit::span).min()?;
        let lifetime = (shortest_period / batches_per_period).min(MAX_BATCH_LIFETIME);
        (max_unspent >= MIN_REQUESTS_PER_SHARE && lifetime > 0).then(|| {
            let quota = Quota::unlimited().with_all(limits);
            Self { config, quota, quota_hash, lifetime, max_unspent }
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct BatchRequest {
    /// Unique within its key on this instance.
    pub(crate) id: u64,
    pub(crate) amount: u32,
    pub(crate) sent: u64,
    pub(crate) terms: BatchTerms,
}

impl BatchRequest {
    fn margin(&self) -> u64 {
        u64::from(self.amount) * (MIN_BATCHES_OF_ROOM - 1)
    }

    /// A charge under limits that are lowered by the margin.
    pub(crate) fn to_command(self) -> Command {
        let BatchTerms { config, quota, lifetime, .. } = self.terms;
        let add_lowered = |lowered: Quota, limit: &Limit| {
            lowered.with_all(&[limit.with_count(limit.count_u64() - self.margin())])
        };
        let batch = Some(BatchOp::Reserve { lifetime: lifetime as u32 });
        Command {
            config,
            quota: quota.limits().iter().fold(Quota::unlimited(), add_lowered),
            op: Op::Acquire { cost: self.amount, max_delay: Duration::MAX, ban: Duration::ZERO },
            context: OpContext { batch, ..OpContext::NONE },
        }
    }
}

/// Redis's reply to a [`BatchRequest`] that it granted.
pub(crate) struct Grant {
    /// As an ordinary charge of the amount would have been answered.
    pub(crate) reply: ServerReply,
    /// By this instance's clock.
    pub(super) expires: u64,
}

impl Grant {
    /// `None` if the request was rejected.
    pub(crate) fn new(request: &BatchRequest, reply: &ServerReply) -> Option<Self> {
        let (mut reply, BatchTerms { config, quota, mut lifetime, .. }) = (*reply, request.terms);
        let allowances = reply.allowances.iter_mut().chain([&mut reply.decision.allowance]);
        for allowance in allowances.filter(|allowance| allowance.period != Allowance::NONE.period) {
            allowance.limit += request.margin();
            allowance.remaining += request.margin();
        }
        // Redis read its clock after the request was sent, so the batch can only expire early.
        if config.kind == Kind::FixedWindow {
            let (time, _) = stamp::unpack(reply.decision.stamp);
            let windows = quota.limits().iter().filter(|limit| !limit.is_calendar());
            lifetime =
                windows.map(|limit| limit.period - time % limit.period).fold(lifetime, u64::min);
        }
        reply.decision.is_admitted().then_some(Self { reply, expires: request.sent + lifetime })
    }
}

pub(crate) struct Batch {
    pub(super) unspent: u32,
    /// From this time on it can only be committed.
    pub(super) expires: u64,
    pub(super) last_use: u64,
    /// The stamp of its charge, and Redis's time then. `None` until Redis has replied.
    pub(super) granted: Option<(u64, u64)>,
    pub(crate) request: BatchRequest,
}

impl Batch {
    pub(super) fn new(request: BatchRequest) -> Self {
        let expires = request.sent + request.terms.lifetime;
        Self { unspent: 0, expires, last_use: request.sent, granted: None, request }
    }

    pub(crate) fn has_stamp(&self, stamp: u64) -> bool {
        self.granted.is_some_and(|(own_stamp, _)| own_stamp == stamp)
    }

    /// `None` until it is granted.
    pub(super) fn to_commit(&self) -> Option<Command> {
        let ((stamp, granted_at), BatchRequest { amount, sent, terms, .. }) =
            (self.granted?, self.request);
        // The grant came after `sent`, so the last use is never dated early.
        let last_use_offset = (self.last_use - sent) as u32;
        let batch = Some(BatchOp::Commit { granted_at, last_use_offset });
        Some(Command {
            config: terms.config,
            quota: terms.quota,
            op: Op::Settle {
                stamp,
                charged: amount,
                actual: amount - self.unspent,
                ban: Duration::ZERO,
            },
            context: OpContext { batch, ..OpContext::NONE },
        })
    }
}
