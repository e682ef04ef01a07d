//! Settlements, refunds and releases are delivered, at most once, or counted as lost.

use tokio::{sync::Barrier, time::timeout};
use tower_weir::InFlightLimiter;

use super::*;

/// What Redis holds, as an instance that knows nothing else sees it.
async fn left_in(server: &Server, quota: Quota, key: &str) -> u32 {
    remaining(&log(&strict(&server.url()).build().unwrap(), quota), key).await
}

/// Five good logins are in flight when Redis pauses: already charged, or not yet.
async fn logins_through_a_pause(charged_first: bool) {
    let server = Server::start();
    let store = lenient(&server.url()).build().unwrap();
    until_up(&store).await;
    let gate = Arc::new(Barrier::new(6));
    let handler = {
        let gate = gate.clone();
        async move || {
            gate.wait().await;
            gate.wait().await;
        }
    };
    let app = axum::Router::new().fallback(handler).layer(logins(&store));
    let pause = || server.run(&format!("CLIENT PAUSE {}", 3 * TIMEOUT.as_millis()));

    if !charged_first {
        pause();
    }
    let requests: JoinSet<_> = (0..5).map(|_| send(&app, get("/"))).collect();
    timeout(30 * SECOND, gate.wait()).await.expect("all five are admitted");
    if charged_first {
        pause();
    }
    gate.wait().await;
    assert!(requests.join_all().await.iter().all(|response| response.status() == 200));

    store.flush().await.unwrap();
    assert_eq!((left_in(&server, LOGINS, "ann").await, store.lost()), (5, 0));
    assert_eq!(status(&open().layer(logins(&store)), get("/")).await, 200);
}

#[tokio::test]
async fn refunds_wait_out_a_pause() {
    logins_through_a_pause(true).await;
}

#[tokio::test]
async fn a_refund_reaches_a_charge_that_landed_after_the_fallback_admitted_it() {
    logins_through_a_pause(false).await;
}

#[tokio::test]
async fn a_late_charge_stands_only_if_its_request_was_admitted() {
    for (mode, admitted) in [(OnFailure::Local, 3), (OnFailure::Refuse, 0)] {
        let server = Server::start();
        let relay = Relay::start(&server, MS);
        let store = lenient(&relay.url).on_failure(mode).build().unwrap();
        until_up(&store).await;
        relay.stall(true);
        assert_eq!(passes(&log(&store, total(9)), "ann", 3).await, admitted);
        relay.stall(false);
        store.flush().await.unwrap();
        assert_eq!(left_in(&server, total(9), "ann").await, 9 - admitted as u32, "{mode:?}");
    }
}

#[tokio::test]
async fn what_falls_due_while_redis_is_unreachable_is_delivered_afterwards() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = lenient(&relay.url).lease(3_600 * SECOND).build().unwrap();
    let (limiter, cap) = (log(&store, total(9)), InFlightLimiter::new(1).redis(&store, "cap"));
    until_up(&store).await;
    let receipt = limiter.try_acquire("ann", 5).await.unwrap();
    let permit = cap.unwrap().try_acquire("").await.unwrap();
    relay.cut(true);
    until_down(&store).await;
    drop((limiter.settle(receipt, 2), permit));
    relay.cut(false);
    store.flush().await.unwrap();
    assert_eq!((left_in(&server, total(9), "ann").await, store.lost()), (7, 0));
    assert!(!server.keys().iter().any(|key| key.contains(":cap:")));
}

#[tokio::test]
async fn flush_waits_for_every_settlement() {
    let server = Server::start();
    let relay = Relay::start(&server, 50 * MS);
    let store = strict(&relay.url).build().unwrap();
    let limiter = log(&store, total(1_000));
    let streams = join_all((0..40).map(|_| limiter.try_acquire("ann", 1))).await;
    relay.stall(true);
    streams.into_iter().for_each(|receipt| drop(limiter.settle(receipt.unwrap(), 10)));
    let mut flush = Box::pin(store.flush());
    assert!(timeout(300 * MS, &mut flush).await.is_err());
    relay.stall(false);
    flush.await.unwrap();
    drop(relay);
    assert_eq!((left_in(&server, total(1_000), "ann").await, store.lost()), (600, 0));
}

#[tokio::test]
async fn flush_fails_only_when_something_cannot_be_delivered() {
    let mut server = Server::start();
    let [store, unused] = [(); 2].map(|()| strict(&server.url()).build().unwrap());
    let limiter = log(&store, total(9));
    let receipt = limiter.try_acquire("ann", 1).await.unwrap();
    server.kill();
    unused.flush().await.unwrap();
    until_down(&store).await;
    drop(limiter.refund(receipt));
    let error = timeout(60 * SECOND, store.flush()).await.expect("it gives up").unwrap_err();
    assert!(error.to_string().contains("refused"), "{error}");
}

#[tokio::test]
async fn a_settlement_on_a_cut_connection_is_counted_and_not_sent_again() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = strict(&relay.url).build().unwrap();
    let limiter = log(&store, total(100));
    let receipt = limiter.try_acquire("ann", 1).await.unwrap();
    relay.delay(300 * SECOND);
    drop(limiter.settle(receipt, 10));
    wait_until_async("it has run", async || left_in(&server, total(100), "ann").await == 90).await;
    relay.delay(MS);
    relay.sever();
    wait_until_async("it is counted", async || store.lost() == 1).await;
    until_up(&store).await;
    assert_eq!((remaining(&limiter, "ann").await, store.lost()), (90, 1));
}

#[tokio::test]
async fn what_overflows_the_backlog_is_counted_and_the_rest_is_delivered() {
    const CHARGES: u32 = 66_000;
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = strict(&relay.url).prefetch(false).build().unwrap();
    let limiter = Limiter::new(Redis::new(&store, "api", FixedWindow, total(CHARGES)));
    let mut receipts = Vec::new();
    for _ in 0..CHARGES / 1_000 {
        receipts.extend(join_all((0..1_000).map(|_| limiter.try_acquire("ann", 1))).await);
    }
    relay.stall(true);
    receipts.into_iter().for_each(|receipt| drop(limiter.refund(receipt.unwrap())));
    let lost = store.lost() as u32;
    assert!((CHARGES - 65_536..=CHARGES - 65_535).contains(&lost), "{lost} were lost");

    relay.stall(false);
    wait_until_async("the rest arrive", async || store.flush().await.is_ok()).await;
    assert_eq!((remaining(&limiter, "ann").await, store.lost()), (CHARGES - lost, lost.into()));
}

#[tokio::test]
async fn many_flushes_behind_one_refund_do_not_overflow_the_stack() {
    use futures_util::FutureExt;

    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = strict(&relay.url).build().unwrap();
    let limiter = log(&store, total(9));
    let receipt = limiter.try_acquire("ann", 1).await.unwrap();
    relay.stall(true);
    drop(limiter.refund(receipt));
    for _ in 0..100_000 {
        assert!(store.flush().now_or_never().is_none());
    }
    relay.stall(false);
    store.flush().await.unwrap();
    assert_eq!((left_in(&server, total(9), "ann").await, store.lost()), (9, 0));
}
