use std::thread;

use tokio::time::Instant;
use tower_weir::{
    Backend, FixedWindow, Limiter, ManualClock, Memory, Quota, SlidingCounter, SlidingLog,
    SlidingWindow, TokenBucket, key::KeyPart,
};

use crate::support::*;

fn passes(limiter: &Limiter, key: impl KeyPart, tries: usize) -> usize {
    (0..tries).filter(|_| limiter.try_acquire(&key, 1).now().is_ok()).count()
}

fn capped(max_keys: usize, count: u32, clock: &ManualClock) -> Limiter {
    let memory = Memory::new(SlidingWindow::default(), Quota::per_minute(count));
    Limiter::new(memory.max_keys(max_keys).clock(clock))
}

#[test]
fn racing_threads_admit_exactly_the_limit() {
    let quota = Quota::new(5_000, 1_000 * 86_400 * SECOND).unwrap();
    let backends = [
        Memory::new(SlidingWindow::default(), quota),
        Memory::new(SlidingLog, quota),
        Memory::new(SlidingCounter, quota),
        Memory::new(FixedWindow, quota),
        Memory::new(TokenBucket, quota),
    ];
    for limiter in backends.map(Limiter::new) {
        let admitted: usize = thread::scope(|scope| {
            let racers = [(); 8].map(|()| scope.spawn(|| passes(&limiter, "one", 2_000)));
            racers.into_iter().map(|racer| racer.join().unwrap()).sum()
        });
        assert_eq!(admitted, 5_000);
    }
}

#[test]
fn the_promise_holds_on_the_real_clock() {
    let period = 450 * MS;
    let limiter =
        Limiter::new(Memory::new(SlidingWindow::default(), Quota::new(5, period).unwrap()));
    let mut admissions = Vec::new();
    while admissions.len() < 20 {
        let before = Instant::now();
        if limiter.try_acquire("", 1).now().is_ok() {
            admissions.push((before, Instant::now()));
        }
        thread::sleep(MS / 5);
    }
    assert!(admissions.windows(6).all(|six| six[5].1 - six[0].0 >= period));
}

#[test]
fn a_client_paced_at_the_limit_is_never_refused_on_the_real_clock() {
    let period = 450 * MS;
    let limiter =
        Limiter::new(Memory::new(SlidingWindow::default(), Quota::new(10, period).unwrap()));
    let mut replies = Vec::<Instant>::new();
    for n in 0..40_usize {
        if let Some(tenth_before) = n.checked_sub(10) {
            thread::sleep((replies[tenth_before] + period).duration_since(Instant::now()));
        }
        assert_eq!(passes(&limiter, "", 1), 1, "request {n}");
        replies.push(Instant::now());
    }
}

#[test]
fn the_promise_holds_for_racing_threads_on_the_real_clock() {
    let period = 5 * MS;
    let limiter = Limiter::new(Memory::new(SlidingLog, Quota::new(2, period).unwrap()));
    let racer = || {
        let mut admissions = Vec::new();
        while admissions.len() < 20 {
            let before = Instant::now();
            if passes(&limiter, "", 1) == 1 {
                admissions.push((before, Instant::now()));
            }
        }
        admissions
    };
    let admissions: Vec<_> = thread::scope(|scope| {
        let racers = [(); 4].map(|()| scope.spawn(racer));
        racers.into_iter().flat_map(|racer| racer.join().unwrap()).collect()
    });
    for &(start, _) in &admissions {
        // The clock counts whole microseconds.
        let end = start + period - MS / 1_000;
        assert!(admissions.iter().filter(|it| it.0 >= start && it.1 < end).count() <= 2);
    }
}

#[test]
fn stale_keys_go_with_no_task_to_run() {
    let clock = ManualClock::new();
    let limiter = capped(1_000, 10, &clock);
    for key in 0..50_000 {
        passes(&limiter, key, 1);
        assert!(limiter.backend().stats().keys <= 1_000);
    }
    for _ in 0..80 {
        clock.advance(SECOND);
        passes(&limiter, "light", 1);
    }
    assert_eq!(limiter.backend().stats().keys, 1);
    assert_eq!((0..1_000).map(|key| passes(&limiter, key, 1)).sum::<usize>(), 1_000);
    assert_eq!(limiter.backend().stats().keys, 1_000, "the places were given back");
}

#[test]
fn a_limited_key_is_forgiven_only_when_all_are_limited() {
    let limiter = capped(100, 10, &ManualClock::new());
    passes(&limiter, "A", 10);
    (0..1_000).for_each(|key| _ = passes(&limiter, key, 9));
    assert_eq!((passes(&limiter, "A", 1), limiter.backend().stats().forgiven), (0, 0));
    (1_000..1_200).for_each(|key| assert_eq!(passes(&limiter, key, 11), 10));
    assert!(limiter.backend().stats().forgiven >= 100);
}

#[test]
fn keys_of_every_length_are_told_apart() {
    let limiter = capped(10_000, 1, &ManualClock::new());
    for len in 0..70 {
        assert_eq!(passes(&limiter, vec![0; len], 2), 1);
        for at in 0..len {
            let mut key = vec![0; len];
            key[at] = 1;
            assert_eq!(passes(&limiter, key, 2), 1, "byte {at} of {len}");
        }
    }
}

#[test]
fn memory_is_taken_as_keys_come_and_a_window_stays_bounded() {
    let clock = ManualClock::new();
    let used = allocation_counter::measure(|| {
        let limiter = capped(1_000_000, 1_000_000, &clock);
        for _ in 0..200_000 {
            clock.advance(MS);
            assert_eq!(passes(&limiter, "busy", 1), 1);
        }
    });
    assert!(used.bytes_max < 40_000, "{used:?}");
}
