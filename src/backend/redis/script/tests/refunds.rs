//! Which charge a refund comes out of.

use super::*;

#[test]
fn a_refund_from_before_a_reset_has_no_effect() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_second(5));
    for kind in KINDS {
        lua.clear();
        let mut send = |op| lua.one(kind, quota.limits(), op, START);
        let stale = send(acquire(1));
        assert_eq!(send(Op::Reset).allowance.remaining, 5);
        let fresh = send(acquire(1));
        assert_eq!(send(refund(stale)).allowance.remaining, 4, "{kind:?}");
        assert_eq!(send(refund(fresh)).allowance.remaining, 5, "{kind:?}");
    }
}

#[test]
fn a_window_refund_takes_back_its_own_charge_and_what_was_added_to_it() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_minute(10));
    for kind in [Kind::SlidingWindow, Kind::SlidingLog] {
        lua.clear();
        let first = lua.one(kind, quota.limits(), acquire(2), START);
        assert!(lua.one(kind, quota.limits(), acquire(3), START + SECOND).is_admitted());
        for (charged, actual, left) in [(2, 4, 3), (4, 0, 7)] {
            let op = settle(first, charged, actual);
            assert_eq!(
                lua.one(kind, quota.limits(), op, START + 2 * SECOND).allowance.remaining,
                left
            );
        }
    }
}
