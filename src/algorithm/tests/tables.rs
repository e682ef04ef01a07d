use super::*;
use crate::{
    model::{Quota, Reason},
    util::key_table::PROTECTED,
};

const MS: u64 = 1_000;

/// A key, with times in milliseconds from the opening of a window.
struct TestKey(AlgorithmConfig, Vec<Limit>, Subject);

impl TestKey {
    fn new<const B: bool>(kind: Kind, quota: Quota<B>) -> Self {
        Self(config_of(kind), quota.limits().into(), Subject::new(config_of(kind), quota.limits()))
    }

    fn set<const B: bool>(&mut self, quota: Quota<B>) {
        self.1 = quota.limits().into();
    }

    fn apply(&mut self, time: u64, op: Op) -> Decision {
        self.2.apply(self.0, &self.1, op, START + time * MS)
    }

    fn passes(&mut self, time: u64, tries: usize) -> usize {
        (0..tries).filter(|_| self.apply(time, acquire(1)).is_admitted()).count()
    }

    fn settle(&mut self, time: u64, charge: Decision, charged: u32, actual: u32) -> u32 {
        let op = Op::Settle { stamp: charge.stamp, charged, actual, ban: Duration::ZERO };
        self.apply(time, op).allowance.remaining()
    }
}

fn per(count: u32, seconds: u64) -> Quota {
    Quota::new(count, Duration::from_secs(seconds)).unwrap()
}

#[test]
fn the_worst_minute_is_as_documented() {
    let expected = [100, 100, 198, 200, 199];
    for (kind, expected) in KINDS.into_iter().zip(expected) {
        let mut key = TestKey::new(kind, Quota::per_minute(100));
        let total: usize = (59_000..119_000).step_by(10).map(|time| key.passes(time, 101)).sum();
        assert!(total.abs_diff(expected) <= usize::from(expected == 198), "{kind:?}: {total}");
    }
}

#[test]
fn a_client_paced_at_the_limit_is_never_refused() {
    for kind in KINDS.into_iter().filter(|&kind| kind != Kind::SlidingCounter) {
        let mut key = TestKey::new(kind, Quota::per_minute(100));
        assert_eq!((0..1_000).map(|n| key.passes(n * 600, 1)).sum::<usize>(), 1_000, "{kind:?}");
    }
}

#[test]
fn time_that_steps_back_counts_as_none() {
    let mut key = TestKey::new(Kind::TokenBucket, Quota::per_second(1).burst(10));
    assert_eq!([9_000, 7_000, 9_000, 7_000, 9_000].map(|time| key.passes(time, 1)), [1; 5]);

    for kind in &KINDS[..5] {
        let mut key = TestKey::new(*kind, per(5, 10));
        assert_eq!(key.passes(30_000, 3), 3);
        assert_eq!((key.passes(0, 3), key.passes(30_000, 1)), (2, 0), "{kind:?}");
        let wait = key.apply(0, acquire(1)).wait;
        assert_eq!(wait - key.apply(30_000, acquire(1)).wait, 30 * SECOND, "{kind:?}");
    }
}

#[test]
fn a_long_period_neither_overflows_nor_ends_early() {
    for kind in [Kind::SlidingWindow, Kind::SlidingLog, Kind::TokenBucket] {
        let mut key = TestKey::new(kind, per(2, 365 * 86_400));
        assert_eq!((key.passes(0, 2), key.passes(30 * 86_400_000, 1)), (2, 0), "{kind:?}");
    }
}

#[test]
fn a_fixed_window_reports_the_time_to_its_end() {
    let mut key = TestKey::new(Kind::FixedWindow, Quota::per_minute(2));
    assert_eq!(key.passes(0, 2), 2);
    let Decision { wait, allowance, .. } = key.apply(45_000, acquire(1));
    assert_eq!((wait, allowance.reset, allowance.remaining), (15 * SECOND, 15 * SECOND, 0));
}

