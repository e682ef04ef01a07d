//! An LLM API: four limits as one decision, a metered stream that stops when the quota is spent, a
//! usage report, and an admin's view of who is being refused.
//!
//!     cargo run --example llm
//!     REDIS_URL=redis://127.0.0.1:6379 cargo run --example llm --features redis

use std::{
    collections::BTreeMap,
    env,
    error::Error,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Extension, Json, Router,
    extract::{Path, Query, Request, State},
    http::StatusCode,
    middleware::map_request,
    response::sse::{self, Sse},
    routing::{get, post},
};
use futures_util::{Stream, StreamExt, future::ready, stream};
use serde_json::{Value, json};
use tokio::{net::TcpListener, signal, time::sleep};
use tower_weir::{
    Backend, Calendar, Charge, ConfigError, Event, Limiter, Memory, Quota, RateLimitLayer, Reason,
    Responder, SlidingWindow,
    key::{self, Key},
};

/// The tokens that a request holds until its real cost is known.
const ESTIMATE: u32 = 100;
const MAX_LISTED: usize = 1_000;

#[derive(Clone, Copy)]
struct Caller {
    /// The API key's name. Counting by this keeps the secret out of the admin's list.
    key: &'static str,
    org: &'static str,
}

/// Picks whom a limit counts.
type Whose = fn(&Caller) -> &'static str;
type Store = Arc<dyn Backend>;
type Limiters = BTreeMap<&'static str, (Whose, Limiter<Store>)>;
/// Refusals on this instance, by the limit's name and the key in hexadecimal.
type Refused = Arc<Mutex<BTreeMap<(String, String), Value>>>;

#[derive(Clone)]
struct Shared {
    limiters: Arc<Limiters>,
    refused: Refused,
}

/// The whole API. `store` makes the backend for a limit's name and quota.
pub fn app(store: impl Fn(&str, Quota) -> Store) -> Result<Router, ConfigError> {
    let (mut limiters, refused) = (Limiters::new(), Refused::default());
    let mut limit = |name, whose: Whose, quota| {
        let refused = refused.clone();
        let layer = RateLimitLayer::new(key::extension(whose), store(name, quota))
            .name(name)
            .responder(Responder::new().header_suffix(name)?)
            .on_decision(move |event| note_refusal(&refused, event));
        limiters.insert(name, (whose, layer.limiter()));
        Ok::<_, ConfigError>(layer)
    };
    let monthly = Quota::calendar(5_000_000_000, Calendar::month());
    let limits = limit("requests", |it| it.key, Quota::per_minute(60))?
        .and(limit("tokens", |it| it.key, Quota::per_minute(10_000))?.estimate(|_| ESTIMATE))
        .and(limit("org-tokens", |it| it.org, Quota::per_minute(15_000))?.estimate(|_| ESTIMATE))
        .and(limit("month", |it| it.org, monthly)?.estimate(|_| ESTIMATE));

    let api = Router::new()
        .route("/v1/complete", post(complete).route_layer(limits))
        .route("/v1/usage", get(usage))
        .route_layer(map_request(authenticate));
    let admin = Router::new()
        .route("/admin/refused", get(list_refused))
        .route("/admin/block/{limit}/{key}", post(block))
        .route("/admin/reset/{limit}/{key}", post(reset))
        .route_layer(map_request(admins_only));
    Ok(api.merge(admin).with_state(Shared { limiters: Arc::new(limiters), refused }))
}

fn bearer(request: &Request) -> Option<&str> {
    request.headers().get("authorization")?.to_str().ok()?.strip_prefix("Bearer ")
}

/// Stands in for real authentication.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let caller = match bearer(&request) {
        Some("sk-ann") => Caller { key: "ann", org: "acme" },
        Some("sk-bob") => Caller { key: "bob", org: "acme" },
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(caller);
    Ok(request)
}

/// Stands in for real authorisation.
async fn admins_only(request: Request) -> Result<Request, StatusCode> {
    if bearer(&request) == Some("sk-admin") { Ok(request) } else { Err(StatusCode::UNAUTHORIZED) }
}

/// Stands in for a model: it says the prompt back, at a token for each byte.
fn generate(prompt: &str) -> impl Stream<Item = (String, u32)> + use<> {
    let words: Vec<_> = prompt.split_whitespace().map(String::from).collect();
    stream::iter(words).then(|word| async {
        sleep(Duration::from_millis(1)).await;
        let tokens = word.len() as u32;
        (word, tokens)
    })
}

