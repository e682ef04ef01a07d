//! One key's operations reach Redis in the order they were made, and none waits for another.

use futures_util::FutureExt;
use tower_weir::InFlightLimitLayer;

use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn hang_ups_leak_no_permit() {
    let server = Server::start();
    let store = strict(&server.url()).lease(3_600 * SECOND).build().unwrap();
    let cap = InFlightLimitLayer::per_key(ClientIp::peer(), 6).total(6);
    let (app, mut clients) = (open().layer(cap.redis(&store, "a").unwrap()), JoinSet::new());
    until_up(&store).await;
    for _ in 0..8 {
        let app = app.clone();
        clients.spawn(async move {
            for turn in 0..500 {
                let mut request = Box::pin(send(&app, get("/")));
                // Hangs up before, between and after the answers about the two caps.
                for _ in 0..=turn % 4 {
                    if request.as_mut().now_or_never().is_some() {
                        break;
                    }
                    tokio::task::yield_now().await;
                }
                if turn % 50 == 0 {
                    send(&app, get("/")).await;
                }
            }
        });
    }
    clients.join_all().await;
    store.flush().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
    let held = join_all((0..6).map(|_| send(&app, get("/")))).await;
    assert!(held.iter().all(|response| response.status() == 200));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_refund_is_never_overtaken_by_the_next_request() {
    let server = Server::start();
    let layer = logins(&strict(&server.url()).build().unwrap());
    let (app, mut connections) = (open().layer(layer), JoinSet::new());
    for _ in 0..5 {
        let app = app.clone();
        connections.spawn(async move {
            for login in 0..1_000 {
                assert_eq!(status(&app, get("/")).await, 200, "login {login}");
            }
        });
    }
    connections.join_all().await;
}

#[tokio::test]
async fn operations_that_nobody_has_awaited_yet_keep_their_order() {
    let server = Server::start();
    let limiter = log(&strict(&server.url()).build().unwrap(), total(1_000));
    let pairs: Vec<_> =
        (0..500).map(|_| (limiter.reset("ann"), limiter.try_acquire("ann", 7))).collect();
    for (reset, charge) in pairs.into_iter().rev() {
        assert_eq!(charge.await.unwrap().decision().allowance().unwrap().remaining(), 993);
        let _ = reset.await;
    }
}

#[tokio::test]
async fn callers_of_acquire_with_room_to_spare_share_round_trips() {
    let server = Server::start();
    let relay = Relay::start(&server, 200 * MS);
    let store = strict(&relay.url).build().unwrap();
    let limiter = log(&store, total(1_000));
    until_up(&store).await;
    let before = relay.round_trips();
    let callers = (0..50).map(|_| limiter.acquire("ann", 1, Some(150 * MS)));
    assert!(join_all(callers).await.iter().all(Result::is_ok));
    assert!(relay.round_trips() - before <= 5, "{} trips", relay.round_trips() - before);
}

#[tokio::test]
async fn thousands_of_requests_travel_at_once() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = strict(&relay.url).timeout(600 * SECOND).build().unwrap();
    let limiter = log(&store, total(1));
    assert_eq!(passes(&limiter, "warm", 1).await, 1);
    relay.delay(300 * SECOND);
    let _unanswered: Vec<_> = (0..3_000).map(|key| limiter.try_acquire(key, 1)).collect();
    wait_until_async("Redis has them all", async || server.keys().len() == 3_001).await;
}

#[tokio::test]
async fn a_release_is_never_overtaken_by_the_next_request() {
    let server = Server::start();
    let store = strict(&server.url()).build().unwrap();
    let cap = tower_weir::InFlightLimiter::per_key(1).redis(&store, "a").unwrap();
    let mut refused = 0;
    for _ in 0..500 {
        refused += u32::from(cap.try_acquire("ann").await.is_err());
    }
    assert_eq!(refused, 0);
}
