//! What this instance knows about one key: Redis's latest allowances and rejections, and its
//! prefetched batches. Times are in microseconds, by this instance's clock.

mod allowances;
mod rejections;

use super::{
    client::{Request, SendBatchCall},
    latest_allowance::LatestAllowance,
    prefetch::{Batch, BatchRequest, BatchTerms, Grant, PrefetchCache},
    script::ServerReply,
};
use crate::{
    algorithm::AlgorithmConfig,
    model::{Decision, Limit, Op, Reason},
    util::{
        clock::SECOND,
        key_table::{Evictable, PROTECTED},
    },
};
pub(super) use allowances::{Budget, CachedAllowances};
use rejections::CachedRejections;

pub(super) const MAX_CACHED_KEYS: usize = 110_000;
/// The longest that a reply is reused without asking Redis.
const MAX_REPLY_AGE: u64 = SECOND;

#[derive(Default)]
pub(super) struct CachedKey {
    pub(super) allowances: CachedAllowances,
    rejections: CachedRejections,
    /// With the hash of the limits that it was reported under.
    latest: Option<(LatestAllowance, u64)>,
    /// When this instance last settled, blocked or reset the key. A reply to an earlier request
    /// answers no other request, though the fallback may continue from it.
    changed_at: u64,
    reset_at: u64,
    /// Only for a key that has been busy.
    prefetch: Option<Box<PrefetchCache>>,
}

impl Evictable for CachedKey {
    type Context = u64;

    fn is_expired(&self, now: u64) -> bool {
        self.eviction_priority(now) == 0
    }

    /// Rises with the share of a limit that is used. A key with a batch ranks above a full one,
    /// and a banned key above all.
    fn eviction_priority(&self, now: u64) -> u64 {
        if self.allowances.is_banned(now) {
            PROTECTED + 2
        } else if self.prefetch.as_ref().is_some_and(|prefetch| prefetch.has_batches()) {
            PROTECTED + 1
        } else {
            self.allowances.used_share(now).max(u64::from(now < self.changed_at + MAX_REPLY_AGE))
        }
    }
}

impl CachedKey {
    /// The answer to an `Acquire` or a `Quote`, if it need not go to Redis.
    #[inline]
    pub(super) fn answer_locally(
        &mut self,
        request: &Request,
        may_prefetch: bool,
        send: SendBatchCall<'_>,
    ) -> Option<Decision> {
        let now = request.sent;
        if let Some(decision) = self.answer_from_batch(request, may_prefetch, now, send) {
            return Some(decision);
        }
        if let Some(rejection) = self.rejections.find(request) {
            return Some(rejection);
        }
        let (Op::Quote { cost }, Some((latest, quota_hash))) = (request.op, self.latest) else {
            return None;
        };
        let age = now.saturating_sub(latest.received);
        let is_usable = latest.sent > self.changed_at
            && age < MAX_REPLY_AGE
            && quota_hash == request.quota_hash
            && latest.allowance.remaining >= cost.max(1).into();
        is_usable.then(|| Decision::admit().with_allowance(latest.allowance.aged(age)))
    }

