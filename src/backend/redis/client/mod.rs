//! One limiter's decisions about what to ask Redis, and what to answer without it: the key cache,
//! prefetch and the fallback. It does no I/O and is given the time, so tests can run a fleet of
//! clients on a virtual clock.

mod request;

use std::{
    hash::BuildHasher,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    cache::{CachedKey, MAX_CACHED_KEYS},
    fallback::{Fallback, LOCAL_STAMP, reject_as_unavailable},
    prefetch::{BatchRequest, BatchTerms},
    script::ServerReply,
};
use crate::{
    algorithm::AlgorithmConfig,
    backend::{failure::OnFailure, memory::Memory},
    model::{Decision, Limit, Op, OpContext, Reason},
    util::{
        clock::SECOND,
        hash::{KeyDigest, SeededState},
        key_table::KeyTable,
    },
};
pub(super) use request::{BatchCall, Command, NextStep, Request, SendBatchCall};

/// Up to this long, Redis's silence may be a pause that is about to end.
const MAX_PAUSE: u64 = SECOND;
/// The time allowed for reconnecting and asking once a pause has ended.
const RECOVERY_TIME: u64 = SECOND / 4;

pub(super) struct Client {
    pub(super) config: AlgorithmConfig,
    pub(super) fallback: Fallback,
    shared: Arc<SharedState>,
    prefetches: bool,
    /// See [`Backend::expect_bans`](crate::Backend::expect_bans).
    expects_bans: AtomicBool,
}

/// The part of a client that does not depend on the limiter's settings. The backends that a
/// policy's reloads build for one rule share it, so that a reload forgets nothing.
pub(crate) struct SharedState {
    keys: KeyTable<CachedKey>,
    quota_hasher: SeededState,
    /// When the first request of the latest run of failures was sent.
    outage_start: AtomicU64,
    /// When a request last failed, or 0 if there has been a reply since.
    last_failure: AtomicU64,
}

impl Default for SharedState {
    fn default() -> Self {
        Self {
            keys: KeyTable::new(MAX_CACHED_KEYS),
            quota_hasher: SeededState::default(),
            outage_start: AtomicU64::new(0),
            last_failure: AtomicU64::new(0),
        }
    }
}

impl Client {
    /// `memory` holds the quota, and the fallback's counts. `shared` may be shared only by clients
    /// with the same store, name and algorithm.
    pub(super) fn new(
        config: AlgorithmConfig,
        memory: Memory,
        instance_count: u32,
        prefetches: bool,
        shared: Arc<SharedState>,
    ) -> Self {
        let fallback = Fallback { memory, instance_count };
        Self { config, fallback, shared, prefetches, expects_bans: AtomicBool::new(false) }
    }

    /// Turns prefetch off, since a ban must apply to the next request on every instance.
    pub(super) fn expect_bans(&self) {
        self.expects_bans.store(true, Relaxed);
    }

    /// A batch under guessed limits would fix the end of a calendar period.
    #[inline]
    fn may_prefetch(&self, request: &Request) -> bool {
        self.prefetches && !self.expects_bans.load(Relaxed) && !request.context.is_guess
    }

    #[inline]
    pub(super) fn new_request(
        &self,
        key: &[u8],
        limits: &[Limit],
        op: Op,
        context: OpContext,
        now: u64,
    ) -> Request {
        Request {
            digest: self.shared.keys.hasher.digest(key),
            op,
            context,
            // A leaky bucket's `max_delay` decides how much it holds.
            quota_hash: self.shared.quota_hasher.hash_one((limits, self.config.max_delay)),
            sent: now,
            is_retry: false,
            has_waited: false,
        }
    }

    /// Answers `request` if Redis is not needed for it. With `None`, send it.
    #[inline]
    pub(super) fn start(
        &self,
        key: &[u8],
        limits: &[Limit],
        request: &Request,
        send: SendBatchCall<'_>,
    ) -> Option<Decision> {
        let (digest, now) = (request.digest, request.sent);
        match request.op {
            Op::Acquire { .. } | Op::Quote { .. } => {
                let may_prefetch = self.may_prefetch(request);
                self.with_cached(digest, |cached| {
                    cached.answer_locally(request, may_prefetch, send)
                })?
            }
            Op::Settle { stamp, charged, actual, .. } if stamp & LOCAL_STAMP != 0 => {
                self.with_cached(digest, |cached| {
                    cached.allowances.adjust_fallback_usage(limits, charged, actual);
                });
                let decision = self.fallback.apply(key, limits, request.op, &request.context);
                Some(decision.from_fallback())
            }
            Op::Settle { .. } => {
                self.upsert(digest, now, |cached| cached.settle(limits, request, send))
            }
            // Redis reports only committed usage.
            Op::Peek => {
                self.with_cached(digest, |cached| cached.commit_batches(now, send));
                None
            }
            Op::Block { .. } => {
                self.upsert(digest, now, |cached| cached.invalidate(now, send));
                None
            }
            Op::Reset => {
                self.upsert(digest, now, |cached| cached.reset(now, send));
                self.fallback.reset(key, limits);
                None
            }
        }
    }

