//! Reservations and guessed limits: the Lua against the Rust, and their bounds.

use super::*;
use crate::{
    backend::redis::backend::RESERVATION_LIFETIME,
    model::{Calendar, Reason, Reservation},
};

const HOUR: Duration = Duration::from_hours(1);

pub(super) fn expiring_config(kind: Kind) -> AlgorithmConfig {
    AlgorithmConfig { reservation_lifetime: RESERVATION_LIFETIME, ..config_of(kind) }
}

pub(super) fn with(reservation: Reservation) -> OpContext {
    OpContext { reservation: Some(reservation), ..OpContext::NONE }
}

/// One key in Redis and in Rust, which must give the same answers.
pub(super) struct Pair {
    lua: LuaServer,
    rust: Subject,
    config: AlgorithmConfig,
    pub(super) now: u64,
}

impl Pair {
    pub(super) fn new(kind: Kind, limits: &[Limit]) -> Self {
        let config = expiring_config(kind);
        Self { lua: LuaServer::new(), rust: Subject::new(config, limits), config, now: START }
    }

    pub(super) fn apply(&mut self, limits: &[Limit], op: Op, context: OpContext) -> Decision {
        let Self { config, now, .. } = *self;
        let answer = self.lua.apply_with(config, limits, op, context, now);
        let expected = self.rust.apply_with(config, limits, op, context, now);
        assert_eq!(
            answer,
            expected,
            "{:?} at {}: {op:?} {context:?} {limits:?}",
            config.kind,
            now - START
        );
        answer
    }
}

#[test]
fn lua_keeps_reservations_as_rust_does() {
    let anniversary = std::time::UNIX_EPOCH + Duration::from_hours(5);
    let quotas = [
        Quota::per_minute(12),
        Quota::per_minute(200).and(Quota::per_hour(90)),
        Quota::calendar(150, Calendar::day()).and(Quota::per_minute(20)),
        Quota::calendar(60, Calendar::day().starting(anniversary).unwrap()),
    ];
    for (seed, kind) in (0..).zip(KINDS) {
        let (mut pair, mut roll) = (Pair::new(kind, quotas[0].limits()), dice(seed));
        let (mut open, mut blocked_count, mut ban_count) = (Vec::new(), 0, 0);
        for id in 0..3_000 {
            pair.now += [0, 1, 700_000, 4 * SECOND, 40 * SECOND, 30_000 * SECOND]
                [[0, 1, 2, 2, 3, 3, 3, 4][roll(8)] + usize::from(roll(60) == 0)];
            let limits = quotas[(id as usize / 150 + usize::from(roll(12) == 0)) % 4].limits();
            let ban = Duration::from_secs(if roll(5) == 0 { 5 } else { 0 });
            let mut context = OpContext { is_guess: roll(10) == 0, ..OpContext::NONE };
            let answer = match roll(100) {
                0..40 if !open.is_empty() => {
                    let (id, charge, charged, limits): (u64, Decision, u32, &[Limit]) =
                        open.remove(roll(open.len()));
                    let actual = [0, charged, charged, charged + roll(15) as u32][roll(4)];
                    context.reservation = Some(match roll(5) {
                        0 | 1 => Reservation::Open { id, amount: actual.min(roll(20) as u32) },
                        2 => Reservation::Abandon { id },
                        _ => Reservation::Close { id, next_cost: 1 + roll(2) as u32 },
                    });
                    if let Some(Reservation::Open { .. }) = context.reservation {
                        open.push((id, charge, actual, limits));
                    }
                    pair.apply(
                        limits,
                        Op::Settle { stamp: charge.stamp, charged, actual, ban },
                        context,
                    )
                }
                40..45 => pair.apply(limits, Op::Quote { cost: roll(8) as u32 }, context),
                45 => pair.apply(limits, Op::Reset, context),
                choice => {
                    let cost = roll(5) as u32;
                    context.reservation =
                        (choice < 85).then_some(Reservation::Open { id, amount: cost });
                    let answer = pair.apply(
                        limits,
                        Op::Acquire { cost, max_delay: Duration::MAX, ban },
                        context,
                    );
                    if answer.reservation_lifetime > 0 {
                        open.push((id, answer, cost, limits));
                    }
                    answer
                }
            };
            blocked_count += u32::from(answer.is_blocked_by_reservations);
            ban_count += u32::from(answer.reason == Some(Reason::Banned));
        }
        assert!(
            blocked_count > 5 && ban_count > 5,
            "{kind:?}: {blocked_count} blocked, {ban_count} banned"
        );
    }
}

