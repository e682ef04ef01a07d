//! What open reservations cost a request on the same key: an estimate and its settlement, on a
//! sliding log of 10,000 entries.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use axum::{Router, body::Body, extract::Request};
use tower::ServiceExt;
use tower_weir::*;

use crate::{server::Server, timing::table};

const LOG_LENGTH: usize = 10_000;
const REQUEST_COUNT: usize = 2_000;

async fn send(app: &Router, path: &str) {
    let request = Request::get(path).body(Body::empty()).unwrap();
    assert_eq!(app.clone().oneshot(request).await.unwrap().status(), 200);
}

/// An app with `open_count` streams in flight on its one key.
async fn create_app(backend: impl Backend, open_count: usize) -> Router {
    let layer = RateLimitLayer::new(key::global(), backend).estimate(|_| 5);
    for _ in 0..LOG_LENGTH {
        layer.limiter().try_acquire("", 1).await.unwrap();
    }
    let streams = Arc::<Mutex<Vec<Charge>>>::default();
    let open_stream = move |charge: Charge| async move { streams.lock().unwrap().push(charge) };
    let app = Router::new().route("/stream", axum::routing::get(open_stream));
    let app = app.fallback(async |charge: Charge| charge.settle(3)).layer(layer);
    for _ in 0..open_count {
        send(&app, "/stream").await;
    }
    app
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() {
    table(&["Open reservations", "µs a request in memory", "µs of Redis's CPU a request"]);
    let quota = Quota::per_hour(1_000_000);
    for open_count in [0, 10, 100, 1_000] {
        let app = create_app(Memory::new(SlidingLog, quota), open_count).await;
        let start = Instant::now();
        for _ in 0..REQUEST_COUNT {
            send(&app, "/").await;
        }
        let in_memory = start.elapsed().as_secs_f64() * 1e6 / REQUEST_COUNT as f64;

        let server = Server::start();
        let store = RedisStore::new(server.url()).unwrap();
        let app = create_app(Redis::new(&store, "tokens", SlidingLog, quota), open_count).await;
        let read_cpu = || server.stat("used_cpu_user") + server.stat("used_cpu_sys");
        let start_cpu = read_cpu();
        for _ in 0..REQUEST_COUNT {
            send(&app, "/").await;
            store.flush().await.unwrap();
        }
        let on_redis = (read_cpu() - start_cpu) * 1e6 / REQUEST_COUNT as f64;
        println!("| {open_count} | {in_memory:.1} | {on_redis:.0} |");
    }
}
