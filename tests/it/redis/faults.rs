//! A seeded run of three instances through relays that delay, stall and cut.
//!
//! `FAULT_SECONDS` sets its length and `FAULT_SEED` its choices. Use `--nocapture` for the totals.
//! It goes in rounds, each with limiters of its own and at most one outage, and checks after each,
//! so that what a cut may lose cannot hide a leak in another round.

use axum::Router;
use tokio::time::timeout;
use tower_weir::{InFlightLimiter, key};

use super::*;

const INSTANCES: u32 = 3;
/// The limit on each of `KEYS` keys that the clients try to exceed.
const TIGHT: u32 = 20;
const KEYS: usize = 8;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % u64::from(bound)) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Delay,
    Stall,
    Cut,
    StallThenCut,
}

/// What the clients saw in one round.
#[derive(Default)]
struct Seen {
    kept: AtomicU32,
    refunded: AtomicU32,
    /// Charges that may have been sent, for requests that hung up or got 503.
    unanswered: AtomicU32,
    hang_ups: AtomicU32,
    permits: AtomicU32,
    by_redis: [AtomicU32; KEYS],
    by_fallback: [AtomicU32; KEYS],
    over: AtomicBool,
}

#[derive(Debug, Default)]
struct Totals {
    rounds: u32,
    kept: u32,
    refunded: u32,
    hang_ups: u32,
    permits: u32,
    admitted_by_redis: u32,
    admitted_by_fallback: u32,
    lost: u32,
    charges_stranded_by_cuts: u32,
    permits_left_to_expire: u32,
}

#[derive(Clone)]
struct Instance {
    app: Router,
    cap: InFlightLimiter,
    tight: Limiter<Redis>,
    seen: Arc<Seen>,
}

/// More than a round uses. One round in three has a count that is prefetched.
fn plenty(round: u32) -> u32 {
    if round % 3 == 1 { 1_000_000 } else { 4_000 }
}

fn ledger(store: &RedisStore, round: u32) -> Redis {
    Redis::new(store, &format!("ledger{round}"), SlidingWindow::default(), total(plenty(round)))
}

impl Instance {
    fn new(store: &RedisStore, round: u32, seen: &Arc<Seen>) -> Self {
        let backend = ledger(store, round).on_failure(OnFailure::Refuse);
        let layer = RateLimitLayer::new(key::from_fn(|_| Some("ann")), backend);
        let app = open().route("/keep", axum::routing::get(async || http::StatusCode::CREATED));
        let cap = InFlightLimiter::per_key(4).total(12).redis(store, &format!("cap{round}"));
        let tight = Redis::new(store, &format!("tight{round}"), SlidingLog, total(TIGHT));
        Self {
            app: app.layer(layer.count_if(|response| response.status == 201)),
            cap: cap.unwrap(),
            tight: Limiter::new(tight),
            seen: seen.clone(),
        }
    }

    async fn client(self, mut random: Random) {
        while !self.seen.over.load(SeqCst) {
            let patience = if random.below(4) == 0 { random.below(8) * MS } else { 60 * SECOND };
            let key = random.below(KEYS as u32) as usize;
            match random.below(4) {
                0 => self.request("/keep", patience).await,
                1 => self.request("/refund", patience).await,
                2 => self.hold_permit(key, random.below(5) * MS, patience).await,
                _ => self.press(key).await,
            }
            sleep(random.below(4) * MS).await;
        }
    }

    async fn request(&self, path: &str, patience: Duration) {
        let response = timeout(patience, send(&self.app, get(path))).await;
        let counter = match response.map(|it| it.status().as_u16()) {
            Ok(201) => &self.seen.kept,
            Ok(200) => &self.seen.refunded,
            Ok(503) => &self.seen.unanswered,
            Ok(other) => panic!("got {other}"),
            Err(_) => {
                assert!(patience < SECOND, "a request hung");
                self.seen.hang_ups.fetch_add(1, SeqCst);
                &self.seen.unanswered
            }
        };
        counter.fetch_add(1, SeqCst);
    }

    async fn hold_permit(&self, key: usize, time: Duration, patience: Duration) {
        let work = async {
            if let Ok(_permit) = self.cap.try_acquire(key).await {
                self.seen.permits.fetch_add(1, SeqCst);
                sleep(time).await;
            }
        };
        if timeout(patience, work).await.is_err() {
            self.seen.hang_ups.fetch_add(1, SeqCst);
        }
    }

    async fn press(&self, key: usize) {
        if let Ok(receipt) = self.tight.try_acquire(key, 1).await {
            let Seen { by_redis, by_fallback, .. } = &*self.seen;
            let counts = if receipt.decision().is_fallback() { by_fallback } else { by_redis };
            counts[key].fetch_add(1, SeqCst);
        }
    }
}

async fn inflict(fault: Fault, relays: &[Relay], random: &mut Random) {
    let victim = &relays[random.below(relays.len() as u32) as usize];
    let outage_at = random.below(4);
    for step in 0..8 {
        relays.iter().for_each(|relay| relay.delay(random.below(15) * MS));
        sleep(60 * MS).await;
        if step == outage_at && matches!(fault, Fault::Stall | Fault::StallThenCut) {
            victim.stall(true);
            sleep((100 + random.below(600)) * MS).await;
        }
        if step == outage_at && matches!(fault, Fault::Cut | Fault::StallThenCut) {
            victim.sever();
        }
        victim.stall(false);
    }
}

