//! A backend with reservations and calendar limits, written from the public API alone.
//!
//! It keeps every charge, and dates a settlement by its charge, so it carries no debt.
#![expect(clippy::disallowed_methods, reason = "an outside backend cannot read the crate's clock")]

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use tower_weir::{
    Allowance, Backend, Decision, Limit, Quota, Reason,
    backend::{Answer, Op, OpContext, Reservation, Stats},
};

pub struct ReservingBackend {
    quota: Quota,
    keys: Mutex<HashMap<Vec<u8>, KeyState>>,
    /// Whether to report its decisions as made without the store.
    pub is_fallback: AtomicBool,
}

#[derive(Default)]
struct KeyState {
    /// A charge's stamp is its index.
    charges: Vec<ChargeRecord>,
    banned_until: Option<SystemTime>,
    /// By the length of its unit: the latest calendar period charged under limits that were known.
    periods: HashMap<Duration, Range<SystemTime>>,
}

struct ChargeRecord {
    time: SystemTime,
    amount: u32,
    /// The part of `amount` that is reserved or, without a `reservation_id`, abandoned.
    uncommitted: u32,
    reservation_id: Option<u64>,
    reset_time: Option<SystemTime>,
}

/// Selects the part of a charge that is counted.
type Measure = fn(&ChargeRecord) -> u32;
const TOTAL: Measure = |charge| charge.amount;
const COMMITTED: Measure = |charge| charge.amount.saturating_sub(charge.uncommitted);
const NOT_RESERVED: Measure =
    |charge| if charge.reservation_id.is_some() { COMMITTED(charge) } else { charge.amount };

impl KeyState {
    fn apply(&mut self, limits: &[Limit], op: Op, context: OpContext) -> Decision {
        let now = SystemTime::now();
        let (mut asked_cost, mut ban_if_full) = (1, Duration::ZERO);
        match op {
            Op::Acquire { cost, .. } if self.decide(limits, cost, now).is_admitted() => {
                return self.charge(limits, cost, context, now);
            }
            Op::Acquire { cost, ban, .. } => (asked_cost, ban_if_full) = (cost, ban),
            Op::Quote { cost } => asked_cost = cost,
            Op::Settle { stamp, actual, ban, .. } => {
                if self.charges[stamp as usize].settle(actual, context.reservation) {
                    ban_if_full = ban;
                }
                if let Some(Reservation::Close { next_cost, .. }) = context.reservation {
                    asked_cost = next_cost;
                }
            }
            Op::Reset => {
                for charge in &mut self.charges {
                    charge.reset_time.get_or_insert(now);
                }
                self.banned_until = None;
            }
            Op::Block { duration } => {
                self.banned_until = self.banned_until.max(Some(now + duration))
            }
            _ => {}
        }
        let decision = self.decide(limits, asked_cost, now);
        if decision.reason() != Some(Reason::RateLimited) {
            return decision;
        }
        let fits = |measure| {
            limits.iter().all(|&limit| self.compute_wait(limit, asked_cost, measure, now).is_zero())
        };
        if fits(NOT_RESERVED) {
            return decision.blocked_by_reservations();
        }
        if !fits(COMMITTED) {
            self.banned_until = Some(now + ban_if_full);
        }
        self.decide(limits, asked_cost, now)
    }

    fn charge(
        &mut self,
        limits: &[Limit],
        cost: u32,
        context: OpContext,
        now: SystemTime,
    ) -> Decision {
        let (reservation_id, uncommitted) = match context.reservation {
            Some(Reservation::Open { id, amount }) => (Some(id), amount),
            _ => (None, 0),
        };
        let charge =
            ChargeRecord { time: now, amount: cost, uncommitted, reservation_id, reset_time: None };
        self.charges.push(charge);
        for &limit in limits {
            if let Some(period) = self.find_period(limit, now).filter(|_| !context.is_guess) {
                self.periods.insert(limit.period(), period);
            }
        }
        let decision = self.decide(limits, 0, now).with_stamp(self.charges.len() as u64 - 1);
        if reservation_id.is_some() { decision.with_reservation(Duration::MAX) } else { decision }
    }

    /// The running period of a calendar limit. `None` for any other limit.
    fn find_period(&self, limit: Limit, now: SystemTime) -> Option<Range<SystemTime>> {
        let calendar = limit.calendar()?;
        let stored = self.periods.get(&limit.period()).filter(|period| period.contains(&now));
        Some(stored.cloned().unwrap_or_else(|| calendar.period_at(now)))
    }

