//! Values that release 0.1 stored still open. Its own scripts wrote these bytes.

use super::{
    calendars::{DAY, FEBRUARY},
    *,
};
use crate::model::{Calendar, Reason};

/// Under 100/min and 1,000/h: a charge of 3 that was settled at 2, which left a dedup mark, and a
/// ban of 5 s.
const BANNED_KEYS: [(Kind, &str); 6] = [
    (
        Kind::SlidingWindow,
        "5702010040cbe42817650609000000000004000000000080163129176506008793030000010000000100000001000000000000000000809828176506020000000000a493d600000100000001000000010000000000000000008098281765060200000000008098281765060200000000008098281765060200000000",
    ),
    (
        Kind::SlidingLog,
        "5702010040cbe42817650609000000000004000000000080163129176506008793030000010000000100000001000000000000000000809828176506020000000000a493d600000100000001000000010000000000000000008098281765060200000000008098281765060200000000008098281765060200000000",
    ),
    (
        Kind::SlidingCounter,
        "5702010040cbe428176506090000000000040000000000801631291765060087930300000200000000000000000000000080982817650600a493d6000002000000000000000000000000809828176506",
    ),
    (
        Kind::FixedWindow,
        "5702010040cbe428176506090000000000040000000000801631291765060087930300000200000000000000000000000080982817650600a493d6000002000000000000000000000000809828176506",
    ),
    (
        Kind::TokenBucket,
        "5702010040cbe42817650609000000000004000000000080163129176506008793030000640000000200000000000000000000000080982817650600a493d60000e803000002000000000000000000000000809828176506",
    ),
    (
        Kind::LeakyBucket,
        "5702010040cbe42817650609000000000004000000000080163129176506008793030000640000000200000000000000000000000080982817650600a493d60000e803000002000000000000000000000000809828176506",
    ),
];
/// 600 used of a fixed window of 30 days, which runs from 14 January to 13 February 2027.
const FIXED_MONTH: &str =
    "570100000000000000000000403d7f5b0258020000000000000000000000e013da016606";

#[test]
fn counts_and_bans_are_read_and_dedup_marks_are_dropped() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_minute(100).and(Quota::per_hour(1_000)));
    for (kind, hex) in BANNED_KEYS {
        lua.plant(&decode_hex(hex));
        assert_eq!(lua.value()[2], 1, "{kind:?}: the fixture has one mark");
        for limit in quota.limits() {
            let peek = lua.one(kind, &[*limit], Op::Peek, START);
            assert_eq!(
                (peek.used, peek.reason, peek.wait),
                (2, Some(Reason::Banned), 5 * SECOND),
                "{kind:?}"
            );
        }
        assert!(lua.one(kind, quota.limits(), acquire(1), START + 5 * SECOND).is_admitted());
        assert_eq!(lua.value()[2], 0, "{kind:?}");
    }
}

#[test]
fn a_calendar_month_takes_over_a_fixed_month_once() {
    let (mut lua, month) = (LuaServer::new(), Quota::calendar(1_000, Calendar::month()));
    lua.plant(&decode_hex(FIXED_MONTH));
    let charges =
        [(100, FEBRUARY - 5 * DAY), (50, FEBRUARY - DAY), (1, FEBRUARY), (1, FEBRUARY + 20 * DAY)];
    let remaining = charges.map(|(cost, now)| {
        lua.one(Kind::FixedWindow, month.limits(), acquire(cost), now).allowance.remaining
    });
    assert_eq!(remaining, [300, 250, 999, 998]);
}
