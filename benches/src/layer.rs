//! The time that a rate-limit layer adds to a request, in the set-ups that people deploy.
//!
//! Where tower_governor lacks a feature it does less work: it has no exemption to test, no rules
//! to match, and one limit where tower-weir has two.

use std::time::{Duration, Instant};

use axum::{
    Router,
    body::{Body, HttpBody},
    extract::Request,
    http::Response,
    routing::get,
};
use tower::{Layer, Service};
use tower_weir::{
    ClientIp, Headers, KeyExtractor, Memory, PolicyLayer, Quota, RateLimitLayer, Responder,
    SlidingWindow, key,
};

use crate::{
    governed::{self, ApiKey, ApiKeyOrPeer, BehindProxy},
    service::*,
    timing::*,
    traffic::{API_KEY, CLIENTS, Identity, PROXIES, Traffic},
};

const REQUESTS: usize = 120_000;
/// The busiest client sends a tenth of the requests, and all must be admitted.
const PER_MINUTE: u32 = 30_000;
const PER_DAY: u32 = 1_000_000;
const STEADY_COUNT: u32 = 500_000;
const STEADY_PERIOD: Duration = Duration::from_secs(1);

/// Each contender's time, less that of the first.
pub fn added<const N: usize>(name: &str, threads: usize, contenders: [Contender<'_, '_>; N]) {
    if wanted(name) {
        let times = race(threads, 500_000, contenders);
        row(name, times[1..].iter().map(|time| time - times[0]));
    }
}

pub fn run() {
    #[cfg(feature = "metrics")]
    let _recorder =
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    deployed(PER_MINUTE, REQUESTS);
    // Shorter numbers make cheaper headers.
    deployed(5_000, 40_000);
    steady_state();
    variations();
    policy_size();
    refused();
}

fn window<K: KeyExtractor>(key: K, quota: Quota<false>) -> RateLimitLayer<K> {
    RateLimitLayer::new(key, Memory::new(SlidingWindow::default(), quota))
}

fn behind_proxy(count: u32) -> RateLimitLayer {
    window(ClientIp::behind([PROXIES]).unwrap(), Quota::per_minute(count))
        .exempt(|head| head.uri.path() == "/healthz")
}

fn by_api_key(count: u32) -> RateLimitLayer<impl KeyExtractor> {
    window(key::header(API_KEY.as_str()).unwrap(), Quota::per_minute(count))
}

fn two_limits(count: u32) -> RateLimitLayer<impl KeyExtractor> {
    let key = key::header(API_KEY.as_str()).unwrap().or(ClientIp::peer());
    window(key, Quota::per_minute(count).and(Quota::per_day(PER_DAY)))
}

/// A policy of so many rules, of which one matches.
fn policy(rules: usize, count: u32) -> PolicyLayer {
    let mut yaml = format!(
        "client_ip: {{trusted_proxies: [{PROXIES}]}}\nexempt: {{paths: [/healthz]}}\nrules:\n\
         - {{name: login, paths: [/login], methods: [POST], limits: 5/15min, ban: 1h}}\n\
         - {{name: orders, paths: ['/api/orders/{{id}}'], limits: {count}/min}}\n"
    );
    for n in 2..rules {
        yaml += &format!("- {{name: r{n}, paths: ['/api/r{n}/{{id}}'], limits: {count}/min}}\n");
    }
    PolicyLayer::builder().build(yaml.parse().unwrap()).unwrap()
}

/// Meets every client once, untimed, and then expects each request to be admitted.
fn admitting<'a, S, B>(mut service: S, traffic: &'a Traffic) -> Work<'a>
where
    S: Service<Request, Response = Response<B>> + Clone + Sync + 'a,
    B: HttpBody,
{
    for client in 0..CLIENTS {
        assert_eq!(call(&mut service, traffic.request_from(client)), 200);
    }
    drive(service, 200, |at| traffic.request(at))
}

