//! A service behind one of the protections, in a process of its own. Each request's path says how
//! much work it is, so that every protection meets the same work.

use std::{
    env,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router, extract::Request, http::StatusCode, response::IntoResponse, response::Response,
};
use congestion_limiter::{
    limiter::{DefaultLimiter, Limiter, Outcome},
    limits,
};
use little_loadshedder::{LoadShed, LoadShedResponse};
use tokio::{sync::Semaphore, time::sleep};
use tower::{
    BoxError, Layer, Service, ServiceExt, load_shed::LoadShedLayer, service_fn,
    util::BoxCloneSyncService,
};
use tower_acc::ConcurrencyLimit;
use tower_resilience_adaptive::{self as resilience, AdaptiveService};
use tower_weir::{InFlightLimitLayer, Priority, ShedLayer, key};

/// The argument that makes this program the server.
pub const SERVE: &str = "--overload-server";
pub const POOL_SIZE: usize = 16;

pub const OURS: &str = "tower-weir";
pub const PLAIN: [&str; 3] = [OURS, "no protection", "hand-sized cap"];
/// A crate, and one of its algorithms. congestion-limiter's Gradient is left out, since it panics.
pub const PEERS: [&str; 9] = [
    "tower-resilience-adaptive, AIMD",
    "tower-resilience-adaptive, Vegas",
    "tower-resilience-adaptive, Gradient2",
    "tower-acc, AIMD",
    "tower-acc, Vegas",
    "tower-acc, Gradient2",
    "congestion-limiter, AIMD",
    "congestion-limiter, Vegas",
    "little-loadshedder, 200 ms",
];

type App = BoxCloneSyncService<Request, Response, !>;

/// The path is `/WORK/WAIT`, in microseconds. The wait takes no worker.
async fn handle(pool: Option<Arc<Semaphore>>, request: Request) -> Result<Response, !> {
    let (work, wait) = request.uri().path()[1..].split_once('/').unwrap();
    let [work, wait] = [work, wait].map(|it| Duration::from_micros(it.parse().unwrap()));
    if !wait.is_zero() {
        sleep(wait).await;
    }
    if let Some(pool) = pool {
        // Like a database's, a query that has started runs on after its caller hangs up.
        let worker = pool.acquire_owned().await;
        tokio::spawn(async move { drop((sleep(work).await, worker)) }).await.unwrap();
    } else {
        let start = Instant::now();
        while start.elapsed() < work {}
    }
    Ok("done".into_response())
}

fn refusal() -> Response {
    StatusCode::SERVICE_UNAVAILABLE.into_response()
}

fn boxed<S>(service: S) -> App
where
    S: Service<Request, Response: IntoResponse, Error = !, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    App::new(service.map_response(IntoResponse::into_response))
}

/// These limiters only hold requests back, so tower's `LoadShed` turns that into a refusal.
fn refusing<S>(limited: S) -> App
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    let shedding = LoadShedLayer::new().layer(limited);
    App::new(service_fn(move |request| {
        let response = shedding.clone().oneshot(request);
        async { Ok(response.await.unwrap_or_else(|_| refusal())) }
    }))
}

fn congestion(
    inner: App,
    limit: impl limits::LimitAlgorithm + Send + Sync + std::fmt::Debug + 'static,
) -> App {
    let limiter = Arc::new(DefaultLimiter::new(limit));
    App::new(service_fn(move |request| {
        let (limiter, inner) = (limiter.clone(), inner.clone());
        async move {
            let Some(token) = limiter.try_acquire().await else { return Ok(refusal()) };
            // It has no layer, and its caller must say when a request was too slow.
            let (start, response) = (Instant::now(), inner.oneshot(request).await);
            let is_late = start.elapsed() > super::DEADLINE / 2;
            limiter
                .release(token, Some(if is_late { Outcome::Overload } else { Outcome::Success }))
                .await;
            response
        }
    }))
}

fn protect(name: &str, inner: App, workers: u32) -> App {
    let adaptive = |algorithm| refusing(AdaptiveService::new(inner.clone(), Arc::new(algorithm)));
    match name {
        OURS => {
            let layer =
                ShedLayer::new().key(key::header("x-client").unwrap()).priority(|request| {
                    if request.headers.contains_key("x-edge") {
                        Priority::Low
                    } else {
                        Priority::Normal
                    }
                });
            boxed(layer.layer(inner))
        }
        "no protection" => inner,
        "hand-sized cap" => {
            let cap = InFlightLimitLayer::new((workers * 5).div_ceil(4));
            boxed(cap.queue(64, Duration::from_millis(200)).layer(inner))
        }
        "tower-resilience-adaptive, AIMD" => {
            adaptive(resilience::Algorithm::Aimd(resilience::Aimd::builder().build().unwrap()))
        }
        "tower-resilience-adaptive, Vegas" => {
            adaptive(resilience::Algorithm::Vegas(resilience::Vegas::builder().build().unwrap()))
        }
        "tower-resilience-adaptive, Gradient2" => adaptive(resilience::Algorithm::Gradient2(
            resilience::Gradient2::builder().build().unwrap(),
        )),
        "tower-acc, AIMD" => refusing(ConcurrencyLimit::new(inner, tower_acc::Aimd::default())),
        "tower-acc, Vegas" => refusing(ConcurrencyLimit::new(inner, tower_acc::Vegas::default())),
        "tower-acc, Gradient2" => {
            refusing(ConcurrencyLimit::new(inner, tower_acc::Gradient2::default()))
        }
        "congestion-limiter, AIMD" => congestion(inner, limits::Aimd::new_with_initial_limit(20)),
        "congestion-limiter, Vegas" => congestion(inner, limits::Vegas::new_with_initial_limit(20)),
        "little-loadshedder, 200 ms" => {
            let shedding = LoadShed::new(inner, 0.1, Duration::from_millis(200));
            App::new(shedding.map_response(|response| match response {
                LoadShedResponse::Inner(response) => response,
                LoadShedResponse::Overload => refusal(),
            }))
        }
        _ => panic!("there is no protection named {name}"),
    }
}

#[tokio::main(worker_threads = 1)]
pub async fn serve() {
    let [name, kind, port] = [2, 3, 4].map(|at| env::args().nth(at).unwrap());
    let pool = (kind == "pool").then(|| Arc::new(Semaphore::new(POOL_SIZE)));
    let workers = if pool.is_some() { POOL_SIZE as u32 } else { 1 };
    let inner = App::new(service_fn(move |request| handle(pool.clone(), request)));
    let app = Router::new().fallback_service(protect(&name, inner, workers));
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await.unwrap();
}
