//! A shop with ten database connections meets a slow database, then 200 parallel exports, and then
//! loses a dependency.
//!
//!     cargo run --example overload

use std::{
    error::Error,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    http::{Response, StatusCode},
    routing::get,
};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, ClientIp, InFlightLimitLayer, Priority, ShedLayer,
    full_path,
};

const MS: Duration = Duration::from_millis(1);

/// Holds a connection for a while, or fails if none is free within a second.
async fn query(pool: Arc<Semaphore>, takes: Duration) -> StatusCode {
    let Ok(_connection) = timeout(1_000 * MS, pool.acquire()).await else {
        return StatusCode::INTERNAL_SERVER_ERROR;
    };
    sleep(takes).await;
    StatusCode::OK
}

async fn serve(app: Router) -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, app) =
        (listener.local_addr(), app.into_make_service_with_connect_info::<SocketAddr>());
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

async fn fetch(server: SocketAddr, path: &str) -> (StatusCode, String) {
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    let response = client.get(format!("http://{server}{path}").parse().unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    (head.status, String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into())
}

/// 400 people browse each second and 20 check out. After a second, queries take ten times as long.
async fn the_database_slows_down(protected: bool) -> std::io::Result<()> {
    let (pool, slows_at) = (Arc::new(Semaphore::new(10)), Instant::now() + 1_000 * MS);
    let handler = move || query(pool, if Instant::now() < slows_at { 10 * MS } else { 100 * MS });
    let shedding = ShedLayer::new().enabled(protected).priority(|request| {
        if full_path(request) == "/checkout" { Priority::High } else { Priority::Normal }
    });
    let server = serve(Router::new().fallback(handler).layer(shedding)).await?;

    let visits = |path, each_second: u32| {
        join_all((0..4 * each_second).map(move |n| async move {
            sleep(n * 1_000 * MS / each_second).await;
            let start = Instant::now();
            (fetch(server, path).await.0.is_success(), start.elapsed())
        }))
    };
    let (_, checkouts) = tokio::join!(visits("/browse", 400), visits("/checkout", 20));
    report(if protected { "shedding:   " } else { "unprotected:" }, checkouts);
    Ok(())
}

/// Prints how many checkouts succeeded, and how long they took.
fn report(label: &str, mut checkouts: Vec<(bool, Duration)>) {
    checkouts.sort_by_key(|checkout| checkout.1);
    let succeeded = 100 * checkouts.iter().filter(|it| it.0).count() / checkouts.len();
    let median = checkouts[checkouts.len() / 2].1.as_millis();
    println!("  {label} checkout succeeds {succeeded}%, median {median} ms");
}

async fn exports_meet_checkout(protected: bool) -> std::io::Result<()> {
    let pool = Arc::new(Semaphore::new(10));
    let (exports, checkouts) = (pool.clone(), pool);
    let cap = InFlightLimitLayer::per_key(ClientIp::peer(), 4).total(6).enabled(protected);
    let app = Router::new()
        .route("/export", get(move || query(exports, 2_000 * MS)).layer(cap))
        .route("/checkout", get(move || query(checkouts, 5 * MS)));
    let server = serve(app).await?;

    let flood = join_all((0..200).map(|_| fetch(server, "/export")));
    let shoppers = join_all((0..100).map(|n| async move {
        sleep(100 * MS + n * 10 * MS).await;
        let start = Instant::now();
        (fetch(server, "/checkout").await.0.is_success(), start.elapsed())
    }));
    let (_, checkouts) = tokio::join!(flood, shoppers);
    report(if protected { "capped:     " } else { "unprotected:" }, checkouts);
    Ok(())
}

async fn a_dependency_fails_and_recovers() -> Result<(), Box<dyn Error>> {
    static UP: AtomicBool = AtomicBool::new(true);
    let breaker = (CircuitBreaker::builder().consecutive_failures(3).open_for(300 * MS).probes(1))
        .on_change(|change| println!("  breaker: {:?} -> {:?}", change.from, change.to))
        .build()?;
    let layer = CircuitBreakerLayer::new(breaker)
        .fallback(|_| async { Response::new("bestsellers, from the fallback") });
    let suggest =
        || async { UP.load(Relaxed).then_some("picked for you").ok_or(StatusCode::BAD_GATEWAY) };
    let server = serve(Router::new().route("/suggest", get(suggest).layer(layer))).await?;

    for (up, calls) in [(true, 1), (false, 5), (true, 4)] {
        println!("the dependency is {}", if up { "up" } else { "down" });
        UP.store(up, Relaxed);
        for _ in 0..calls {
            let (status, body) = fetch(server, "/suggest").await;
            println!("  {status} {body}");
            sleep(80 * MS).await;
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("the database becomes ten times slower");
    the_database_slows_down(false).await?;
    the_database_slows_down(true).await?;
    println!("one client starts 200 exports");
    exports_meet_checkout(false).await?;
    exports_meet_checkout(true).await?;
    a_dependency_fails_and_recovers().await
}