#[test]
fn a_bucket_refills_to_its_burst_and_loses_no_fraction() {
    for burst in [5, 1] {
        let mut key = TestKey::new(Kind::TokenBucket, Quota::per_second(1).burst(burst));
        assert_eq!([0, 60_000].map(|time| key.passes(time, 7)), [burst as usize; 2]);
    }
    let mut key = TestKey::new(Kind::TokenBucket, Quota::per_second(10).burst(5));
    assert_eq!((0..1_000).map(|n| key.passes(n * 70, 1)).sum::<usize>(), 704);

    let mut key = TestKey::new(Kind::TokenBucket, per(1, 10));
    assert_eq!((key.passes(0, 1), key.apply(6_000, acquire(1)).wait), (1, 4 * SECOND));

    let mut key = TestKey::new(Kind::TokenBucket, Quota::per_second(50));
    assert_eq!([0, 1_000].map(|time| key.passes(time, 60)), [50, 50]);
}

#[test]
fn a_burst_and_then_a_steady_pace() {
    for (kind, expected) in [(Kind::TokenBucket, 119), (Kind::SlidingLog, 60)] {
        let mut key = TestKey::new(kind, Quota::per_minute(60));
        let first = key.passes(0, 60);
        assert_eq!(first + (1..60).map(|n| key.passes(n * 1_000, 1)).sum::<usize>(), expected);
    }
}

#[test]
fn the_sliding_counter_weighs_the_previous_window() {
    let mut key = TestKey::new(Kind::SlidingCounter, per(20, 10));
    assert_eq!((key.passes(0, 10), key.passes(15_000, 4)), (10, 4));
    assert_eq!(key.apply(15_000, Op::Peek).allowance.remaining, 11);
    assert_eq!(key.passes(15_000, 20), 11);
}

#[test]
fn several_limits_give_the_longest_wait_and_the_tightest_allowance() {
    let (second, day) = (Quota::per_second(2), Quota::per_day(4));
    for quota in [second.and(day), day.and(second)] {
        let mut key = TestKey::new(Kind::SlidingLog, quota);
        assert_eq!(key.passes(0, 50), 2);
        assert_eq!(key.apply(0, acquire(1)).allowance.period, SECOND);
        assert_eq!(key.passes(1_000, 50), 2);
        let Decision { wait, allowance, .. } = key.apply(1_000, acquire(1));
        assert_eq!((wait, allowance.limit), (86_399 * SECOND, 4));
        assert_eq!(key.apply(1_000, acquire(3)).reason, Some(Reason::TooCostly));
    }
}

#[test]
fn usage_carries_over_only_within_a_period() {
    for kind in &KINDS[..5] {
        let mut key = TestKey::new(*kind, Quota::per_minute(100));
        assert_eq!(key.passes(0, 10), 10);
        key.set(Quota::per_minute(5));
        assert_eq!((key.passes(0, 1), key.apply(0, Op::Peek).allowance.remaining), (0, 0));
        key.set(Quota::per_hour(5));
        assert_eq!(key.passes(0, 9), 5, "{kind:?}");
        key.set(Quota::per_second(3));
        assert_eq!(key.passes(0, 9), 3, "{kind:?}");
        key.set(Quota::per_minute(12));
        assert_eq!(key.passes(0, 9), 2, "{kind:?}");
    }
    let mut key = TestKey::new(Kind::TokenBucket, per(1, 10).burst(10));
    assert_eq!(key.passes(0, 3), 3);
    key.set(Quota::per_second(100));
    assert_eq!(key.passes(0, 1), 1);
}

#[test]
fn a_leaky_bucket_gives_back_only_its_last_slot() {
    let mut key = TestKey::new(Kind::LeakyBucket, Quota::per_second(1).burst(4));
    let queue = [(); 4].map(|()| key.apply(0, acquire(1)));
    assert_eq!(queue.map(|it| it.wait / SECOND), [0, 1, 2, 3]);
    assert_eq!(key.settle(500, queue[2], 1, 0), 0);
    assert_eq!(key.settle(500, queue[3], 1, 0), 1);
    assert_eq!(key.apply(500, acquire(1)).wait, 2_500 * MS);
}

