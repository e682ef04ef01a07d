//! Memory, allocations and stalls. It is a program of its own, since counting slows allocation.

#[allow(dead_code)]
#[path = "../service.rs"]
mod service;
#[allow(dead_code)]
#[path = "../timing.rs"]
mod timing;

use std::time::Duration;

use allocation_counter::measure;
use rustix::time::{ClockId, clock_gettime};
use tower_weir::*;

use {service::*, timing::*};

const KEYS: usize = 1_000_000;

fn cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// The bytes of a key in the default window that has sent 1,000 requests a second for two minutes.
fn busy_key() -> f64 {
    const BUSY: usize = 50;
    let clock = ManualClock::new();
    let memory = Memory::new(SlidingWindow::default(), Quota::per_minute(100_000));
    let limiter = Limiter::new(memory.clock(&clock));
    // The first access allocates the shards, whose size does not depend on the keys.
    assert!(limiter.peek(ip(0)).now().is_admitted());
    let used = measure(|| {
        for _ in 0..120_000 {
            assert!((0..BUSY).all(|key| limiter.try_acquire(ip(key), 1).now().is_ok()));
            clock.advance(Duration::from_millis(1));
        }
    });
    used.bytes_current as f64 / BUSY as f64
}

fn main() {
    let quota = Quota::per_day(100);
    let algorithms: [(_, &dyn Fn() -> Memory); 3] = [
        ("token bucket", &|| Memory::new(TokenBucket, quota)),
        ("sliding counter", &|| Memory::new(SlidingCounter, quota)),
        ("sliding window", &|| Memory::new(SlidingWindow::default(), quota)),
    ];
    table(&[
        "1M keys seen once",
        "bytes a key, IP",
        "bytes a key, 400-byte key",
        "longest decision, µs of CPU",
    ]);
    for (name, memory) in algorithms {
        let bytes = |admits: &dyn Fn(&Limiter, usize) -> bool| {
            let limiter = Limiter::new(memory());
            let used = measure(|| assert!((0..KEYS).all(|key| admits(&limiter, key))));
            assert_eq!(limiter.backend().stats().keys, KEYS);
            used.bytes_current as f64 / KEYS as f64
        };
        // The table grows for the first million keys, and evicts for the next two.
        let longest = |_| {
            let limiter = Limiter::new(memory());
            let decide = |key| {
                let start = cpu();
                assert!(limiter.try_acquire(ip(key), 1).now().is_ok());
                cpu() - start
            };
            (0..3 * KEYS).map(decide).max().unwrap().as_secs_f64() * 1e6
        };
        row(
            name,
            [
                bytes(&|limiter, key| limiter.try_acquire(ip(key), 1).now().is_ok()),
                bytes(&|limiter, key| limiter.try_acquire(token(key).repeat(10), 1).now().is_ok()),
                median((0..3).map(longest).collect()),
            ],
        );
    }

    table(&["A busy key", "bytes"]);
    row("sliding window, 1,000 requests a second", [busy_key()]);

    let allocations = |work: Work<'_>| {
        work(0..200);
        measure(|| work(0..1_000)).count_total as f64 / 1e3
    };
    let from = |_| request(ip(0));
    let bare = allocations(drive(Hello, 200, from));
    table(&["Allocations added to an admitted request", "tower-weir", "tower_governor"]);
    for count in [5_000, PLENTY] {
        let ours = drive(around(RateLimitLayer::per_ip(Quota::per_minute(count))), 200, from);
        let theirs = drive(around(governed(count)), 200, from);
        row(&format!("a limit of {count}"), [ours, theirs].map(|work| allocations(work) - bare));
    }
}
