//! Waiting: the leaky bucket, `acquire`, and debt.

use std::sync::{Arc, Mutex};

use axum::{Extension, Router, body::Body};
use futures_util::{FutureExt, future::join_all, stream};
use tokio::time::{Instant, advance, sleep, sleep_until, timeout};
use tower_weir::{
    Charge, ClientIp, Clock, LeakyBucket, Limiter, ManualClock, Memory, Quota, RateLimitLayer,
    Reason, SlidingLog, SlidingWindow, TokenBucket, key,
};

use crate::support::*;

fn leaky(bucket: LeakyBucket, burst: u32) -> Memory {
    Memory::new(bucket, Quota::per_second(1).burst(burst)).clock(Clock::tokio())
}

/// A router, and the path and second of each request that reaches its handler.
fn shaped(backend: Memory, dry_run: bool) -> (Router, impl Fn() -> Vec<String>) {
    let (arrivals, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let sink = arrivals.clone();
    let handler = move |uri: axum::http::Uri| async move {
        sink.lock().unwrap().push(format!("{uri} {}", start.elapsed().as_secs()));
    };
    let layer = RateLimitLayer::new(key::global(), backend).dry_run(dry_run);
    (Router::new().fallback(handler).layer(layer), move || arrivals.lock().unwrap().clone())
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_spaces_requests_in_order() {
    let by_burst = leaky(LeakyBucket::default(), 3);
    let by_delay = leaky(LeakyBucket::with_max_delay(2 * SECOND), 100);
    for backend in [by_burst, by_delay] {
        let (app, arrivals) = shaped(backend, false);
        let statuses = join_all(["/a", "/b", "/c", "/d"].map(|path| status(&app, get(path)))).await;
        assert_eq!(statuses, [200, 200, 200, 429]);
        assert_eq!(arrivals(), ["/a 0", "/b 1", "/c 2"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_delays_nothing() {
    let (app, arrivals) = shaped(leaky(LeakyBucket::default(), 2), true);
    assert_eq!(statuses(&app, ["/a", "/b", "/c"].map(get)).await, [200; 3]);
    assert_eq!(arrivals(), ["/a 0", "/b 0", "/c 0"]);
}

#[tokio::test(start_paused = true)]
async fn cancelled_waiters_never_arrive_and_the_last_slot_is_refunded() {
    let (app, arrivals) = shaped(leaky(LeakyBucket::default(), 4), false);
    send(&app, get("/first")).await;
    let mut cancelled = [(); 3].map(|()| Box::pin(send(&app, get("/cancelled"))));
    assert!(cancelled.iter_mut().all(|request| request.now_or_never().is_none()));
    assert_eq!(status(&app, get("/full")).await, 429);
    drop(cancelled);
    advance(SECOND).await;
    assert_eq!(status(&app, get("/next")).await, 200);
    assert_eq!(arrivals(), ["/first 0", "/next 3"]);
}

#[tokio::test(start_paused = true)]
async fn acquire_waits_in_order_and_can_be_cancelled() {
    let limiter =
        Limiter::new(Memory::new(TokenBucket, Quota::per_second(2)).clock(Clock::tokio()));
    let start = Instant::now();
    let wait = async |cost, patience| {
        let acquired = timeout(patience * MS, limiter.acquire("job", cost, None)).await;
        acquired.ok().map(|_| start.elapsed().as_millis())
    };
    let done = tokio::join!(wait(2, 9_000), wait(2, 9_000), wait(2, 1_200), wait(1, 9_000));
    assert_eq!(done, (Some(0), Some(1_000), None, Some(1_500)));
}

#[tokio::test(start_paused = true)]
async fn acquire_fails_at_once_when_waiting_is_no_use() {
    let (limiter, start) = (limit(key::global(), 1).limiter(), Instant::now());
    limiter.acquire("", 1, None).await.unwrap();
    let late = limiter.acquire("", 1, Some(59 * SECOND)).await.unwrap_err();
    assert_eq!(late.retry_after(), Some(60 * SECOND));
    assert_eq!(limiter.acquire("", 2, None).await.unwrap_err().reason(), Reason::TooCostly);
    assert!(start.elapsed().is_zero());
    limiter.acquire("", 1, Some(60 * SECOND)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_direct_limiter_on_a_leaky_bucket() {
    let (limiter, start) = (Limiter::new(leaky(LeakyBucket::default(), 5)), Instant::now());
    assert!(limiter.try_acquire("", 1).now().is_ok());
    assert!(limiter.try_acquire("", 1).now().is_err(), "it would have to wait");
    assert!(limiter.acquire("", 1, None).now_or_never().is_none());
    limiter.acquire("", 1, None).await.unwrap();
    assert_eq!(start.elapsed(), SECOND, "the cancelled wait gave its slot back");
}

#[tokio::test]
async fn a_manual_clock_wakes_waiters() {
    let clock = ManualClock::new();
    let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_hour(1)).clock(&clock));
    limiter.acquire("", 1, None).await.unwrap();
    let mut waiter = Box::pin(limiter.acquire("", 1, None));
    for (seconds, done) in [(0, false), (3_599, false), (1, true)] {
        clock.advance(seconds * SECOND);
        assert_eq!(waiter.as_mut().now_or_never().is_some(), done);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_settled_at_the_end_of_a_stream_becomes_debt_that_is_paid_in_full() {
    let handler = |Extension(charge): Extension<Charge>| async move {
        Body::from_stream(stream::once(async move {
            sleep(20 * SECOND).await;
            charge.settle(250);
            Ok::<_, !>("done")
        }))
    };
    let layer = limit(key::global(), 100).estimate(|_| 10).exempt(|head| head.uri == "/free");
    let app = Router::new().fallback(handler).layer(layer);
    assert_eq!(text(send(&app, get("/")).await).await, "done");
    assert_eq!(header(&send(&app, get("/")).await, "retry-after"), "120");
    assert_eq!(status(&app, get("/free")).await, 200);
    advance(120 * SECOND).await;
    assert_eq!(header(&send(&app, get("/")).await, "x-ratelimit-remaining"), "40");
}

#[tokio::test]
async fn a_burst_that_reaches_a_window_at_run_time_is_reported() {
    let (logs, bursty) = (Logs::capture(), Quota::per_minute(5).burst(9));
    let layer = limit(key::global(), 1).plan(move |_| Some(bursty));
    assert!(layer.limiter().set_quota(bursty).unwrap_err().to_string().contains("burst"));
    assert_eq!(statuses(&open().layer(layer), ["/"; 2].map(get)).await, [200, 429]);
    assert_eq!(logs.count("has a burst"), 1);
}

/// On the real clock, since a test clock cannot show that the real one lags.
#[tokio::test]
async fn a_client_paced_exactly_at_its_limit_is_never_refused() {
    let quota = Quota::per_second(10);
    let backends = [
        Memory::new(SlidingWindow::default(), quota),
        Memory::new(SlidingLog, quota),
        Memory::new(TokenBucket, quota),
    ];
    let apps = backends.map(|it| open().layer(RateLimitLayer::new(ClientIp::peer(), it)));
    // Each request leaves one second after the reply to the tenth before it.
    let pace = async |client: u32| {
        let (app, peer) = (&apps[client as usize % 3], format!("192.0.2.{client}"));
        let mut replies: Vec<Instant> = Vec::new();
        sleep(client * MS).await;
        for number in 0..30_usize {
            if let Some(tenth_before) = number.checked_sub(10) {
                sleep_until(replies[tenth_before] + SECOND).await;
            }
            assert_eq!(status(app, from(&peer)).await, 200, "client {client}, request {number}");
            replies.push(Instant::now());
        }
    };
    join_all((0..30).map(pace)).await;
}

#[tokio::test(start_paused = true)]
async fn a_block_holds_back_a_caller_that_a_leaky_bucket_has_scheduled() {
    let backend = Memory::new(tower_weir::LeakyBucket::default(), Quota::per_second(2));
    let limiter = Limiter::new(backend.clock(tower_weir::Clock::tokio()));
    let start = tokio::time::Instant::now();
    limiter.acquire("", 1, None).await.unwrap();
    let (second, _) =
        tokio::join!(limiter.acquire("", 1, None), async { limiter.block("", 3 * SECOND).await });
    assert_eq!((second.is_ok(), start.elapsed().as_secs()), (true, 3));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_goes_before_requests_under_a_ban_that_another_limit_follows() {
    let banning = || limit(key::from_fn(|_| Some("ann")), 5).ban(60 * SECOND);
    let (first, second) = (banning(), banning());
    let limiter = first.limiter();
    let app = open().layer(first.and(second));
    limiter.acquire("ann", 1, None).await.unwrap();
    let mut waiter = Box::pin(limiter.acquire("ann", 5, None));
    assert!(waiter.as_mut().now_or_never().is_none());
    assert_eq!(status(&app, get("/")).await, 429);
    drop(waiter);
    assert_eq!(status(&app, get("/")).await, 200, "waiting its turn starts no ban");
}
