//! The fallback goes on from the last thing that Redis said, and stays within its bound.

use axum::{Router, http::StatusCode};
use tower_weir::{Backend, Calendar, Reason};

use super::*;

const HOUR: Duration = Duration::from_hours(1);

/// Every login is a wrong guess.
fn guessing(store: &RedisStore) -> (Router, Limiter<Redis>) {
    let layer = logins(store).ban(HOUR);
    let limiter = layer.limiter();
    (Router::new().fallback(async || StatusCode::UNAUTHORIZED).layer(layer), limiter)
}

async fn reason(app: &Router) -> Option<Reason> {
    send(app, get("/")).await.extensions().get().copied()
}

#[tokio::test]
async fn a_ban_outlasts_redis() {
    let mut server = Server::start();
    let store = strict(&server.url()).on_failure(OnFailure::Local).build().unwrap();
    let (app, limiter) = guessing(&store);
    wait_until_async("it is banned", async || reason(&app).await == Some(Reason::Banned)).await;
    server.kill();
    until_down(&store).await;
    // Past the second for which any refusal is remembered.
    sleep(1_500 * MS).await;

    assert_eq!(reason(&app).await, Some(Reason::Banned));
    let guess = limiter.peek("ann").await;
    assert!(guess.is_fallback() && guess.reason() == Some(Reason::Banned));
    assert!((HOUR - 120 * SECOND..HOUR).contains(&guess.retry_after().unwrap()));
}

#[tokio::test]
async fn a_key_gets_its_share_of_what_it_had_left() {
    let mut server = Server::start();
    let store = strict(&server.url()).on_failure(OnFailure::Local).instances(4).build().unwrap();
    let algorithms = each_algorithm(&store, total(100));
    let limiters = &algorithms[..5];
    for limiter in limiters {
        assert!(!limiter.try_acquire("ann", 60).await.unwrap().decision().is_fallback());
        limiter.try_acquire("bob", 100).await.unwrap();
    }
    server.kill();
    until_down(&store).await;
    for (at, limiter) in limiters.iter().enumerate() {
        let passed = join_all(["ann", "bob", "new"].map(|key| passes(limiter, key, 50))).await;
        assert_eq!(passed, [10, 0, 25], "algorithm {at}");
        assert!(limiter.try_acquire("new", 1).await.unwrap_err().is_fallback());
    }
}

#[tokio::test]
async fn every_limit_of_a_key_continues_from_its_latest_reply() {
    let mut server = Server::start();
    let store = strict(&server.url()).on_failure(OnFailure::Local).build().unwrap();
    let quota = Quota::per(500, 50 * MS).and(Quota::calendar(2_000, Calendar::month()));
    let limiter = log(&store, quota);
    for cost in [500, 500, 400] {
        limiter.acquire("ann", cost, None).await.unwrap();
    }
    server.kill();
    until_down(&store).await;
    let mut admitted = 0;
    for _ in 0..4 {
        sleep(60 * MS).await;
        admitted += passes(&limiter, "ann", 500).await;
    }
    assert_eq!(admitted, 600);
}

#[tokio::test]
async fn a_short_pause_rejects_no_client_within_its_quota() {
    for (pause, delay) in [(400, 0), (400, 300), (900, 300)] {
        let server = Server::start();
        let store = RedisStore::builder(server.url()).instances(50).build().unwrap();
        until_up(&store).await;
        let limiter = log(&store, Quota::per_minute(100));
        server.run(&format!("CLIENT PAUSE {pause} ALL"));
        let late = async {
            sleep(delay * MS).await;
            passes(&limiter, "ann", 20).await
        };
        let admitted = tokio::join!(passes(&limiter, "bob", 1), late);
        assert_eq!(admitted, (1, 20), "{delay} ms into a pause of {pause} ms");
    }
}

#[tokio::test]
async fn a_request_beyond_the_share_is_told_to_retry_in_a_second() {
    let server = Server::stopped("");
    let limiter = log(&lenient(&server.url()).instances(50).build().unwrap(), total(100));
    assert_eq!(passes(&limiter, "ann", 20).await, 2);
    assert_eq!(limiter.try_acquire("ann", 1).await.unwrap_err().retry_after(), Some(SECOND));
}

#[tokio::test]
async fn a_local_ban_outlasts_a_quiet_outage_with_many_keys() {
    let server = Server::stopped("");
    let store = lenient(&server.url()).build().unwrap();
    let (app, limiter) = guessing(&store);
    until_down(&store).await;
    for key in 0..12_000 {
        limiter.try_acquire(key, 1).await.unwrap();
    }
    wait_until_async("it is banned", async || reason(&app).await == Some(Reason::Banned)).await;
    sleep(12 * SECOND).await;
    assert_eq!(reason(&app).await, Some(Reason::Banned));
}

#[tokio::test]
async fn only_a_lone_instance_bans_without_redis() {
    let server = Server::stopped("");
    for (instances, guesses, refusal) in [(5, 1, Reason::RateLimited), (1, 5, Reason::Banned)] {
        let (app, _) = guessing(&lenient(&server.url()).instances(instances).build().unwrap());
        for _ in 0..guesses {
            assert_eq!(status(&app, get("/")).await, 401);
        }
        reason(&app).await;
        assert_eq!(reason(&app).await, Some(refusal), "{instances} instances");
    }
}

#[tokio::test]
async fn the_keys_of_an_outage_are_freed_once_they_expire() {
    let mut server = Server::stopped("");
    let store = lenient(&server.url()).build().unwrap();
    let limiter = log(&store, Quota::per(5, 4 * SECOND));
    until_down(&store).await;
    for key in 0..2_000 {
        limiter.try_acquire(key, 1).await.unwrap();
    }
    assert!(limiter.backend().stats().keys >= 2_000);
    server.resume();
    until_up(&store).await;
    wait_until_async("the table is empty", async || limiter.backend().stats().keys == 0).await;
}

#[tokio::test]
async fn a_ban_that_a_response_started_outlasts_redis() {
    let mut server = Server::start();
    let store = strict(&server.url()).on_failure(OnFailure::Local).build().unwrap();
    let (app, limiter) = guessing(&store);
    for _ in 0..5 {
        assert_eq!(status(&app, get("/")).await, 401);
    }
    let (_, witness) = guessing(&strict(&server.url()).build().unwrap());
    wait_until_async("the ban starts", async || {
        witness.peek("ann").await.reason() == Some(Reason::Banned)
    })
    .await;
    store.ping().await.unwrap();
    server.kill();
    until_down(&store).await;

    let guess = limiter.peek("ann").await;
    assert_eq!(guess.reason(), Some(Reason::Banned), "for {:?}", guess.retry_after());
}
