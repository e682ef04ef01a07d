//! Calendar limits: against the Rust, and under clocks that disagree.

use super::*;
use crate::model::{Calendar, Reason};

pub(super) const DAY: u64 = 86_400 * SECOND;
/// 1 February 2027, at midnight UTC.
pub(super) const FEBRUARY: u64 = 1_801_440_000 * SECOND;

#[test]
fn lua_counts_calendars_as_rust_does() {
    let (day, week) = (Quota::calendar(20, Calendar::day()), Quota::calendar(90, Calendar::week()));
    let huge = Quota::calendar(5_000_000_000, Calendar::month());
    let quotas = [
        day,
        Quota::per_hour(4).and(day).and(week),
        huge.and(Quota::per_day(30)),
        Quota::per_hour(4),
    ];
    let mut lua = LuaServer::new();
    for (seed, kind) in (0..).zip(KINDS) {
        lua.clear();
        let (config, mut roll, mut now, mut open) =
            (config_of(kind), dice(seed), START, Vec::new());
        let (mut subject, mut refusals) = (Subject::new(config, day.limits()), 0);
        for step in 0..2_000 {
            now += roll(1_500) as u64 * SECOND;
            let mut limits = quotas[step / 100 % 4].limits();
            let ban = Duration::from_secs(u64::from(roll(9) == 0) * 2_000);
            let op = match roll(100) {
                0..15 if !open.is_empty() => {
                    let (charge, cost);
                    (charge, cost, limits) = open.remove(roll(open.len()));
                    settle(charge, cost, roll(6) as u32)
                }
                15..20 => Op::Quote { cost: roll(25) as u32 },
                20 => Op::Reset,
                21 => Op::Block { duration: ban },
                _ => Op::Acquire { cost: roll(4) as u32, max_delay: Duration::MAX, ban },
            };
            let times = if matches!(op, Op::Acquire { .. }) { 1 + roll(2) } else { 1 };
            for answer in lua.call(config, &vec![(0, limits, op); times], now) {
                assert_eq!(
                    answer,
                    subject.apply(config, limits, op, now),
                    "{kind:?} {step}: {op:?} {limits:?}"
                );
                refusals += u32::from(answer.reason == Some(Reason::RateLimited));
                if let (Op::Acquire { cost, .. }, true) = (op, answer.is_admitted()) {
                    open.push((answer, cost, limits));
                }
            }
            open.drain(..open.len().saturating_sub(6));
        }
        assert!(refusals > 100);
    }
}

#[test]
fn the_servers_clock_picks_the_period() {
    let (mut lua, quota) = (LuaServer::new(), Quota::calendar(4, Calendar::day()));
    for (now, left) in [(FEBRUARY - SECOND, SECOND), (FEBRUARY, DAY)] {
        let answers = [-5, 5, -400_000, 400_000, 0].map(|seconds| {
            lua.skew = seconds * SECOND as i64;
            let answer = lua.one(Kind::SlidingWindow, quota.limits(), acquire(1), now);
            (answer.is_admitted(), answer.allowance.reset)
        });
        assert_eq!(answers, [true, true, true, true, false].map(|passes| (passes, left)));
    }
}

#[test]
fn a_reply_has_each_limits_own_allowance_and_the_bans_own_duration() {
    let quota = Quota::per_minute(50).and(Quota::calendar(900, Calendar::month()));
    let (mut lua, kind) = (LuaServer::new(), Kind::SlidingLog);
    let _ = lua.one(kind, quota.limits(), acquire(30), START);
    let op = Op::Acquire { cost: 30, max_delay: Duration::MAX, ban: Duration::from_secs(10) };
    let call = ScriptCall::new(config_of(kind), &[(0, quota.limits(), op)], START);
    let hash = load(&lua.server, &source(kind));
    let bytes: Vec<u8> =
        call.command("EVALSHA", &hash).arg(START).query(&mut lua.connection).unwrap();
    let reply = parse_reply(&call.steps, &bytes).unwrap()[0];
    assert_eq!((reply.decision.wait, reply.ban), (60 * SECOND, 10 * SECOND));
    assert_eq!([0, 1].map(|index| reply.allowances[index].remaining), [20, 870]);
}
