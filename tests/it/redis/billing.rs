//! Prefetch neither rejects nor overbills a client that is within its quota.

use tower_weir::Calendar;

use super::*;

async fn connect(server: &Server, quota: Quota) -> (RedisStore, Limiter<Redis>) {
    let store = strict(&server.url()).build().unwrap();
    until_up(&store).await;
    let limiter = Limiter::new(Redis::new(&store, "api", SlidingWindow::default(), quota));
    (store, limiter)
}

#[tokio::test]
async fn a_burst_of_90_percent_passes_again_one_period_later() {
    let (server, period) = (Server::start(), 8 * SECOND);
    let (_store, limiter) = connect(&server, Quota::per(5_000, period)).await;
    for wait in [period + 5 * MS, Duration::ZERO] {
        for index in 0..4_500 {
            assert!(limiter.try_acquire("ann", 1).await.is_ok(), "request {index}");
        }
        sleep(wait).await;
    }
}

#[tokio::test]
async fn unspent_batches_cause_no_long_wait() {
    let (server, quota) = (Server::start(), Quota::calendar(5_000, Calendar::month()));
    let instances = join_all((0..5).map(|_| connect(&server, quota))).await;
    for index in 0..5_000 {
        let (_, limiter) = &instances[index / 7 % 5];
        while let Err(rejection) = limiter.try_acquire("ann", 1).await {
            assert!(rejection.retry_after().unwrap() <= SECOND, "request {index}: {rejection:?}");
            sleep(50 * MS).await;
        }
    }
    join_all(instances.iter().map(|(store, _)| store.flush())).await;
    let rejection = instances[0].1.try_acquire("ann", 1).await.unwrap_err();
    assert!(rejection.retry_after().unwrap() > SECOND);
}

#[tokio::test]
async fn an_exit_with_no_flush_bills_no_more_than_was_spent() {
    let quota = Quota::calendar(1_000_000, Calendar::month());
    if let Ok(url) = env::var("WEIR_URL") {
        let store = strict(&url).build().unwrap();
        let limiter = Limiter::new(Redis::new(&store, "api", SlidingWindow::default(), quota));
        for _ in 0..100 {
            limiter.try_acquire("ann", 1).await.unwrap();
        }
        std::process::exit(0);
    }
    let server = Server::start();
    let name = "redis::billing::an_exit_with_no_flush_bills_no_more_than_was_spent";
    assert!(again(name, &server.url()).output().unwrap().status.success());
    let (_store, limiter) = connect(&server, quota).await;
    let billed = limiter.usage("ann").await.unwrap()[0].used;
    let charged = 1_000_000 - u64::from(remaining(&limiter, "ann").await);
    assert!((1..=100).contains(&billed) && charged > billed, "{billed} billed, {charged} charged");
}
