//! Changes to a key's earlier charges, and the debts that they leave.

use super::{KeyState, Operation};
use crate::{
    algorithm::{
        choice::Family,
        debt::Debt,
        limit_state::{Adjustment, LimitState, MAX_USED, Query, Snapshot},
        stamp,
    },
    model::{BatchOp, Limit, OpContext},
};

impl<S: LimitState> KeyState<S> {
    /// Changes the charge with `stamp` from `charged` to `actual`. Returns whether the settlement
    /// may start a ban, which it may not if the charge is gone.
    pub(super) fn settle(
        &mut self,
        stamp: u64,
        charged: u32,
        actual: u32,
        context: &OpContext,
        operation: &Operation<'_>,
    ) -> bool {
        let (time, generation) = stamp::unpack(stamp);
        let is_increase = actual > charged;
        let is_known = match context.batch {
            Some(BatchOp::Commit { granted_at, .. }) => self.remove_batch(granted_at, charged),
            _ => context.reservation.is_none_or(|reservation| {
                self.update_reservation(reservation, actual, is_increase, operation)
            }),
        };
        if !is_increase && (!is_known || self.predates_reset(generation)) {
            return false;
        }
        if actual != charged {
            let adjustment = Adjustment { time, charged: charged.into(), actual: actual.into() };
            self.adjust_ordinary(operation.ordinary, &operation.query, adjustment);
            self.adjust_calendars(time, charged, actual, operation);
        }
        if let Some(BatchOp::Commit { granted_at, last_use_offset }) = context.batch {
            self.redate_batch(stamp, actual, granted_at + u64::from(last_use_offset), operation);
        }
        true
    }

    fn adjust_ordinary(&mut self, limits: &[Limit], query: &Query, adjustment: Adjustment) {
        let Adjustment { charged, actual, .. } = adjustment;
        for &limit in limits.iter().filter(|limit| limit.burst > 0) {
            if actual > charged && query.config.family() != Family::Bucket {
                self.add_usage(limit, query, actual - charged);
                continue;
            }
            // A refund pays off debt first.
            let mut paid = 0;
            if let Some(debt) = self.debt(limit) {
                paid = debt.amount.min(charged - actual);
                self.set_debt(limit, debt.after_refund(paid, query.now));
            }
            if charged - paid != actual {
                let rest = Adjustment { charged: charged - paid, ..adjustment };
                self.state_mut(limit, query.config).settle(limit, query, rest);
            }
        }
        self.review_debts(limits, query, true);
        self.prune(query);
    }

    /// Charges now as much of `extra` as there is room for, and owes the rest.
    fn add_usage(&mut self, limit: Limit, query: &Query, extra: u64) {
        let (debt, before) = (self.debt(limit), self.read(limit, query));
        let capacity = match debt {
            // A debt is repaid at the limit's rate, and a guessed rate may be far too low.
            _ if query.is_guess => MAX_USED,
            Some(_) => 0,
            None => limit.count.into(),
        };
        let cost = extra.min(capacity.saturating_sub(before.used(limit))) as u32;
        if cost > 0 {
            self.state_mut(limit, query.config).charge(limit, &Query { cost, ..*query }, before);
        }
        if let over @ 1.. = extra - u64::from(cost) {
            let grown = Debt::increase(debt, over, limit, query.now, |limit, cost| {
                self.room_at(limit, query, cost)
            });
            self.set_debt(limit, Some(grown));
        }
    }

    /// Unless `is_write`, the outcome does not depend on the counts in `limits`, so that a read
    /// under another plan changes no later decision.
    #[inline]
    pub(super) fn review_debts(&mut self, limits: &[Limit], query: &Query, is_write: bool) {
        if !self.debts().is_empty() {
            self.collect_debts(limits, query, is_write);
        }
    }

    /// Charges the rest of each debt whose time has come. A refund may bring that time forward.
    #[cold]
    fn collect_debts(&mut self, limits: &[Limit], query: &Query, is_write: bool) {
        self.extra_mut().debts.retain(|debt| debt.expires() > query.now);
        for &limit in limits {
            let Some(mut debt) = self.debt(limit) else { continue };
            debt.drop_paid(query.now);
            debt = self.reschedule(debt, debt.limit(), query);
            if is_write && debt.until > query.now {
                debt = self.reschedule(debt, limit, query);
            }
            self.set_debt(limit, (debt.until > query.now).then_some(debt));
            if debt.until <= query.now {
                let rest = Adjustment { time: debt.until, charged: 0, actual: debt.rest().into() };
                self.state_mut(limit, query.config).settle(debt.limit(), query, rest);
            }
        }
    }

    /// If all of `debt` fits in one period of `limit`, it is due as soon as there is room for it.
    pub(super) fn reschedule(&self, debt: Debt, limit: Limit, query: &Query) -> Debt {
        if limit.count < debt.count || debt.amount > limit.count.into() {
            return debt;
        }
        let until = debt.until.min(self.room_at(limit, query, debt.amount as u32));
        Debt { count: limit.count, until, ..debt }
    }

    fn room_at(&self, limit: Limit, query: &Query, cost: u32) -> u64 {
        let query = Query { cost, ..*query };
        let snapshot = self.read(limit, &query);
        if snapshot.fits(limit, &query) { query.now } else { snapshot.room_at(limit, &query) }
    }

    #[inline]
    pub(super) fn debts(&self) -> &[Debt] {
        self.extra().map_or(&[], |extra| &extra.debts)
    }

    pub(super) fn debt(&self, limit: Limit) -> Option<Debt> {
        self.debts().iter().find(|debt| debt.period == limit.period).copied()
    }

    fn set_debt(&mut self, limit: Limit, debt: Option<Debt>) {
        let debts = &mut self.extra_mut().debts;
        debts.retain(|debt| debt.period != limit.period);
        debts.extend(debt);
    }
}
