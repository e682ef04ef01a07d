//! The usage of the four window algorithms, with the debt that settlements can leave.

use super::{Account, Algorithm, Bound, Limit, View, charge::Change};

/// A sliding window is exact up to this count. Above it, a charge may count for one more slot.
const SLOT_COUNT: u64 = 128;

/// A span in which the key may be in debt, so that its charges may count for longer than a period.
#[derive(Clone, Copy, Debug)]
pub(super) struct Debt {
    since: u64,
    until: u64,
    /// The refunds that may have had no effect, because a later period had paid their debt.
    unrefunded: u64,
    /// The refunds that may have come out of other charges, because an earlier refund had paid
    /// their debt.
    overrefunded: u64,
}

impl Account {
    /// The usage at `time` of `limit`, which is at `index` in its plan.
    pub(super) fn sum_window(
        &self,
        index: usize,
        limit: Limit,
        time: u64,
        view: View,
        bound: Bound,
    ) -> u64 {
        let (history, period) = (&self.histories[index], limit.period);
        let max_count = history.max_count.max(limit.count);
        let debt = history.debt.filter(|debt| time < debt.until);
        // Debt that a later period has paid counts as committed, whichever charge made it.
        let may_be_paid = debt.is_some_and(|debt| debt.since / period < time / period);
        let view = if may_be_paid && bound == Bound::Upper { View::All } else { view };
        let sum_since = |start: u64| -> u64 {
            let is_live = |change: &Change| change.select_moment(bound, self.now).0 >= start;
            self.charges.iter().map(|charge| charge.sum_live(view, bound, is_live)).sum()
        };
        if let (Some(debt), Bound::Upper) = (debt, bound) {
            return sum_since(debt.since - 2 * period) + debt.unrefunded;
        }
        // A change of count keeps a debt's deadline, and may round its last period away.
        let has_count_changed = history.min_count.min(limit.count) < max_count;
        let window_start = time - time % period;
        let used = match self.algorithm {
            Algorithm::FixedWindow => sum_since(window_start),
            Algorithm::SlidingCounter if debt.is_some() && has_count_changed => {
                sum_since(window_start)
            }
            Algorithm::SlidingCounter => {
                let current = sum_since(window_start);
                let previous = sum_since(window_start - period).saturating_sub(current);
                // What exceeded the count is debt, and is not in the window.
                let previous = previous.min(debt.map_or(u64::MAX, |_| history.min_count));
                current + previous * (period - time % period) / period
            }
            Algorithm::SlidingWindow if bound == Bound::Upper && max_count > SLOT_COUNT => {
                sum_since(time + 1 - period - period.div_ceil(SLOT_COUNT))
            }
            _ => sum_since(time + 1 - period),
        };
        let used = used.saturating_sub(debt.map_or(0, |debt| debt.overrefunded));
        match debt {
            Some(debt) if time > debt.since || has_count_changed => {
                let paid_by = time + if has_count_changed { period } else { 0 };
                used.max(self.find_unpaid(period, max_count, paid_by, view)).min(limit.capacity)
            }
            _ => used,
        }
    }

    /// A lower bound on the debt at `time`: at most `max_count` is paid in each period begun.
    fn find_unpaid(&self, period: u64, max_count: u64, time: u64, view: View) -> u64 {
        let mut unpaid = 0;
        for charge in self.charges.iter().filter(|it| it.find_share(view, Bound::Lower) > 0) {
            for change in &charge.changes {
                if change.delta > 0 && change.applies_to(Bound::Lower) {
                    let paid = max_count * ((time - change.earliest.0) / period + 1);
                    unpaid = unpaid.max(change.delta.unsigned_abs().saturating_sub(paid));
                }
            }
        }
        unpaid
    }

    /// Notes that the increase just made may not have fitted. A guessed plan makes no debt.
    pub(super) fn record_debt(&mut self, is_guess: bool) {
        if is_guess || self.algorithm.is_bucket() {
            return;
        }
        for (index, limit) in self.plans[0].clone().into_iter().enumerate() {
            if limit.anniversary.is_some() {
                continue;
            }
            let used = self.sum_window(index, limit, self.now, View::All, Bound::Upper);
            let history = &mut self.histories[index];
            if used > history.min_count {
                let old = history.debt.filter(|debt| self.now < debt.until);
                let period_count = used.div_ceil(history.min_count.max(1)) + 3;
                history.debt = Some(Debt {
                    since: old.map_or(self.now, |debt| debt.since),
                    unrefunded: old.map_or(0, |debt| debt.unrefunded),
                    overrefunded: old.map_or(0, |debt| debt.overrefunded),
                    until: old
                        .map_or(0, |debt| debt.until)
                        .max(self.now + period_count * limit.period),
                });
            }
        }
    }

    /// A refund pays off debt first, whichever charge made it. So no increase is certain any more.
    pub(super) fn record_debt_refund(&mut self, index: usize, refund: u64) {
        if !self.may_be_in_debt() {
            return;
        }
        let charged_at = self.charges[index].changes[0].earliest.0;
        let may_be_paid =
            self.charges[index].changes.iter().any(|it| it.delta > 0 && !it.is_certain);
        for (history, limit) in self.histories.iter_mut().zip(&self.plans[0]) {
            let Some(debt) = &mut history.debt else { continue };
            if charged_at / limit.period < self.now / limit.period {
                debt.unrefunded += refund;
            }
            if may_be_paid {
                debt.overrefunded += refund;
            }
        }
        for charge in &mut self.charges {
            let admission_count = usize::from(charge.reset_time.is_none());
            for change in charge.changes.iter_mut().skip(admission_count) {
                change.is_certain &= change.delta < 0;
            }
        }
    }

    /// Whether a charge outside `view` may count only in part, while the store subtracts all of it.
    pub(super) fn has_partial_charge(&self, limits: &[Limit], view: View) -> bool {
        let is_expiring = |time: u64, limit: &Limit| match self.algorithm {
            Algorithm::SlidingCounter => time / limit.period + 1 == self.now / limit.period,
            Algorithm::SlidingWindow if limit.count > SLOT_COUNT => {
                let slot_width = limit.period.div_ceil(SLOT_COUNT);
                (limit.period..limit.period + slot_width).contains(&(self.now - time))
            }
            _ => false,
        };
        self.charges.iter().filter(|it| it.find_share(view, Bound::Lower) < it.amount).any(|it| {
            let mut increases = it.changes.iter().filter(|change| change.delta > 0);
            let Some(first) = increases.next() else { return false };
            it.reset_time.is_some()
                || increases.next().is_some()
                || it.changes[0].delta == 0
                || limits.iter().any(|limit| is_expiring(first.earliest.0, limit))
        })
    }

    pub(super) fn may_be_in_debt(&self) -> bool {
        self.histories.iter().any(|it| it.debt.is_some_and(|debt| self.now < debt.until))
    }
}
