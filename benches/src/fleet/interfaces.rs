//! Every feature through every interface, one request at a time: in memory and with Redis 1 ms
//! away, admitted and refused, for one client and for many.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, routing::get};
use futures_util::{StreamExt, future::BoxFuture, stream};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, ServiceExt};
use tower_weir::*;

use super::contenders::Ask;
use crate::{relay, server::Server, service::request, timing::*};

const MANY_IN_MEMORY: usize = 100_000;
const MANY_ON_REDIS: usize = 5_000;
const INTERFACES: [&str; 4] = ["Router", "tonic", "policy", "direct"];
const FEATURES: [&str; 9] = [
    "no layer",
    "one limit",
    "four limits",
    "estimate",
    "count_if and ban",
    "calendar",
    "cap",
    "breaker",
    "shedding",
];
const HOUR: Duration = Duration::from_hours(1);

/// Where to count, and whether each client has room for one request or for all.
struct Setting {
    url: Option<String>,
    refuses: bool,
}

macro_rules! on_router {
    ($layer:expr) => {{
        let router = Router::new().route("/", get(async || "Hello!")).layer($layer).with_state(());
        Arc::new(move |client| {
            let response = router.clone().oneshot(request(ip(client)));
            Box::pin(async { response.await.unwrap().status() == 200 }) as BoxFuture<_>
        }) as Ask
    }};
}

macro_rules! on_tonic {
    ($layer:expr) => {{
        let health = HealthClient::new($layer.layer(tonic_health::server::health_reporter().1));
        Arc::new(move |client| {
            let (mut health, mut call) =
                (health.clone(), tonic::Request::new(HealthCheckRequest::default()));
            call.extensions_mut().insert(key::Peer::Ip(ip(client)));
            Box::pin(async move { health.check(call).await.is_ok() }) as BoxFuture<_>
        }) as Ask
    }};
}

macro_rules! as_layer {
    ($interface:expr, $layer:expr) => {
        if $interface == "tonic" { on_tonic!($layer) } else { on_router!($layer) }
    };
}

fn direct<T: Clone + Send + Sync + 'static, F: Future<Output = bool> + Send + 'static>(
    limiter: T,
    ask: impl Fn(T, usize) -> F + Send + Sync + 'static,
) -> Ask {
    Arc::new(move |client| Box::pin(ask(limiter.clone(), client)))
}

impl Setting {
    fn count(&self) -> u32 {
        if self.refuses { 1 } else { 10_000_000 }
    }

    fn store(&self) -> Option<RedisStore> {
        self.url.as_ref().map(|url| super::contenders::store(url, false))
    }

    fn limit(
        &self,
        store: &Option<RedisStore>,
        name: &str,
        quota: Quota,
    ) -> RateLimitLayer<ClientIp, Arc<dyn Backend>> {
        let backend: Arc<dyn Backend> = match store {
            Some(store) => Arc::new(Redis::new(store, name, SlidingWindow::default(), quota)),
            None => Arc::new(Memory::new(SlidingWindow::default(), quota)),
        };
        RateLimitLayer::new(ClientIp::peer(), backend)
    }

    fn in_code(&self, feature: &str, interface: &str) -> Option<Ask> {
        let (store, hourly) = (self.store(), Quota::per_hour(self.count()));
        let limit = |name| self.limit(&store, name, hourly);
        let monthly =
            || self.limit(&store, "a", Quota::calendar(self.count().into(), Calendar::month()));
        let cap = InFlightLimitLayer::per_key(ClientIp::peer(), if self.refuses { 0 } else { 4 });
        let cap = store.iter().fold(cap, |cap, store| cap.redis(store, "a").unwrap());
        let breaker = CircuitBreaker::default();
        if self.refuses {
            breaker.force_open();
        }
        let acquire = async |it: Limiter<_>, client| it.try_acquire(ip(client), 1).await.is_ok();
        let job = || async { Ok::<_, ()>(()) };
        Some(match (feature, interface) {
            ("one limit", "direct") => direct(limit("a").limiter(), acquire),
            ("calendar", "direct") => direct(monthly().limiter(), acquire),
            ("estimate", "direct") => direct(limit("a").limiter(), async |it, client| {
                let Ok(receipt) = it.try_acquire(ip(client), 1).await else { return false };
                (it.settle(receipt, 2).await, true).1
            }),
            ("cap", "direct") => {
                direct(cap.limiter(), async |it, client| it.try_acquire(ip(client)).await.is_ok())
            }
            ("breaker", "direct") => {
                direct((breaker, job), async |it, _| it.0.call(it.1()).await.is_ok())
            }
            ("shedding", "direct") => direct((Shedder::new(), job), async |it, client| {
                it.0.call(ip(client), Priority::Normal, it.1()).await.is_ok()
            }),
            (_, "direct") => return None,
            ("no layer", _) => as_layer!(interface, tower::layer::util::Identity::new()),
            ("one limit", _) => as_layer!(interface, limit("a")),
            ("four limits", _) => {
                as_layer!(interface, limit("a").and(limit("b")).and(limit("c")).and(limit("d")))
            }
            ("estimate", _) => as_layer!(interface, limit("a").estimate(|_| 1)),
            ("count_if and ban", _) => {
                let counts = self.refuses;
                as_layer!(interface, limit("a").count_if(move |_| counts).ban(HOUR))
            }
            ("calendar", _) => as_layer!(interface, monthly()),
            ("cap", _) => as_layer!(interface, cap),
            ("breaker", _) => as_layer!(interface, CircuitBreakerLayer::new(breaker)),
            _ => as_layer!(interface, ShedLayer::new()),
        })
    }