/// Prints the time that the second and third contenders add to the first. Returns their ratio,
/// which is above 1 if the second is faster.
fn compare(
    name: &str,
    threads: usize,
    traffic: &Traffic,
    contenders: [Contender<'_, '_>; 3],
) -> Option<f64> {
    if !wanted(name) {
        return None;
    }
    let [bare, ours, theirs] = race(threads, traffic.requests(), contenders);
    let (ours, theirs) = (ours - bare, theirs - bare);
    println!("| {name} | {ours:.0} | {theirs:.0} | {:.2} |", theirs / ours);
    Some(theirs / ours)
}

fn deployed(count: u32, requests: usize) {
    let title = format!("ns added, 16,000 skewed clients at {count}/min");
    table(&[&title, "tower-weir", "tower_governor", "ratio"]);
    let [proxied, keyed, mixed] = [Identity::Forwarded, Identity::ApiKey, Identity::ApiKeyOrPeer]
        .map(|identity| Traffic::new(identity, requests));
    let their_proxy =
        || admitting(around(governed::per_minute(BehindProxy::default(), count)), &proxied);
    let ratios = [
        compare(
            "behind a proxy, one exemption",
            1,
            &proxied,
            [
                &|| admitting(Hello, &proxied),
                &|| admitting(around(behind_proxy(count)), &proxied),
                &their_proxy,
            ],
        ),
        compare(
            "40-byte API key",
            1,
            &keyed,
            [
                &|| admitting(Hello, &keyed),
                &|| admitting(around(by_api_key(count)), &keyed),
                &|| admitting(around(governed::per_minute(ApiKey, count)), &keyed),
            ],
        ),
        compare(
            "API key or address, two limits against one",
            1,
            &mixed,
            [
                &|| admitting(Hello, &mixed),
                &|| admitting(around(two_limits(count)), &mixed),
                &|| admitting(around(governed::per_minute(ApiKeyOrPeer, count)), &mixed),
            ],
        ),
        compare(
            "policy behind a proxy",
            1,
            &proxied,
            [
                &|| admitting(Hello, &proxied),
                &|| admitting(around(policy(10, count)), &proxied),
                &their_proxy,
            ],
        ),
    ];
    if let [Some(a), Some(b), Some(c), Some(d)] = ratios {
        println!("| geometric mean | | | {:.2} |", (a * b * c * d).powf(0.25));
    }
}

fn variations() {
    table(&["ns added, variations", "tower-weir", "tower_governor", "ratio"]);
    let proxied = Traffic::new(Identity::Forwarded, REQUESTS);
    let ours = || behind_proxy(PER_MINUTE);
    let theirs = || governed::per_minute(BehindProxy::default(), PER_MINUTE);
    let router = || Router::new().route("/api/orders/{id}", get(|| async { "Hello!" }));
    compare(
        "behind a proxy, on an axum Router",
        1,
        &proxied,
        [
            &|| admitting(router().with_state(()), &proxied),
            &|| admitting(router().layer(ours()).with_state(()), &proxied),
            &|| admitting(router().layer(theirs()).with_state(()), &proxied),
        ],
    );
    compare(
        "behind a proxy, 2 threads",
        2,
        &proxied,
        [&|| admitting(Hello, &proxied), &|| admitting(around(ours()), &proxied), &|| {
            admitting(around(theirs()), &proxied)
        }],
    );
    let minute = Duration::from_mins(1);
    let their_headerless = || governed::without_headers(BehindProxy::default(), PER_MINUTE, minute);
    compare(
        "behind a proxy, no headers",
        1,
        &proxied,
        [
            &|| admitting(Hello, &proxied),
            &|| {
                admitting(
                    around(ours().responder(Responder::default().headers(Headers::None))),
                    &proxied,
                )
            },
            &|| admitting(around(their_headerless()), &proxied),
        ],
    );
    let mixed = Traffic::new(Identity::ApiKeyOrPeer, REQUESTS);
    let stacked = || {
        // Its headers would replace the other layer's.
        let day = Duration::from_hours(24);
        let daily = around(governed::without_headers(ApiKeyOrPeer, PER_DAY, day));
        admitting(governed::per_minute(ApiKeyOrPeer, PER_MINUTE).layer(daily), &mixed)
    };
    compare(
        "API key or address, two limits against two layers",
        1,
        &mixed,
        [
            &|| admitting(Hello, &mixed),
            &|| admitting(around(two_limits(PER_MINUTE)), &mixed),
            &stacked,
        ],
    );
}

