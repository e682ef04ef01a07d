//! The bytes that docs/redis-format.md describes.

use super::*;
use crate::{
    backend::redis::name::{Names, format_key_name},
    key::Key,
    model::Reservation,
};

#[test]
fn a_reset_is_stored_as_a_mark_of_caller_zero() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_minute(10));
    for op in [acquire(1), Op::Reset] {
        assert!(lua.one(Kind::SlidingLog, quota.limits(), op, START).is_admitted());
    }
    let (head, caller, generation) =
        ([0x57, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0], [0; 6], [1, 0, 0, 0, 0, 0]);
    let expiry = (START + 60 * SECOND).to_le_bytes();
    assert_eq!(lua.value(), [&head[..], &caller, &generation, &expiry[..7]].concat());
}

#[test]
fn an_unknown_mark_is_kept_until_it_expires() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_hour(10));
    let expiry = (START + SECOND).to_le_bytes();
    let mark = [&[9, 0, 0, 0, 0, 0], &[4, 0, 0, 0, 0, 0x7c], &expiry[..7]].concat();
    for kind in KINDS {
        lua.plant(&[&[0x57, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0][..], &mark].concat());
        for (now, marks) in [(START, 1), (START + SECOND - 1, 1), (START + SECOND, 0)] {
            let more = Op::Settle { stamp: START, charged: 0, actual: 1, ban: Duration::ZERO };
            let _ = lua.one(kind, quota.limits(), more, now);
            let value = lua.value();
            assert_eq!((value[2], value[11..30] == mark), (marks, marks == 1), "{kind:?}");
        }
    }
}

#[test]
fn a_damaged_value_fails_nobody() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_minute(10).and(Quota::per_hour(20)));
    for kind in KINDS {
        lua.clear();
        (0..3).for_each(|n| _ = lua.one(kind, quota.limits(), acquire(1), START + n));
        let good = lua.value();
        let cut = (1..good.len()).map(|len| good[..len].to_vec());
        let flipped = (0..good.len() * 2).map(|at| {
            let mut value = good.clone();
            value[at / 2] ^= [0xff, 0x01][at % 2];
            value
        });
        for value in cut.chain(flipped) {
            lua.plant(&value);
            let requests = [0, 1].map(|key| (key, quota.limits(), acquire(1)));
            assert!(lua.call(config_of(kind), &requests, START + SECOND)[1].is_admitted());
            assert!(lua.one(kind, quota.limits(), Op::Reset, START + SECOND).is_admitted());
        }
    }
}

/// These bytes are in users' servers. A change here needs a new version and a migration.
#[test]
fn the_stored_format_is_pinned() {
    let name = |secret: &[u8], key: Key| {
        let (names, mut name) = (Names::new("weir", secret).within("a:b", "token-bucket"), vec![]);
        format_key_name(&names.stem, names.of(key.bytes()), &mut name);
        String::from_utf8(name).unwrap()
    };
    let (ip, stem) = (std::net::Ipv4Addr::new(203, 0, 113, 7), "weir:v1:a%3Ab:token-bucket:");
    assert_eq!(name(b"", Key::of(ip)), format!("{stem}f29448e446d956f9f8263287ba41d31a"));
    assert_eq!(
        name(b"pepper", Key::of(("ann", 7))),
        format!("{stem}56ff2a3194725357d8424d8faccd2c89")
    );

    let (head, period, time) = ("57 01 0000 00000000000000", "008793030000", "00809828176506");
    let log = format!("01000000 01000000 01000000 0000000000 {time} 0300000000 {time} 0300000000");
    let counter = format!("030000000000 000000000000 {time}");
    let bucket = format!("64000000 030000000000 000000000000 {time}");
    let (mut lua, quota) = (LuaServer::new(), Quota::per_minute(100));
    for (kind, limit) in KINDS.into_iter().zip([&log, &log, &counter, &counter, &bucket, &bucket]) {
        let stored = decode_hex(&format!("{head}{period}{limit}"));
        lua.clear();
        assert!(lua.one(kind, quota.limits(), acquire(3), START).is_admitted());
        assert_eq!(lua.value(), stored, "{kind:?} writes");
        lua.plant(&stored);
        let mut subject = Subject::new(config_of(kind), quota.limits());
        let _ = subject.apply(config_of(kind), quota.limits(), acquire(3), START);
        let expected = subject.apply(config_of(kind), quota.limits(), Op::Peek, START);
        assert_eq!(lua.one(kind, quota.limits(), Op::Peek, START), expected, "{kind:?} reads");
    }
}

#[test]
fn reservations_and_period_totals_are_pinned() {
    let (mut lua, quota) = (LuaServer::new(), Quota::calendar(100, crate::model::Calendar::day()));
    let config = reservations::expiring_config(Kind::FixedWindow);
    let mut send = |op, reservation| {
        lua.apply_with(config, quota.limits(), op, reservations::with(reservation), START)
    };
    let charge = send(acquire(3), Reservation::Open { id: 7, amount: 3 });
    let _ = send(acquire(2), Reservation::Open { id: 8, amount: 2 });
    let _ = send(settle(charge, 3, 3), Reservation::Abandon { id: 7 });

    let mark = |first: u64, second: u64, expiry: u64| {
        [&first.to_le_bytes()[..6], &second.to_le_bytes()[..6], &expiry.to_le_bytes()[..7]].concat()
    };
    let (high, typed, hour) = (1 << 47, |number: u64| (1 << 46) + (number << 42), 3_600 * SECOND);
    let (time, expiry, end) = (high + START % high, START + 26 * hour, START + 16 * hour);
    let expected = [
        decode_hex("57 00 0500 00000000000000"),
        mark(time, typed(0) + 2, expiry),
        mark(high + 8, typed(1) + START / 1_000 + 15_000, expiry),
        mark(time, typed(2) + 3, expiry),
        mark(high + 5, typed(3), end + 26 * hour),
        mark(1, 5, end),
    ];
    assert_eq!(lua.value(), expected.concat());
}
