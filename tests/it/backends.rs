//! The conformance suite, on memory and on backends written from the public API alone.
#![cfg(feature = "conformance")]

mod reserving_backend;

use std::{
    collections::HashMap,
    sync::{Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use reserving_backend::ReservingBackend;
use tokio::time::Instant;
use tower_weir::{
    Allowance, Backend, Decision, FixedWindow, Limit, Limiter, Memory, Quota, Reason,
    SlidingCounter, SlidingLog, SlidingWindow, TokenBucket,
    backend::{Answer, Op, OpContext},
    conformance,
};

#[tokio::test(flavor = "multi_thread")]
async fn memory_conforms() {
    tokio::join!(
        conformance::run(|_, quota| Memory::new(SlidingWindow::default(), quota)),
        conformance::run(|_, quota| Memory::new(SlidingLog, quota)),
        conformance::run(|_, quota| Memory::new(SlidingCounter, quota)),
        conformance::run(|_, quota| Memory::new(FixedWindow, quota)),
        conformance::run(|_, quota| Memory::new(TokenBucket, quota)),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn memory_passes_the_extended_suite() {
    tokio::join!(
        conformance::run_extended(|_, quota| Memory::new(SlidingWindow::default(), quota)),
        conformance::run_extended(|_, quota| Memory::new(SlidingLog, quota)),
        conformance::run_extended(|_, quota| Memory::new(SlidingCounter, quota)),
        conformance::run_extended(|_, quota| Memory::new(FixedWindow, quota)),
        conformance::run_extended(|_, quota| Memory::new(TokenBucket, quota)),
    );
}

/// A list of charges per key, with no reservations. It answers late, as a remote store would.
struct Notebook(Quota, Mutex<HashMap<Vec<u8>, Page>>);

#[derive(Default)]
struct Page {
    charges: Vec<(Instant, u32)>,
    banned_until: Option<Instant>,
}

impl Page {
    fn judge(&self, limits: &[Limit], cost: u32) -> Decision {
        let live = |limit: &Limit| {
            let period = limit.period();
            self.charges.iter().filter(move |charge| charge.0.elapsed() < period)
        };
        let left = |limit: &Limit| {
            i64::from(limit.count()) - live(limit).map(|it| i64::from(it.1)).sum::<i64>()
        };
        let tightest = limits.iter().min_by_key(|limit| left(limit)).unwrap();
        let next = live(tightest).next().map(|it| tightest.period().saturating_sub(it.0.elapsed()));
        let ban = self.banned_until.map_or(Duration::ZERO, |end| end - Instant::now());
        let decision = if limits.iter().any(|limit| cost.max(1) > limit.count()) {
            Decision::refuse(Reason::TooCostly)
        } else if !ban.is_zero() {
            Decision::refuse(Reason::Banned).with_wait(ban)
        } else if left(tightest) < cost.into() {
            Decision::refuse(Reason::RateLimited).with_wait(next.unwrap_or_default())
        } else {
            Decision::admit()
        };
        let remaining = left(tightest).try_into().unwrap_or(0);
        decision.with_allowance(Allowance::new(*tightest, remaining, tightest.period()))
    }

    fn apply(&mut self, limits: &[Limit], op: Op) -> Decision {
        let (cost, ban) = match op {
            Op::Acquire { cost, .. } if self.judge(limits, cost).is_admitted() => {
                self.charges.push((Instant::now(), cost));
                return self.judge(limits, 0).with_stamp(self.charges.len() as u64 - 1);
            }
            Op::Acquire { cost, ban, .. } => (cost, ban),
            Op::Settle { stamp, charged, actual, ban } => {
                if let Some(charge) = self.charges.get_mut(stamp as usize) {
                    charge.1 = (charge.1 + actual).saturating_sub(charged);
                }
                (1, ban)
            }
            Op::Reset => {
                self.charges.iter_mut().for_each(|charge| charge.1 = 0);
                self.banned_until = None;
                (1, Duration::ZERO)
            }
            _ => (1, Duration::ZERO),
        };
        if self.judge(limits, cost).reason() == Some(Reason::RateLimited) {
            self.banned_until = Some(Instant::now() + ban);
        }
        self.judge(limits, cost)
    }
}

impl Backend for Notebook {
    fn limits(&self) -> &[Limit] {
        self.0.limits()
    }

    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        let decision = self.1.lock().unwrap().entry(key.into()).or_default().apply(limits, op);
        Answer::Later(Box::pin(async move {
            tokio::task::yield_now().await;
            decision
        }))
    }
}

#[tokio::test]
async fn a_third_party_backend_conforms() {
    conformance::run(|_, quota| Notebook(quota, Mutex::default())).await;
}

#[tokio::test]
#[should_panic(expected = "the backend failed `each_key_gets_exactly_its_limit`")]
async fn the_suite_catches_a_backend_that_admits_too_many() {
    conformance::run(|_, _| Memory::new(SlidingLog, Quota::per_day(11))).await;
}

#[tokio::test]
async fn a_third_party_backend_with_reservations_passes_both_suites() {
    conformance::run(|_, quota| ReservingBackend::new(quota)).await;
    conformance::run_extended(|_, quota| ReservingBackend::new(quota)).await;
}

#[tokio::test]
async fn a_third_party_backend_reports_its_fallback_and_stats() {
    let limiter = Limiter::new(ReservingBackend::new(Quota::per_hour(1)));
    assert!(limiter.try_acquire("ann", 1).await.is_ok());
    assert!(!limiter.peek("ann").await.is_fallback());
    assert_eq!(limiter.backend().stats().keys, 1);

    limiter.backend().is_fallback.store(true, Relaxed);
    assert!(limiter.try_acquire("ann", 1).await.unwrap_err().is_fallback());
    assert_eq!(limiter.usage("ann").await.unwrap_err().reason(), Reason::StoreUnavailable);
}

/// A sliding log whose `OpContext` is first changed by the function.
struct ContextFilter(Memory, fn(&mut OpContext));

impl Backend for ContextFilter {
    fn limits(&self) -> &[Limit] {
        self.0.limits()
    }

    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        self.0.apply(key, limits, op)
    }

    fn apply_with(&self, key: &[u8], limits: &[Limit], op: Op, mut context: OpContext) -> Answer {
        self.1(&mut context);
        self.0.apply_with(key, limits, op, context)
    }
}

async fn run_extended_with_filter(filter: fn(&mut OpContext)) {
    conformance::run_extended(move |_, quota| {
        ContextFilter(Memory::new(SlidingLog, quota), filter)
    })
    .await;
}

#[tokio::test]
#[should_panic(expected = "failed `an_open_reservation_counts_and_causes_a_short_wait`")]
async fn the_extended_suite_catches_a_backend_that_ignores_reservations() {
    run_extended_with_filter(|context| context.reservation = None).await;
}

#[tokio::test]
#[should_panic(expected = "failed `guessed_limits_create_no_debt`")]
async fn the_extended_suite_catches_a_backend_that_ignores_guesses() {
    run_extended_with_filter(|context| context.is_guess = false).await;
}
