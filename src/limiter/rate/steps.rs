//! The steps of a decision, which the direct limiter and the layers share.

use std::{sync::Arc, time::Duration};

use http::request::Parts;

use super::{direct::Limiter, record::ChargeRecord};
use crate::{
    backend::{Answer, Backend},
    key::Key,
    model::{Decision, Limit, Op, OpContext, Quota, Reason, Reservation},
    telemetry::Settlement,
    util::error::ConfigError,
};

impl<A: Backend + ?Sized> Limiter<A> {
    /// A question about `cost` under the present quota, whose key is still to be written.
    #[inline]
    pub(crate) fn new_record(&self, cost: u32) -> ChargeRecord {
        let (pool, quota) = (self.pool.id, self.quota());
        ChargeRecord {
            pool,
            key: Key::new(),
            cost,
            quota,
            is_guess: false,
            reservation_id: None,
            decision: Decision::admit(),
        }
    }

    #[inline]
    pub(super) fn quota(&self) -> Option<Arc<Quota>> {
        if self.quota.is_some() { self.quota.clone() } else { self.pool.quota() }
    }

    #[inline]
    pub(crate) fn limits<'a>(&'a self, record: &'a ChargeRecord) -> &'a [Limit] {
        record.quota.as_deref().map_or_else(|| self.pool.backend.limits(), Quota::limits)
    }

    pub(crate) fn accept<const BURST: bool>(
        &self,
        quota: Quota<BURST>,
    ) -> Result<Quota, ConfigError> {
        self.pool.backend.check(quota.limits()).map(|()| quota.retag())
    }

    #[inline]
    pub(crate) fn apply(&self, record: &ChargeRecord, op: Op) -> Answer {
        match self.limits(record) {
            [] => Answer::Now(Decision::admit()),
            limits if !record.is_guess => self.pool.backend.apply(record.key.bytes(), limits, op),
            _ => self.apply_with(record, op, None),
        }
    }

    #[inline(never)]
    fn apply_with(
        &self,
        record: &ChargeRecord,
        op: Op,
        reservation: Option<Reservation>,
    ) -> Answer {
        let context = OpContext { reservation, is_guess: record.is_guess, batch: None };
        match self.limits(record) {
            [] => Answer::Now(Decision::admit()),
            limits => self.pool.backend.apply_with(record.key.bytes(), limits, op, context),
        }
    }

    /// Charges `record.cost`, unless callers of `acquire` are waiting for the key: they go first.
    #[inline]
    pub(crate) fn charge(
        &self,
        record: &ChargeRecord,
        max_delay: Duration,
        ban: Duration,
    ) -> Answer {
        if self.pool.waiters.is_in_use(record.key.bytes()) {
            return self.reject_behind_waiters(record);
        }
        let op = Op::Acquire { cost: record.cost, max_delay, ban };
        match record.reservation_id {
            None => self.apply(record, op),
            Some(id) => {
                self.apply_with(record, op, Some(Reservation::Open { id, amount: record.cost }))
            }
        }
    }

    #[cold]
    fn reject_behind_waiters(&self, record: &ChargeRecord) -> Answer {
        self.apply(record, Op::Quote { cost: record.cost }).then(|mut decision| {
            if let (None, Some(allowance)) = (decision.reason, decision.allowance()) {
                (decision.reason, decision.wait) =
                    (Some(Reason::RateLimited), allowance.next.max(1));
            }
            Answer::Now(decision)
        })
    }

    /// Changes the charge that `record` made from `charged` to `actual`.
    pub(crate) fn send_settlement(
        &self,
        record: &ChargeRecord,
        charged: u32,
        actual: u32,
        ban: Duration,
        reservation: Option<Reservation>,
    ) -> Answer {
        let op = Op::Settle { stamp: record.decision.stamp, charged, actual, ban };
        self.apply_with(record, op, reservation)
    }

    /// Commits the charge that `record` made at `actual`, without waiting for the store.
    pub(crate) fn close_charge(&self, record: &ChargeRecord, actual: u32) {
        let reservation = record.reservation_id.map(|id| Reservation::Close { id, next_cost: 1 });
        if (actual != record.cost || reservation.is_some()) && record.decision.allowance().is_some()
        {
            self.send_settlement(record, record.cost, actual, Duration::ZERO, reservation).detach();
        }
    }

    #[inline]
    pub(crate) fn report(
        &self,
        decision: &Decision,
        request: Option<&Parts>,
        record: &ChargeRecord,
    ) {
        self.reporter.count(decision, || Some(self.pool.backend.stats()));
        self.reporter.notify_with_cost(decision, request, Some(&record.key), record.cost);
    }

    pub(crate) fn report_settlement(&self, record: &ChargeRecord, charged: u32, actual: u32) {
        if let Some(hook) = self.reporter.settlement_hook.as_ref().filter(|_| charged != actual) {
            let (name, dry_run) = (self.reporter.name, self.reporter.dry_run);
            let is_fallback = record.decision.is_fallback;
            hook(&Settlement { name, key: &record.key, charged, actual, dry_run, is_fallback });
        }
    }
}
