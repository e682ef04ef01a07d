//! Sends operations for one key straight to a backend, with no layer in between.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::app::{Case, MS};
use crate::{
    Backend, Decision, Limiter, Quota, Reason, Usage, backend::Op, backend::OpContext,
    backend::Reservation, key::Key,
};

pub(super) const HOUR: Duration = Duration::from_hours(1);
pub(super) const NO_BAN: Duration = Duration::ZERO;
const POLL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct KeyClient {
    backend: Arc<dyn Backend>,
    key: String,
    quota: Quota,
    is_guess: bool,
}

impl KeyClient {
    pub(super) fn new(case: &Case, quota: Quota) -> Self {
        Self { backend: (case.make)(case.name, quota), key: "first".into(), quota, is_guess: false }
    }

    pub(super) fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    pub(super) fn with_quota(&self, quota: Quota) -> Self {
        Self { quota, is_guess: false, ..self.clone() }
    }

    pub(super) fn with_guess(&self, quota: Quota) -> Self {
        Self { quota, is_guess: true, ..self.clone() }
    }

    /// Calls `apply` where the context is empty, so that both methods are tested.
    pub(super) async fn send(&self, op: Op, reservation: Option<Reservation>) -> Decision {
        let key = Key::of(self.key.as_str());
        let (key, limits) = (key.bytes(), self.quota.limits());
        let context = OpContext { reservation, is_guess: self.is_guess, batch: None };
        let answer = if context == OpContext::default() {
            self.backend.apply(key, limits, op)
        } else {
            self.backend.apply_with(key, limits, op, context)
        };
        answer.get().await
    }

    pub(super) async fn peek(&self) -> Decision {
        self.send(Op::Peek, None).await
    }

    pub(super) async fn quote(&self, cost: u32) -> Decision {
        self.send(Op::Quote { cost }, None).await
    }

    pub(super) async fn acquire(&self, cost: u32, ban: Duration) -> Decision {
        self.send(Op::Acquire { cost, max_delay: Duration::MAX, ban }, None).await
    }

    /// Commits `cost`, which must be admitted. Returns its stamp.
    pub(super) async fn charge(&self, cost: u32) -> u64 {
        let decision = self.acquire(cost, NO_BAN).await;
        assert!(decision.is_admitted(), "expected cost {cost} to be admitted: {decision:?}");
        decision.stamp
    }

    /// Charges `cost`, and reserves `amount` of it under `id`. Returns its stamp.
    pub(super) async fn reserve(&self, id: u64, cost: u32, amount: u32) -> u64 {
        let op = Op::Acquire { cost, max_delay: Duration::MAX, ban: NO_BAN };
        let decision = self.send(op, Some(Reservation::Open { id, amount })).await;
        assert!(decision.is_admitted(), "expected cost {cost} to be admitted: {decision:?}");
        assert!(
            decision.reservation_lifetime > 0,
            "the admission of reservation {id} lacks `Decision::with_reservation`"
        );
        decision.stamp
    }

    pub(super) async fn settle(&self, stamp: u64, charged: u32, actual: u32) -> Decision {
        self.send(Op::Settle { stamp, charged, actual, ban: NO_BAN }, None).await
    }

    /// The usage of the quota's only limit.
    pub(super) async fn read_usage(&self) -> Usage {
        let limiter = Limiter::new(self.backend.clone()).with_quota(self.quota);
        let usage = limiter.expect("it has no burst").usage(self.key.as_str()).await;
        usage.expect("a peek must report an allowance")[0]
    }

    /// Peeks until `condition` holds. `expected` describes it, for the panic at the timeout.
    pub(super) async fn wait_until(&self, expected: &str, condition: fn(&Decision) -> bool) {
        let deadline = Instant::now() + POLL_TIMEOUT;
        loop {
            let decision = self.peek().await;
            if condition(&decision) {
                return;
            }
            assert!(
                Instant::now() < deadline,
                "expected {expected} within {POLL_TIMEOUT:?}, but found {decision:?}"
            );
            sleep(20 * MS).await;
        }
    }
}

#[track_caller]
pub(super) fn assert_decision(decision: Decision, reason: Option<Reason>, remaining: u64) {
    let actual =
        (decision.reason(), decision.allowance().map(|allowance| allowance.remaining_u64()));
    assert_eq!(actual, (reason, Some(remaining)), "wrong reason or remaining in {decision:?}");
}

/// Allows a minute, for a slow machine or a store whose clock differs.
#[track_caller]
pub(super) fn assert_near(actual: Option<Duration>, expected: Duration) {
    assert!(
        actual.is_some_and(|actual| actual.abs_diff(expected) < Duration::from_mins(1)),
        "expected a duration near {expected:?}, but found {actual:?}"
    );
}
