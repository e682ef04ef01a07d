use tower_weir::Reason;

use super::*;

fn calls(server: &Server) -> f64 {
    server.stat("cmdstat_evalsha:calls") + server.stat("cmdstat_eval:calls")
}

#[cfg(feature = "conformance")]
#[tokio::test(flavor = "multi_thread")]
async fn redis_conforms() {
    let server = Server::start();
    let store = strict(&server.url()).build().unwrap();
    macro_rules! conforms {
        ($($algorithm:expr),*) => {tokio::join!($({
            let store = store.clone();
            let backend = move |name: &str, quota: Quota| Redis::new(&store, name, $algorithm, quota);
            async move {
                tower_weir::conformance::run(backend.clone()).await;
                tower_weir::conformance::run_extended(backend).await;
            }
        }),*)};
    }
    conforms!(SlidingWindow::default(), SlidingLog, SlidingCounter, FixedWindow, TokenBucket);
}

#[tokio::test]
async fn five_processes_admit_exactly_the_limit() {
    race("redis::decisions::five_processes_admit_exactly_the_limit", || {
        let server = Server::start();
        let url = server.url();
        (server, url)
    })
    .await;
}

#[tokio::test]
async fn waiting_requests_share_a_call_and_a_lone_one_takes_one_trip() {
    let server = Server::start();
    let quota = total(1_000).and(Quota::per_hour(1_000));
    let limiter = log(&strict(&server.url()).build().unwrap(), quota);
    passes(&limiter, "warm", 1).await;
    let before = calls(&server);
    passes(&limiter, "lone", 1).await;
    assert_eq!(calls(&server) - before, 1.0);
    assert_eq!(passes(&limiter, "hot", 500).await, 500);
    let spread = join_all((0..500).map(|key| limiter.try_acquire(key, 1))).await;
    assert!(spread.iter().all(Result::is_ok));
    // How many share a call depends on how the threads are scheduled.
    assert!(calls(&server) - before < 1_000.0, "{} calls", calls(&server) - before);
}

#[tokio::test]
async fn limiters_with_other_names_prefixes_or_algorithms_are_apart() {
    let server = Server::start();
    for prefix in ["a", "b"] {
        let store = strict(&server.url()).prefix(prefix).build().unwrap();
        let other = Limiter::new(Redis::new(&store, "other", SlidingLog, total(3)));
        assert_eq!(passes(&other, "ann", 9).await, 3);
        for limiter in each_algorithm(&store, total(1)) {
            assert_eq!(passes(&limiter, "ann", 9).await, 1);
        }
        for limiter in each_algorithm(&store, total(0)) {
            assert_eq!(passes(&limiter, "bob", 2).await, 0);
        }
    }
}

#[tokio::test]
async fn a_flood_stays_local_and_its_wait_counts_down() {
    let server = Server::start();
    let limiter = log(&strict(&server.url()).build().unwrap(), Quota::per_minute(3));
    let receipt = limiter.try_acquire("ann", 2).await.unwrap();
    let wait = async || limiter.try_acquire("ann", 2).await.unwrap_err().retry_after().unwrap();
    let (first, before, start) = (wait().await, calls(&server), Instant::now());
    for _ in 0..5_000 {
        assert!(wait().await <= first);
    }
    sleep(20 * MS).await;
    assert!(wait().await <= first - 19 * MS);
    // A rejection is cached for as long as the key has been seen full, which doubles up to 1 s.
    assert!(calls(&server) - before <= start.elapsed().as_secs() as f64 + 20.0);

    assert!(limiter.try_acquire("ann", 1).await.is_ok(), "a smaller cost");
    let larger = limiter.with_quota(Quota::per_minute(5)).unwrap();
    let second = larger.try_acquire("ann", 2).await.expect("another quota");
    wait().await;
    let _ = tokio::join!(limiter.refund(receipt), limiter.refund(second));
    assert!(limiter.try_acquire("ann", 2).await.is_ok(), "after a refund");
    wait().await;
    let _ = limiter.reset("ann").await;
    assert!(limiter.try_acquire("ann", 2).await.is_ok(), "after a reset");

    wait().await;
    server.run("FLUSHALL");
    sleep(SECOND).await;
    assert!(limiter.try_acquire("ann", 2).await.is_ok(), "after a second");
}

