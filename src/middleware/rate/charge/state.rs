//! What is known of one open charge, and the settlement that brings the store up to date with it.
//! Nothing here does I/O or reads a clock.

use super::increases::{Increase, Increases};
use crate::{
    limiter::rate::ChargeRecord,
    model::{Decision, Reason, Reservation},
};

/// Whether the request's response counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// There is no response yet.
    Pending,
    Counted,
    Refunded,
}

/// One change to send to the store.
pub(super) struct Change {
    pub(super) charged: u32,
    pub(super) actual: u32,
    pub(super) reservation: Option<Reservation>,
    /// Whether it starts the rule's ban if the key is then full.
    pub(super) may_ban: bool,
    /// The parts of a refund that come out of earlier increases.
    pub(super) refunded_increases: Vec<Increase>,
    /// [`Increases::refund_count`] after this change.
    pub(super) refund_count: u32,
}

pub(super) struct ChargeState {
    /// The amount in the store.
    charged: u32,
    /// The id and the amount of its open reservation in the store.
    reservation: Option<(u64, u32)>,
    /// The estimate, until the real cost replaces it. The charge is never below this.
    floor: u32,
    /// The real cost so far, once the handler has reported any.
    reported: Option<u32>,
    increases: Increases,
    outcome: Outcome,
    /// Whether the rule has `count_if`, so that the whole charge depends on `outcome`.
    is_conditional: bool,
    /// The cost for which a counted response decides the ban. `None` if it starts none.
    ban_cost: Option<u32>,
    is_estimate: bool,
    is_dropped: bool,
    /// Whether to send a settlement even if nothing has changed, to decide the ban.
    is_ban_due: bool,
    /// The reported cost at which the key's quota runs out, by the store's latest answer.
    budget: Option<u64>,
    pub(super) is_exhausted: bool,
}

impl ChargeState {
    pub(super) fn new(
        record: &ChargeRecord,
        is_estimate: bool,
        is_conditional: bool,
        has_ban: bool,
    ) -> Self {
        let ChargeRecord { cost, decision, reservation_id, .. } = *record;
        Self {
            charged: cost,
            reservation: reservation_id.map(|id| (id, cost)),
            floor: cost,
            reported: None,
            increases: Increases::default(),
            // Without a ban, a hang-up and a response end an estimate alike.
            outcome: if is_conditional || has_ban { Outcome::Pending } else { Outcome::Counted },
            is_conditional,
            ban_cost: (is_conditional && has_ban).then_some(if is_estimate {
                1
            } else {
                cost.max(1)
            }),
            is_estimate,
            is_dropped: false,
            is_ban_due: false,
            budget: decision.allowance().map(|allowance| u64::from(cost) + allowance.remaining),
            is_exhausted: false,
        }
    }

    pub(super) fn settle(&mut self, actual: u32) {
        (self.reported, self.floor) = (Some(actual), 0);
    }

    /// Returns whether the reported cost has reached the key's quota.
    pub(super) fn add(&mut self, amount: u32) -> bool {
        let reported = self.reported.unwrap_or(0).saturating_add(amount);
        self.reported = Some(reported);
        self.budget.is_some_and(|budget| u64::from(reported) >= budget)
    }

    /// Replaces the estimate with the cost reported so far, if there is any.
    pub(super) fn settle_reported(&mut self) {
        if self.reported.is_some() {
            self.floor = 0;
        }
    }

    pub(super) fn record_response(&mut self, is_counted: bool) {
        self.outcome = if is_counted { Outcome::Counted } else { Outcome::Refunded };
        self.is_ban_due = is_counted && self.ban_cost.is_some();
    }

    /// No handle is left, so nothing more can be reported.
    pub(super) fn record_drop(&mut self) {
        self.settle_reported();
        self.is_dropped = true;
    }

    /// Records the stamp of an increase that was sent after `refund_count` refunds.
    pub(super) fn record_increase(&mut self, increase: Increase, refund_count: u32) {
        if refund_count == self.increases.refund_count {
            self.increases.record(increase);
        }
    }

    /// Takes in the store's answer to the settlement that left the charge at `charged`.
    pub(super) fn record_answer(&mut self, charged: u32, answer: &Decision) {
        if charged != self.charged {
            return;
        }
        let is_full =
            answer.reason == Some(Reason::RateLimited) && !answer.is_blocked_by_reservations;
        let is_estimate_used = self.reported.is_some_and(|reported| reported >= charged);
        self.is_exhausted = answer.reason == Some(Reason::Banned) || is_full && is_estimate_used;
        let remaining = answer.allowance().map(|allowance| allowance.remaining);
        let remaining = remaining.filter(|&remaining| remaining > 0 || !is_estimate_used);
        self.budget = remaining.map(|remaining| u64::from(charged) + remaining);
    }

    /// Whether the store's amount differs from the real one.
    pub(super) fn is_stale(&self) -> bool {
        self.target() != self.charged
    }

    pub(super) fn has_reservation(&self) -> bool {
        self.reservation.is_some()
    }

    fn target(&self) -> u32 {
        match self.outcome {
            Outcome::Refunded => 0,
            _ => self.floor.max(self.reported.unwrap_or(0)),
        }
    }

    /// What reservation `id` should become.
    fn target_reservation(&self, id: u64) -> Reservation {
        let unreported = if self.is_estimate {
            self.floor.saturating_sub(self.reported.unwrap_or(0))
        } else {
            0
        };
        let amount = match self.outcome {
            Outcome::Pending if self.is_conditional => Some(self.target()),
            Outcome::Pending => Some(unreported).filter(|&amount| amount > 0),
            Outcome::Counted => Some(unreported).filter(|&amount| amount > 0 && !self.is_dropped),
            Outcome::Refunded => None,
        };
        match amount {
            Some(_) if self.is_dropped => Reservation::Abandon { id },
            Some(amount) => Reservation::Open { id, amount },
            None => Reservation::Close { id, next_cost: self.ban_cost.unwrap_or(1) },
        }
    }

    /// The change that brings the store up to date, which the caller must send. With `renews`
    /// there is one as long as the reservation is open.
    pub(super) fn take_change(&mut self, renews: bool) -> Option<Change> {
        let (charged, actual) = (self.charged, self.target());
        let reservation = self.reservation.map(|(id, _)| self.target_reservation(id));
        let open = match reservation {
            Some(Reservation::Open { id, amount }) => Some((id, amount)),
            _ => None,
        };
        let commits_more = actual > charged || open.is_none() && self.reservation.is_some();
        let may_ban = std::mem::take(&mut self.is_ban_due)
            || commits_more && self.outcome == Outcome::Counted && self.ban_cost.is_some();
        if actual == charged && open == self.reservation && !may_ban && !(renews && open.is_some())
        {
            return None;
        }
        (self.charged, self.reservation, self.budget) = (actual, open, None);
        let refunded_increases = self.increases.take(charged.saturating_sub(actual));
        let refund_count = self.increases.refund_count;
        Some(Change { charged, actual, reservation, may_ban, refunded_increases, refund_count })
    }
}
