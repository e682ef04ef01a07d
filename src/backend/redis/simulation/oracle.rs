//! A naive record of what each key was really charged, and the invariants that follow from it.

use std::collections::{BTreeMap, HashMap};

use super::{DAY, MILLI};
use crate::{
    algorithm::Kind,
    model::{Decision, Limit, Quota, Reason},
    util::clock::SECOND,
};

/// How long another instance may go on rejecting after room was freed: a cached rejection's
/// lifetime, and the latency.
const STALENESS: u64 = SECOND + 100 * MILLI;

struct Charge {
    time: u64,
    cost: u32,
    is_refunded: bool,
    /// The incarnation of the instance whose fallback admitted it, if Redis did not.
    fallback: Option<usize>,
}

struct BatchRecord {
    incarnation: usize,
    amount: u32,
    granted_at: u64,
    committed_at: Option<u64>,
    /// Its holder crashed or never got the reply.
    is_stranded: bool,
}

/// The sum of the charges that may still count against one limit.
#[derive(Default)]
struct ExpiringSum {
    /// The cost, by expiry and index.
    entries: BTreeMap<(u64, usize), u32>,
    sum: u64,
}

pub(super) struct KeyOracle {
    kind: Kind,
    /// The largest count that each limit ever has.
    quota: Quota,
    instance_count: u32,
    charges: Vec<Charge>,
    upper_bounds: Vec<ExpiringSum>,
    batches: Vec<BatchRecord>,
    pub(super) ban_end: u64,
}

impl KeyOracle {
    pub(super) fn new(kind: Kind, quota: Quota, instance_count: u32) -> Self {
        Self {
            kind,
            quota,
            instance_count,
            charges: Vec::new(),
            upper_bounds: quota.limits().iter().map(|_| ExpiringSum::default()).collect(),
            batches: Vec::new(),
            ban_end: 0,
        }
    }

    /// The length of the aligned windows of `limit`, or `None` if its window slides.
    fn get_window_length(&self, limit: &Limit) -> Option<u64> {
        if limit.is_calendar() {
            Some(DAY)
        } else {
            (self.kind == Kind::FixedWindow).then_some(limit.period)
        }
    }

    /// In a sliding window a charge may count for one slot and one batch's lifetime longer.
    fn compute_expiry(&self, limit: &Limit, time: u64) -> u64 {
        100 * MILLI
            + match self.get_window_length(limit) {
                Some(length) => time - time % length + length,
                None => time + limit.period + limit.period / 64,
            }
    }

    /// Returns the charge's index.
    pub(super) fn record_charge(&mut self, time: u64, cost: u32, fallback: Option<usize>) -> usize {
        let index = self.charges.len();
        self.charges.push(Charge { time, cost, is_refunded: false, fallback });
        for (position, limit) in
            self.quota.limits().iter().enumerate().filter(|_| fallback.is_none())
        {
            let expiry = self.compute_expiry(limit, time);
            self.upper_bounds[position].entries.insert((expiry, index), cost);
            self.upper_bounds[position].sum += u64::from(cost);
        }
        index
    }

    pub(super) fn record_refund(&mut self, index: usize, now: u64) {
        assert!(!std::mem::replace(&mut self.charges[index].is_refunded, true), "refunded twice");
        for (position, limit) in self.quota.limits().iter().enumerate() {
            let expiry = self.compute_expiry(limit, self.charges[index].time);
            let entries = &mut self.upper_bounds[position].entries;
            if let Some(cost) = entries.remove(&(expiry, index)) {
                entries.insert((expiry.min(now + STALENESS), index), cost);
            }
        }
    }

    pub(super) fn record_grant(&mut self, incarnation: usize, amount: u32, now: u64) {
        let batch = BatchRecord {
            incarnation,
            amount,
            granted_at: now,
            committed_at: None,
            is_stranded: false,
        };
        self.batches.retain(|batch| batch.committed_at.is_none_or(|time| time + STALENESS > now));
        self.batches.push(batch);
    }

    pub(super) fn record_commit(&mut self, incarnation: usize, granted_at: u64, now: u64) {
        let is_match = |batch: &&mut BatchRecord| {
            (batch.incarnation, batch.granted_at, batch.committed_at)
                == (incarnation, granted_at, None)
        };
        self.batches.iter_mut().find(is_match).expect("a batch is committed once").committed_at =
            Some(now);
    }

