//! Plans that are looked up: cached, shared, and safe when the lookup fails.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::join_all;
use tower_weir::{Calendar, Clock, ManualClock, PlanCache};

use super::*;

const DAY: Duration = Duration::from_hours(24);

/// Answers after 10 ms that every user has 150 a minute.
#[derive(Default)]
struct Database {
    query_count: AtomicU32,
    is_down: AtomicBool,
    is_slow: AtomicBool,
}

fn create_cache() -> (PlanCache<String, u32>, Arc<Database>) {
    let database = Arc::<Database>::default();
    let queried = database.clone();
    let query = move |_| {
        let database = queried.clone();
        async move {
            database.query_count.fetch_add(1, SeqCst);
            tokio::time::sleep(if database.is_slow.load(SeqCst) { SECOND } else { 10 * MS }).await;
            if database.is_down.load(SeqCst) { Err("down") } else { Ok(150) }
        }
    };
    (
        PlanCache::new(|request| request.uri.query().map(String::from), query)
            .clock(Clock::tokio()),
        database,
    )
}

fn create_layer(cache: &PlanCache<String, u32>) -> RateLimitLayer {
    limit(tower_weir::ClientIp::peer(), 15)
        .plan_from(cache, |&count| Some(Quota::per_minute(count)))
}

async fn get_limit(app: &Router, uri: &str) -> String {
    header(&send(app, get(uri)).await, "x-ratelimit-limit").into()
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_and_joined_limits_share_one_query_for_each_lifetime() {
    let (cache, database) = create_cache();
    let app = open().layer(create_layer(&cache).and(create_layer(&cache)));
    for expected_query_count in [1, 2] {
        assert_eq!(join_all((0..20).map(|_| get_limit(&app, "/?ann"))).await, ["150"; 20]);
        assert_eq!(get_limit(&app, "/?ann").await, "150");
        assert_eq!(database.query_count.load(SeqCst), expected_query_count);
        tokio::time::sleep(60 * SECOND).await;
    }
    assert_eq!(get_limit(&app, "/").await, "15");
    assert_eq!(database.query_count.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn the_last_known_plan_applies_while_the_database_fails() {
    let (cache, database) = create_cache();
    let app = open().layer(create_layer(&cache));
    assert_eq!(get_limit(&app, "/?ann").await, "150");
    database.is_down.store(true, SeqCst);
    cache.invalidate(&"ann".into());
    for (uri, expected) in [("/?ann", "150"), ("/?ann", "150"), ("/?bob", "15"), ("/?bob", "15")] {
        assert_eq!(get_limit(&app, uri).await, expected);
    }
    assert_eq!(database.query_count.load(SeqCst), 3);
}

#[tokio::test(start_paused = true)]
async fn a_query_that_outlasts_the_timeout_still_fills_the_cache() {
    let (cache, database) = create_cache();
    database.is_slow.store(true, SeqCst);
    assert_eq!(cache.get("ann".into()).await, None);
    tokio::time::sleep(SECOND).await;
    assert_eq!(cache.get("ann".into()).await.as_deref(), Some(&150));
    assert_eq!(database.query_count.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_full_cache_keeps_the_identities_in_use() {
    let (cache, database) = create_cache();
    let cache = cache.max_entries(4).unwrap();
    for index in 0..100 {
        for identity in ["ann".into(), format!("user {index}")] {
            assert!(cache.get(identity).await.is_some());
        }
    }
    assert_eq!(database.query_count.load(SeqCst), 101);
    assert_eq!(format!("{cache:?}"), "PlanCache { entries: 4, .. }");
}

#[tokio::test]
async fn bad_cache_settings_name_their_value() {
    let errors = [
        (create_cache().0.lifetime(Duration::ZERO), "lifetime of 0ns"),
        (create_cache().0.timeout(Duration::ZERO), "timeout of 0ns"),
        (create_cache().0.max_entries(0), "max_entries is 0"),
    ];
    for (result, expected) in errors {
        assert!(result.unwrap_err().to_string().contains(expected));
    }
}

/// The lookup fails for the path `/down`, and otherwise gives `plan`.
fn create_app(default: Quota, plan: Quota, clock: &ManualClock) -> Router {
    let layer = RateLimitLayer::per_ip(default).clock(clock).plan_lookup(SECOND, move |request| {
        std::future::ready(if request.uri.path() == "/down" { Err(()) } else { Ok(Some(plan)) })
    });
    open().layer(layer.cost(|request| request.uri.query().map_or(1, |cost| cost.parse().unwrap())))
}

#[tokio::test]
async fn a_guessed_plan_never_gives_a_long_wait() {
    let app = create_app(Quota::per_minute(15), Quota::per_minute(150), &ManualClock::new());
    assert_eq!(status(&app, get("/?40")).await, 200);
    for uri in ["/down", "/down?100"] {
        assert_eq!(retry_after(&send(&app, get(uri)).await), 1);
    }
}

#[tokio::test]
async fn a_guessed_plan_never_sets_the_end_of_a_period() {
    // The clock starts on 4 October, so the plan's month runs until 4 November.
    for days_until_known in [0, 29] {
        let clock = ManualClock::new();
        let plan = Quota::calendar(1_000, Calendar::month().starting(clock.now()).unwrap());
        let app = create_app(Quota::calendar(100, Calendar::month()), plan, &clock);
        assert_eq!(status(&app, get("/down")).await, 200);
        clock.advance(days_until_known * DAY);
        assert_eq!(statuses(&app, [get("/?999"), get("/")]).await, [200, 429]);
        clock.advance((30 - days_until_known) * DAY);
        assert_eq!(retry_after(&send(&app, get("/")).await), 86_400);
    }
}