    pub(super) fn record_reply(
        &self,
        limits: &[Limit],
        request: &mut Request,
        reply: &ServerReply,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> NextStep {
        // Read first, so that threads do not contend for the cache line while Redis is up.
        if self.shared.last_failure.load(Relaxed) != 0 {
            self.shared.last_failure.store(0, Relaxed);
        }
        if let Op::Acquire { ban, .. } | Op::Settle { ban, .. } = request.op
            && !ban.is_zero()
        {
            self.expect_bans();
        }
        let may_prefetch = self.may_prefetch(request);
        let terms = may_prefetch.then(|| BatchTerms::new(self.config, limits, request.quota_hash));
        let decision = self.upsert(request.digest, now, |cached| {
            cached.record_reply(self.config, limits, request, reply, terms.flatten(), now, send)
        });
        decision.map_or_else(
            || {
                (request.is_retry, request.sent) = (true, now);
                NextStep::Send
            },
            NextStep::Done,
        )
    }

    /// Follows the failure mode. A settlement is on its way or queued, and is answered as a peek.
    pub(super) fn record_failure(
        &self,
        key: &[u8],
        limits: &[Limit],
        request: &mut Request,
        on_failure: OnFailure,
        now: u64,
    ) -> NextStep {
        let SharedState { outage_start, last_failure, .. } = &*self.shared;
        if request.sent > last_failure.load(Relaxed) + MAX_PAUSE {
            outage_start.store(request.sent, Relaxed);
        }
        last_failure.store(now, Relaxed);
        let may_wait = !request.has_waited
            && request.sent <= outage_start.load(Relaxed) + MAX_PAUSE
            && now < request.sent + MAX_PAUSE + RECOVERY_TIME
            && matches!(request.op, Op::Acquire { .. } | Op::Quote { .. });
        let (mut op, mut context) = (request.op, request.context);
        match &mut op {
            Op::Settle { .. } => (op, context.reservation) = (Op::Peek, None),
            Op::Acquire { ban, .. } if may_wait => *ban = std::time::Duration::ZERO,
            _ => {}
        }
        let decision = match (op, on_failure) {
            (Op::Reset | Op::Block { .. }, _) | (_, OnFailure::Refuse) => reject_as_unavailable(),
            (_, OnFailure::Allow) => Decision::admit(),
            (_, OnFailure::Local) => {
                // Under the key's lock, so that concurrent requests cannot share one budget.
                let mut entry = self.shared.keys.lock_entry(request.digest);
                let cached = entry.get_mut().map(|cached| &mut cached.allowances);
                let decision =
                    self.fallback.decide(self.config, key, limits, op, &context, cached, now);
                // Redis may have room for what the fallback has not.
                if may_wait
                    && matches!(
                        decision.reason,
                        Some(Reason::RateLimited | Reason::StoreUnavailable)
                    )
                {
                    request.has_waited = true;
                    return NextStep::WaitUntil(request.sent + MAX_PAUSE + RECOVERY_TIME);
                }
                decision
            }
        };
        NextStep::Done(decision.from_fallback())
    }

    /// Records the outcome of a [`BatchCall::Reserve`], with no `reply` if it failed. If the batch
    /// was granted, returns when to call [`expire_batch`](Self::expire_batch).
    pub(super) fn record_grant(
        &self,
        digest: KeyDigest,
        batch: &BatchRequest,
        reply: Option<&ServerReply>,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> Option<u64> {
        self.upsert(digest, now, |cached| cached.record_grant(batch, reply, now, send))
    }

    /// Commits `batch`, unless that has been done.
    pub(super) fn expire_batch(
        &self,
        digest: KeyDigest,
        batch: &BatchRequest,
        now: u64,
        send: SendBatchCall<'_>,
    ) {
        self.with_cached(digest, |cached| cached.expire_batch(batch, now, send));
    }

    /// Drops some expired keys. Nothing else visits an idle key.
    pub(super) fn sweep(&self, now: u64) {
        self.shared.keys.sweep_next_shards(now);
        self.fallback.memory.sweep();
    }

    #[inline]
    fn with_cached<T>(
        &self,
        digest: KeyDigest,
        visit: impl FnOnce(&mut CachedKey) -> T,
    ) -> Option<T> {
        self.shared.keys.lock_entry(digest).get_mut().map(visit)
    }

    fn upsert<T>(
        &self,
        digest: KeyDigest,
        now: u64,
        update: impl FnOnce(&mut CachedKey) -> T,
    ) -> T {
        self.shared.keys.upsert(digest, now, CachedKey::default, update)
    }
}
