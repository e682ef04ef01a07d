//! Who is seated and who is shed, mostly under a limit that is pinned.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Body,
    http::{Request, StatusCode},
    routing::get as route,
};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_weir::{Clock, Priority, Reason, Responder, ShedLayer, Shedder, breaker::CallError, key};

use super::{slow, start};
use crate::support::*;

fn pinned(limit: u32) -> ShedLayer {
    let layer = ShedLayer::new().bounds(limit..=limit).unwrap().clock(Clock::tokio());
    layer.priority(|request| match request.uri.path().split('/').nth(1) {
        Some("high") => Priority::High,
        Some("low") => Priority::Low,
        _ => Priority::Normal,
    })
}

/// With a baseline of 50 ms.
async fn warmed(layer: ShedLayer) -> Router {
    let app = slow().layer(layer);
    for _ in 0..100 {
        status(&app, get("/a/50")).await;
    }
    app
}

fn client(number: usize) -> axum::http::request::Builder {
    from(&format!("10.1.{}.{}", number / 256, number % 256))
}

#[tokio::test(start_paused = true)]
async fn a_request_that_finds_no_seat_gets_503_after_a_second() {
    let app = slow().layer(pinned(1).name("shop"));
    let first = start(&app, get("/a/3000")).await;
    let sent = Instant::now();
    let refusal = send(&app, get("/a/0")).await;
    assert!((SECOND..SECOND + 110 * MS).contains(&sent.elapsed()), "{:?}", sent.elapsed());
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (503, "1"));
    assert_eq!(refusal.extensions().get(), Some(&Reason::Shed));
    assert_eq!(violated(refusal).await, ["shop"]);
    assert_eq!(first.await.unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_free_seat_goes_to_the_highest_priority() {
    let order = Arc::new(Mutex::new(Vec::new()));
    let seen = order.clone();
    let layer = pinned(1).on_decision(move |event| {
        seen.lock().unwrap().push(event.request.unwrap().uri.to_string());
    });
    let app = slow().layer(layer);
    let mut tasks = Vec::new();
    for path in ["/high/20", "/low/5", "/normal/5", "/high/5"] {
        tasks.push(start(&app, get(path)).await);
    }
    assert!(join_all(tasks).await.into_iter().all(|status| status.unwrap() == 200));
    assert_eq!(*order.lock().unwrap(), ["/high/20", "/high/5", "/normal/5", "/low/5"]);
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_the_seats_of_a_lower_priority_or_of_a_hog() {
    for (hog, other) in [("/low/3000", get("/a/0")), ("/a/3000", client(7).uri("/a/0"))] {
        let layer = pinned(4);
        let app = slow().layer(layer.clone());
        for _ in 0..8 {
            start(&app, get(hog)).await;
        }
        sleep(100 * MS).await;
        assert_eq!(layer.shedder().in_flight(), 4);
        let sent = Instant::now();
        assert_eq!(status(&app, other).await, 200);
        assert!(sent.elapsed() <= 11 * MS, "{:?}", sent.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn one_client_can_use_the_seats_that_nobody_else_wants() {
    let app = warmed(pinned(20)).await;
    let statuses = join_all((0..20).map(|_| status(&app, get("/a/3000")))).await;
    assert_eq!(statuses, [200; 20]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_served_soon_after_those_ahead_of_it_hang_up() {
    let app = warmed(pinned(20)).await;
    let mut tasks = Vec::from_iter((0..201).map(|_| tokio::spawn(send(&app, get("/a/3000")))));
    sleep(MS).await;
    let (last, sent) = (tasks.pop().unwrap(), Instant::now());
    tasks[3..].iter().for_each(|task| task.abort());
    assert_eq!(last.await.unwrap().status(), 200);
    assert!(sent.elapsed() < 3_200 * MS, "{:?}", sent.elapsed());
}

#[tokio::test(start_paused = true)]
async fn all_of_a_backlog_waits_behind_other_clients() {
    for (backlog, is_ahead) in [(10, false), (40, true)] {
        let app = slow().layer(pinned(1));
        start(&app, client(1).uri("/a/20")).await;
        for _ in 0..backlog {
            tokio::spawn(send(&app, get("/a/10")));
        }
        sleep(MS).await;
        let sent = Instant::now();
        assert_eq!(status(&app, client(2).uri("/a/0")).await, 200);
        assert_eq!(sent.elapsed() < 25 * MS, is_ahead, "{backlog}: {:?}", sent.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn only_requests_of_the_usual_speed_earn_their_client_more_seats() {
    let seats_after_one_round = async |path: &str| {
        let layer = pinned(100);
        let app = warmed(layer.clone()).await;
        for _ in 0..500 {
            tokio::spawn(send(&app, get(path)));
        }
        sleep(250 * MS).await;
        layer.shedder().in_flight()
    };
    let seats = [seats_after_one_round("/a/190").await, seats_after_one_round("/a/210").await];
    // An eighth of the limit is 13.
    assert!(seats[0] >= 2 * 13 && seats[1] < 2 * 13, "{seats:?}");
}

/// Sends so many a second for so long, from 50 clients. Returns how many were shed.
async fn steady(app: &Router, path: &str, each_second: u32, seconds: u32) -> usize {
    let mut tasks = Vec::new();
    for tick in 0..seconds * 50 {
        let from = |n| client(((tick * each_second / 50 + n) % 50) as usize).uri(path);
        tasks.extend((0..each_second / 50).map(|n| tokio::spawn(send(app, from(n)))));
        sleep(20 * MS).await;
    }
    join_all(tasks).await.into_iter().filter(|it| it.as_ref().unwrap().status() == 503).count()
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_long_polls_do_not_shut_out_a_healthy_service() {
    let app = warmed(ShedLayer::new().clock(Clock::tokio())).await;
    for number in 100..400 {
        let app = app.clone();
        tokio::spawn(async move {
            loop {
                if status(&app, client(number).uri("/poll/30000")).await == 503 {
                    sleep(SECOND).await;
                }
            }
        });
    }
    steady(&app, "/a/50", 50, 4).await;
    assert_eq!(steady(&app, "/a/50", 50, 90).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_lone_client_fills_a_small_limit() {
    let app = warmed(pinned(8)).await;
    let mut requests = Vec::new();
    for _ in 0..1_500 {
        requests.push(tokio::spawn(send(&app, client(1).uri("/a/10"))));
        sleep(2 * MS).await;
    }
    for request in requests {
        assert_eq!(request.await.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_ends_in_404_raises_the_limit_too() {
    let lookup = || async { (sleep(50 * MS).await, StatusCode::NOT_FOUND).1 };
    let app = Router::new().fallback(lookup).layer(ShedLayer::new().clock(Clock::tokio()));
    assert_eq!(steady(&app, "/", 1_000, 5).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_sheds_the_heaviest_client_of_the_lowest_priority() {
    let app = slow().layer(pinned(1));
    start(&app, get("/high/3000")).await;
    let spawn = |request| tokio::spawn(send(&app, request));
    let light = spawn(client(1).uri("/low/0"));
    let heavy = Vec::from_iter((0..23).map(|_| spawn(client(2).uri("/low/0"))));
    let normal = Vec::from_iter((0..1_010).map(|_| spawn(client(3).uri("/normal/0"))));
    sleep(MS).await;
    assert_eq!(heavy.iter().filter(|task| task.is_finished()).count(), 10);
    assert!(!light.is_finished() && !normal.iter().any(|task| task.is_finished()));
}

#[tokio::test(start_paused = true)]
async fn a_drop_at_any_stage_frees_the_seat() {
    let layer = pinned(1);
    let app = slow().layer(layer.clone());
    let (running, waiting) = (start(&app, get("/a/900")).await, start(&app, get("/a/900")).await);
    // The waiter is given the seat, and is dropped before it sees it.
    running.abort();
    waiting.abort();
    start(&app, get("/a/900")).await;
    start(&app, get("/a/900")).await.abort();
    sleep(SECOND).await;
    assert_eq!(layer.shedder().in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stream_holds_no_seat() {
    let endless =
        || async { Body::from_stream(futures_util::stream::pending::<Result<String, String>>()) };
    let app = Router::new().route("/", route(endless)).layer(pinned(1));
    let streams = join_all((0..50).map(|_| send(&app, get("/")))).await;
    assert!(streams.iter().all(|stream| stream.status() == 200));
}

#[tokio::test(start_paused = true)]
async fn long_polls_stop_counting() {
    let app = warmed(pinned(2)).await;
    start(&app, client(1).uri("/poll/600000")).await;
    start(&app, client(2).uri("/poll/600000")).await;
    sleep(10 * SECOND).await;
    assert_eq!(status(&app, get("/a/5")).await, 200);
}

#[tokio::test(start_paused = true)]
async fn exempt_requests_and_a_dry_run_are_never_held_up() {
    let reasons = Arc::new(Mutex::new(Vec::new()));
    let seen = reasons.clone();
    let dry = pinned(1).dry_run(true).on_decision(move |event| {
        seen.lock().unwrap().push((event.decision.reason(), event.decision.delay().is_zero()));
    });
    for layer in [pinned(1).exempt(|request| request.uri.path().starts_with("/free")), dry] {
        let app = slow().layer(layer);
        start(&app, get("/a/3000")).await;
        start(&app, get("/a/3000")).await;
        sleep(200 * MS).await;
        let sent = Instant::now();
        assert_eq!(status(&app, get("/free/0")).await, 200);
        assert!(sent.elapsed() <= MS);
    }
    assert_eq!(*reasons.lock().unwrap(), [(None, true), (None, false), (Some(Reason::Shed), true)]);
}

#[tokio::test(start_paused = true)]
async fn it_takes_a_responder_and_a_key_and_needs_no_peer_address() {
    let responder = Responder::new().body("text/plain".parse().unwrap(), |_| "busy");
    let app = slow().layer(pinned(1).responder(responder));
    let first = start(&app, Request::get("/a/3000")).await;
    assert_eq!(text(send(&app, Request::get("/a/0")).await).await, "busy");
    assert_eq!(first.await.unwrap(), 200);

    let keyed = pinned(1).key(key::header("x-key").unwrap()).on_missing_key(key::OnMissing::Refuse);
    assert_eq!(
        statuses(&slow().layer(keyed), [get("/a/0"), get("/a/0").header("x-key", "k")]).await,
        [400, 200]
    );
}

#[tokio::test(start_paused = true)]
async fn the_direct_form_sheds_and_passes_errors_on() {
    let shedder = Shedder::new().bounds(1..=1).unwrap().clock(Clock::tokio());
    let job = async |takes, result: Result<u8, u8>| {
        let work = async { (sleep(takes).await, result).1 };
        shedder.call("ann", Priority::Normal, work).await
    };
    let (first, second) = tokio::join!(job(3 * SECOND, Ok(1)), job(MS, Ok(2)));
    assert_eq!(first, Ok(1));
    std::assert_matches!(second, Err(CallError::Rejected(it)) if it.reason() == Reason::Shed);
    assert_eq!(job(MS, Err(3)).await, Err(CallError::Failed(3)));
    assert_eq!(shedder.in_flight(), 0);
}

#[test]
fn bounds_are_checked_and_hold_the_initial_limit() {
    let error = |min, max| Shedder::new().bounds(min..=max).unwrap_err().to_string();
    assert!(error(0, 5).contains("at least 1") && error(9, 5).contains("min is 9"));
    assert_eq!(Shedder::new().initial(500).bounds(2..=100).unwrap().limit(), 100);
    assert_eq!(Shedder::new().initial(0).limit(), 1);
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn metrics_show_the_limit_the_seats_and_what_was_shed() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let app = slow().layer(pinned(1).name("shop"));
    let first = start(&app, get("/a/3000")).await;
    assert_eq!(status(&app, get("/low/0")).await, 503);
    let shows = |line: &str| {
        let page = recorder.handle().render();
        assert!(page.contains(line), "{line} is not in {page}");
    };
    shows(r#"weir_shed_limit{limiter="shop"} 1"#);
    shows(r#"weir_shed_in_flight{limiter="shop"} 1"#);
    shows(r#"weir_shed_total{limiter="shop",priority="low",dry_run="false"} 1"#);
    shows(r#"layer="shedding",outcome="shed",dry_run="false"} 1"#);
    first.await.unwrap();
    shows(r#"weir_shed_in_flight{limiter="shop"} 0"#);
}