/// The permits in Redis whose keys hold `name`.
fn permits(servers: &[Server], name: &str) -> u32 {
    let on = |server: &Server| -> u32 {
        let keys: Vec<String> = server.query(&format!("KEYS *{name}*"));
        keys.iter().map(|key| server.query::<u32>(&format!("ZCARD {key}"))).sum()
    };
    servers.iter().map(on).sum()
}

async fn run(url: &str, servers: &[Server], relays: &[Relay]) {
    let setting = |name, default| env::var(name).map_or(default, |it| it.parse().expect(name));
    let (length, seed) = (setting("FAULT_SECONDS", 4) * SECOND, setting("FAULT_SEED", 1));
    let stores = [(); INSTANCES as _]
        .map(|()| RedisStore::builder(url).instances(INSTANCES).build().unwrap());
    let auditor = strict(url).build().unwrap();
    let lost_so_far = || stores.iter().map(RedisStore::lost).sum::<u64>() as u32;
    join_all(stores.iter().map(until_up)).await;

    let (mut random, mut totals, start) = (Random(seed.into()), Totals::default(), Instant::now());
    let faults = [Fault::Delay, Fault::Stall, Fault::Cut, Fault::StallThenCut];
    while totals.rounds < 4 || start.elapsed() < length {
        let (round, seen) = (totals.rounds, Arc::new(Seen::default()));
        let (fault, mut clients) = (faults[round as usize % 4], JoinSet::new());
        for store in &stores {
            let instance = Instance::new(store, round, &seen);
            for _ in 0..8 {
                clients.spawn(instance.clone().client(Random(random.below(u32::MAX).into())));
            }
        }
        inflict(fault, relays, &mut random).await;
        seen.over.store(true, SeqCst);
        clients.join_all().await;
        for store in &stores {
            until_up(store).await;
            store.flush().await.unwrap();
        }

        let context = format!("seed {seed}, round {round}, {fault:?}");
        let (lost, kept) = (lost_so_far() - totals.lost, seen.kept.load(SeqCst));
        let left = permits(servers, &format!(":cap{round}:"));
        let charged =
            plenty(round) - remaining(&Limiter::new(ledger(&auditor, round)), "ann").await;
        if matches!(fault, Fault::Delay | Fault::Stall) {
            assert_eq!((lost, left, charged), (0, 0, kept), "lost, permits, charges: {context}");
        } else {
            // A charge whose reply was cut off has no receipt to take it back with.
            let largest_batch = if plenty(round) < 4_096 { 1 } else { plenty(round) / 1_024 };
            let most = kept + lost * largest_batch + seen.unanswered.load(SeqCst);
            assert!((kept..=most).contains(&charged), "{charged} for {kept}..={most}: {context}");
            assert!(left <= lost, "{left} permits are left, and {lost} were lost: {context}");
        }
        for (by_redis, by_fallback) in seen.by_redis.iter().zip(&seen.by_fallback) {
            let (by_redis, by_fallback) = (by_redis.load(SeqCst), by_fallback.load(SeqCst));
            let bound = INSTANCES * TIGHT.div_ceil(INSTANCES);
            assert!(by_redis <= TIGHT, "Redis admitted {by_redis}: {context}");
            assert!(by_fallback <= bound, "the fallback admitted {by_fallback}: {context}");
            totals.admitted_by_redis += by_redis;
            totals.admitted_by_fallback += by_fallback;
        }

        totals.rounds += 1;
        totals.kept += kept;
        totals.refunded += seen.refunded.load(SeqCst);
        totals.hang_ups += seen.hang_ups.load(SeqCst);
        totals.permits += seen.permits.load(SeqCst);
        totals.lost += lost;
        totals.charges_stranded_by_cuts += charged - kept;
        totals.permits_left_to_expire += left;
    }
    wait_until_async("no permit is left", async || permits(servers, ":cap") == 0).await;
    println!("seed {seed}, {} nodes, {:.0?}: {totals:#?}", servers.len(), start.elapsed());
    assert!(![totals.kept, totals.refunded, totals.hang_ups, totals.permits].contains(&0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn nothing_leaks_through_faults_on_one_server() {
    let servers = [Server::start()];
    let relays = [Relay::start(&servers[0], MS)];
    run(&relays[0].url, &servers, &relays).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn nothing_leaks_through_faults_on_a_cluster() {
    let ports = [(); 3].map(|()| server::free_port());
    let cluster = server::Cluster::with(
        ports.map(|port| format!("cluster-announce-port {port}\ncluster-node-timeout 60000")),
    );
    let relays = [0, 1, 2].map(|at| Relay::on(ports[at], &cluster.0[at], MS));
    run(&relays[0].url.replace("redis:", "redis+cluster:"), &cluster.0, &relays).await;
    assert!(relays.iter().all(|relay| relay.round_trips() > 0));
}
