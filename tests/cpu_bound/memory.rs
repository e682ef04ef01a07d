use std::ops::Range;

use tower_weir::{Backend, Limiter, ManualClock, Memory, Quota, SlidingWindow, key::KeyPart};

fn count_admitted(limiter: &Limiter, key: impl KeyPart, attempt_count: usize) -> usize {
    (0..attempt_count).filter(|_| limiter.try_acquire(&key, 1).now().is_ok()).count()
}

#[test]
fn ten_million_keys_leave_memory_flat_and_the_limited_still_limited() {
    let memory = Memory::new(SlidingWindow::default(), Quota::per_minute(10));
    let limiter = Limiter::new(memory.max_keys(100_000).clock(&ManualClock::new()));
    assert_eq!(count_admitted(&limiter, "heavy", 20), 10);
    let insert_keys = |keys: Range<u32>| {
        allocation_counter::measure(|| {
            assert!(keys.into_iter().all(|key| count_admitted(&limiter, key, 1) == 1))
        })
    };
    let (first, rest) = (insert_keys(0..500_000), insert_keys(500_000..10_000_000));
    assert!(rest.bytes_current < first.bytes_current / 20, "{first:?}, then {rest:?}");
    let stats = limiter.backend().stats();
    assert_eq!((stats.keys, stats.evicted, stats.forgiven), (100_000, 9_900_001, 0));
    assert_eq!(count_admitted(&limiter, "heavy", 1), 0);
    assert_eq!(count_admitted(&limiter, "newcomer", 20), 10);
}
