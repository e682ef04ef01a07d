//! Links that are idle, slow or silent, and what `ping` says of them.

use futures_util::FutureExt;
use tower_weir::Reason;

use super::*;

#[tokio::test]
async fn an_idle_connection_is_kept_alive() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    relay.forget_idle_connections(4 * SECOND);
    let limiter = log(&strict(&relay.url).build().unwrap(), total(9));
    assert_eq!(passes(&limiter, "ann", 1).await, 1);
    sleep(6 * SECOND).await;
    assert_eq!((passes(&limiter, "ann", 1).await, remaining(&limiter, "ann").await), (1, 7));
}

#[tokio::test]
async fn a_slow_redis_stays_down_until_it_answers_in_time() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = RedisStore::new(&relay.url).unwrap();
    let limiter = log(&store, total(1_000_000));
    until_up(&store).await;
    relay.delay(300 * MS);
    // Overlapping calls, so that the link is late without ever being silent.
    let mut calls = Vec::new();
    let mut is_down = async || {
        calls.push(limiter.try_acquire(calls.len(), 1));
        matches!(store.health(), Health::Down { .. })
    };
    wait_until_async("it is down", &mut is_down).await;
    for _ in 0..400 {
        assert!(is_down().await, "it came up again");
        sleep(10 * MS).await;
    }
    relay.delay(MS);
    until_up(&store).await;
}

#[tokio::test]
async fn a_silent_server_costs_one_wait_and_then_nothing() {
    let (_listener, address) = listen().await;
    let store = strict(&format!("redis://{address}")).timeout(50 * MS).build().unwrap();
    let limiter = log(&store, total(9));
    let answers = join_all((0..70_000).map(|key| limiter.try_acquire(key, 1)));
    for answer in tokio::time::timeout(60 * SECOND, answers).await.unwrap() {
        assert_eq!(answer.unwrap_err().reason(), Reason::StoreUnavailable);
    }
    assert!(until_down(&store).await.contains("no reply"));
    assert!(limiter.try_acquire("", 1).now_or_never().is_some());
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn a_request_waits_one_timeout_however_many_limits_it_has() {
    let server = Server::start();
    let policy = format!(
        "store: {{redis: '{}', timeout: 3s}}\nrules: [{{name: a, limits: 9/h}}, \
         {{name: b, limits: 9/h, ban: 1h}}, {{name: c, concurrency: {{max: 9}}}}]",
        server.url()
    );
    let layer = tower_weir::PolicyLayer::builder().build(policy.parse().unwrap()).unwrap();
    let store = layer.store().unwrap();
    let app = open().layer(layer);
    store.ping().await.unwrap();
    assert_eq!(status(&app, get("/")).await, 200);
    store.flush().await.unwrap();
    server.signal("STOP");
    let start = Instant::now();
    assert_eq!(status(&app, get("/")).await, 200);
    assert!(start.elapsed() < 6 * SECOND, "two timeouts or more: {:?}", start.elapsed());
}

#[tokio::test]
async fn ping_asks_redis_and_gives_the_cause_of_a_failure() {
    let mut server = Server::stopped("");
    let store = lenient(&server.url()).build().unwrap();
    let error = store.ping().await.unwrap_err().to_string();
    assert!(error.contains("refused"), "{error}");

    server.resume();
    wait_until_async("it answers", async || store.ping().await.is_ok()).await;
    assert_eq!(store.health(), Health::Up);

    server.signal("STOP");
    let error = store.ping().await.unwrap_err().to_string();
    assert!(error.contains("no reply"), "{error}");
}

#[tokio::test]
async fn a_redis_that_slows_gradually_under_steady_traffic_goes_down() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = RedisStore::new(&relay.url).unwrap();
    let limiter = log(&store, total(1));
    until_up(&store).await;
    let (start, mut calls) = (Instant::now(), Vec::new());
    while !matches!(store.health(), Health::Down { .. }) {
        let delay = start.elapsed() / 5;
        assert!(delay < 2 * SECOND, "it is still up with replies {delay:?} late");
        relay.delay(delay);
        calls.push(limiter.try_acquire(calls.len(), 1));
        sleep(5 * MS).await;
    }
}
