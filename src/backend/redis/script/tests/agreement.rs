//! The Lua decides as the Rust does.

use std::cell::RefCell;

use proptest::{prelude::*, test_runner::TestRunner};

use super::*;
use crate::algorithm::tests::{configs, moves, quotas, seeded};

#[test]
fn lua_decides_as_rust_does() {
    let lua = RefCell::new(LuaServer::new());
    let cases = configs().prop_flat_map(|it| (Just(it), quotas(it), quotas(it), moves(90)));
    let result = TestRunner::new(seeded(600)).run(&cases, |(config, usual, other, steps)| {
        let (lua, mut now, mut open) = (&mut *lua.borrow_mut(), START, Vec::new());
        lua.clear();
        let halved =
            usual.iter().map(|it| Limit { count: it.count / 2, burst: it.burst / 2, ..*it });
        let halved: Vec<_> =
            halved.map(|it| Limit { burst: it.burst * it.count.min(1), ..it }).collect();
        let mut subjects = [(); 2].map(|()| Subject::new(config, &usual));
        for batch in steps.chunk_by(|_, next| next.pick % 5 < 2) {
            now += batch[0].gap(&usual, now);
            let mut requests = Vec::new();
            for step in batch {
                let limits = [&other, &halved].get(step.pick % 11).copied().unwrap_or(&usual);
                let (key, cost) = (u128::from(step.pick % 7 == 0), step.cost(limits));
                let ban = Duration::from_micros(u64::from(step.pick % 13 == 0) * limits[0].period);
                let max_delay = if step.die > 95 { Duration::ZERO } else { Duration::MAX };
                match step.die {
                    0..20 if !open.is_empty() => {
                        let (key, limits, stamp, charged) = open.remove(step.pick % open.len());
                        let actual = [0, cost, cost.saturating_mul(3)][step.die as usize / 7];
                        requests.push((key, limits, Op::Settle { stamp, charged, actual, ban }));
                    }
                    20..23 => requests.push((key, &limits[..], Op::Peek)),
                    23..28 => requests.push((key, limits, Op::Quote { cost })),
                    31 => requests.push((key, limits, Op::Block { duration: ban })),
                    28..31 => requests.push((key, limits, Op::Reset)),
                    die => {
                        let request = (key, &limits[..], Op::Acquire { cost, max_delay, ban });
                        requests.extend(vec![request; if die < 45 { 4 } else { 1 }]);
                    }
                }
            }
            requests.sort_by_key(|request| request.0);
            for (&(key, limits, op), actual) in
                requests.iter().zip(lua.call(config, &requests, now))
            {
                let rust = subjects[key as usize].apply(config, limits, op, now);
                prop_assert_eq!(actual, rust, "{:?} under {:?} at {}", op, limits, now - START);
                if let (Op::Acquire { cost, .. }, true) = (op, rust.is_admitted()) {
                    open.push((key, limits, rust.stamp, cost));
                }
            }
        }
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn a_server_clock_that_steps_back_gives_no_gift() {
    let (mut lua, quota) = (LuaServer::new(), Quota::per_minute(5));
    for kind in KINDS {
        lua.clear();
        let mut subject = Subject::new(config_of(kind), quota.limits());
        for second in [70, 70, 70, 40, 40, 40, 70, 135] {
            let now = START + second * SECOND;
            let rust = subject.apply(config_of(kind), quota.limits(), acquire(1), now);
            assert_eq!(lua.one(kind, quota.limits(), acquire(1), now), rust, "{kind:?}");
        }
    }
}
