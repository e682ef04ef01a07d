//! Quota that is taken ahead of time for a busy key.

use axum::Router;
use tower_weir::{Backend, key};

use super::*;

/// An instance holds at most 1,000 of this.
const LARGE: u32 = 1_024_000;
const RACED: u32 = 51_200;
const REQUESTS: u32 = 2_000;

fn windows(store: &RedisStore, quota: Quota<false>) -> [Redis; 2] {
    [
        Redis::new(store, "api", SlidingWindow::default(), quota),
        Redis::new(store, "api", FixedWindow, quota),
    ]
}

/// So long that nothing expires in a test. A batch of it lives for a second.
fn lasting(count: u32) -> Quota<false> {
    Quota::new(count, 1_000 * 86_400 * SECOND).unwrap()
}

async fn connect(builder: Builder) -> RedisStore {
    let store = builder.build().unwrap();
    until_up(&store).await;
    store
}

fn as_ann(backend: Redis) -> RateLimitLayer<impl tower_weir::KeyExtractor, Redis> {
    RateLimitLayer::new(key::from_fn(|_| Some("ann")), backend)
}

/// The script calls that `work` causes. Its requests must go one at a time, or they share calls.
async fn calls(servers: &[Server], work: impl Future<Output = ()>) -> u32 {
    let of = |it: &Server| it.stat("cmdstat_evalsha:calls") + it.stat("cmdstat_eval:calls");
    let so_far = || servers.iter().map(of).sum::<f64>() as u32;
    let before = so_far();
    work.await;
    so_far() - before
}

async fn spend(limiter: &Limiter<impl Backend>, requests: u32) {
    for _ in 0..requests {
        limiter.try_acquire("ann", 1).await.unwrap();
    }
}

async fn visit(app: &Router, requests: u32) {
    for _ in 0..requests {
        assert_eq!(status(app, get("/")).await, 200);
    }
}

/// What Redis has left for "ann" under each of [`windows`], as another instance sees it.
async fn left_in_redis(url: &str, quota: Quota<false>) -> [u32; 2] {
    let [sliding, fixed] = windows(&connect(strict(url)).await, quota).map(Limiter::new);
    [remaining(&sliding, "ann").await, remaining(&fixed, "ann").await]
}

/// How many requests each of [`windows`] admits before it first refuses.
async fn exhaust(store: &RedisStore) -> [u32; 2] {
    let mut admitted = [0; 2];
    for (admitted, backend) in admitted.iter_mut().zip(windows(store, lasting(RACED))) {
        let limiter = Limiter::new(backend);
        while let count @ 1.. = passes(&limiter, "ann", 4).await {
            *admitted += count as u32;
            assert!(*admitted <= RACED);
        }
    }
    store.flush().await.unwrap();
    admitted
}

async fn assert_nearly_all_and_no_more(url: &str, counts: &[[u32; 2]]) {
    let admitted = [0, 1].map(|at| counts.iter().map(|it| it[at]).sum::<u32>());
    assert!(admitted.iter().all(|it| (RACED * 98 / 100..=RACED).contains(it)), "{admitted:?}");
    assert_eq!(left_in_redis(url, lasting(RACED)).await, admitted.map(|it| RACED - it));
}

#[tokio::test]
async fn five_processes_admit_nearly_the_limit_and_no_more() {
    if let Ok(url) = env::var("WEIR_URL") {
        let store = connect(strict(&url)).await;
        wait_for_start();
        return println!("admitted {:?}", exhaust(&store).await);
    }
    let (name, server) =
        ("redis::prefetch::five_processes_admit_nearly_the_limit_and_no_more", Server::start());
    assert_nearly_all_and_no_more(&server.url(), &five_processes(name, &server.url())).await;
}

#[tokio::test]
async fn fifty_stores_admit_nearly_the_limit_and_no_more() {
    let server = Server::start();
    let stores = join_all((0..50).map(|_| connect(strict(&server.url())))).await;
    assert_nearly_all_and_no_more(&server.url(), &join_all(stores.iter().map(exhaust)).await).await;
}

#[tokio::test]
async fn no_period_holds_more_than_the_limit_as_the_window_slides() {
    const COUNT: u32 = 8_192;
    let (server, period) = (Server::start(), 2 * SECOND);
    let stores = join_all((0..5).map(|_| connect(strict(&server.url())))).await;
    let (quota, end) = (Quota::per(COUNT, period), Instant::now() + period * 5 / 2);
    let press = async |store| {
        let limiter = Limiter::new(Redis::new(store, "api", SlidingWindow::default(), quota));
        let mut spans = Vec::new();
        while let asked = Instant::now()
            && asked < end
        {
            match limiter.try_acquire("ann", 1).await {
                Ok(_) => spans.push((asked.into_std(), Instant::now().into_std())),
                Err(_) => sleep(MS).await,
            }
        }
        spans
    };
    let most = busiest::max_count_within(period, join_all(stores.iter().map(press)).await.concat());
    assert!((1..=COUNT).contains(&most), "{most}");
}

