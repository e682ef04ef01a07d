//! Every algorithm, key and interface, on inputs that the other suites do not use.

use std::{net::IpAddr, time::Duration};

use axum::http::HeaderValue;
use futures_util::FutureExt;
use tower_weir::{key::KeyExtractor, *};

use crate::{layer::added, service::*, timing::*};

const OPERATIONS: usize = 1_000_000;

pub fn run() {
    algorithms();
    keys();
    interfaces();
}

fn algorithms() {
    let zipf = |at: usize| 100_000_f64.powf(at as f64 / 1e9) as usize;
    let skewed: Vec<_> = picks(1_000_000_000, OPERATIONS).map(zipf).map(ip).collect();
    let (fresh, one): (Vec<_>, _) = ((0..OPERATIONS).map(ip).collect(), vec![ip(0); OPERATIONS]);
    let even: Vec<_> = picks(10_000, OPERATIONS).map(ip).collect();
    let stacked = Quota::per_second(500).and(Quota::per_hour(1_000)).and(Quota::per_day(10_000));
    let (all, some, none) = (OPERATIONS..=OPERATIONS, 1_000..=OPERATIONS - 1_000, 0..=2);
    let loads: [(_, &[IpAddr], _, _); 6] = [
        ("100k skewed keys at 100/min, mixed", &skewed, Quota::per_minute(100), some),
        ("10k keys at 1,000/h, admitted", &even, Quota::per_hour(1_000), all.clone()),
        ("10k keys, three limits, admitted", &even, stacked, all.clone()),
        ("1 key at 1,000,000/min, admitted", &one, Quota::per_minute(1_000_000), all.clone()),
        ("1 key at 1/min, refused", &one, Quota::per_minute(1), none),
        ("new keys at a full cap of 100k, admitted", &fresh, Quota::per_hour(10), all),
    ];
    table(&["ns a decision", "window", "log", "counter", "fixed", "token", "leaky"]);
    for (name, keys, quota, expected) in loads.into_iter().filter(|load| wanted(load.0)) {
        let work = |memory: Memory| -> Work<'_> {
            let (memory, expected) = (memory.max_keys(100_000), expected.clone());
            // The layer's form of the call, in which a leaky bucket may delay.
            let op =
                backend::Op::Acquire { cost: 1, max_delay: Duration::MAX, ban: Duration::ZERO };
            let admits = move |ip: &&IpAddr| {
                let IpAddr::V4(ip) = ip else { unreachable!() };
                let answer = memory.apply(&ip.octets(), memory.limits(), op);
                matches!(answer, backend::Answer::Now(decision) if decision.is_admitted())
            };
            Box::new(move |range| {
                assert!(expected.contains(&keys[range].iter().filter(&admits).count()))
            })
        };
        row(
            name,
            race(
                1,
                OPERATIONS,
                [
                    &|| work(Memory::new(SlidingWindow::default(), quota)),
                    &|| work(Memory::new(SlidingLog, quota)),
                    &|| work(Memory::new(SlidingCounter, quota)),
                    &|| work(Memory::new(FixedWindow, quota)),
                    &|| work(Memory::new(TokenBucket, quota)),
                    &|| work(Memory::new(LeakyBucket::with_max_delay(Duration::MAX), quota)),
                ],
            ),
        );
    }
}

fn keys() {
    fn time(name: &str, key: impl KeyExtractor + Clone, header: &'static str, value: &str) {
        let (header, value) =
            (axum::http::HeaderName::from_static(header), HeaderValue::from_str(value).unwrap());
        let from = |_| {
            let mut request = request([10, 0, 0, 1].into());
            *request.uri_mut() =
                axum::http::Uri::from_static("/search?q=a%20b&page=2&key=0123456789abcdef");
            request.headers_mut().insert(header.clone(), value.clone());
            request
        };
        let layer = || {
            let memory = Memory::new(SlidingWindow::default(), Quota::per_minute(PLENTY));
            RateLimitLayer::new(key.clone(), memory).on_missing_key(key::OnMissing::Refuse)
        };
        added(name, 1, [&|| drive(Hello, 200, from), &|| drive(around(layer()), 200, from)]);
    }
    let behind = ClientIp::behind(["10.0.0.0/8"]).unwrap();
    let chain = |entry: &str, count| vec![entry; count].join(", ");
    let xff = "x-forwarded-for";
    table(&["The layer, by key", "ns added"]);
    time("private peer", ClientIp::peer(), "accept", "*/*");
    time("1 KB header", key::header("x-key").unwrap(), "x-key", &token(1).repeat(25));
    time("query parameter", key::query("key"), "accept", "*/*");
    time(
        "cookie, 1 of 10",
        key::cookie("id"),
        "cookie",
        &("theme=0123456789; ".repeat(9) + "id=0123456789"),
    );
    time("X-Forwarded-For, IPv6", behind.clone(), xff, "2001:db8:0:1::7");
    time("X-Forwarded-For, 500 forged entries", behind.clone(), xff, &chain("203.0.113.7", 501));
    time(
        "X-Forwarded-For, 20 trusted hops",
        behind.clone(),
        xff,
        &format!("203.0.113.7, {}", chain("10.1.2.3", 20)),
    );
    time(
        "Forwarded, 1 hop",
        behind.header("forwarded").unwrap(),
        "forwarded",
        "for=203.0.113.7;proto=https",
    );
}

fn interfaces() {
    let memory = || Memory::new(SlidingWindow::default(), Quota::per_minute(PLENTY));
    let layer = || RateLimitLayer::new(ClientIp::peer(), memory());
    let from = |_| request(ip(0));
    let option = |name, layer: &dyn Fn() -> RateLimitLayer| {
        added(name, 1, [&|| drive(Hello, 200, from), &|| drive(around(layer()), 200, from)]);
    };
    table(&["Other interfaces", "ns added"]);
    option("IETF headers", &|| layer().responder(Responder::new().headers(Headers::Ietf)));
    option("no headers", &|| layer().responder(Responder::new().headers(Headers::None)));
    let policy = || {
        let rules = format!(
            "rules: [{{name: a, limits: {PLENTY}/min}}, {{name: b, limits: {PLENTY}/h, concurrency: {{max: 9}}, breaker: {{}}}}]"
        );
        PolicyLayer::builder().build(rules.parse().unwrap()).unwrap()
    };
    added(
        "policy of two limits, a cap and a breaker",
        1,
        [&|| drive(Hello, 200, from), &|| drive(around(policy()), 200, from)],
    );
    let keyed = || CircuitBreakerLayer::new(CircuitBreaker::default()).per_key(ClientIp::peer());
    added(
        "breaker per key",
        1,
        [&|| drive(Hello, 200, from), &|| drive(around(keyed()), 200, from)],
    );
    added(
        "Limiter::acquire",
        1,
        [&|| each(|_| ()), &|| {
            let limiter = Limiter::new(memory());
            each(move |_| assert!(limiter.acquire("ann", 1, None).now_or_never().unwrap().is_ok()))
        }],
    );
}
