//! Totals that can be invoiced.

use std::{
    sync::atomic::{AtomicI64, Ordering::SeqCst},
    time::Duration,
};

use tower_weir::{Calendar, LeakyBucket, ManualClock, SlidingLog};

use super::*;

const DAY: Duration = Duration::from_hours(24);

on_each_backend!(the_hooks_add_up_to_the_usage);

async fn the_hooks_add_up_to_the_usage(fleet: Fleet) {
    let billed = Arc::new(AtomicI64::new(0));
    let (by_decision, by_settlement) = (billed.clone(), billed.clone());
    let tokens = fleet
        .layer("tokens", Quota::per_hour(1_000))
        .estimate(|_| 100)
        .count_if(|response| response.status == 200)
        .on_decision(move |event| {
            _ = by_decision
                .fetch_add(i64::from(event.cost) * i64::from(event.decision.is_admitted()), SeqCst)
        })
        .on_settlement(move |settlement| _ = by_settlement.fetch_add(settlement.change(), SeqCst));
    let limiter = tokens.limiter();
    let app = Router::new()
        .route("/less", axum::routing::get(async |charge: Charge| charge.add(30)))
        .route("/more", axum::routing::get(async |charge: Charge| charge.settle(250)))
        .route("/unreported", axum::routing::get(async || ()))
        .layer(tokens.and(fleet.layer("requests", Quota::per_hour(4))));
    let requests = ["/less", "/more", "/unreported", "/missing", "/less"].map(get);
    assert_eq!(statuses(&app, requests).await, [200, 200, 200, 404, 429]);
    until_used(&limiter, "ann", 380).await;
    assert_eq!(billed.load(SeqCst), 380);
}

#[test]
fn the_previous_periods_total_is_kept_for_one_period_and_takes_late_refunds() {
    let clock = ManualClock::new();
    let limiter = Limiter::new(
        Memory::new(SlidingLog, Quota::calendar(1_000, Calendar::day())).clock(&clock),
    );
    let read_totals =
        || limiter.usage("ann").now().map(|usage| (usage[0].used, usage[0].previous)).unwrap();
    let late = limiter.try_acquire("ann", 40).now().unwrap();
    limiter.try_acquire("ann", 300).now().unwrap();
    clock.advance(DAY);
    assert_eq!(read_totals(), (0, Some(340)));
    limiter.try_acquire("ann", 5).now().unwrap();
    let _ = limiter.refund(late).now();
    assert_eq!(read_totals(), (5, Some(300)));
    let _ = limiter.reset("ann").now();
    assert_eq!(read_totals(), (0, Some(300)));
    clock.advance(DAY);
    assert_eq!(read_totals(), (0, Some(0)));
}

#[test]
fn a_leaky_buckets_refund_reaches_the_calendar_at_the_start_of_a_period() {
    let quota = Quota::per_second(10).and(Quota::calendar(1_000, Calendar::day()));
    let limiter =
        Limiter::new(Memory::new(LeakyBucket::default(), quota).clock(&ManualClock::new()));
    let _ = limiter.refund(limiter.try_acquire("ann", 1).now().unwrap()).now();
    assert_eq!(limiter.usage("ann").now().unwrap()[1].used, 0);
}

#[test]
fn a_handle_follows_a_clock_that_is_set_after_it_was_taken() {
    let (layer, clock) = (RateLimitLayer::per_ip(Quota::per_day(1)), ManualClock::new());
    let limiter = layer.limiter();
    let _layer = layer.clock(&clock);
    assert!(limiter.try_acquire("10.0.0.1", 1).now().is_ok());
    clock.advance(DAY);
    assert!(limiter.try_acquire("10.0.0.1", 1).now().is_ok());
}