#[test]
fn a_reservation_that_is_not_renewed_is_abandoned_and_can_still_be_released() {
    let quota = Quota::per_hour(1);
    let (mut pair, limits) = (Pair::new(Kind::SlidingLog, quota.limits()), quota.limits());
    let open = with(Reservation::Open { id: 1, amount: 1 });
    let charge = pair.apply(limits, acquire(1), open);
    let banning = Op::Acquire { cost: 1, max_delay: Duration::MAX, ban: HOUR };
    pair.now += 10 * SECOND;
    let _ = pair.apply(limits, settle(charge, 1, 1), open);
    for (elapsed, expected_wait) in [(24, 1), (25, 3_575)] {
        pair.now = START + elapsed * SECOND;
        let rejection = pair.apply(limits, banning, OpContext::default());
        assert_eq!(
            (rejection.reason, rejection.wait),
            (Some(Reason::RateLimited), expected_wait * SECOND)
        );
    }
    assert!(
        pair.apply(limits, refund(charge), with(Reservation::Close { id: 1, next_cost: 1 }))
            .is_admitted()
    );
}

#[test]
fn marks_are_bounded_and_the_excess_starts_no_ban() {
    let quota = Quota::per_hour(1_100);
    let (mut pair, limits) = (Pair::new(Kind::SlidingLog, quota.limits()), quota.limits());
    let mut reserved_count = 0;
    for id in 0..1_100 {
        pair.now += 1;
        let charge = pair.apply(limits, acquire(1), with(Reservation::Open { id, amount: 1 }));
        reserved_count += u32::from(charge.reservation_lifetime > 0);
    }
    assert_eq!(reserved_count, 1_024);
    let value = pair.lua.value();
    let mark_count = value[11..]
        .chunks(19)
        .take(u16::from_le_bytes([value[2], value[3]]).into())
        .filter(|mark| mark != &[0; 19])
        .count();
    assert_eq!(mark_count, 2 * 1_024 + 16);
    let banning = Op::Acquire { cost: 1_100, max_delay: Duration::MAX, ban: HOUR };
    assert_eq!(pair.apply(limits, banning, OpContext::default()).reason, Some(Reason::RateLimited));
}

#[test]
fn reservations_on_a_long_log_are_written_in_place() {
    let quota = Quota::per_hour(10_000);
    let (mut pair, limits) = (Pair::new(Kind::SlidingLog, quota.limits()), quota.limits());
    let mut lengths = Vec::new();
    for id in 0..400 {
        pair.now += 1;
        let charge = pair.apply(limits, acquire(1), with(Reservation::Open { id, amount: 1 }));
        lengths.push(pair.lua.value().len());
        let _ =
            pair.apply(limits, settle(charge, 1, 1), with(Reservation::Close { id, next_cost: 1 }));
        lengths.push(pair.lua.value().len());
    }
    let rewrite_count =
        lengths[200..].array_windows().filter(|[before, after]| before != after).count();
    assert!(rewrite_count <= 6, "{rewrite_count} rewrites");
}

#[test]
fn an_expired_reservation_covers_only_debt() {
    let quota = Quota::per_second(10);
    let (mut pair, limits) = (Pair::new(Kind::SlidingLog, quota.limits()), quota.limits());
    let _ = pair.apply(limits, acquire(10), with(Reservation::Open { id: 1, amount: 10 }));
    pair.now += SECOND;
    let charge = pair.apply(limits, acquire(10), OpContext::default());
    let rejection = pair.apply(limits, settle(charge, 10, 11), OpContext::default());
    assert_eq!(rejection.reason, Some(Reason::RateLimited));
    assert!(!rejection.is_blocked_by_reservations);
}

#[test]
fn a_guessed_total_that_has_ended_stays_in_the_previous_period() {
    let build_quota = |hour| {
        let anniversary = std::time::UNIX_EPOCH + Duration::from_hours(hour);
        Quota::calendar(9, Calendar::day().starting(anniversary).unwrap())
    };
    let (known, guess) = (OpContext::default(), OpContext { is_guess: true, ..OpContext::NONE });
    // The guessed day ends at 06:00. Each row: an operation's hour and anniversary, the anniversary
    // of a read after it, and the expected current and previous totals.
    for (op, hour, anniversary, read_anniversary, expected) in [
        (acquire(1), 18, 15, 15, (1, 3)),
        (acquire(1), 6, 6, 15, (1, 3)),
        (Op::Reset, 8, 15, 15, (0, 3)),
    ] {
        let mut pair = Pair::new(Kind::SlidingLog, build_quota(6).limits());
        pair.now = super::calendars::FEBRUARY;
        let _ = pair.apply(build_quota(6).limits(), acquire(3), guess);
        pair.now += hour * 3_600 * SECOND;
        let _ = pair.apply(build_quota(anniversary).limits(), op, known);
        let usage = pair.apply(build_quota(read_anniversary).limits(), Op::Peek, known);
        assert_eq!((usage.used, usage.previous_used), expected, "{op:?} at {hour}:00");
    }
}