    pub(super) fn strand_batches(&mut self, incarnation: usize) {
        for batch in &mut self.batches {
            batch.is_stranded |= batch.incarnation == incarnation && batch.committed_at.is_none();
        }
    }

    pub(super) fn strand_last_batch(&mut self) {
        self.batches.last_mut().expect("one was just granted").is_stranded = true;
    }

    pub(super) fn record_data_loss(&mut self) {
        self.check_never_over();
        self.charges.retain(|charge| charge.fallback.is_some());
        self.upper_bounds.fill_with(ExpiringSum::default);
        self.batches.clear();
    }

    /// Whether a key may reject `cost` under `limits`. Another instance's open batch justifies
    /// only a short wait, and an instance's own never justifies any.
    pub(super) fn justifies(
        &mut self,
        rejection: &Decision,
        limits: &[Limit],
        cost: u32,
        incarnation: usize,
        now: u64,
    ) -> bool {
        let is_short = rejection.wait <= SECOND;
        let mut is_full =
            rejection.reason == Some(Reason::Banned) && now < self.ban_end + STALENESS;
        for (position, limit) in limits.iter().enumerate() {
            let counts = |batch: &&BatchRecord| {
                let ended_at = batch.committed_at.unwrap_or(now);
                let is_overdue = batch.is_stranded || ended_at > batch.granted_at + 3 * SECOND;
                (is_overdue || is_short && batch.incarnation != incarnation)
                    && now < self.compute_expiry(limit, batch.granted_at)
            };
            let held: u32 = self.batches.iter().filter(counts).map(|batch| batch.amount).sum();
            let bound = &mut self.upper_bounds[position];
            while let Some(entry) = bound.entries.first_entry().filter(|entry| entry.key().0 <= now)
            {
                bound.sum -= u64::from(entry.remove());
            }
            is_full |= bound.sum + u64::from(held + cost) > limit.count_u64();
        }
        is_full
    }

    /// No window holds more than its count from Redis, or than its share from one fallback.
    pub(super) fn check_never_over(&self) {
        let mut by_source = HashMap::<_, Vec<_>>::new();
        for charge in self.charges.iter().filter(|charge| !charge.is_refunded) {
            by_source.entry(charge.fallback).or_default().push(charge);
        }
        for (fallback, charges) in by_source {
            for limit in self.quota.limits() {
                let divisor = if fallback.is_some() { self.instance_count } else { 1 };
                let (count, mut oldest, mut sum) =
                    (limit.count_u64().div_ceil(divisor.into()), 0, 0);
                for charge in &charges {
                    let start = match self.get_window_length(limit) {
                        Some(length) => charge.time - charge.time % length,
                        None => charge.time + 1 - limit.period,
                    };
                    sum += u64::from(charge.cost);
                    while charges[oldest].time < start {
                        sum -= u64::from(charges[oldest].cost);
                        oldest += 1;
                    }
                    assert!(
                        sum <= count,
                        "{sum} admitted under {limit:?}, by fallback {fallback:?}"
                    );
                }
            }
        }
    }

    /// At rest: every batch is committed or stranded, and the day's bill is what was spent, less at
    /// most the stranded batches.
    pub(super) fn check_at_rest(&self, billed: Option<u64>, now: u64) {
        let is_closed = |batch: &BatchRecord| batch.is_stranded || batch.committed_at.is_some();
        assert!(self.batches.iter().all(is_closed), "a batch was never committed");
        let midnight = now - now % DAY;
        let Some(billed) = billed else { return };
        let today = self.charges.iter().rev().take_while(|charge| charge.time >= midnight);
        let billable = today.filter(|charge| !charge.is_refunded && charge.fallback.is_none());
        let spent: u64 = billable.map(|charge| u64::from(charge.cost)).sum();
        let stranded =
            self.batches.iter().filter(|batch| batch.is_stranded && batch.granted_at >= midnight);
        let unbilled: u64 = stranded.map(|batch| u64::from(batch.amount)).sum();
        assert!(billed <= spent && billed + unbilled >= spent, "{billed} billed, {spent} spent");
    }
}
