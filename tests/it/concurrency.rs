use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use axum::{Router, body::Body, http::Response, routing};
use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_weir::{ClientIp, InFlightLimitLayer};

use crate::support::*;

async fn panics() {
    panic!("on purpose");
}

fn app(layer: InFlightLimitLayer) -> Router {
    let endless = stream::iter([Ok::<_, !>("start")]);
    let broken = || async { Body::from_stream(stream::iter([Err::<&str, _>("cut")])) };
    open()
        .route("/hang", routing::get(pending::<()>))
        .route("/second", routing::get(|| sleep(SECOND)))
        .route("/panic", routing::get(panics))
        .route("/broken", routing::get(broken))
        .route(
            "/endless",
            routing::get(|| async { Body::from_stream(endless.chain(stream::pending())) }),
        )
        .layer(layer)
}

fn is_idle(layer: &InFlightLimitLayer) -> bool {
    format!("{layer:?}").contains("keys_in_flight: 0")
}

#[tokio::test]
async fn a_clients_own_cap_gives_429_and_the_shared_cap_503() {
    let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 1).total(2);
    let app = app(layer.clone());
    let held = [send(&app, from("192.0.2.1")).await, send(&app, from("192.0.2.2")).await];
    assert_eq!(status(&app, from("192.0.2.1")).await, 429);
    let refusal = send(&app, from("192.0.2.3")).await;
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (503, "1"));
    assert!(!is_idle(&layer));
    drop(held);
    assert!(is_idle(&layer));
    assert_eq!(status(&app, from("192.0.2.3")).await, 200);
}

#[tokio::test]
async fn a_permit_is_released_however_the_request_ends() {
    let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 1).total(1);
    let app = app(layer.clone());
    let is_free = async || is_idle(&layer) && status(&app, get("/")).await == 200;

    let failing = service_fn(|_| async { Err::<Response<Body>, _>("down") });
    drop(layer.layer(failing).call(get("/").body(()).unwrap()));
    assert!(is_free().await, "never polled");
    assert!(layer.layer(failing).oneshot(get("/").body(()).unwrap()).await.is_err());
    assert!(is_free().await, "an error");
    assert!(send(&app, get("/hang")).now_or_never().is_none());
    assert!(is_free().await, "dropped midway");
    assert!(tokio::spawn(send(&app, get("/panic"))).await.is_err());
    assert!(is_free().await, "a panic");
    for path in ["/", "/broken"] {
        let mut body = send(&app, get(path)).await.into_body().into_data_stream();
        assert!(!is_free().await, "the body is still to come");
        while let Some(Ok(_)) = body.next().await {}
        assert!(is_free().await, "the body of {path} ended");
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_mid_body_frees_its_permit() {
    let server = serve(app(InFlightLimitLayer::per_key(ClientIp::peer(), 1))).await;
    let mut socket = TcpStream::connect(server).await.unwrap();
    socket.write_all(b"GET /endless HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
    socket.read_exact(&mut [0; 12]).await.unwrap();
    assert_eq!(fetch(server, "/").await.status(), 429);
    drop(socket);
    wait_until_async("the permit is free", async || fetch(server, "/").await.status() == 200).await;
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_first_come_and_bounded_in_length_and_time() {
    let (app, start) = (app(InFlightLimitLayer::new(1).queue(3, 2_500 * MS)), Instant::now());
    let timed = async |_| (status(&app, get("/second")).await, start.elapsed().as_millis());
    let expected = [(200, 1_000), (200, 2_000), (200, 3_000), (503, 2_500), (503, 0)];
    assert_eq!(join_all((0..5).map(timed)).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_leaves_the_queue() {
    let app = app(InFlightLimitLayer::per_key(ClientIp::peer(), 1).queue(1, 9 * SECOND));
    let first = tokio::spawn(send(&app, get("/second")).map(drop));
    sleep(MS).await;
    assert!(timeout(MS, send(&app, get("/"))).await.is_err());
    assert_eq!(status(&app, get("/")).await, 200);
    first.await.unwrap();
}

#[tokio::test]
async fn a_dry_run_reports_what_it_would_refuse() {
    let refused = Arc::new(AtomicU32::new(0));
    let count = refused.clone();
    let app =
        app(InFlightLimitLayer::new(1).queue(1, SECOND).dry_run(true).on_decision(move |event| {
            count.fetch_add(u32::from(!event.decision.is_admitted()), SeqCst);
        }));
    let held = join_all((0..4).map(|_| send(&app, get("/")))).await;
    assert!(held.iter().all(|response| response.status() == 200));
    assert_eq!(refused.load(SeqCst), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_and_cancelled_requests_never_pass_the_cap_or_leak() {
    struct Running(Arc<AtomicU32>);
    impl Drop for Running {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }
    let (running, most) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
    let record = most.clone();
    let handler = move || async move {
        record.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        let _running = Running(running);
        sleep(MS).await;
    };
    let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 2).total(3).queue(8, 5 * MS);
    let app = Router::new().fallback(handler).layer(layer.clone());
    let clients = (0..32_u32).map(|client| {
        let app = app.clone();
        tokio::spawn(async move {
            for n in 0..100 {
                let request = send(&app, from(&format!("192.0.2.{}", client % 5)));
                let _ = timeout((client + n) % 7 * MS / 2, request).await;
            }
        })
    });
    join_all(clients).await.into_iter().for_each(Result::unwrap);
    assert_eq!(most.load(SeqCst), 3);
    assert!(is_idle(&layer));
    let held =
        join_all(["192.0.2.1", "192.0.2.1", "192.0.2.2"].map(|ip| send(&app, from(ip)))).await;
    assert!(held.iter().all(|response| response.status() == 200));
}
