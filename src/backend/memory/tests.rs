use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use super::*;
use crate::{
    algorithm::{KeyState, SlidingLog, tests::acquire},
    util::clock::ManualClock,
};

fn memory(count: u32) -> Memory {
    Memory::new(SlidingLog, Quota::per_minute(count)).clock(&ManualClock::new())
}

fn passes(memory: &Memory, key: u32, cost: u32) -> bool {
    memory
        .decide(&key.to_le_bytes(), memory.limits(), &acquire(cost), &OpContext::default())
        .is_admitted()
}

fn used(memory: &Memory, key: u32) -> u32 {
    let allowance = memory
        .decide(&key.to_le_bytes(), memory.limits(), &Op::Peek, &OpContext::default())
        .allowance;
    allowance.limit() - allowance.remaining()
}

#[test]
fn a_key_with_one_limit_stays_small() {
    let sizes =
        [size_of::<KeyState<Bucket>>(), size_of::<KeyState<Counter>>(), size_of::<KeyState<Log>>()];
    assert_eq!(sizes, [48, 48, 88]);
}

#[test]
fn a_changed_cap_works_as_if_it_had_been_the_first() {
    for (from, to, keys) in
        [(DEFAULT_MAX_KEYS, 300, 100), (DEFAULT_MAX_KEYS, 300, 300), (1_000, 20_000, 20_000)]
    {
        let memory = memory(1).max_keys(from);
        assert!(passes(&memory, 0, 1));
        memory.set_max_keys(Some(to));
        assert!((1..keys).all(|key| passes(&memory, key, 1)));
        assert!((0..keys).all(|key| !passes(&memory, key, 1)), "{from} to {to}");
        assert_eq!(memory.stats(), Stats { keys: keys as usize, evicted: 0, forgiven: 0 });
        assert!((keys..keys + 500).all(|key| passes(&memory, key, 1)));
        assert_eq!(memory.stats().keys, to);
    }
}

#[test]
fn a_lowered_cap_evicts_the_lightest_keys() {
    let memory = memory(10);
    assert!((0..1_000).all(|key| passes(&memory, key, 1 + key % 10)));
    memory.set_max_keys(Some(250));
    assert_eq!(memory.stats(), Stats { keys: 250, evicted: 750, forgiven: 0 });
    let kept = |weight| (0..1_000).filter(|&key| used(&memory, key) == weight).count();
    assert_eq!([10, 9, 8, 7].map(kept), [100, 100, 50, 0]);
}

#[test]
fn an_unchanged_cap_does_nothing() {
    let memory = memory(10);
    assert!(passes(&memory, 0, 1));
    assert_eq!(allocation_counter::measure(|| memory.set_max_keys(None)).count_total, 0);
}

#[test]
fn no_count_is_lost_or_doubled_while_the_cap_changes() {
    let (first, done) = (memory(1_000_000), AtomicBool::new(false));
    let racer = || {
        let mut rounds = 0;
        while rounds == 0 || !done.load(SeqCst) {
            assert!((0..500).all(|key| passes(&first, key, 1)));
            rounds += 1;
        }
        rounds
    };
    let rounds: u32 = thread::scope(|scope| {
        let racers = [(); 3].map(|()| scope.spawn(racer));
        for max_keys in [600, 50_000, 7_000].repeat(15) {
            memory(1_000_000).continuing(&first).set_max_keys(Some(max_keys));
        }
        done.store(true, SeqCst);
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert!((0..500).all(|key| used(&first, key) == rounds));
    assert_eq!(first.stats(), Stats { keys: 500, evicted: 0, forgiven: 0 });
}

#[test]
fn a_handle_with_another_clock_shares_the_counts() {
    let (first, clock) = (memory(1), ManualClock::new());
    let second = first.with_clock((&clock).into());
    assert_eq!((passes(&first, 0, 1), passes(&second, 0, 1)), (true, false));
    clock.advance(Duration::from_mins(1));
    assert!(passes(&second, 0, 1));
}
