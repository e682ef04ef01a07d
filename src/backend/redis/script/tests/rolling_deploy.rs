//! The previous release's scripts and these take turns on the same keys.

use super::{
    reservations::{expiring_config, with},
    *,
};
use crate::model::{Calendar, Reason, Reservation};

const HOUR: Duration = Duration::from_hours(1);

/// A charge, its cost, its reservation's id, and whether the previous script made it.
type OpenCharge = (Decision, u32, Option<u64>, bool);

/// Checks every answer against one model. Returns how many requests each release refused
/// under a ban that the other had started, and the size of the longest value.
fn take_turns(lua: &mut LuaServer, kind: Kind, limits: &[Limit], seed: u64) -> ([u32; 2], usize) {
    lua.clear();
    let (config, hash) = (expiring_config(kind), load(&lua.server, &previous::script(kind)));
    let (mut roll, mut now, mut shared_bans, mut longest) = (dice(seed), START, [0; 2], 0);
    let (mut model, mut open, mut banned_by_previous) =
        (Subject::new(config, limits), Vec::<OpenCharge>::new(), false);
    let interval = limits[0].period / u64::from(limits[0].count);
    for id in 1..1_500 {
        now += roll(interval as usize) as u64;
        let (mut is_previous, mut context) = (roll(2) == 0, OpContext::default());
        // Only the new release spares a key that is full of reservations, so it starts a ban here
        // only while there are none.
        let may_ban = is_previous || open.iter().all(|charge| charge.2.is_none());
        let ban = Duration::from_micros(if may_ban && roll(4) == 0 { 4 * interval } else { 0 });
        let op = match roll(1_000) {
            0..200 if !open.is_empty() => {
                // A charge is settled by the release that made it.
                let (charge, cost, reservation_id);
                let reserved = open.iter().position(|charge| charge.2.is_some());
                (charge, cost, reservation_id, is_previous) =
                    open.remove(reserved.unwrap_or(open.len() - 1));
                context.reservation =
                    reservation_id.map(|id| Reservation::Close { id, next_cost: 1 });
                settle(
                    charge,
                    cost,
                    if reservation_id.is_some() {
                        roll(cost as usize + 1) as u32
                    } else {
                        cost + roll(2) as u32
                    },
                )
            }
            200..250 => Op::Peek,
            250..252 => Op::Reset,
            _ => {
                let cost = 1 + roll(2) as u32;
                context.reservation = (!is_previous && roll(4) == 0)
                    .then_some(Reservation::Open { id, amount: cost });
                Op::Acquire { cost, max_delay: Duration::MAX, ban }
            }
        };
        let answer = match is_previous {
            true => previous::call(lua, &hash, config, (0, limits, op), now),
            false => lua.apply_with(config, limits, op, context, now),
        };
        let was_banned = model.apply(config, limits, Op::Peek, now).reason == Some(Reason::Banned);
        // The model has no reservations, as the previous release sees the key.
        let expected = model.apply(config, limits, op, now);
        let observe = |decision: Decision| {
            (decision.reason, decision.allowance.remaining, decision.used, decision.stamp)
        };
        assert_eq!(
            observe(answer),
            observe(expected),
            "{kind:?}, seed {seed}, step {id}: {op:?}, previous: {is_previous}"
        );
        assert!(answer.wait == expected.wait || answer.is_blocked_by_reservations);
        match (op, answer.reason) {
            (Op::Acquire { cost, .. }, None) => {
                open.push((answer, cost, context.reservation.map(|_| id), is_previous))
            }
            (_, Some(Reason::Banned)) if !was_banned => banned_by_previous = is_previous,
            (_, Some(Reason::Banned)) if is_previous != banned_by_previous => {
                shared_bans[usize::from(is_previous)] += 1
            }
            _ => {}
        }
        longest = longest.max(lua.value().len());
    }
    (shared_bans, longest)
}

#[test]
fn both_releases_share_counts_and_bans() {
    let mut lua = LuaServer::new();
    let quotas = [
        Quota::per_second(8),
        Quota::per_minute(200),
        Quota::per_minute(200)
            .and(Quota::per_second(12))
            .and(Quota::calendar(9_000, Calendar::day())),
    ];
    for kind in KINDS {
        for (seed, quota) in (0..).zip(&quotas) {
            let (shared_bans, longest) = take_turns(&mut lua, kind, quota.limits(), seed);
            assert!(shared_bans.iter().all(|&count| count > 0), "{kind:?}: {shared_bans:?}");
            if kind == Kind::SlidingLog && seed > 0 {
                assert!(longest > 1_024, "the log was never long enough to be paged");
            }
        }
    }
}

/// A sliding log that both releases write.
struct MixedFleet {
    lua: LuaServer,
    previous_hash: String,
    quota: Quota,
}

impl MixedFleet {
    fn new(quota: Quota) -> Self {
        let lua = LuaServer::new();
        Self { previous_hash: load(&lua.server, &previous::script(Kind::SlidingLog)), lua, quota }
    }

    fn apply_previous(&mut self, op: Op, now: u64) -> Decision {
        previous::call(
            &mut self.lua,
            &self.previous_hash,
            config_of(Kind::SlidingLog),
            (0, self.quota.limits(), op),
            now,
        )
    }

    fn apply_current(&mut self, op: Op, reservation: Option<Reservation>, now: u64) -> Decision {
        let context = reservation.map_or_default(with);
        self.lua.apply_with(
            expiring_config(Kind::SlidingLog),
            self.quota.limits(),
            op,
            context,
            now,
        )
    }
}

#[test]
fn failed_logins_of_the_previous_release_count_toward_a_ban() {
    let mut fleet = MixedFleet::new(Quota::per_hour(5));
    let charge =
        fleet.apply_current(acquire(1), Some(Reservation::Open { id: 1, amount: 1 }), START);
    for _ in 0..4 {
        assert!(fleet.apply_previous(acquire(1), START).is_admitted());
    }
    assert_eq!(fleet.apply_current(acquire(1), None, START).wait, SECOND);
    let failure = Op::Settle { stamp: charge.stamp, charged: 1, actual: 1, ban: HOUR };
    let _ = fleet.apply_current(failure, Some(Reservation::Close { id: 1, next_cost: 1 }), START);
    assert_eq!(fleet.apply_previous(Op::Peek, START).reason, Some(Reason::Banned));
}

#[test]
fn a_reset_by_the_previous_release_voids_reservations() {
    let mut fleet = MixedFleet::new(Quota::per_hour(1));
    let _ = fleet.apply_current(acquire(1), Some(Reservation::Open { id: 1, amount: 1 }), START);
    for op in [Op::Reset, acquire(1)] {
        assert!(fleet.apply_previous(op, START).is_admitted());
    }
    assert_eq!(fleet.apply_current(acquire(1), None, START).wait, 3_600 * SECOND);
}

#[test]
fn the_previous_release_keeps_the_total_of_the_period_before() {
    let (mut fleet, tomorrow) =
        (MixedFleet::new(Quota::calendar(100, Calendar::day())), START + calendars::DAY);
    let _ = fleet.apply_previous(acquire(30), START);
    let _ = fleet.apply_current(acquire(7), None, START);
    let _ = fleet.apply_previous(acquire(2), tomorrow);
    let peek = fleet.apply_current(Op::Peek, None, tomorrow);
    assert_eq!((peek.used, peek.previous_used), (2, 37));
}