    #[inline]
    fn answer_from_batch(
        &mut self,
        request: &Request,
        may_prefetch: bool,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> Option<Decision> {
        let prefetch = self.prefetch.as_mut()?;
        match request.op {
            Op::Acquire { cost, .. } => {
                let decision = prefetch.spend(request.quota_hash, cost, now)?;
                if may_prefetch {
                    prefetch.refill(cost, now, send);
                }
                Some(decision)
            }
            Op::Quote { cost } => prefetch.quote(request.quota_hash, cost, now),
            _ => None,
        }
    }

    /// Returns the request's decision, or `None` if it should be sent again. `terms` is `None` if
    /// nothing may be prefetched under `limits`.
    #[expect(clippy::too_many_arguments)]
    pub(super) fn record_reply(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        request: &Request,
        reply: &ServerReply,
        terms: Option<BatchTerms>,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> Option<Decision> {
        let mut decision = reply.decision;
        // This instance's own batches must not be what rejects its request.
        if decision.is_blocked_by_reservations
            && !request.is_retry
            && matches!(request.op, Op::Acquire { .. } | Op::Quote { .. })
            && self.prefetch.as_ref().is_some_and(|prefetch| prefetch.had_batches_at(request.sent))
        {
            let answer = self.answer_from_batch(request, false, now, send);
            if answer.is_none() {
                self.commit_batches(now, send);
            }
            return answer;
        }
        // A key is busy from its second reply within the lifetime of one batch.
        if let Some(terms) = terms
            && self.latest.is_some_and(|(latest, _)| now < latest.received + terms.lifetime)
        {
            self.prefetch.get_or_insert_with(|| Box::new(PrefetchCache::new(terms, now)));
        }
        self.record_allowances(config, limits, request.quota_hash, reply, request.sent, now);
        if request.sent > self.changed_at {
            self.rejections.record(request, decision, now);
        }
        if decision.reason == Some(Reason::Banned) {
            self.commit_batches(now, send);
        } else if let (Some(prefetch), Some(terms)) = (&mut self.prefetch, terms) {
            prefetch.record_reply(terms, request, &mut decision, now, send);
        }
        Some(decision)
    }

    fn record_allowances(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        quota_hash: u64,
        reply: &ServerReply,
        sent: u64,
        now: u64,
    ) {
        let latest = LatestAllowance { allowance: reply.decision.allowance, sent, received: now };
        if sent >= self.reset_at && self.latest.is_none_or(|(old, _)| latest.supersedes(&old)) {
            self.latest = Some((latest, quota_hash));
            self.allowances.record(config, limits, reply, now);
        }
    }

    /// Returns when the batch expires, if it was granted.
    pub(super) fn record_grant(
        &mut self,
        batch: &BatchRequest,
        reply: Option<&ServerReply>,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> Option<u64> {
        let grant = reply.and_then(|reply| Grant::new(batch, reply));
        let BatchTerms { config, quota, quota_hash, .. } = batch.terms;
        if let Some(grant) = &grant {
            self.record_allowances(
                config,
                quota.limits(),
                quota_hash,
                &grant.reply,
                batch.sent,
                now,
            );
        }
        // The key may have been evicted meanwhile, and the batch must still be committed.
        let create = || Box::new(PrefetchCache::new(batch.terms, now));
        self.prefetch.get_or_insert_with(create).record_grant(batch, grant, now, send)
    }

    pub(super) fn expire_batch(&mut self, batch: &BatchRequest, now: u64, send: SendBatchCall<'_>) {
        self.commit_batches_if(|other| other.request.id == batch.id, now, send);
    }

    /// Commits every batch, at once or as soon as it is granted.
    pub(super) fn commit_batches(&mut self, now: u64, send: SendBatchCall<'_>) {
        self.commit_batches_if(|_| true, now, send);
    }

    fn commit_batches_if(
        &mut self,
        is_selected: impl Fn(&Batch) -> bool,
        now: u64,
        send: SendBatchCall<'_>,
    ) {
        let Some(prefetch) = &mut self.prefetch else { return };
        let unspent = prefetch.commit_if(is_selected, now, send);
        if unspent > 0 {
            self.rejections.clear();
            self.allowances.credit(unspent);
        }
    }

    /// Records a `Settle`. Returns its answer if a batch absorbed it, and it need not be sent.
    pub(super) fn settle(
        &mut self,
        limits: &[Limit],
        request: &Request,
        send: SendBatchCall<'_>,
    ) -> Option<Decision> {
        let Op::Settle { stamp, charged, actual, .. } = request.op else { return None };
        let now = request.sent;
        if let Some(prefetch) = &mut self.prefetch
            && request.context.reservation.is_none()
        {
            if let Some(answer) = prefetch.settle(request.quota_hash, stamp, charged, actual, now) {
                return Some(answer);
            }
            // Redis can refund only what has been committed.
            if actual < charged {
                self.commit_batches_if(|batch| batch.has_stamp(stamp), now, send);
            }
        }
        self.changed_at = now;
        self.rejections.clear();
        self.allowances.settle(limits, charged, actual);
        None
    }

    /// Makes the key's next request go to Redis.
    pub(super) fn invalidate(&mut self, now: u64, send: SendBatchCall<'_>) {
        self.commit_batches(now, send);
        self.rejections.clear();
        self.changed_at = now;
    }

    pub(super) fn reset(&mut self, now: u64, send: SendBatchCall<'_>) {
        self.invalidate(now, send);
        self.latest = None;
        (self.allowances, self.reset_at) = (CachedAllowances::default(), now);
    }
}