/// Keeps a key busy through a layer, and checks the calls and the count.
async fn a_busy_key_rarely_calls(servers: &[Server], url: &str) {
    let store = connect(strict(url)).await;
    for backend in windows(&store, lasting(LARGE)) {
        let calls = calls(servers, visit(&open().layer(as_ann(backend)), REQUESTS)).await;
        assert!((1..REQUESTS / 5).contains(&calls), "{calls} calls");
    }
    store.flush().await.unwrap();
    assert_eq!(left_in_redis(url, lasting(LARGE)).await, [LARGE - REQUESTS; 2]);
}

#[tokio::test]
async fn a_busy_key_rarely_calls_redis() {
    let servers = [Server::start()];
    a_busy_key_rarely_calls(&servers, &servers[0].url()).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
async fn a_busy_key_rarely_calls_a_cluster() {
    let cluster = server::Cluster::start();
    a_busy_key_rarely_calls(&cluster.0, &cluster.url()).await;
}

#[cfg(all(feature = "redis-cluster", feature = "redis-sentinel"))]
#[tokio::test]
async fn a_busy_key_rarely_calls_a_sentinels_primary() {
    let servers = [Server::start(), Server::start()];
    let sentinel = topologies::monitor(&servers[0], &servers[1]);
    let url = format!("redis+sentinel://{}/main", sentinel.address());
    a_busy_key_rarely_calls(&servers[..1], &url).await;
}

#[tokio::test]
async fn costs_settlements_and_refunds_under_several_limits_add_up() {
    let servers = [Server::start()];
    let (url, quota) = (servers[0].url(), lasting(LARGE));
    let other = Quota::per(2 * LARGE, 999 * 86_400 * SECOND);
    let (store, mut used) = (connect(strict(&url)).await, [0; 2]);
    for (used, backend) in used.iter_mut().zip(windows(&store, quota.and(other))) {
        let limiter = Limiter::new(backend);
        let work = async {
            for n in 0..REQUESTS {
                let cost = 1 + n % 3;
                let receipt = limiter.try_acquire("ann", cost).await.unwrap();
                let actual = [cost, 0, 1, cost + 2][n as usize % 4];
                let _ = match actual {
                    0 => limiter.refund(receipt).await,
                    _ => limiter.settle(receipt, actual).await,
                };
                *used += actual;
            }
        };
        let calls = calls(&servers, work).await;
        assert!(calls < REQUESTS / 4, "{calls} calls");

        // This receipt outlives its batch.
        let receipt = limiter.try_acquire("ann", 3).await.unwrap();
        store.flush().await.unwrap();
        let _ = limiter.settle(receipt, 1).await;
        *used += 1;
    }
    store.flush().await.unwrap();
    assert_eq!(left_in_redis(&url, quota.and(other)).await, used.map(|it| LARGE - it));
}

#[cfg(feature = "policy")]
fn policy(url: &str, settings: &str, rules: &str) -> tower_weir::PolicyLayer {
    let store = format!("store: {{redis: '{url}', timeout: 60s, on_failure: refuse, {settings}}}");
    let policy = format!("{store}\nrules: [{rules}]").parse().unwrap();
    tower_weir::PolicyLayer::builder().plan(|_| Some("pro")).build(policy).unwrap()
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn a_policy_prefetches_for_a_plan_and_for_each_of_its_rules() {
    let servers = [Server::start()];
    let rules = "{name: a, limits: 5/day, plans: {pro: 1000000/day}, header_suffix: a}, \
        {name: b, limits: 2000000/1000d, algorithm: fixed-window, key: global, cost: 2, \
        header_suffix: b}";
    let layer = policy(&servers[0].url(), "", rules);
    let calls = calls(&servers, visit(&open().layer(layer.clone()), REQUESTS)).await;
    assert!(calls < REQUESTS / 4, "{calls} calls");
    layer.store().unwrap().flush().await.unwrap();
    let response = send(&open().layer(policy(&servers[0].url(), "", rules)), get("/")).await;
    assert_eq!([family(&response, "-a")[1], family(&response, "-b")[1]], ["997999", "1995998"]);
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn a_policy_takes_no_batch_with_a_ban_or_with_prefetch_off() {
    let servers = [Server::start()];
    for (settings, ban) in [("prefetch: false", ""), ("", "ban: 1h")] {
        let rule = format!("{{name: a, limits: 1000000/day, {ban}}}");
        let app = open().layer(policy(&servers[0].url(), settings, &rule));
        assert!(calls(&servers, visit(&app, 200)).await >= 200, "{settings}{ban}");
    }
}

#[tokio::test]
async fn requests_that_another_limit_refuses_use_no_batch() {
    let server = Server::start();
    let store = connect(strict(&server.url())).await;
    let [sliding, fixed] = windows(&store, lasting(LARGE)).map(as_ann);
    let tight = as_ann(Redis::new(&store, "tight", SlidingLog, total(200)));
    let app = open().layer(sliding.and(fixed).and(tight));
    visit(&app, 200).await;
    for _ in 0..200 {
        assert_eq!(status(&app, get("/")).await, 429);
    }
    store.flush().await.unwrap();
    assert_eq!(left_in_redis(&server.url(), lasting(LARGE)).await, [LARGE - 200; 2]);
}

#[tokio::test]
async fn small_limits_bans_and_a_store_with_prefetch_off_take_no_batch() {
    for (count, ban, prefetch) in [(4_095, 0, true), (LARGE, 60, true), (LARGE, 0, false)] {
        let servers = [Server::start()];
        let url = servers[0].url();
        let store = connect(strict(&url).prefetch(prefetch)).await;
        for backend in windows(&store, lasting(count)) {
            let app = open().layer(as_ann(backend).ban(ban * SECOND));
            assert!(calls(&servers, visit(&app, 200)).await >= 200);
        }
        assert_eq!(left_in_redis(&url, lasting(count)).await, [count - 200; 2]);
    }
}

#[tokio::test]
async fn an_expired_batch_is_committed_without_a_flush() {
    let server = Server::start();
    let store = connect(strict(&server.url())).await;
    for backend in windows(&store, lasting(LARGE)) {
        spend(&Limiter::new(backend), 500).await;
    }
    drop(store);
    let is_exact = async || left_in_redis(&server.url(), lasting(LARGE)).await == [LARGE - 500; 2];
    wait_until_async("the batches are committed", is_exact).await;
}

#[tokio::test]
async fn refunds_reach_what_a_batch_has_committed() {
    let (server, quota) = (Server::start(), Quota::per_minute(LARGE));
    let store = connect(strict(&server.url())).await;
    let [limiter, _] = windows(&store, quota).map(Limiter::new);
    let mut receipts = Vec::new();
    for _ in 0..REQUESTS {
        receipts.push(limiter.try_acquire("ann", 1).await.unwrap());
    }
    store.flush().await.unwrap();
    let after_flush = left_in_redis(&server.url(), quota).await[0];
    join_all(receipts.into_iter().map(|it| limiter.refund(it).into_future())).await;
    let after_refunds = left_in_redis(&server.url(), quota).await[0];
    assert_eq!([after_flush, after_refunds], [LARGE - REQUESTS, LARGE]);
}

#[tokio::test]
async fn a_batch_from_before_a_reset_is_neither_spent_nor_refunded() {
    let server = Server::start();
    let store = connect(strict(&server.url())).await;
    for limiter in windows(&store, lasting(LARGE)).map(Limiter::new) {
        spend(&limiter, 500).await;
        let _ = limiter.reset("ann").await;
        spend(&limiter, 7).await;
    }
    store.flush().await.unwrap();
    assert_eq!(left_in_redis(&server.url(), lasting(LARGE)).await, [LARGE - 7; 2]);
}

#[tokio::test]
async fn remaining_does_not_count_a_batch_from_before_a_reset() {
    let server = Server::start();
    let store = connect(strict(&server.url())).await;
    for limiter in windows(&store, lasting(LARGE)).map(Limiter::new) {
        spend(&limiter, 500).await;
        let _ = limiter.reset("ann").await;
        let receipt = limiter.try_acquire("ann", 5_000).await.unwrap();
        assert_eq!(receipt.decision().allowance().unwrap().remaining(), LARGE - 5_000);
    }
}

#[tokio::test]
async fn a_lower_quota_applies_at_once() {
    let server = Server::start();
    let store = connect(strict(&server.url())).await;
    for limiter in windows(&store, lasting(LARGE)).map(Limiter::new) {
        spend(&limiter, 5_000).await;
        for count in [5_000, 100] {
            limiter.set_quota(lasting(count)).unwrap();
            assert_eq!(passes(&limiter, "ann", 10).await, 0);
        }
        limiter.set_quota(lasting(2 * LARGE)).unwrap();
        let receipt = limiter.try_acquire("ann", 1).await.unwrap();
        assert_eq!(receipt.decision().allowance().unwrap().limit(), 2 * LARGE);
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn the_metrics_show_how_many_requests_waited() {
    if !is_alone("redis::prefetch::the_metrics_show_how_many_requests_waited") {
        return;
    }
    let recorder =
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let count = |waited: bool| {
        let series = format!("weir_redis_decisions_total{{limiter=\"api\",waited=\"{waited}\"}} ");
        let page = recorder.render();
        page.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap_or(0_u32)
    };
    let server = Server::start();
    let store = connect(strict(&server.url())).await;
    let [limiter, _] = windows(&store, lasting(LARGE)).map(Limiter::new);
    spend(&limiter, REQUESTS).await;
    wait_until_async("all are counted", async || count(true) + count(false) == REQUESTS).await;
    assert!((1..REQUESTS / 2).contains(&count(true)), "{} waited", count(true));
}