#[test]
fn a_ban_starts_at_a_refusal_and_is_never_extended() {
    let banning = Op::Acquire { cost: 1, max_delay: Duration::MAX, ban: Duration::from_mins(1) };
    for kind in KINDS {
        let mut key = TestKey::new(kind, Quota::per_second(1));
        assert!(key.apply(0, banning).is_admitted());
        for time in [0, 30_000, 59_999] {
            let Decision { reason, wait, allowance, .. } = key.apply(time, banning);
            assert_eq!((reason, wait), (Some(Reason::Banned), (60_000 - time) * MS), "{kind:?}");
            assert_eq!((allowance.remaining, allowance.reset), (0, wait));
        }
        assert_eq!(key.apply(30_000, acquire(2)).reason, Some(Reason::TooCostly));
        assert_eq!(key.2.expires(key.0), START + 60 * SECOND);
        assert!(key.2.weight(key.0, START + SECOND) > PROTECTED);
        assert!(key.apply(60_000, banning).is_admitted());
        assert!(!key.apply(60_000, banning).is_admitted());
        assert!(key.apply(60_000, Op::Reset).is_admitted());
    }
}

#[test]
fn a_key_expires_as_soon_as_it_is_as_good_as_new() {
    let expected = [61_000, 61_000, 120_000, 60_000, 7_000, 7_000];
    for (kind, expected) in KINDS.into_iter().zip(expected) {
        let mut key = TestKey::new(kind, Quota::per_minute(10));
        assert_eq!(key.2.expires(key.0), 0);
        assert!(key.apply(1_000, acquire(0)).is_admitted());
        assert_eq!(key.2.expires(key.0), 0, "a cost of zero stores nothing");
        let charge = key.apply(1_000, acquire(1));
        assert_eq!(key.2.expires(key.0), START + expected * MS, "{kind:?}");
        assert_eq!(key.settle(1_000, charge, 1, 0), if kind == Kind::LeakyBucket { 2 } else { 10 });
        assert_eq!(key.2.expires(key.0), 0, "{kind:?}");
    }
}

#[test]
fn parallel_refunds_each_return_their_cost() {
    let mut key = TestKey::new(Kind::TokenBucket, Quota::per_second(10));
    for round in 0..10 {
        let charges = [(); 4].map(|()| key.apply(round * 150, acquire(1)));
        assert!(charges.iter().all(Decision::is_admitted));
        assert_eq!(charges.map(|it| key.settle((round + 1) * 150, it, 1, 0)), [8, 9, 10, 10]);
    }
}

#[test]
fn a_refund_from_before_a_reset_has_no_effect() {
    for kind in KINDS {
        for gap in [0, 100] {
            let mut key = TestKey::new(kind, Quota::per_second(5));
            let mut stale = Vec::new();
            for round in 0..3 {
                stale.push(key.apply(round * gap, acquire(1)));
                assert_eq!(key.apply(round * gap, Op::Reset).allowance.remaining, 5);
            }
            let fresh = key.apply(3 * gap, acquire(1));
            for charge in stale {
                assert_eq!(key.settle(3 * gap, charge, 1, 0), 4, "{kind:?}");
            }
            assert_eq!(key.settle(3 * gap, fresh, 1, 0), 5, "{kind:?}");
        }
    }
}

#[test]
fn a_reset_is_remembered_while_the_key_has_usage() {
    let mut key = TestKey::new(Kind::SlidingLog, per(5, 10));
    assert_eq!((key.passes(0, 1), key.apply(0, Op::Reset).allowance.remaining), (1, 5));
    assert_eq!(key.2.expires(key.0), START + 10 * SECOND);
    let stale = key.apply(9_000, acquire(1));
    let _ = key.apply(11_000, Op::Reset);
    assert_eq!((key.passes(9_000, 1), key.settle(11_000, stale, 1, 0)), (1, 4));
}

