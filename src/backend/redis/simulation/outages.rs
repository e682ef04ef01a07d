//! The fallback continues from Redis's latest replies, and stays within its bound.

use std::time::Duration;

use super::{fleet::Fleet, network::FaultKind, *};
use crate::{
    algorithm::{AlgorithmConfig, SlidingLog},
    model::{Calendar, Op, Quota, Reason},
};

fn new_fleet(quota: Quota, instance_count: usize) -> Fleet {
    Fleet::new(AlgorithmConfig::from(SlidingLog), quota, instance_count, 0)
}

fn start_outage(fleet: &mut Fleet) {
    fleet.advance(10 * MILLI);
    fleet.schedule_fault(0, FaultKind::Outage, 120 * MINUTE);
    fleet.advance(10 * MILLI);
}

/// Sends requests to `instance`, 10 ms apart, and returns how many were admitted.
fn count_admitted(fleet: &mut Fleet, instance: usize, request_count: u32) -> u64 {
    let before = fleet.counts.admitted;
    for _ in 0..request_count {
        fleet.acquire(instance, 0, 1, false);
        fleet.advance(10 * MILLI);
    }
    fleet.advance(1_300 * MILLI);
    fleet.counts.admitted - before
}

#[test]
fn every_limit_of_a_key_continues_from_its_latest_reply() {
    let mut fleet =
        new_fleet(Quota::per_second(500).and(Quota::calendar(2_000, Calendar::day())), 1);
    for cost in [500, 500, 400] {
        fleet.advance(2 * SECOND);
        fleet.acquire(0, 0, cost, false);
    }
    start_outage(&mut fleet);
    assert_eq!(count_admitted(&mut fleet, 0, 2_500), 600);
}

#[test]
fn usage_carries_over_to_a_reloaded_count() {
    let mut fleet = new_fleet(Quota::per_hour(100), 2);
    fleet.acquire(0, 0, 60, false);
    start_outage(&mut fleet);
    fleet.reload(0, Quota::per_hour(80));
    assert_eq!(count_admitted(&mut fleet, 0, 50), 10);
}

#[test]
fn nothing_is_forgotten_in_a_quiet_outage() {
    let mut fleet = new_fleet(Quota::per_hour(5), 2);
    fleet.apply(0, 0, Op::Block { duration: Duration::from_mins(30) });
    start_outage(&mut fleet);
    assert_eq!(count_admitted(&mut fleet, 1, 10), 3);
    for _ in 0..1_200 {
        fleet.advance(SECOND);
        fleet.sweep();
    }
    assert_eq!([1, 0].map(|instance| count_admitted(&mut fleet, instance, 10)), [0, 0]);
    assert_eq!(fleet.last_decision.reason, Some(Reason::Banned));
    fleet.advance(10 * MINUTE);
    assert_eq!(count_admitted(&mut fleet, 0, 10), 3);
}

#[test]
fn a_rejection_ends_when_redis_said_it_would() {
    let mut fleet = new_fleet(Quota::per_minute(1), 5);
    assert_eq!(count_admitted(&mut fleet, 0, 2), 1);
    start_outage(&mut fleet);
    fleet.advance(50 * SECOND);
    assert_eq!(count_admitted(&mut fleet, 0, 1), 0);
    assert!((7 * SECOND..8 * SECOND).contains(&fleet.last_decision.wait));
    fleet.advance(fleet.last_decision.wait);
    assert_eq!(count_admitted(&mut fleet, 0, 1), 1);
}

#[test]
fn a_pause_of_up_to_a_second_rejects_no_client_within_its_quota() {
    for (duration, delay) in [(400, 1), (400, 300), (1_000, 1), (1_000, 900)] {
        let mut fleet = new_fleet(Quota::per_minute(100), 50);
        fleet.schedule_fault(0, FaultKind::Pause, duration * MILLI);
        fleet.advance(delay * MILLI);
        (0..20).for_each(|_| fleet.acquire(0, 0, 1, false));
        assert_eq!(fleet.finish().admitted, 20, "{delay} ms into a pause of {duration} ms");
    }
}

#[test]
fn an_outage_admits_each_share_rounded_up_and_then_says_to_retry_in_a_second() {
    for (count, instance_count, expected) in [(5, 50, 50), (100, 5, 100), (10, 3, 12)] {
        let mut fleet = new_fleet(Quota::per_hour(count), instance_count);
        start_outage(&mut fleet);
        let admitted: u64 =
            (0..instance_count).map(|instance| count_admitted(&mut fleet, instance, 30)).sum();
        assert_eq!((admitted, fleet.last_decision.wait), (expected, SECOND));
    }
}

#[test]
fn a_cached_ban_ends_before_the_wait_of_the_request_that_started_it() {
    let mut fleet = new_fleet(Quota::per_hour(100), 1);
    fleet.acquire(0, 0, 60, false);
    fleet.apply(0, 0, Op::Block { duration: Duration::from_secs(10) });
    fleet.acquire(0, 0, 50, false);
    start_outage(&mut fleet);
    fleet.advance(10 * SECOND);
    assert_eq!(count_admitted(&mut fleet, 0, 50), 40);
}
