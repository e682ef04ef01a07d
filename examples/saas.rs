//! One SaaS API: plans, costs, failed logins, a dry run, an admin reset and metrics.
//!
//!     cargo run --example saas --features metrics
//!     REDIS_URL=redis://127.0.0.1:6379 cargo run --example saas --features metrics,redis

use std::{env, error::Error, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Path, Request},
    http::{StatusCode, request::Parts},
    middleware::map_request,
    routing::{get, post},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tower_weir::{
    Backend, ClientIp, KeyExtractor, Memory, PlanCache, Quota, RateLimitLayer, SlidingWindow, key,
};

const FREE: Quota = Quota::per_minute(20).and(Quota::per_day(1_000));
const PRO: Quota = Quota::per_minute(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct User(u64);

/// Stands in for real authentication.
async fn authenticate(mut request: Request) -> Request {
    let id = match request.headers().get("authorization").map(|value| value.as_bytes()) {
        Some(b"Bearer free") => 1,
        Some(b"Bearer pro") => 2,
        Some(b"Bearer unlimited") => 3,
        _ => return request,
    };
    request.extensions_mut().insert(User(id));
    request
}

/// Stands in for the billing database.
async fn fetch_plan(User(id): User) -> std::io::Result<Quota> {
    Ok([FREE, PRO, Quota::unlimited()][id as usize - 1])
}

async fn login(password: String) -> StatusCode {
    if password == "open sesame" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();
    let metrics = PrometheusBuilder::new().install_recorder()?;

    #[cfg(feature = "redis")]
    let store = (env::var("REDIS_URL").ok())
        .map(|url| tower_weir::RedisStore::builder(url).instances(5).build())
        .transpose()?;
    let ip = ClientIp::behind(["10.0.0.0/8"])?;
    let limit = |name: &str, quota| {
        let backend: Arc<dyn Backend> = Arc::new(Memory::new(SlidingWindow::default(), quota));
        #[cfg(feature = "redis")]
        let backend = store.as_ref().map_or(backend, |store| {
            Arc::new(tower_weir::Redis::new(store, name, SlidingWindow::default(), quota))
        });
        // Signing in must not buy more guesses, so logins go by address alone.
        let who: Arc<dyn KeyExtractor> = match name {
            "login" => Arc::new(ip.clone()),
            _ => Arc::new(key::extension(|user: &User| user.0).or(ip.clone())),
        };
        RateLimitLayer::new(who, backend).name(name)
    };

    // A plan is cached for a minute. If billing is slow or down, the last known plan applies.
    let plans = PlanCache::new(|head| head.extensions.get::<User>().copied(), fetch_plan);
    let api = limit("api", FREE)
        .plan_from(&plans, |plan| Some(*plan))
        .cost(|head| if tower_weir::full_path(head) == "/export" { 10 } else { 1 })
        .count_if(|response| !response.status.is_server_error())
        .exempt(ip.within(["192.0.2.0/24"])?);
    let failed_logins = limit("login", Quota::new(5, Duration::from_mins(15))?)
        .count_if(|response| response.status == StatusCode::UNAUTHORIZED)
        .ban(Duration::from_hours(1));
    // A stricter limit on trial: it shows in the metrics and the log, and refuses nothing.
    let trial = limit("trial", Quota::per_second(2)).dry_run(true);

    let (pool, admin) = (api.clone(), api.limiter());
    let usage = move |head: Parts| async move {
        let plan = match head.extensions.get::<User>() {
            Some(&user) => plans.get(user).await.map_or(FREE, |plan| *plan),
            None => FREE,
        };
        let limiter = pool.limiter().with_quota(plan).expect("no plan has a burst");
        let left = limiter.peek(pool.key(&head)).await.allowance();
        left.map_or("unlimited\n".into(), |it| format!("{} of {}\n", it.remaining(), it.limit()))
    };
    let reset = move |Path(user): Path<u64>| async move { _ = admin.reset(user).await };

    let app = Router::new()
        .route("/search", get(|| async { "results\n" }).layer(trial))
        .route("/export", get(|| async { "rows\n" }))
        .route_layer(api)
        .route("/login", post(login).layer(failed_logins))
        .route("/rate_limit", get(usage))
        // A real service would put these two behind its own authorisation.
        .route("/admin/reset/{user}", post(reset))
        .route("/metrics", get(move || async move { metrics.render() }))
        // Added last, so it runs first.
        .layer(map_request(authenticate));

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!(
        "Try: curl -i -H 'authorization: Bearer pro' http://{}/search",
        listener.local_addr()?
    );
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
