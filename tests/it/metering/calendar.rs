//! A calendar quota as a client sees it.

use std::time::{Duration, UNIX_EPOCH};

use tower_weir::{Calendar, Headers, Responder};

use super::*;

on_each_backend!(headers_hold_counts_past_32_bits, a_refusal_lasts_until_the_period_ends);

const DAY: u64 = 86_400;

fn unix_now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Days that end 12 hours from now, so that no test straddles two. Returns that time too.
fn days() -> (Calendar, u64) {
    let end = unix_now() + DAY / 2;
    (Calendar::day().starting(UNIX_EPOCH + Duration::from_secs(end - DAY)).unwrap(), end)
}

fn app(layer: RateLimitLayer<impl KeyExtractor, Store>) -> Router {
    open().layer(layer.name("plan").responder(Responder::new().headers(Headers::Both)))
}

async fn headers_hold_counts_past_32_bits(fleet: Fleet) {
    let layer = fleet.layer("plan", Quota::calendar(10_000_000_000, days().0));
    let layer = layer.cost(|_| 2_500_000_000);
    let (limiter, app) = (layer.limiter(), app(layer));
    for left in ["7500000000", "5000000000", "2500000000", "0"] {
        let response = send(&app, get("/")).await;
        assert_eq!(response.status(), 200);
        assert_eq!(family(&response, "")[..2], ["10000000000", left]);
        assert_eq!(header(&response, "ratelimit-policy"), "\"plan\";q=10000000000;w=86400");
        let field = header(&response, "ratelimit");
        assert!(field.contains(&format!(";r={left};t=")), "{field}");
        assert_eq!(item_names(&response, "ratelimit"), ["plan"]);
    }
    assert_eq!(status(&app, get("/")).await, 429);
    assert_eq!(used(&limiter, "ann").await, 10_000_000_000);
}

async fn a_refusal_lasts_until_the_period_ends(fleet: Fleet) {
    let (calendar, end) = days();
    let app = app(fleet.layer("plan", Quota::calendar(2, calendar)));
    assert_eq!(statuses(&app, ["/"; 2].map(get)).await, [200; 2]);
    // On Redis, the second refusal is a remembered one.
    for _ in 0..2 {
        let (before, response, after) = (unix_now(), send(&app, get("/")).await, unix_now());
        let true_wait = end - after - 1..=end - before + 1;
        let (_, ietf) = header(&response, "ratelimit").split_once(";t=").unwrap();
        let reset = family(&response, "")[2].parse().unwrap();
        for wait in [retry_after(&response), reset, ietf.parse().unwrap()] {
            assert!(true_wait.contains(&wait), "{wait} is not in {true_wait:?}");
        }
    }
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn an_instance_admits_its_share_while_redis_is_down() {
    let server = Server::stopped("");
    let store = RedisStore::builder(server.url()).instances(4).build().unwrap();
    for (count, cost) in [(20, 1), (20_000_000_000, 1_000_000_000)] {
        let backend = on(&store, &format!("plan{cost}"), Quota::calendar(count, days().0));
        let layer = as_ann(backend).cost(move |_| cost);
        let (limiter, app) = (layer.limiter(), app(layer));
        assert_eq!(statuses(&app, ["/"; 6].map(get)).await, [200, 200, 200, 200, 200, 429]);
        assert_eq!(limiter.usage("ann").await.unwrap_err().reason(), Reason::StoreUnavailable);
    }
}

#[test]
fn a_clock_that_steps_back_over_midnight_gives_no_day_twice() {
    use tower_weir::{Limiter, ManualClock, Memory, SlidingLog};

    let (clock, hour) = (ManualClock::new(), 3_600 * SECOND);
    let (midnight, quota) = (clock.now(), Quota::calendar(2, Calendar::day()));
    let limiter = Limiter::new(Memory::new(SlidingLog, quota).clock(&clock));
    let passes = |time| (clock.set(time), limiter.try_acquire("ann", 1).now().is_ok()).1;
    let times = [midnight + hour, midnight - hour, midnight + 2 * hour, midnight + 24 * hour];
    assert_eq!(times.map(passes), [true, true, false, true]);
    assert_eq!(limiter.usage("ann").now().unwrap()[0].used, 1);
}