    fn in_a_policy(&self, feature: &str) -> Option<Ask> {
        let (count, status) = (self.count(), if self.refuses { 200 } else { 401 });
        let rule = |name, fields: &str| format!("- {{name: {name}, paths: [/], {fields}}}\n");
        let hourly = format!("limits: {count}/h");
        let rules = match feature {
            "one limit" => rule("a", &hourly),
            "four limits" => ["a", "b", "c", "d"].map(|name| rule(name, &hourly)).concat(),
            "estimate" => rule("a", &format!("{hourly}, estimate: 1")),
            "count_if and ban" => {
                rule("a", &format!("{hourly}, count_statuses: {status}, ban: 1h"))
            }
            "calendar" => rule("a", &format!("limits: {count}/calendar month")),
            "cap" => {
                rule("a", &format!("concurrency: {{max: {}}}", if self.refuses { 0 } else { 4 }))
            }
            "breaker" => rule("a", "breaker: {}"),
            "shedding" => rule("a", "priority: high") + "shedding: {}",
            _ => return None,
        };
        let store = self
            .url
            .iter()
            .map(|url| format!("store: {{redis: '{url}', timeout: 5s, prefetch: false}}\n"));
        let policy = format!("{}rules:\n{rules}", String::from_iter(store));
        let layer = PolicyLayer::builder().build(policy.parse().unwrap()).unwrap();
        layer.breaker("a").filter(|_| self.refuses).inspect(|breaker| breaker.force_open());
        Some(on_router!(layer))
    }

    /// Microseconds a request, once every client is known. `None` if there is no such case.
    async fn time(&self, feature: &str, interface: &str, clients: usize) -> Option<f64> {
        let is_local = ["no layer", "breaker", "shedding"].contains(&feature);
        // A request is shed only after it has waited.
        if self.url.is_some() && is_local || self.refuses && is_local && feature != "breaker" {
            return None;
        }
        let ask = if interface == "policy" {
            self.in_a_policy(feature)
        } else {
            self.in_code(feature, interface)
        }?;
        stream::iter(0..clients)
            .for_each_concurrent(200, async |client| _ = ask(client).await)
            .await;
        let (mut random, mut means) = (fastrand::Rng::with_seed(1), Vec::new());
        let batch = if self.url.is_some() { 10 } else { 4_000 };
        for _ in 0..7 {
            let start = Instant::now();
            for _ in 0..batch {
                assert_eq!(
                    ask(random.usize(..clients)).await,
                    !self.refuses,
                    "{feature}, {interface}"
                );
            }
            means.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(batch));
        }
        Some(median(means))
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() {
    let redis = Server::start();
    let away = format!("redis://{}", relay::start(redis.address(), Duration::from_millis(1)));
    table(&[
        "µs a request: one client / many",
        "memory, admitted",
        "refused",
        "Redis, admitted",
        "refused",
    ]);
    for (feature, interface) in
        FEATURES.iter().flat_map(|it| INTERFACES.map(|interface| (it, interface)))
    {
        let (name, mut cells) = (format!("{feature}, {interface}"), Vec::new());
        for (url, many) in [(None, MANY_IN_MEMORY), (Some(&away), MANY_ON_REDIS)] {
            for refuses in [false, true].into_iter().filter(|_| wanted(&name)) {
                let (setting, mut times) = (Setting { url: url.cloned(), refuses }, Vec::new());
                for clients in [1, many] {
                    redis.run("FLUSHALL");
                    times.extend(setting.time(feature, interface, clients).await);
                }
                let shown = |time: f64| format!("{time:.*}", if time < 100.0 { 2 } else { 0 });
                cells.push(Vec::from_iter(times.into_iter().map(shown)).join(" / "));
            }
        }
        if cells.iter().any(|cell| !cell.is_empty()) {
            println!("| {name} | {} |", cells.join(" | "));
        }
    }
}
