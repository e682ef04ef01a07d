//! The four limits of examples/llm.rs through a `Router`, with quotas that never fill. One caller
//! sends one request at a time, so no Redis call is shared. Each figure is the median of its rounds.
//!
//! Quotas this large are prefetched, and the example's limits a minute are far smaller, so Redis is
//! measured both with prefetch off and with it on.

use std::{
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::Request};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_weir::*;

use super::{Place, contenders, in_turns};
use crate::{
    server::Server,
    service::PLENTY,
    timing::{table, wanted},
};

const WARM_UP: Duration = Duration::from_millis(100);
const ROUND: Duration = Duration::from_millis(300);
const ESTIMATE: u32 = 100;
const CHUNK: &str = "data: word\n\n";

fn limits(redis: Option<&RedisStore>) -> CombinedLimitLayer {
    let limit = |name, header, quota: Quota| {
        let backend: Arc<dyn Backend> = match redis {
            Some(store) => Arc::new(Redis::new(store, name, SlidingWindow::default(), quota)),
            None => Arc::new(Memory::new(SlidingWindow::default(), quota)),
        };
        let responder = Responder::new().header_suffix(name).unwrap();
        RateLimitLayer::new(key::header(header).unwrap(), backend).name(name).responder(responder)
    };
    let (minute, month) = (Quota::per_minute(PLENTY), Quota::calendar(1 << 46, Calendar::month()));
    limit("requests", "x-key", minute)
        .and(limit("tokens", "x-key", minute).estimate(|_| ESTIMATE))
        .and(limit("org-tokens", "x-org", minute).estimate(|_| ESTIMATE))
        .and(limit("month", "x-org", month).estimate(|_| ESTIMATE))
}

/// Streams so many chunks with no pause. If it `meters`, each adds a token to the charge.
fn streaming(chunks: usize, meters: bool) -> Router {
    Router::new().fallback(move |request: Request| async move {
        let charge = request.extensions().get::<Charge>().filter(|_| meters).cloned();
        Body::from_stream(stream::iter(0..chunks).map(move |_| {
            if let Some(charge) = &charge {
                charge.add(1);
            }
            Ok::<_, !>(CHUNK)
        }))
    })
}

/// Reads whole responses for `time`, and returns how many.
async fn read_for(app: &Router, time: Duration) -> f64 {
    let (start, mut count) = (Instant::now(), 0.0);
    while start.elapsed() < time {
        let request = Request::post("/").header("x-key", "ann").header("x-org", "acme");
        let response = app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        let mut body = response.into_body();
        while let Some(frame) = body.frame().await {
            black_box(frame.unwrap());
        }
        count += 1.0;
    }
    count
}

fn calls(server: &Server) -> f64 {
    server.stat("cmdstat_evalsha:calls") + server.stat("cmdstat_eval:calls")
}

async fn compare(name: &str, chunks: usize, meters: bool) {
    let (servers, url) = Place::Away(1).start();
    let stores = [false, true].map(|prefetches| contenders::store(&url, prefetches));
    let app = streaming(chunks, meters);
    let limited = |redis| app.clone().layer(limits(redis));
    // `with_state` builds the routes once, as `axum::serve` does.
    let apps = [app.clone(), limited(None), limited(Some(&stores[0])), limited(Some(&stores[1]))]
        .map(|app| app.with_state(()));
    let flush = async || {
        for store in &stores {
            store.flush().await.unwrap();
        }
    };
    let measure = async |app: &Router, _| {
        read_for(app, WARM_UP).await;
        flush().await;
        let (before, start) = (calls(&servers[0]), Instant::now());
        let count = read_for(app, ROUND).await;
        let micros = start.elapsed().as_secs_f64() * 1e6;
        flush().await;
        [micros / count, (calls(&servers[0]) - before) / count]
    };
    let [micros, [.., asked, prefetched]] = in_turns(&servers, &apps, measure).await;
    let micros = micros.map(|it| format!(" {it:.1} |")).concat();
    println!("| {name} |{micros} {asked:.2} | {prefetched:.2} |");
}

pub fn run() {
    let rows = [
        ("one chunk, metered", 1, true),
        ("1,000 chunks, estimate only", 1_000, false),
        ("1,000 chunks, metered", 1_000, true),
    ];
    table(&[
        "Four limits, µs a response",
        "no limits",
        "memory",
        "Redis 1 ms away",
        "with prefetch",
        "Redis calls",
        "with prefetch",
    ]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (name, chunks, meters) in rows.into_iter().filter(|it| wanted(it.0)) {
        runtime.block_on(compare(name, chunks, meters));
    }
}
