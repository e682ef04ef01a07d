//! `block`, `usage`, and callers that wait.

use tokio::time::{Instant, sleep, timeout};
use tower_weir::Calendar;

use super::*;

on_each_backend!(
    a_waiter_is_not_starved_by_try_acquire,
    a_block_keeps_the_later_deadline_until_it_is_reset,
    acquire_waits_out_another_instances_block,
    usage_reports_each_limit_and_its_overage,
);

async fn a_waiter_is_not_starved_by_try_acquire(fleet: Fleet) {
    let limiter = fleet.limiter("api", Quota::per_second(10));
    // Spread over the window, so that room comes back one unit at a time.
    for _ in 0..10 {
        limiter.try_acquire("ann", 1).await.unwrap();
        sleep(90 * MS).await;
    }
    let nibble = async {
        loop {
            let _ = limiter.try_acquire("ann", 1).await;
            sleep(20 * MS).await;
        }
    };
    tokio::select! {
        biased;
        served = timeout(20 * SECOND, limiter.acquire("ann", 5, None)) => {
            served.expect("the waiter starved").unwrap();
        }
        () = nibble => {}
    }
}

async fn a_block_keeps_the_later_deadline_until_it_is_reset(fleet: Fleet) {
    let [one, two] = [(); 2].map(|()| fleet.limiter("api", Quota::per_minute(10)));
    for (by, seconds, expected) in
        [(&one, 600, 600), (&two, 60, 600), (&one, 600, 600), (&two, 86_400, 86_400)]
    {
        let decision = by.block("ann", seconds * SECOND).await;
        assert_eq!(decision.reason(), Some(Reason::Banned));
        let wait = decision.retry_after().unwrap().as_secs();
        assert!((expected - 30..=expected).contains(&wait), "{wait} after a block of {seconds}");
    }
    assert_eq!(one.try_acquire("ann", 1).await.unwrap_err().reason(), Reason::Banned);
    assert_eq!(
        two.acquire("ann", 1, Some(60 * SECOND)).await.unwrap_err().reason(),
        Reason::Banned
    );
    one.try_acquire("bob", 1).await.unwrap();
    let _ = one.reset("ann").await;
    one.try_acquire("ann", 1).await.unwrap();
    wait_until_async("both admit", async || two.try_acquire("ann", 1).await.is_ok()).await;
}

async fn acquire_waits_out_another_instances_block(fleet: Fleet) {
    let [one, two] = [(); 2].map(|()| fleet.limiter("api", Quota::per_minute(10)));
    let start = Instant::now();
    let _ = one.block("ann", 400 * MS).await;
    two.acquire("ann", 1, Some(20 * SECOND)).await.unwrap();
    assert!(start.elapsed() >= 390 * MS, "{:?}", start.elapsed());
    assert_eq!(used(&one, "ann").await, 1);
}

async fn usage_reports_each_limit_and_its_overage(fleet: Fleet) {
    let quota = Quota::per_minute(1_000)
        .and(Quota::per_hour(9_000))
        .and(Quota::calendar(2_000, Calendar::year()));
    let [one, two] = [(); 2].map(|()| fleet.limiter("api", quota));
    let report = async |key| {
        let usage = two.usage(key).await.unwrap();
        Vec::from_iter(usage.iter().map(|it| (it.used, it.limit, it.overage())))
    };
    let receipt = one.try_acquire("ann", 100).await.unwrap();
    assert_eq!(report("ann").await, [(100, 1_000, 0), (100, 9_000, 0), (100, 2_000, 0)]);
    let _ = one.settle(receipt, 2_500).await;
    let in_debt = [(2_500, 1_000, 1_500), (2_500, 9_000, 0), (2_500, 2_000, 500)];
    assert_eq!(report("ann").await, in_debt);
    assert!(two.usage("ann").await.unwrap()[0].reset > 90 * SECOND, "debt outlasts the minute");
    assert_eq!(report("bob").await, [(0, 1_000, 0), (0, 9_000, 0), (0, 2_000, 0)]);

    one.try_acquire("bob", 7).await.unwrap();
    let _ = one.block("bob", 600 * SECOND).await;
    assert_eq!(report("bob").await, [(7, 1_000, 0), (7, 9_000, 0), (7, 2_000, 0)]);
}