#[tokio::test]
async fn keys_show_no_secret_and_have_a_ttl_that_just_covers_them() {
    let server = Server::start();
    let store = strict(&server.url()).prefix("{x}").build().unwrap();
    for limiter in each_algorithm(&store, Quota::per_minute(3)) {
        for key in ["MARKER{a}".into(), "MARKER".repeat(1_400)] {
            limiter.try_acquire(key, 3).await.unwrap();
        }
    }
    assert_eq!(server.keys().len(), 12);
    for key in server.keys() {
        assert!(!key.contains("MARKER") && !key.contains('{') && key.len() < 80, "{key}");
        let expected = match key.split(':').nth(3).unwrap() {
            "fixed-window" => -2..=60_002,
            "sliding-counter" => 55_000..=120_002,
            _ => 55_000..=60_002,
        };
        let ttl: i64 = server.query(&format!("PTTL {key}"));
        assert!(expected.contains(&ttl) && ttl != -1, "{key}: {ttl}");
    }
}

#[tokio::test]
async fn refusals_do_not_renew_a_window() {
    let (server, quota) = (Server::start(), Quota::new(2, 200 * MS).unwrap());
    let limiter =
        Limiter::new(Redis::new(&strict(&server.url()).build().unwrap(), "a", FixedWindow, quota));
    let (mut admitted, start) = (0, Instant::now());
    while admitted < 8 {
        admitted += passes(&limiter, "ann", 1).await;
        let ttl = |key: &String| server.query::<i64>(&format!("PTTL {key}"));
        assert!(server.keys().iter().all(|key| ttl(key) <= 202) && start.elapsed() < 20 * SECOND);
        sleep(20 * MS).await;
    }
}

#[tokio::test]
async fn a_key_with_no_ttl_junk_or_the_wrong_type_heals_and_spares_its_neighbours() {
    let server = Server::start();
    for algorithm in 0..6 {
        server.run("FLUSHALL");
        let store = strict(&server.url()).build().unwrap();
        let limiter = || each_algorithm(&store, total(1))[algorithm].clone();
        assert_eq!(passes(&limiter(), "ann", 1).await, 1);
        let key = server.keys().remove(0);
        server.run(&format!("PERSIST {key}"));
        assert_eq!(passes(&limiter(), "ann", 1).await, 0);
        assert!(server.query::<i64>(&format!("PTTL {key}")) > 0);

        for (round, damage) in ["SET @ junk", "LPUSH @ x"].into_iter().enumerate() {
            server.run(&format!("DEL {key}"));
            server.run(&damage.replace('@', &key));
            let limiter = limiter();
            assert_eq!(
                tokio::join!(passes(&limiter, "ann", 3), passes(&limiter, round, 3)),
                (1, 1)
            );
            assert!(server.query::<i64>(&format!("PTTL {key}")) > 0);
        }
    }
}

#[tokio::test]
async fn a_leaky_bucket_delays_across_instances() {
    let (server, quota) = (Server::start(), Quota::per_second(5).burst(3));
    let instance = || {
        let store = strict(&server.url()).build().unwrap();
        let backend = Redis::new(&store, "a", LeakyBucket::default(), quota);
        open().layer(RateLimitLayer::new(ClientIp::peer(), backend))
    };
    let (apps, start) = ([instance(), instance()], Instant::now());
    let statuses = join_all((0..3).map(|n| status(&apps[n % 2], get("/")))).await;
    assert!(statuses == [200; 3] && start.elapsed() >= 400 * MS);
}

#[tokio::test]
async fn a_settlement_does_not_hold_up_the_response() {
    let server = Arc::new(Server::start());
    let store = strict(&server.url()).build().unwrap();
    let layer =
        RateLimitLayer::new(ClientIp::peer(), Redis::new(&store, "a", SlidingLog, total(1)));
    let (limiter, frozen) = (layer.limiter(), server.clone());
    let app = axum::Router::new().fallback(move || async move { frozen.signal("STOP") });
    assert_eq!(status(&app.layer(layer.count_if(|_| false)), get("/")).await, 200);
    server.signal("CONT");
    let client = std::net::Ipv4Addr::new(10, 0, 0, 1);
    wait_until_async("it is refunded", async || limiter.peek(client).await.is_admitted()).await;
    assert_eq!(limiter.try_acquire(client, 2).await.unwrap_err().reason(), Reason::TooCostly);
    assert_eq!(store.health(), Health::Up);
}

#[tokio::test]
async fn limiters_that_share_a_call_and_a_client_keep_their_own_counts() {
    let server = Server::start();
    let store = strict(&server.url()).build().unwrap();
    let limiters =
        ["a", "b"].map(|name| Limiter::new(Redis::new(&store, name, SlidingLog, total(5))));
    let interleaved = (0..100).map(|turn| limiters[turn % 2].try_acquire("ann", 1));
    assert_eq!(join_all(interleaved).await.iter().flatten().count(), 10);
}
