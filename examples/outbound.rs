//! Two instances call a vendor, five times a second between them. The first five calls all get
//! `Retry-After: 3`, which pauses both for three seconds, once.
//!
//!     cargo run --example outbound
//!     REDIS_URL=redis://127.0.0.1:6379 cargo run --example outbound --features redis

use std::{sync::Arc, time::Duration};

use axum::{
    BoxError, Router,
    body::Body,
    http::{HeaderMap, Request, StatusCode, Uri},
    response::IntoResponse,
    routing::get,
};
use futures_util::future::try_join_all;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{net::TcpListener, time::Instant};
use tower::{Layer, ServiceExt};
use tower_weir::{
    Backend, CircuitBreaker, CircuitBreakerLayer, Limiter, Memory, Quota, SlidingWindow, key,
};

const QUOTA: Quota = Quota::per_second(5);
/// The longest that a call waits for its turn, and that a vendor can pause the fleet.
const MAX_WAIT: Duration = Duration::from_mins(1);

/// One instance of the fleet, which makes five calls at once.
async fn instance(backend: Arc<dyn Backend>, url: &Uri) -> Result<(), BoxError> {
    let limiter = Limiter::new(backend);
    let host = url.authority().ok_or("the URL has no host")?.as_str();
    let client = CircuitBreakerLayer::new(CircuitBreaker::default())
        .per_key(key::from_fn(|head| Some(head.uri.authority()?.to_string())))
        .layer(Client::builder(TokioExecutor::new()).build_http());

    let call = async || {
        for _attempt in 0..3 {
            // This waits for room in the quota, and for the end of any block.
            limiter.acquire(host, 1, Some(MAX_WAIT)).await?;
            let response = client.clone().oneshot(Request::get(url).body(Body::empty())?).await?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                return Ok(response.status());
            }
            // A block keeps the later deadline, so five of them do not add up to 15 seconds.
            let _ = limiter.block(host, retry_after(response.headers())).await;
        }
        Err(BoxError::from("the vendor refused three times"))
    };
    try_join_all((0..5).map(|_| call())).await?;
    Ok(())
}

/// One second, unless the header is a number of seconds.
fn retry_after(headers: &HeaderMap) -> Duration {
    let seconds = headers.get("retry-after").and_then(|it| it.to_str().ok()?.parse().ok());
    Duration::from_secs(seconds.unwrap_or(1)).min(MAX_WAIT)
}

/// Stands in for a vendor that is overloaded for its first three seconds.
async fn start_vendor() -> Result<Uri, BoxError> {
    let (listener, start) = (TcpListener::bind("127.0.0.1:0").await?, Instant::now());
    let url = format!("http://{}/", listener.local_addr()?).parse()?;
    let answer = move || async move {
        let time = start.elapsed().as_secs_f32();
        if time < 3.0 {
            println!("refused at {time:.1} s");
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3")]).into_response();
        }
        println!("served at {time:.1} s");
        StatusCode::OK.into_response()
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(answer))).into_future());
    Ok(url)
}

/// Each instance's own connection to Redis. Without Redis, they share a table in this process.
fn backends() -> Result<[Arc<dyn Backend>; 2], BoxError> {
    #[cfg(feature = "redis")]
    if let Ok(url) = std::env::var("REDIS_URL") {
        use tower_weir::{Redis, RedisStore};
        let connect = || RedisStore::builder(&url).instances(2).build();
        let backend = |store| Redis::new(&store, "vendor", SlidingWindow::default(), QUOTA);
        return Ok([Arc::new(backend(connect()?)), Arc::new(backend(connect()?))]);
    }
    let memory = Arc::new(Memory::new(SlidingWindow::default(), QUOTA));
    Ok([memory.clone(), memory])
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = start_vendor().await?;
    try_join_all(backends()?.map(|backend| instance(backend, &url))).await?;
    Ok(())
}
