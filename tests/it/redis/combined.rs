//! A combined layer on Redis.

use axum::Router;
use tower_weir::{Responder, key};

use super::*;

fn store(url: &str) -> RedisStore {
    strict(url).timeout(60 * SECOND).build().unwrap()
}

fn window(store: &RedisStore, name: &str, count: u32) -> Redis {
    Redis::new(store, name, SlidingWindow::default(), Quota::per_hour(count))
}

fn by_peer(backend: Redis) -> RateLimitLayer<ClientIp, Redis> {
    RateLimitLayer::new(ClientIp::peer(), backend)
}

fn plain(store: &RedisStore) -> RateLimitLayer<ClientIp, Redis> {
    by_peer(window(store, "a", 9))
}

/// The limit that `first` makes, and three more.
fn four(url: &str, first: fn(&RedisStore) -> RateLimitLayer<ClientIp, Redis>) -> Router {
    let store = store(url);
    let layer = first(&store)
        .and(by_peer(Redis::new(&store, "b", TokenBucket, total(999))))
        .and(by_peer(Redis::new(&store, "c", SlidingCounter, total(999))).cost(|_| 2))
        .and(RateLimitLayer::new(key::global(), window(&store, "d", 999)));
    open().layer(layer)
}

#[tokio::test]
async fn four_limits_cost_one_round_trip_or_two_with_a_leaky_bucket() {
    let cases: [fn(&RedisStore) -> _; 3] = [
        plain,
        |store| plain(store).ban(3_600 * SECOND),
        |store| by_peer(Redis::new(store, "a", LeakyBucket::default(), Quota::per_hour(9))),
    ];
    let trips = async |first| several::round_trips(|url| four(url, first)).await;
    assert_eq!(join_all(cases.map(trips)).await, [1, 1, 2]);
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
async fn four_limits_reach_a_cluster_together() {
    several::claims_reach_a_cluster_together(|url| four(url, plain)).await;
}

#[tokio::test]
async fn a_flood_on_one_key_spares_its_organisation() {
    for key_first in [true, false] {
        let server = Server::start();
        let store = store(&server.url());
        let by = |name, count| {
            RateLimitLayer::new(key::header(name).unwrap(), window(&store, name, count))
        };
        let (key, org) = (by("x-key", 10).ban(86_400 * SECOND), by("x-org", 100));
        let layer = if key_first { key.and(org) } else { org.and(key) };
        several::a_flood_on_one_key_spares_its_organisation(open().layer(layer)).await;
    }
}

#[tokio::test]
async fn requests_that_another_limit_refuses_earn_no_ban() {
    let server = Server::start();
    let store = store(&server.url());
    let banning = by_peer(window(&store, "banning", 10)).ban(86_400 * SECOND);
    let both = open().layer(banning.clone().and(by_peer(window(&store, "tight", 2))));
    several::requests_that_another_limit_refuses_earn_no_ban(both, open().layer(banning)).await;
}

#[tokio::test]
async fn a_refusal_gives_back_charges_in_redis_and_in_memory_under_every_algorithm() {
    let server = Server::start();
    let store = store(&server.url());
    let backends = [
        Redis::new(&store, "window", SlidingWindow::default(), total(9)),
        Redis::new(&store, "log", SlidingLog, total(9)),
        Redis::new(&store, "counter", SlidingCounter, total(9)),
        Redis::new(&store, "fixed", FixedWindow, total(9)),
        Redis::new(&store, "bucket", TokenBucket, total(9)),
    ];
    for (at, backend) in backends.into_iter().enumerate() {
        let ann = || key::from_fn(|_| Some("ann"));
        let (remote, local) = (RateLimitLayer::new(ann(), backend), limit(ann(), 9));
        let (in_redis, in_memory) = (remote.limiter(), local.limiter());
        let tight = by_peer(window(&store, &format!("tight{at}"), 2));
        let app = open().layer(remote.and(local).and(tight));
        let burst = join_all((0..8).map(|_| status(&app, get("/")))).await;
        assert_eq!(burst.iter().filter(|&&status| status == 200).count(), 2, "algorithm {at}");
        wait_until_async("it is given back", async || remaining(&in_redis, "ann").await == 7).await;
        assert_eq!(in_memory.peek("ann").now().allowance().unwrap().remaining(), 7);
    }
}

#[tokio::test]
async fn a_refusal_shows_what_is_left_of_the_limits_that_it_did_not_charge() {
    let server = Server::start();
    let store = store(&server.url());
    let tokens = by_peer(window(&store, "tokens", 100)).cost(|_| 30);
    let tokens = tokens.responder(Responder::new().header_suffix("tokens").unwrap());
    let app = open().layer(tokens.and(by_peer(window(&store, "requests", 1))));
    // The second refusal is a remembered one.
    for status in [200, 429, 429] {
        let response = send(&app, get("/")).await;
        assert_eq!(response.status(), status);
        assert_eq!(family(&response, "-tokens")[..2], ["100", "70"]);
        assert_eq!(family(&response, "")[..2], ["1", "0"]);
    }
}