#[test]
fn a_window_refund_takes_back_its_own_charge_and_what_was_added_to_it() {
    for kind in [Kind::SlidingWindow, Kind::SlidingLog] {
        let mut key = TestKey::new(kind, Quota::per_minute(10));
        let first = key.apply(0, acquire(2));
        assert_eq!(key.passes(1_000, 3), 3);
        assert_eq!(key.settle(2_000, first, 2, 4), 3);
        assert_eq!(key.settle(3_000, first, 4, 0), 7);
        // Its own entry is gone, and a further increase and refund still cancel out.
        assert_eq!(key.settle(3_000, first, 0, 2), 5);
        assert_eq!(key.settle(3_000, first, 2, 0), 7);
    }
}

#[test]
fn next_is_when_one_more_request_passes() {
    let cases = [
        (Kind::SlidingWindow, 40_000),
        (Kind::SlidingLog, 40_000),
        (Kind::SlidingCounter, 40_000),
        (Kind::FixedWindow, 40_000),
        (Kind::TokenBucket, 10_000),
    ];
    for (kind, expected) in cases {
        let mut key = TestKey::new(kind, Quota::per_minute(2));
        assert_eq!((key.apply(0, Op::Peek).allowance.next, key.passes(0, 1)), (0, 1));
        assert_eq!(key.apply(20_000, acquire(1)).allowance.next / MS, expected, "{kind:?}");
    }
    let mut key = TestKey::new(Kind::TokenBucket, Quota::per_second(1).burst(100));
    assert_eq!((key.passes(0, 99), key.apply(0, acquire(1)).allowance.next), (99, SECOND));
}

#[test]
fn above_the_slot_count_admissions_in_one_slot_expire_together() {
    // Slots of two seconds. Each case is the count, and what is free just before and at 11.9 s.
    for (count, expected) in [(4, [2, 3]), (5, [2, 4])] {
        let mut key = TestKey::new(Kind::SlidingWindow, per(count, 8));
        key.0.slots = 4;
        assert_eq!([1_999, 2_000, 3_900, 4_000].map(|time| key.passes(time, 1)), [1; 4]);
        let free = [11_899, 11_900].map(|time| key.apply(time, Op::Peek).allowance.remaining);
        assert_eq!(free, expected, "{count}");
    }
}

#[test]
fn the_usage_of_past_quotas_is_dropped() {
    for kind in KINDS {
        let mut key = TestKey::new(kind, per(2, 1));
        let used = allocation_counter::measure(|| {
            for round in 1..100 {
                key.set(per(2, round));
                assert_eq!(key.passes(round * 1_000_000, 1), 1);
            }
        });
        assert!(used.bytes_current < 400, "{kind:?}: {used:?}");
    }
}

#[test]
fn a_key_that_has_used_more_weighs_more() {
    let mut key = TestKey::new(Kind::SlidingLog, per(1_000_000, 1));
    let weights = [0, 1, 1].map(|tries| (key.passes(0, tries), key.2.weight(key.0, START)).1);
    assert!(weights[0] < weights[1] && weights[1] < weights[2], "{weights:?}");
}

#[test]
fn a_log_takes_memory_only_for_its_live_entries() {
    let mut key = TestKey::new(Kind::SlidingLog, per(1_000, 1));
    let steady =
        allocation_counter::measure(|| (0..20_000).for_each(|ms| assert_eq!(key.passes(ms, 1), 1)));
    assert!(
        (8_000..=16_384).contains(&steady.bytes_current) && steady.count_total < 20,
        "{steady:?}"
    );
    assert_eq!(key.apply(30_000, Op::Peek).allowance.reset, 0);
    let quiet = allocation_counter::measure(|| assert_eq!(key.passes(30_000, 1), 1));
    assert_eq!(quiet.bytes_current, -steady.bytes_current);
}