/// The stream owns the charge. When it ends, or the client hangs up, the three limits that took an
/// estimate are settled at what was added. It ends early once one of them has no quota left.
async fn complete(
    Extension(charge): Extension<Charge>,
    prompt: String,
) -> Sse<impl Stream<Item = Result<sse::Event, !>>> {
    // Without this, an empty answer would cost the estimate.
    charge.add(0);
    Sse::new(generate(&prompt).scan(charge, |charge, (text, tokens)| {
        if charge.is_exhausted() {
            return ready(None);
        }
        charge.add(tokens);
        ready(Some(Ok(sse::Event::default().data(text))))
    }))
}

async fn usage(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, StatusCode> {
    let mut report = json!({});
    for (name, (whose, limiter)) in shared.limiters.iter() {
        // Each of these quotas has one limit.
        let it = limiter.usage(whose(&caller)).await.or(Err(StatusCode::SERVICE_UNAVAILABLE))?[0];
        report[name] = json!({
            "used": it.used,
            "limit": it.limit,
            "overage": it.overage(),
            // Last month's total, to invoice by. It is null for the limits per minute.
            "previous": it.previous,
            "reset_seconds": it.reset.as_secs_f64().ceil() as u64,
        });
    }
    Ok(Json(report))
}

fn note_refusal(refused: &Refused, event: &Event<'_>) {
    let (Some(key), Some(Reason::RateLimited | Reason::Banned)) =
        (event.key, event.decision.reason())
    else {
        return;
    };
    let mut refused = refused.lock().unwrap();
    // Starting again bounds the list, and whoever is still being refused is soon back on it.
    if refused.len() >= MAX_LISTED {
        refused.clear();
    }
    let entry = refused.entry((event.name.into(), key.to_hex())).or_insert_with(
        || json!({ "limit": event.name, "key": key.to_hex(), "who": key.reveal(), "refusals": 0 }),
    );
    entry["refusals"] = json!(entry["refusals"].as_u64().unwrap_or(0) + 1);
}

async fn list_refused(State(shared): State<Shared>) -> Json<Vec<Value>> {
    Json(shared.refused.lock().unwrap().values().cloned().collect())
}

impl Shared {
    /// Takes a `limit` and a `key` as the admin's list gives them.
    fn find(&self, (limit, key): &(String, String)) -> Result<(&Limiter<Store>, Key), StatusCode> {
        let (_, limiter) = self.limiters.get(limit.as_str()).ok_or(StatusCode::NOT_FOUND)?;
        Ok((limiter, Key::from_hex(key).ok_or(StatusCode::BAD_REQUEST)?))
    }
}

/// Refuses a key on every instance, for `?seconds=` or an hour.
async fn block(
    State(shared): State<Shared>,
    Path(target): Path<(String, String)>,
    Query(query): Query<BTreeMap<String, u64>>,
) -> Result<(), StatusCode> {
    let (limiter, key) = shared.find(&target)?;
    let duration = Duration::from_secs(query.get("seconds").copied().unwrap_or(3_600));
    stored(limiter.block(key, duration).await)
}

/// Forgets a key's usage under one limit, and lifts its block.
async fn reset(
    State(shared): State<Shared>,
    Path(target): Path<(String, String)>,
) -> Result<(), StatusCode> {
    let (limiter, key) = shared.find(&target)?;
    stored(limiter.reset(key).await)?;
    shared.refused.lock().unwrap().remove(&target);
    Ok(())
}

/// Tells the admin when Redis did not confirm a change, so other instances may not have it.
fn stored(decision: tower_weir::Decision) -> Result<(), StatusCode> {
    let is_down = decision.is_fallback() || decision.reason() == Some(Reason::StoreUnavailable);
    if is_down { Err(StatusCode::SERVICE_UNAVAILABLE) } else { Ok(()) }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt::init();

    #[cfg(feature = "redis")]
    let redis = env::var("REDIS_URL").ok().map(tower_weir::RedisStore::new).transpose()?;
    let app = app(|_name, quota| {
        #[cfg(feature = "redis")]
        if let Some(redis) = &redis {
            return Arc::new(tower_weir::Redis::new(redis, _name, SlidingWindow::default(), quota));
        }
        Arc::new(Memory::new(SlidingWindow::default(), quota))
    })?;

    #[cfg(unix)]
    let mut terminate = signal::unix::signal(signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = signal::windows::ctrl_shutdown()?;
    let shutdown = async move {
        tokio::select! {
            _ = signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    };

    let port = env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!(
        "Try: curl -i -H 'authorization: Bearer sk-ann' -d 'hello there' http://{}/v1/complete",
        listener.local_addr()?
    );
    axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;

    // Streams do not wait for their settlements, so the last ones may not have reached Redis yet.
    #[cfg(feature = "redis")]
    if let Some(redis) = redis {
        redis.flush().await?;
    }
    Ok(())
}
