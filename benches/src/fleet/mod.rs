//! Requests limited on Redis, through the layer and the policy, beside one plain script call a
//! request. The layer and the policy use the default sliding window unless a column says otherwise.
//! Prefetch is off, so that the rows measure the transport. It has [a suite of its own](prefetch).
//!
//! All run on tokio's default runtime, which `TOKIO_WORKER_THREADS` can resize. They take turns,
//! and each figure is the median of its rounds.

mod contenders;
pub mod interfaces;
mod load;
pub mod metering;
mod plain;
pub mod prefetch;

use std::time::{Duration, Instant};

use tower_weir::*;

use crate::{
    relay,
    server::{Cluster, Server},
    service::PLENTY,
    timing::{median, row, table, wanted},
};
use contenders::{Ask, NAMES};

const ROUNDS: usize = 3;
const WARM_UP: Duration = Duration::from_millis(300);
const MANY: usize = 10_000;

#[derive(Clone, Copy)]
enum Place {
    Loopback,
    /// Behind a relay that adds so many milliseconds to a round trip.
    Away(u64),
    Cluster,
}

impl Place {
    fn start(self) -> (Vec<Server>, String) {
        if let Self::Cluster = self {
            let cluster = Cluster::start();
            let url = cluster.url();
            return (cluster.0, url);
        }
        let server = Server::start();
        let url = match self {
            Self::Away(millis) => {
                let relay = relay::start(server.address(), Duration::from_millis(millis));
                format!("redis://{relay}")
            }
            _ => server.url(),
        };
        (vec![server], url)
    }
}

/// Each figure, for each contender. `measure` is given the round, and an empty Redis.
async fn in_turns<C, const N: usize, const FIGURES: usize>(
    servers: &[Server],
    asks: &[C; N],
    measure: impl AsyncFn(&C, u64) -> [f64; FIGURES],
) -> [[f64; N]; FIGURES] {
    let mut rounds = [const { Vec::new() }; N];
    for round in 0..ROUNDS {
        for at in (0..asks.len()).map(|turn| (turn + round) % asks.len()) {
            servers.iter().for_each(|server| server.run("FLUSHALL"));
            rounds[at].push(measure(&asks[at], round as u64).await);
        }
    }
    std::array::from_fn(|figure| {
        rounds.each_ref().map(|it| median(it.iter().map(|it| it[figure]).collect()))
    })
}

fn heading(title: &str) {
    table(&[&[title][..], &NAMES].concat());
}

/// Each figure, and its ratio to the plain script's.
fn compared(name: &str, figures: [f64; 4]) {
    let [ours @ .., plain] = figures;
    let cells = ours.map(|it| format!(" {it:.0} ({:.2}x) |", it / plain)).concat();
    println!("| {name} |{cells} {plain:.0} |");
}

async fn throughput() {
    let rows = [
        ("loopback, 256 callers, 10k keys", Place::Loopback, 256, MANY, PLENTY),
        ("loopback, 256 callers, 1 key", Place::Loopback, 256, 1, PLENTY),
        ("loopback, 1 caller, 10k keys", Place::Loopback, 1, MANY, PLENTY),
        ("loopback, a refused flood", Place::Loopback, 256, 1, 10),
        ("1 ms away, 16 callers, 1 key", Place::Away(1), 16, 1, PLENTY),
        ("10 ms away, 2,000 callers, 10k keys", Place::Away(10), 2_000, MANY, PLENTY),
        ("cluster of three, 256 callers, 10k keys", Place::Cluster, 256, MANY, PLENTY),
    ];
    let mut costs = Vec::new();
    for (name, place, callers, keys, count) in rows.into_iter().filter(|it| wanted(it.0)) {
        if costs.is_empty() {
            heading("Requests a second");
        }
        let (servers, url) = place.start();
        let cpu = || -> f64 {
            servers.iter().map(|it| it.stat("used_cpu_user") + it.stat("used_cpu_sys")).sum()
        };
        let measure = async |ask: &Ask, _| {
            load::closed(ask, callers, keys, WARM_UP).await;
            let (before, start) = (cpu(), Instant::now());
            let (sent, admitted) = load::closed(ask, callers, keys, Duration::from_secs(1)).await;
            let seconds = start.elapsed().as_secs_f64();
            let expected = if count == PLENTY { sent..=sent } else { 0.0..=f64::from(count) + 1.0 };
            assert!(expected.contains(&admitted), "{name}: {admitted} of {sent} were admitted");
            [sent / seconds, (cpu() - before) * 1e9 / sent]
        };
        let [rate, cost] = in_turns(&servers, &contenders::all(&url, count).await, measure).await;
        compared(name, rate);
        costs.push((name, cost));
    }
    if !costs.is_empty() {
        heading("Redis's CPU, ns a request");
        costs.into_iter().for_each(|(name, cost)| compared(name, cost));
    }
}

async fn latency() {
    let rows = [
        ("Poisson, 1 ms away, 2,000/s", 1, 2_000),
        ("Poisson, 1 ms away, 20,000/s", 1, 20_000),
        ("Poisson, 10 ms away, 2,000/s", 10, 2_000),
        ("Poisson, 10 ms away, 20,000/s", 10, 20_000),
    ];
    for (at, (name, millis, rate)) in rows.into_iter().filter(|it| wanted(it.0)).enumerate() {
        if at == 0 {
            heading("Latency over 10k keys, µs");
        }
        let (servers, url) = Place::Away(millis).start();
        let measure = async |ask: &Ask, round| {
            load::poisson(ask, rate, MANY, WARM_UP, u64::MAX).await;
            let times = load::poisson(ask, rate, MANY, Duration::from_millis(1_500), round).await;
            [50, 99].map(|percent| times[times.len() * percent / 100])
        };
        let [median, p99] = in_turns(&servers, &contenders::all(&url, PLENTY).await, measure).await;
        compared(&format!("{name}: median"), median);
        compared(&format!("{name}: p99"), p99);
    }
}

/// What a key takes in Redis, after one request and after 100 at once.
async fn memory() {
    let (server, quota) = (Server::start(), Quota::per_day(100));
    let url = server.url();
    let algorithms = [
        ("sliding window", contenders::layer(&url, SlidingWindow::default(), quota)),
        ("sliding log", contenders::layer(&url, SlidingLog, quota)),
        ("sliding counter", contenders::layer(&url, SlidingCounter, quota)),
        ("fixed window", contenders::layer(&url, FixedWindow, quota)),
        ("token bucket", contenders::layer(&url, TokenBucket, quota)),
    ];
    table(&["Bytes a key, by MEMORY USAGE", "1 request", "100 requests"]);
    for (name, ask) in algorithms {
        server.run("FLUSHALL");
        let mut sizes = Vec::new();
        for requests in [1, 99] {
            for _ in 0..requests {
                assert!(ask(0).await);
            }
            sizes.push(server.query(&format!("MEMORY USAGE {}", server.keys()[0])));
        }
        row(name, sizes);
    }
}

pub fn run() {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        throughput().await;
        latency().await;
        if wanted("memory") {
            memory().await;
        }
    });
}
