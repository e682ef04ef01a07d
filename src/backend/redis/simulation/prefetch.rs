//! What prefetch costs a client and saves Redis, while Redis is healthy.

use super::{fleet::Fleet, *};
use crate::{
    algorithm::{AlgorithmConfig, FixedWindow, SlidingWindow},
    model::{Calendar, Op, Quota},
};

fn list_windows() -> [AlgorithmConfig; 2] {
    [SlidingWindow::default().into(), FixedWindow.into()]
}

/// Sends `request_count` requests evenly over `duration`, each to a random instance.
fn send_requests(fleet: &mut Fleet, instance_count: usize, request_count: u64, duration: u64) {
    for _ in 0..request_count {
        let instance = fleet.random.usize(..instance_count);
        fleet.acquire(instance, 0, 1, false);
        fleet.advance(duration / request_count);
    }
}

#[test]
fn a_burst_of_90_percent_passes_again_one_period_later() {
    let mut fleet = Fleet::new(SlidingWindow::default().into(), Quota::per_minute(5_000), 1, 0);
    fleet.latency = 20;
    for _ in 0..2 {
        send_requests(&mut fleet, 1, 4_500, 225 * MILLI);
        fleet.advance(60_020 * MILLI);
    }
    let counts = fleet.finish();
    assert!(counts.rejected == 0 && counts.from_batches > 4_500, "{counts:?}");
}

#[test]
fn a_whole_quota_passes_with_no_long_wait_and_on_one_instance_with_no_rejection() {
    for instance_count in [1, 5] {
        let quota = Quota::calendar(5_000, Calendar::day());
        let mut fleet = Fleet::new(SlidingWindow::default().into(), quota, instance_count, 0);
        fleet.latency = 100;
        while fleet.counts.admitted < 5_000 {
            send_requests(&mut fleet, instance_count, 1, 250);
            let wait = fleet.last_decision.wait;
            assert!(wait <= SECOND, "a wait of {wait} after {:?}", fleet.counts);
            fleet.advance(wait);
        }
        let counts = fleet.finish();
        assert!(
            counts.from_batches > 0 && (instance_count > 1 || counts.rejected == 0),
            "{counts:?}"
        );
    }
}

#[test]
fn an_instances_own_batch_does_not_reject_its_large_request() {
    let mut fleet = Fleet::new(SlidingWindow::default().into(), Quota::per_minute(100_000), 1, 0);
    send_requests(&mut fleet, 1, 300, 30 * MILLI);
    fleet.acquire(0, 0, 99_700, false);
    let counts = fleet.finish();
    assert!(counts.from_batches > 0 && counts.rejected == 0, "{counts:?}");
}

#[test]
fn a_crash_never_overbills_and_a_read_sees_what_its_own_instance_spent() {
    let quota = Quota::calendar(1_000_000, Calendar::day());
    let mut fleet = Fleet::new(SlidingWindow::default().into(), quota, 1, 0);
    send_requests(&mut fleet, 1, 100, 200 * MILLI);
    fleet.apply(0, 0, Op::Peek);
    fleet.advance(2 * MILLI);
    assert_eq!(fleet.last_decision.used, 100);
    send_requests(&mut fleet, 1, 100, 200 * MILLI);
    fleet.crash(0);
    assert!((100..200).contains(&fleet.read_bill(0).unwrap()));
}

#[test]
fn a_client_under_95_percent_is_never_rejected() {
    for config in list_windows() {
        for (instance_count, duration) in [(5, MINUTE), (50, MINUTE), (50, SECOND / 4)] {
            let mut fleet = Fleet::new(config, Quota::per_minute(20_000), instance_count, 1);
            send_requests(&mut fleet, instance_count, 18_900, duration);
            let counts = fleet.finish();
            assert!(counts.from_batches > 0 && counts.rejected == 0, "{config:?}: {counts:?}");
        }
    }
}

#[test]
fn sustained_overload_gets_98_percent_of_the_limit() {
    for config in list_windows() {
        let mut fleet = Fleet::new(config, Quota::per_minute(8_000), 10, 2);
        send_requests(&mut fleet, 10, 60_000, 5 * MINUTE);
        let counts = fleet.finish();
        assert!(counts.from_batches > 0 && counts.admitted >= 5 * 8_000 * 98 / 100, "{counts:?}");
    }
}

#[test]
fn a_busy_key_rarely_waits_or_calls() {
    for config in list_windows() {
        let mut fleet = Fleet::new(config, Quota::per_minute(640_000), 5, 3);
        send_requests(&mut fleet, 5, 200_000, 20 * SECOND);
        let counts = fleet.finish();
        assert!(counts.from_batches > 198_000 && counts.operations < 3_000, "{counts:?}");
    }
}
