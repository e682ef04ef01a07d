//! Prefetched batches: the Lua against the Rust, and what a commit or its absence does.

use super::{reservations::Pair, *};
use crate::model::{BatchOp, Calendar, Reason};

const MILLI: u64 = 1_000;
const DAY: u64 = 86_400 * SECOND;

#[derive(Clone, Copy)]
struct Batch {
    grant: Decision,
    granted_at: u64,
    amount: u32,
}

fn reserve(pair: &mut Pair, limits: &[Limit], amount: u32) -> Batch {
    let batch = Some(BatchOp::Reserve { lifetime: 400_000 });
    let grant = pair.apply(limits, acquire(amount), OpContext { batch, ..OpContext::NONE });
    Batch { grant, granted_at: pair.now, amount }
}

fn commit(pair: &mut Pair, limits: &[Limit], batch: Batch, spent: u32, offset: u64) -> Decision {
    let commit = BatchOp::Commit { granted_at: batch.granted_at, last_use_offset: offset as u32 };
    let context = OpContext { batch: Some(commit), ..OpContext::NONE };
    pair.apply(limits, settle(batch.grant, batch.amount, spent), context)
}

#[test]
fn lua_keeps_batches_as_rust_does() {
    let quotas = [
        Quota::per_minute(60),
        Quota::per_minute(200).and(Quota::per_hour(900)),
        Quota::calendar(400, Calendar::day()).and(Quota::per_minute(150)),
        Quota::calendar(300, Calendar::day()),
    ];
    for (seed, kind) in (0..).zip([Kind::SlidingWindow, Kind::FixedWindow]) {
        let (mut pair, mut roll) = (Pair::new(kind, quotas[0].limits()), dice(seed));
        let (mut open, mut blocked_count) = (Vec::new(), 0);
        for step in 0..6_000 {
            let gaps = [1, 90 * MILLI, 90 * MILLI, SECOND, 20 * SECOND, 59_900 * MILLI];
            pair.now += if roll(150) == 0 { DAY / 2 } else { gaps[roll(6)] };
            let limits = quotas[step / 500 % 4].limits();
            let answer = match roll(100) {
                0..25 if !open.is_empty() => {
                    let (batch, limits): (Batch, &[Limit]) = open.remove(roll(open.len()));
                    let spent = roll(batch.amount as usize + 1) as u32;
                    commit(&mut pair, limits, batch, spent, roll(400_000) as u64)
                }
                0..55 => {
                    let batch = reserve(&mut pair, limits, 1 + roll(40) as u32);
                    if batch.grant.is_admitted() && roll(8) > 0 {
                        open.push((batch, limits));
                    }
                    batch.grant
                }
                55..65 => pair.apply(&limits[..1], Op::Peek, OpContext::NONE),
                65 => pair.apply(limits, Op::Reset, OpContext::NONE),
                _ => pair.apply(limits, acquire(roll(50) as u32), OpContext::NONE),
            };
            blocked_count += u32::from(answer.is_blocked_by_reservations);
        }
        assert!(blocked_count > 50, "{kind:?}: {blocked_count} blocked");
    }
}

#[test]
fn a_commit_dates_what_was_spent_by_its_last_use_and_applies_once() {
    let quota = Quota::per_minute(10);
    let (mut pair, limits) = (Pair::new(Kind::SlidingWindow, quota.limits()), quota.limits());
    let batch = reserve(&mut pair, limits, 8);
    pair.now += 400 * MILLI;
    for _ in 0..2 {
        let answer = commit(&mut pair, limits, batch, 5, 100 * MILLI);
        assert_eq!((answer.used, answer.allowance.reset), (5, 59_700 * MILLI));
    }
}

#[test]
fn an_uncommitted_batch_counts_until_its_last_possible_use_has_left_the_window() {
    let quota = Quota::per_minute(10);
    let (mut pair, limits) = (Pair::new(Kind::SlidingWindow, quota.limits()), quota.limits());
    reserve(&mut pair, limits, 8);
    let expected = [(1_000, Some(SECOND)), (10_000, Some(50 * SECOND)), (60_399, Some(SECOND))];
    for (millis, expected_wait) in expected.into_iter().chain([(60_500, None)]) {
        pair.now = START + millis * MILLI;
        let answer = pair.apply(limits, acquire(3), OpContext::NONE);
        assert_eq!(answer.reason.map(|_| answer.wait), expected_wait, "at {millis} ms");
    }
}

#[test]
fn an_uncommitted_batch_is_never_billed_and_never_outlives_its_period() {
    let quota = Quota::calendar(100, Calendar::day());
    let (mut pair, limits) = (Pair::new(Kind::TokenBucket, quota.limits()), quota.limits());
    let midnight = START - START % DAY + DAY;
    let _ = pair.apply(limits, acquire(7), OpContext::NONE);
    reserve(&mut pair, limits, 50);
    let peek = pair.apply(limits, Op::Peek, OpContext::NONE);
    assert_eq!((peek.used, peek.allowance.remaining), (7, 43));

    pair.now = midnight - 400 * MILLI;
    assert_eq!(reserve(&mut pair, limits, 5).grant.reason, Some(Reason::RateLimited));
    pair.now = midnight + SECOND;
    for op in [Op::Peek, Op::Reset] {
        let answer = pair.apply(limits, op, OpContext::NONE);
        assert_eq!((answer.used, answer.previous_used), (0, 7));
    }
}
