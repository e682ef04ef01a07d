mod access;
mod billing;
mod busy;
mod capabilities;
mod combined;
mod credentials;
mod decisions;
#[cfg(feature = "metrics")]
mod eviction;
#[cfg(all(feature = "redis-cluster", feature = "redis-sentinel"))]
mod failover;
mod failure_modes;
mod fallback;
mod faults;
mod forwarder;
mod in_flight;
mod leases;
mod links;
#[cfg(all(feature = "redis-cluster", feature = "redis-sentinel"))]
mod nodes;
mod ordering;
mod outages;
mod owed;
mod prefetch;
mod proxies;
#[cfg(feature = "redis-cluster")]
mod redirects;
mod refunds;
#[cfg(feature = "policy")]
mod reloads;
#[cfg(feature = "policy")]
mod rules;
mod runtimes;
mod several;
#[cfg(feature = "redis-tls")]
mod tls;
#[cfg(all(feature = "redis-cluster", feature = "redis-sentinel"))]
mod topologies;

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep},
};
use tower_weir::{
    ClientIp, FixedWindow, LeakyBucket, Limiter, Quota, RateLimitLayer, Redis, RedisStore,
    SlidingCounter, SlidingLog, SlidingWindow, TokenBucket,
    backend::redis::{Builder, Health, OnFailure},
    key::KeyPart,
};

use crate::support::{relay::Relay, server::Server, *};

/// Long enough that a busy machine does not pass for an outage, and short enough to wait out.
const TIMEOUT: Duration = Duration::from_secs(2);
const LOGINS: Quota = Quota::per(5, Duration::from_mins(15));

/// So long that nothing expires or refills in a test.
fn total(count: u32) -> Quota {
    Quota::new(count, 1_000 * 86_400 * SECOND).unwrap()
}

/// It never stands in for Redis, so that every admission came from there.
fn strict(url: &str) -> Builder {
    RedisStore::builder(url).timeout(20 * SECOND).on_failure(OnFailure::Refuse)
}

/// It limits locally once Redis has been silent for [`TIMEOUT`].
fn lenient(url: &str) -> Builder {
    RedisStore::builder(url).timeout(TIMEOUT)
}

/// Counts the 401s of the client "ann", in the same keys as [`log`].
fn logins(store: &RedisStore) -> RateLimitLayer<impl tower_weir::KeyExtractor + use<>, Redis> {
    let ann = tower_weir::key::from_fn(|_| Some("ann"));
    RateLimitLayer::new(ann, Redis::new(store, "api", SlidingLog, LOGINS))
        .count_if(|response| response.status == 401)
}

fn log(store: &RedisStore, quota: Quota) -> Limiter<Redis> {
    Limiter::new(Redis::new(store, "api", SlidingLog, quota))
}

fn each_algorithm(store: &RedisStore, quota: Quota) -> [Limiter<Redis>; 6] {
    let backends = [
        Redis::new(store, "api", SlidingWindow::default(), quota),
        Redis::new(store, "api", SlidingLog, quota),
        Redis::new(store, "api", SlidingCounter, quota),
        Redis::new(store, "api", FixedWindow, quota),
        Redis::new(store, "api", TokenBucket, quota),
        Redis::new(store, "api", LeakyBucket::default(), quota),
    ];
    backends.map(Limiter::new)
}

/// How many of these pass, all sent at once.
async fn passes(limiter: &Limiter<Redis>, key: impl KeyPart, tries: usize) -> usize {
    join_all((0..tries).map(|_| limiter.try_acquire(&key, 1))).await.iter().flatten().count()
}

async fn remaining(limiter: &Limiter<Redis>, key: &str) -> u32 {
    limiter.peek(key).await.allowance().unwrap().remaining()
}

async fn until_up(store: &RedisStore) {
    let limiter = log(store, total(1));
    wait_until_async("Redis is up", async || {
        let _ = limiter.peek("").await;
        store.health() == Health::Up
    })
    .await;
}

async fn until_down(store: &RedisStore) -> String {
    let limiter = log(store, total(1_000_000));
    for key in 0..1_000 {
        let _ = limiter.try_acquire(key, 1).await;
        if let Health::Down { cause } = store.health() {
            return cause;
        }
        sleep(10 * MS).await;
    }
    panic!("the store never noticed the failure");
}