    /// The time to expiry and the amount of each charge that counts against `limit`, oldest first.
    fn list_counted(
        &self,
        limit: Limit,
        measure: Measure,
        now: SystemTime,
    ) -> Vec<(Duration, u64)> {
        let period = self.find_period(limit, now);
        let mut counted = Vec::new();
        for charge in self.charges.iter().filter(|charge| charge.reset_time.is_none()) {
            let expiry = match &period {
                Some(period) if charge.time < period.start => continue,
                Some(period) => period.end,
                None => charge.time + limit.period(),
            };
            if expiry > now && measure(charge) > 0 {
                counted.push((expiry.duration_since(now).unwrap(), measure(charge).into()));
            }
        }
        counted
    }

    fn sum_used(&self, limit: Limit, now: SystemTime) -> u64 {
        self.list_counted(limit, TOTAL, now).iter().map(|&(_, amount)| amount).sum()
    }

    fn sum_previous(&self, limit: Limit, now: SystemTime) -> Option<u64> {
        let end = self.find_period(limit, now)?.start;
        let start = limit.calendar()?.period_at(end - Duration::from_micros(1)).start;
        let previous = self.charges.iter().filter(|charge| {
            (start..end).contains(&charge.time) && charge.reset_time.is_none_or(|time| time >= end)
        });
        Some(previous.map(|charge| u64::from(charge.amount)).sum())
    }

    /// The time until `cost` fits under `limit`.
    fn compute_wait(&self, limit: Limit, cost: u32, measure: Measure, now: SystemTime) -> Duration {
        let mut total = u64::from(cost);
        for (time_to_expiry, amount) in self.list_counted(limit, measure, now).into_iter().rev() {
            total += amount;
            if total > limit.count_u64() {
                return time_to_expiry;
            }
        }
        Duration::ZERO
    }

    fn decide(&self, limits: &[Limit], cost: u32, now: SystemTime) -> Decision {
        let count_remaining =
            |limit: Limit| limit.count_u64().saturating_sub(self.sum_used(limit, now));
        let tightest = limits.iter().copied().min_by_key(|&limit| count_remaining(limit)).unwrap();
        let wait =
            limits.iter().map(|&limit| self.compute_wait(limit, cost, TOTAL, now)).max().unwrap();
        let decision = if limits.iter().any(|limit| cost.max(1) > limit.count()) {
            Decision::refuse(Reason::TooCostly)
        } else if let Some(end) = self.banned_until.filter(|&end| end > now) {
            Decision::refuse(Reason::Banned).with_wait(wait.max(end.duration_since(now).unwrap()))
        } else if !wait.is_zero() {
            Decision::refuse(Reason::RateLimited).with_wait(wait)
        } else {
            Decision::admit()
        };
        let counted = self.list_counted(tightest, TOTAL, now);
        let [next, reset] = [counted.first(), counted.last()]
            .map(|charge| charge.map_or(Duration::ZERO, |charge| charge.0));
        let allowance = Allowance::new(tightest, 0, reset)
            .with_u64(tightest.count_u64(), count_remaining(tightest))
            .with_next(next);
        let previous = self.sum_previous(tightest, now).unwrap_or(0);
        decision.with_allowance(allowance).with_usage(self.sum_used(tightest, now), previous)
    }
}

impl ChargeRecord {
    /// Returns whether the settlement may start a ban.
    fn settle(&mut self, actual: u32, reservation: Option<Reservation>) -> bool {
        let is_closed = reservation.is_some_and(|change| self.reservation_id != Some(change.id()));
        if actual <= self.amount && (is_closed || self.reset_time.is_some()) {
            return false;
        }
        self.amount = actual;
        (self.reservation_id, self.uncommitted) = match reservation {
            Some(Reservation::Open { id, amount }) => (Some(id), amount),
            Some(Reservation::Abandon { .. }) => (None, actual),
            _ => (None, 0),
        };
        true
    }
}

impl ReservingBackend {
    pub fn new(quota: Quota) -> Self {
        Self { quota, keys: Mutex::default(), is_fallback: false.into() }
    }
}

impl Backend for ReservingBackend {
    fn limits(&self) -> &[Limit] {
        self.quota.limits()
    }

    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        self.apply_with(key, limits, op, OpContext::default())
    }

    fn apply_with(&self, key: &[u8], limits: &[Limit], op: Op, context: OpContext) -> Answer {
        let mut decision =
            self.keys.lock().unwrap().entry(key.into()).or_default().apply(limits, op, context);
        if self.is_fallback.load(Relaxed) {
            decision = decision.from_fallback();
        }
        Answer::Later(Box::pin(async move {
            tokio::task::yield_now().await;
            decision
        }))
    }

    fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        stats.keys = self.keys.lock().unwrap().len();
        stats
    }
}