/// Sends traffic for longer than `STEADY_PERIOD`, so that keys hold many slots and slots expire.
fn warm_up(work: Work<'_>) -> Work<'_> {
    let start = Instant::now();
    while start.elapsed() < STEADY_PERIOD {
        work(0..REQUESTS);
    }
    work
}

fn steady_state() {
    table(&["ns added, steady state", "tower-weir", "tower_governor", "ratio"]);
    let [proxied, keyed] =
        [Identity::Forwarded, Identity::ApiKey].map(|identity| Traffic::new(identity, REQUESTS));
    let quota = Quota::per(STEADY_COUNT, STEADY_PERIOD);
    let ours = || {
        window(ClientIp::behind([PROXIES]).unwrap(), quota)
            .exempt(|head| head.uri.path() == "/healthz")
    };
    let theirs = || governed::with_headers(BehindProxy::default(), STEADY_COUNT, STEADY_PERIOD);
    compare(
        "steady: behind a proxy, one exemption",
        1,
        &proxied,
        [&|| admitting(Hello, &proxied), &|| warm_up(admitting(around(ours()), &proxied)), &|| {
            warm_up(admitting(around(theirs()), &proxied))
        }],
    );
    let ours = || window(key::header(API_KEY.as_str()).unwrap(), quota);
    let theirs = || governed::with_headers(ApiKey, STEADY_COUNT, STEADY_PERIOD);
    compare(
        "steady: 40-byte API key",
        1,
        &keyed,
        [&|| admitting(Hello, &keyed), &|| warm_up(admitting(around(ours()), &keyed)), &|| {
            warm_up(admitting(around(theirs()), &keyed))
        }],
    );
}

fn policy_size() {
    table(&["ns added by a policy", "1 rule of 10", "1 rule of 1,000"]);
    if wanted("policy size") {
        let traffic = Traffic::new(Identity::Forwarded, REQUESTS);
        let of = |rules| admitting(around(policy(rules, PER_MINUTE)), &traffic);
        let [bare, few, many] =
            race(1, REQUESTS, [&|| admitting(Hello, &traffic), &|| of(10), &|| of(1_000)]);
        row("policy size", [few - bare, many - bare]);
    }
}

fn refused() {
    fn spent<S, B>(mut service: S, request: fn(usize) -> Request) -> Work<'static>
    where
        S: Service<Request, Response = Response<B>> + Clone + Sync + 'static,
        B: HttpBody,
    {
        assert_eq!(call(&mut service, request(0)), 200);
        drive(service, 429, request)
    }
    let rate_net = || {
        let limiter =
            rate_net::RateLimiter::builder().algorithm(rate_net::Algorithm::SlidingWindowLog);
        let limiter = limiter.quota(1, Duration::from_mins(1)).build();
        rate_net::tower::RateLimitLayer::new(limiter, rate_net::tower::PeerIp::default())
    };
    // rate-net finds the peer in an extension of its own.
    let with_ip = |_| Request::builder().extension(ip(0)).body(Body::default()).unwrap();
    let ours = || RateLimitLayer::per_ip(Quota::per_minute(1));
    table(&["ns for a whole refusal", "tower-weir", "rate-net, empty body", "tower_governor"]);
    let name = "1 refused client, 1 thread";
    if wanted(name) {
        let times = race(
            1,
            50_000,
            [
                &|| spent(around(ours()), |_| request(ip(0))),
                &|| spent(around(rate_net()), with_ip),
                &|| spent(around(governed(1)), |_| request(ip(0))),
            ],
        );
        row(name, times);
    }
}
