//! Batches of quota that Redis has reserved for one busy key, which this instance spends without a
//! round trip and then commits.

mod batch;
mod demand;

use super::{
    client::{BatchCall, Request, SendBatchCall},
    latest_allowance::LatestAllowance,
};
use crate::model::{Allowance, Decision, Op};
use batch::MIN_REQUESTS_PER_SHARE;
pub(super) use batch::{Batch, BatchRequest, BatchTerms, Grant};
use demand::Demand;

/// A batch is at most 1/32 of what the key has remaining.
const BATCHES_PER_REMAINING: u32 = 32;
/// Costs that vary leave a remainder of each batch. With this many, no more are requested.
const MAX_BATCHES: usize = 16;

pub(super) struct PrefetchCache {
    terms: BatchTerms,
    /// Oldest first. Only the last can be awaiting its grant.
    batches: Vec<Batch>,
    demand: Demand,
    /// It counts the batches as used.
    latest: LatestAllowance,
    /// The next batch is requested when no more than this is unspent.
    low_watermark: u32,
    next_id: u64,
    last_commit_at: u64,
}

impl PrefetchCache {
    pub(super) fn new(terms: BatchTerms, now: u64) -> Self {
        Self {
            terms,
            batches: Vec::new(),
            demand: Demand::default(),
            latest: LatestAllowance::NONE,
            low_watermark: 0,
            // Above every id that the key had before it was evicted.
            next_id: now,
            last_commit_at: 0,
        }
    }

    pub(super) fn has_batches(&self) -> bool {
        !self.batches.is_empty()
    }

    /// Whether Redis may have counted a batch of this instance against a request `sent` then.
    pub(super) fn had_batches_at(&self, sent: u64) -> bool {
        self.has_batches() || self.last_commit_at >= sent
    }

    /// Admits a request from a batch, if one has enough unspent.
    #[inline]
    pub(super) fn spend(&mut self, quota_hash: u64, cost: u32, now: u64) -> Option<Decision> {
        let index = self.find_batch(quota_hash, cost, now)?;
        let batch = &mut self.batches[index];
        let (stamp, _) = batch.granted?;
        batch.unspent -= cost;
        batch.last_use = batch.last_use.max(now);
        self.demand.add(cost, self.terms.lifetime, now);
        Some(self.build_admission(now).with_stamp(stamp))
    }

    /// What [`spend`](Self::spend) would answer, with nothing spent.
    pub(super) fn quote(&self, quota_hash: u64, cost: u32, now: u64) -> Option<Decision> {
        self.find_batch(quota_hash, cost, now).map(|_| self.build_admission(now))
    }

    /// Changes a charge within the uncommitted batch that has its `stamp`, if that can absorb it.
    pub(super) fn settle(
        &mut self,
        quota_hash: u64,
        stamp: u64,
        charged: u32,
        actual: u32,
        now: u64,
    ) -> Option<Decision> {
        let batch = self.batches.iter_mut().find(|batch| batch.has_stamp(stamp))?;
        let unspent = batch.unspent.checked_add(charged)?.checked_sub(actual)?;
        if quota_hash != self.terms.quota_hash || unspent > batch.request.amount {
            return None;
        }
        if actual > charged {
            if now >= batch.expires {
                return None;
            }
            batch.last_use = batch.last_use.max(now);
        }
        batch.unspent = unspent;
        self.demand.settle(charged, actual);
        Some(self.build_admission(now))
    }

    /// Records Redis's `decision` of a request, and adds to its allowance what is unspent here.
    pub(super) fn record_reply(
        &mut self,
        terms: BatchTerms,
        request: &Request,
        decision: &mut Decision,
        now: u64,
        send: SendBatchCall<'_>,
    ) {
        let admitted_cost = match request.op {
            Op::Acquire { cost, .. } if decision.is_admitted() => cost,
            _ => 0,
        };
        let is_same_quota = terms.quota_hash == self.terms.quota_hash;
        if is_same_quota || admitted_cost > 0 {
            self.latest.update(decision.allowance, request.sent, now);
        }
        if decision.is_admitted() {
            decision.allowance.remaining = self.add_unspent(decision.allowance);
        }
        if admitted_cost == 0 {
            return;
        }
        if !is_same_quota {
            self.commit_if(|_| true, now, send);
            (self.terms, self.demand, self.low_watermark) = (terms, Demand::default(), 0);
            self.latest = LatestAllowance {
                allowance: decision.allowance,
                sent: request.sent,
                received: now,
            };
        }
        self.demand.add(admitted_cost, self.terms.lifetime, now);
        self.refill(admitted_cost, now, send);
    }

