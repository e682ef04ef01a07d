//! The in-flight cap across instances.

use axum::Router;
use tokio::time::timeout;
use tower_weir::InFlightLimitLayer;

use super::*;

fn instance(store: Builder) -> Router {
    let cap = InFlightLimitLayer::per_key(ClientIp::peer(), 2).total(3);
    open().layer(cap.redis(&store.lease(900 * MS).build().unwrap(), "export").unwrap())
}

#[tokio::test]
async fn the_caps_hold_across_instances_for_as_long_as_a_request_runs() {
    let server = Server::start();
    let (one, two) = (instance(strict(&server.url())), instance(strict(&server.url())));
    let held =
        [send(&one, get("/")).await, send(&two, get("/")).await, send(&two, from("::2")).await];
    for pause in [0, 1_500] {
        sleep(pause * MS).await;
        assert_eq!(statuses(&one, [get("/"), from("192.0.2.1")]).await, [429, 503]);
    }
    assert!(
        server
            .keys()
            .iter()
            .all(|key| (1..=900).contains(&server.query::<i64>(&format!("PTTL {key}"))))
    );
    drop(held);
    sleep(100 * MS).await;
    assert_eq!(status(&one, from("192.0.2.1")).await, 200);
    wait_until_async("nothing is left", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn the_permits_of_an_instance_that_is_cut_off_expire() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let (lost, app) = (instance(strict(&relay.url)), instance(strict(&server.url())));
    let _held = [send(&lost, get("/")).await, send(&lost, get("/")).await];
    assert_eq!(status(&app, get("/")).await, 429);
    drop(relay);
    wait_until_async("a lease expires", async || status(&app, get("/")).await == 200).await;
}

#[tokio::test]
async fn an_outage_follows_the_failure_mode() {
    let server = Server::stopped("");
    let modes = [
        (OnFailure::Local, [200, 429]),
        (OnFailure::Allow, [200, 200]),
        (OnFailure::Refuse, [503, 503]),
    ];
    for (mode, expected) in modes {
        let app = instance(strict(&server.url()).on_failure(mode).instances(2));
        let held = [send(&app, get("/")).await, send(&app, get("/")).await];
        assert_eq!(held.map(|response| response.status().as_u16()), expected);
    }
}

/// For two instances with a cap of 1 for each client and a queue of 1.
pub async fn one_waits_and_one_is_refused(one: &Router, two: &Router) {
    let held = send(one, get("/")).await;
    assert_eq!(held.status(), 200);
    let mut requests = JoinSet::from_iter([send(two, get("/")), send(two, get("/"))]);
    assert_eq!(requests.join_next().await.unwrap().unwrap().status(), 429);
    assert!(timeout(200 * MS, requests.join_next()).await.is_err(), "it should still wait");
    drop(held);
    assert_eq!(requests.join_next().await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn a_queue_works_whether_it_is_set_before_or_after_redis() {
    let server = Server::start();
    let cap = || InFlightLimitLayer::per_key(ClientIp::peer(), 1);
    let store = || strict(&server.url()).build().unwrap();
    let before = || open().layer(cap().queue(1, 20 * SECOND).redis(&store(), "a").unwrap());
    let after = || open().layer(cap().redis(&store(), "b").unwrap().queue(1, 20 * SECOND));
    one_waits_and_one_is_refused(&before(), &before()).await;
    one_waits_and_one_is_refused(&after(), &after()).await;
}

#[tokio::test]
async fn a_waiter_that_times_out_or_hangs_up_leaves_no_lease() {
    let server = Server::start();
    let cap = InFlightLimitLayer::new(1).queue(1, 300 * MS);
    let store = strict(&server.url()).lease(600 * SECOND).build().unwrap();
    let app = open().layer(cap.redis(&store, "a").unwrap());
    let held = send(&app, get("/")).await;
    assert!(timeout(50 * MS, send(&app, get("/"))).await.is_err());
    let start = Instant::now();
    assert_eq!(status(&app, get("/")).await, 503);
    assert!(start.elapsed() >= 250 * MS, "it had the place that the first waiter left");
    drop(held);
    wait_until_async("nothing is left", async || server.keys().is_empty()).await;
}
