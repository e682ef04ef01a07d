//! Charges whose outcome is open: what they tell a client, and when they can lead to a ban.

use std::time::Duration;

use super::*;

on_each_backend!(
    a_debt_under_count_if_gives_its_true_wait,
    an_estimate_above_the_limit_reserves_what_remains,
    a_refund_survives_a_change_of_count,
    an_unreported_estimate_in_flight_causes_a_short_wait_and_no_ban,
);

async fn a_debt_under_count_if_gives_its_true_wait(fleet: Fleet) {
    let layer = fleet.layer("tokens", Quota::per_minute(10_000)).estimate(|_| 500);
    let layer = layer.count_if(|response| !response.status.is_client_error());
    let app = Router::new().fallback(async |charge: Charge| charge.settle(50_000)).layer(layer);
    assert_eq!(status(&app, get("/")).await, 200);
    assert!((295..=300).contains(&retry_after(&send(&app, get("/")).await)));
}

async fn an_estimate_above_the_limit_reserves_what_remains(fleet: Fleet) {
    let layer = fleet.layer("tokens", Quota::per_hour(600)).estimate(|_| 1_000);
    let app = Router::new().fallback(async |charge: Charge| charge.settle(20)).layer(layer);
    for index in 0..30 {
        assert_eq!(status(&app, get("/")).await, 200, "request {index}");
    }
    assert!(retry_after(&send(&app, get("/")).await) > 3_500);
}

async fn a_refund_survives_a_change_of_count(fleet: Fleet) {
    let limiter = fleet.limiter("api", Quota::per_day(100));
    let receipt = limiter.try_acquire("ann", 40).await.unwrap();
    // Above 128 a window merges the charges of one slot, which moves the first one's entry.
    limiter.set_quota(Quota::per_day(1_000)).unwrap();
    tokio::time::sleep(MS).await;
    limiter.try_acquire("ann", 1).await.unwrap();
    let _ = limiter.refund(receipt).await;
    assert_eq!(used(&limiter, "ann").await, 1);
}

async fn an_unreported_estimate_in_flight_causes_a_short_wait_and_no_ban(fleet: Fleet) {
    let layer =
        fleet.layer("tokens", Quota::per_hour(100)).estimate(|_| 100).ban(Duration::from_hours(2));
    let (app, charges) = keep_charges(layer);
    assert_eq!(status(&app, get("/")).await, 200);
    assert_eq!(retry_after(&send(&app, get("/")).await), 1);
    charges.lock().unwrap().clear();
    assert_eq!(send(&app, get("/")).await.extensions().get(), Some(&Reason::Banned));
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn requests_that_hang_up_in_a_queue_are_refunded_and_start_no_ban() {
    use futures_util::FutureExt;

    let policy = "rules: [{ name: api, limits: [10/min], ban: 1h, concurrency: { max: 1, queue: 20, max_wait: 1min } }]";
    let layer = tower_weir::PolicyLayer::builder().build(policy.parse().unwrap()).unwrap();
    let (limiter, app) = (layer.limiter("api").unwrap(), open().layer(layer));
    let running = send(&app, get("/")).await;
    let mut queued = Vec::from_iter((0..9).map(|_| Box::pin(send(&app, get("/")))));
    assert!(queued.iter_mut().all(|request| request.now_or_never().is_none()));
    assert_eq!(retry_after(&send(&app, get("/")).await), 1);
    drop((queued, running));
    assert_eq!(used(&limiter, "10.0.0.1").await, 1);
    assert_eq!(status(&app, get("/")).await, 200);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn flush_waits_for_the_ban_of_a_failed_login() {
    let server = Server::start();
    let relay = relay::Relay::start(&server, 20 * MS);
    let (store, quota) = (strict(&relay.url).build().unwrap(), Quota::per_hour(2));
    let layer = as_ann(on(&store, "login", quota)).count_if(|_| true).ban(Duration::from_hours(1));
    assert_eq!(statuses(&open().layer(layer), [get("/"), get("/")]).await, [200; 2]);
    store.flush().await.unwrap();
    let other = Limiter::new(on(&strict(&server.url()).build().unwrap(), "login", quota));
    assert_eq!(other.peek("ann").await.reason(), Some(Reason::Banned));
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn a_login_waits_for_one_round_trip_whether_or_not_it_is_admitted() {
    let server = Server::start();
    let relay = relay::Relay::start(&server, MS);
    let store = strict(&relay.url).build().unwrap();
    let layer = as_ann(on(&store, "login", Quota::per_hour(2))).count_if(|_| true);
    let app = open().layer(layer);
    assert_eq!(status(&app, get("/")).await, 200);
    for expected in [200, 429] {
        store.flush().await.unwrap();
        relay.delay(100 * MS);
        let before = relay.round_trips();
        assert_eq!(status(&app, get("/")).await, expected);
        assert_eq!(relay.round_trips() - before, 1);
    }
}
