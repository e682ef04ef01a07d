//! Usage that is learned late is paid in full.

use super::*;
use crate::model::Quota;

const QUOTA: Quota = Quota::per_minute(10_000);

fn settle(stamp: u64, charged: u32, actual: u32) -> Op {
    Op::Settle { stamp, charged, actual, ban: Duration::ZERO }
}

/// A key under [`QUOTA`], that takes an operation and its time in seconds.
fn key(kind: Kind) -> impl FnMut(Op, u64) -> Decision {
    let config = AlgorithmConfig { max_delay: 60 * SECOND, ..config_of(kind) };
    let mut subject = Subject::new(config, QUOTA.limits());
    move |op, second| subject.apply(config, QUOTA.limits(), op, START + second * SECOND)
}

#[test]
fn usage_settled_after_its_period_is_refused_until_paid() {
    for kind in KINDS {
        let mut key = key(kind);
        let stamp = key(acquire(100), 0).stamp;
        let owing = key(settle(stamp, 100, 50_000), 61);
        assert!((49_900..=50_000).contains(&owing.used), "{kind:?}: {}", owing.used);
        let passes = (61..).find(|&second| key(acquire(100), second).is_admitted()).unwrap();
        assert!((61 + 230..=61 + 310).contains(&passes), "{kind:?}: {passes}");
    }
}

#[test]
fn refunds_pay_off_debt() {
    for kind in KINDS.into_iter().filter(|&kind| kind != Kind::LeakyBucket) {
        let mut key = key(kind);
        let stamps = [(); 10].map(|()| key(acquire(500), 0).stamp);
        assert!(!key(settle(stamps[0], 500, 6_000), 0).is_admitted());
        stamps[1..].iter().for_each(|&stamp| _ = key(settle(stamp, 500, 100), 0));
        assert_eq!(key(Op::Peek, 0).allowance.remaining, 3_100, "{kind:?}");
    }
}

/// Ten callers stream for 30 s at a time, each estimated at 500 and really 4,000.
#[test]
fn streams_that_cost_more_than_their_estimate_keep_to_the_limit() {
    for kind in KINDS {
        let (mut key, mut streams, mut spent) = (key(kind), [None; 10], 0);
        for second in 0..30 * 60 {
            for stream in &mut streams {
                if let Some((_, stamp)) = stream.take_if(|(ends, _)| *ends == second) {
                    let _ = key(settle(stamp, 500, 4_000), second);
                    spent += 4_000;
                }
                if stream.is_none() {
                    let decision = key(acquire(500), second);
                    *stream = decision.is_admitted().then_some((second + 30, decision.stamp));
                }
            }
        }
        println!("{kind:?}: {} a minute", spent / 30);
        assert!((9_000..=11_000).contains(&(spent / 30)), "{kind:?}: {} a minute", spent / 30);
    }
}