    /// Records the outcome of `request`: no `grant` if it was rejected or its reply was lost.
    /// Returns when the batch expires, unless it is already over.
    pub(super) fn record_grant(
        &mut self,
        request: &BatchRequest,
        grant: Option<Grant>,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> Option<u64> {
        let index = self.batches.iter().position(|batch| batch.request.id == request.id);
        let unknown = || Batch { expires: 0, ..Batch::new(*request) };
        let mut batch = index.map_or_else(unknown, |index| self.batches.remove(index));
        let Some(Grant { reply, expires }) = grant else {
            self.latest.allowance.remaining /= 2;
            return None;
        };
        (batch.granted, batch.unspent) = (Some((reply.decision.stamp, reply.time)), request.amount);
        batch.expires = batch.expires.min(expires);
        if batch.expires <= now {
            self.last_commit_at = now;
            send(BatchCall::Commit(batch.to_commit()?));
            return None;
        }
        self.latest.update(reply.decision.allowance, request.sent, now);
        self.batches.push(batch);
        Some(expires)
    }

    /// Commits the selected batches, and returns how much of them was unspent. One that is not
    /// granted yet is committed as soon as it is.
    pub(super) fn commit_if(
        &mut self,
        is_selected: impl Fn(&Batch) -> bool,
        now: u64,
        send: SendBatchCall<'_>,
    ) -> u32 {
        let mut unspent = 0;
        self.batches.retain_mut(|batch| {
            if !is_selected(batch) {
                return true;
            }
            batch.expires = 0;
            let Some(commit) = batch.to_commit() else { return true };
            send(BatchCall::Commit(commit));
            (unspent, self.last_commit_at) = (unspent + batch.unspent, now);
            false
        });
        self.latest.allowance.credit(unspent);
        unspent
    }

    /// Requests the next batch, if it is time for one and requests of `cost` would use it.
    #[inline]
    pub(super) fn refill(&mut self, cost: u32, now: u64, send: SendBatchCall<'_>) {
        let round_trip = self.latest.received.saturating_sub(self.latest.sent);
        let horizon = now + 2 * round_trip + self.terms.lifetime / 16;
        let is_usable = |batch: &&Batch| batch.unspent >= cost && batch.expires > horizon;
        let usable: u32 = self.batches.iter().filter(is_usable).map(|batch| batch.unspent).sum();
        if usable <= self.low_watermark
            && self.batches.last().is_none_or(|batch| batch.granted.is_some())
            && self.terms.lifetime >= 2 * round_trip
            && self.terms.max_unspent / MIN_REQUESTS_PER_SHARE >= cost
        {
            self.request_batch(usable, cost, now, send);
        }
    }

    fn request_batch(&mut self, usable: u32, cost: u32, now: u64, send: SendBatchCall<'_>) {
        let BatchTerms { lifetime, max_unspent, .. } = self.terms;
        let target = self.demand.estimate(lifetime, now).saturating_mul(3) / 4;
        let amount = (target.min(max_unspent.into()) as u32)
            .saturating_sub(usable)
            .min(max_unspent.saturating_sub(self.sum_unspent()))
            .min(self.latest.allowance.remaining() / BATCHES_PER_REMAINING);
        // A batch takes two operations, so a smaller one would save none.
        if amount / 3 < cost {
            return;
        }
        // Exhausted batches wait until now, so that their commits share a call with the request.
        self.commit_if(|batch| batch.unspent < cost, now, send);
        if self.batches.len() < MAX_BATCHES {
            self.low_watermark = (usable + amount) / 3;
            self.next_id += 1;
            let request = BatchRequest { id: self.next_id, amount, sent: now, terms: self.terms };
            self.batches.push(Batch::new(request));
            send(BatchCall::Reserve(request));
        }
    }

    #[inline]
    fn find_batch(&self, quota_hash: u64, cost: u32, now: u64) -> Option<usize> {
        let has_room = |batch: &Batch| batch.unspent >= cost.max(1) && now < batch.expires;
        self.batches.iter().position(has_room).filter(|_| quota_hash == self.terms.quota_hash)
    }

    #[inline]
    fn sum_unspent(&self) -> u32 {
        self.batches.iter().map(|batch| batch.unspent).sum()
    }

    #[inline]
    fn add_unspent(&self, allowance: Allowance) -> u64 {
        allowance.remaining.saturating_add(self.sum_unspent().into()).min(allowance.limit)
    }

    #[inline]
    fn build_admission(&self, now: u64) -> Decision {
        let allowance = self.latest.allowance.aged(now.saturating_sub(self.latest.received));
        let remaining = self.add_unspent(allowance);
        Decision::admit().with_allowance(Allowance { remaining, ..allowance })
    }
}
