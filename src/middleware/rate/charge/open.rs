//! One charge that its handler or its response may still change.

use std::{
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use super::{
    increases::Increase,
    state::{Change, ChargeState},
};
use crate::{
    backend::Answer,
    limiter::rate::ChargeRecord,
    middleware::rate::rule::RateRule,
    model::{Decision, Limit, Op},
    util::{
        clock::{Clock, SECOND},
        sync::{call_from_drop, lock},
    },
};

/// A reservation is renewed this many times within its lifetime.
const RENEWALS_PER_LIFETIME: u64 = 3;

pub(crate) struct OpenCharge {
    pub(crate) rule: Arc<RateRule>,
    pub(crate) record: ChargeRecord,
    ban: Duration,
    clock: Clock,
    this: Weak<Self>,
    shared: Mutex<Shared>,
}

struct Shared {
    charge: ChargeState,
    /// When the latest change was sent.
    sent_at: u64,
    /// Whether a change should be sent, and whether also one that only renews the reservation.
    due: Option<bool>,
    /// Whether a thread is sending. It sends what falls due meanwhile, so changes keep their order
    /// with no lock held around the backend.
    is_sending: bool,
    is_tracked: bool,
}

impl OpenCharge {
    pub(crate) fn new(rule: &Arc<RateRule>, record: ChargeRecord, ban: Duration) -> Arc<Self> {
        let clock = rule.backend().clock();
        let charge = ChargeState::new(
            &record,
            rule.is_estimate,
            rule.count_if.is_some(),
            !rule.ban.is_zero(),
        );
        let is_tracked = renewal_interval(&record).is_some();
        let shared = Mutex::new(Shared {
            charge,
            sent_at: clock.now(),
            due: None,
            is_sending: false,
            is_tracked,
        });
        let rule = rule.clone();
        let this =
            Arc::new_cyclic(|this| Self { rule, record, ban, clock, this: this.clone(), shared });
        if is_tracked {
            this.track();
        }
        this
    }

    fn track(&self) {
        self.rule.charge_tracker().insert(self.this.clone(), &self.clock);
    }

    pub(super) fn settle(&self, actual: u32) {
        self.update(|shared| {
            shared.charge.settle(actual);
            Some(false)
        });
    }

    pub(super) fn add(&self, amount: u32) {
        let is_tracked = std::mem::replace(&mut lock(&self.shared).is_tracked, true);
        if !is_tracked {
            self.track();
        }
        let has_timer = self.rule.charge_tracker().has_timer();
        self.update(|shared| {
            let is_spent = shared.charge.add(amount);
            let is_overdue = || !has_timer || self.clock.now() >= shared.sent_at + SECOND;
            (is_spent || shared.charge.is_stale() && is_overdue()).then_some(false)
        });
    }

    pub(super) fn is_exhausted(&self) -> bool {
        lock(&self.shared).charge.is_exhausted
            && !self.rule.reporter().dry_run
            && !self.record.is_guess
    }

    /// Sends what `add` has left unsent, and renews the reservation if that is due.
    pub(super) fn tick(&self, now: u64) {
        self.update(|shared| {
            let renews = shared.charge.has_reservation()
                && renewal_interval(&self.record)
                    .is_some_and(|interval| now >= shared.sent_at + interval);
            (renews || shared.charge.is_stale()).then_some(renews)
        });
    }

    /// Settles at the cost reported so far, for a shutdown.
    pub(super) fn flush(&self) {
        self.update(|shared| {
            shared.charge.settle_reported();
            Some(false)
        });
    }

    /// Keeps the charge if its response counts, and refunds it if not. Returns the decision as the
    /// response's headers should show it.
    pub(crate) fn record_response(&self, is_counted: bool) -> Decision {
        self.update(|shared| {
            shared.charge.record_response(is_counted);
            self.rule.count_if.as_ref().map(|_| false)
        });
        let mut decision = self.record.decision;
        if !is_counted {
            decision.allowance.credit(self.record.cost);
        }
        decision
    }

    /// `change` returns what becomes [due](Shared::due).
    fn update(&self, change: impl FnOnce(&mut Shared) -> Option<bool>) {
        let mut shared = lock(&self.shared);
        shared.due = change(&mut shared).max(shared.due);
        while !shared.is_sending
            && let Some(renews) = shared.due.take()
            && let Some(change) = shared.charge.take_change(renews)
        {
            (shared.is_sending, shared.sent_at) = (true, self.clock.now());
            drop(shared);
            self.send(change);
            shared = lock(&self.shared);
            shared.is_sending = false;
        }
    }

    fn send(&self, change: Change) {
        let (limiter, this) = (&self.rule.limiter, self.this.clone());
        let Change { charged, actual, refund_count, .. } = change;
        if self.record.decision.allowance().is_some() {
            let mut rest = charged;
            for Increase { stamp, amount } in change.refunded_increases {
                let refund = Op::Settle { stamp, charged: amount, actual: 0, ban: Duration::ZERO };
                limiter.apply(&self.record, refund).detach();
                rest -= amount;
            }
            // A leaky bucket refunds only its last slot, which is the charge as a whole. A calendar
            // limit takes precedence, since its refund must find the period of each increase.
            let has_calendar = || limiter.limits(&self.record).iter().any(Limit::is_calendar);
            let is_increase = actual > charged && (!self.rule.backend().delays() || has_calendar());
            let ban = if change.may_ban { self.ban } else { Duration::ZERO };
            let answer =
                limiter.send_settlement(&self.record, rest, actual, ban, change.reservation);
            let recorded = answer.then(move |answer| {
                if let Some(this) = this.upgrade() {
                    let charge = &mut lock(&this.shared).charge;
                    charge.record_answer(actual, &answer);
                    if is_increase && answer.stamp != 0 && !answer.is_fallback {
                        let increase = Increase { stamp: answer.stamp, amount: actual - charged };
                        charge.record_increase(increase, refund_count);
                    }
                }
                Answer::Now(answer)
            });
            recorded.detach();
        }
        limiter.report_settlement(&self.record, charged, actual);
    }
}

/// `None` if the charge has no reservation that can time out.
fn renewal_interval(record: &ChargeRecord) -> Option<u64> {
    match record.decision.reservation_lifetime {
        0 | u16::MAX => None,
        seconds => Some(u64::from(seconds) * SECOND / RENEWALS_PER_LIFETIME),
    }
}

impl Drop for OpenCharge {
    fn drop(&mut self) {
        let shared = self.shared.get_mut().unwrap_or_else(PoisonError::into_inner);
        shared.charge.record_drop();
        let change = shared.charge.take_change(false);
        if shared.is_tracked {
            self.rule.charge_tracker().remove(&self.this);
        }
        if let Some(change) = change {
            call_from_drop(|| self.send(change));
        }
    }
}