/// Runs the test `name` again in a process of its own, with `WEIR_URL` set.
fn again(name: &str, url: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", name, "--nocapture"]).env("WEIR_URL", url);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// For a test that reads the logs or metrics of the whole process. It is true in a process that
/// runs only the test `name`. Elsewhere it starts one, and is false once the test has passed there.
fn is_alone(name: &str) -> bool {
    if env::var("WEIR_URL").is_ok() {
        return true;
    }
    let output = again(name, "").output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(out.contains("ok. 1 passed"), "{out}{errors}");
    false
}

/// Five processes each try 400 times on one key, under each algorithm that does not delay.
async fn race<T>(name: &str, start: impl FnOnce() -> (T, String)) {
    if let Ok(url) = env::var("WEIR_URL") {
        let store = strict(&url).build().unwrap();
        until_up(&store).await;
        wait_for_start();
        let mut admitted = [0; 5];
        for _ in 0..40 {
            for (admitted, limiter) in admitted.iter_mut().zip(each_algorithm(&store, total(1_000)))
            {
                *admitted += passes(&limiter, "one", 10).await;
            }
        }
        return println!("admitted {admitted:?}");
    }
    let (_servers, url) = start();
    let counts = five_processes::<5>(name, &url);
    assert_eq!([0, 1, 2, 3, 4].map(|at| counts.iter().map(|it| it[at]).sum::<u32>()), [1_000; 5]);
}

/// Holds one of [`five_processes`] back until all are ready.
fn wait_for_start() {
    println!("\nready");
    std::io::stdin().lines().next();
}

/// Runs the test `name` in five processes at once. Returns the counts that each prints after
/// "admitted ".
fn five_processes<const N: usize>(name: &str, url: &str) -> [[u32; N]; 5] {
    let mut racers = [(); 5].map(|()| again(name, url).spawn().unwrap());
    let mut outputs = racers.each_mut().map(|it| BufReader::new(it.stdout.take().unwrap()).lines());
    let mut after = |prefix: &str| {
        let find =
            |line: std::io::Result<String>| Some(line.ok()?.strip_prefix(prefix)?.to_owned());
        outputs.each_mut().map(|lines| lines.find_map(find).unwrap())
    };
    after("ready");
    racers.iter_mut().for_each(|racer| writeln!(racer.stdin.as_mut().unwrap()).unwrap());
    let counts = after("admitted ").map(|it| serde_json::from_str::<Vec<u32>>(&it).unwrap());
    assert!(racers.iter_mut().all(|racer| racer.wait().unwrap().success()));
    counts.map(|it| it.try_into().unwrap())
}

/// Three instances with default settings, each pressed by two clients that share one key.
struct Load {
    stores: [RedisStore; 3],
    clients: Vec<JoinHandle<(u32, Duration)>>,
    stop: Arc<AtomicBool>,
}

impl Load {
    const LIMIT: u32 = 300;

    async fn start(url: &str) -> Self {
        let stores = [(); 3].map(|()| RedisStore::builder(url).instances(3).build().unwrap());
        let (stop, mut clients) = (Arc::new(AtomicBool::new(false)), Vec::new());
        for store in &stores {
            until_up(store).await;
            let backend = Redis::new(store, "load", SlidingWindow::default(), total(Self::LIMIT));
            // Each client also has keys that never fill, so that Redis is always being asked.
            let fresh = Redis::new(store, "fresh", TokenBucket, Quota::per_second(1_000_000));
            let app = open().layer(RateLimitLayer::new(ClientIp::peer(), backend));
            let app = app.layer(RateLimitLayer::new(ClientIp::peer(), fresh));
            for (app, stop) in [(); 2].map(|()| (app.clone(), stop.clone())) {
                clients.push(tokio::spawn(async move {
                    let (mut admitted, mut slowest) = (0, Duration::ZERO);
                    while !stop.load(SeqCst) {
                        let start = Instant::now();
                        let status = status(&app, get("/")).await;
                        assert!(status == 200 || status == 429, "got {status}");
                        admitted += u32::from(status == 200);
                        slowest = slowest.max(start.elapsed());
                        sleep(2 * MS).await;
                    }
                    (admitted, slowest)
                }));
            }
        }
        sleep(50 * MS).await;
        Self { stores, clients, stop }
    }

    async fn until_all_down(&self) {
        let down = |store: &RedisStore| matches!(store.health(), Health::Down { .. });
        wait_until_async("all are down", async || self.stores.iter().all(down)).await;
    }

    /// Waits until all use Redis again and are refused by it. `lost` is how many times Redis lost
    /// its data.
    async fn finish(self, lost: u32) {
        for store in &self.stores {
            let pool = Limiter::new(Redis::new(
                store,
                "load",
                SlidingWindow::default(),
                total(Self::LIMIT),
            ));
            let client = std::net::Ipv4Addr::new(10, 0, 0, 1);
            let is_full =
                async || pool.peek(client).await.reason() == Some(tower_weir::Reason::RateLimited);
            wait_until_async("Redis refuses", is_full).await;
        }
        self.stop.store(true, SeqCst);
        let results: Vec<_> =
            join_all(self.clients).await.into_iter().map(Result::unwrap).collect();
        let admitted: u32 = results.iter().map(|result| result.0).sum();
        assert!(admitted <= (2 + lost) * Self::LIMIT, "admitted {admitted}");
        assert!(results.iter().all(|result| result.1 < 5 * SECOND), "a request hung: {results:?}");
    }
}
