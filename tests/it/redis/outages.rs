//! Outages of a whole server, and recovery from them.

use tower_weir::Backend;

use super::*;

#[tokio::test]
async fn each_failure_mode_does_what_it_says() {
    let server = Server::stopped("");
    let modes = [
        (OnFailure::Local, [200, 200, 429], "2"),
        (OnFailure::Allow, [200; 3], ""),
        (OnFailure::Refuse, [503; 3], ""),
    ];
    for (mode, expected, limit) in modes {
        let store =
            RedisStore::builder(server.url()).on_failure(mode).instances(5).build().unwrap();
        let layer =
            RateLimitLayer::new(ClientIp::peer(), Redis::new(&store, "a", SlidingLog, total(6)));
        let app = open().layer(layer.exempt(|head| head.uri == "/healthz"));
        assert_eq!(statuses(&app, ["/"; 3].map(get)).await, expected);
        assert_eq!(header(&send(&app, get("/")).await, "x-ratelimit-limit"), limit);
        assert_eq!(status(&app, get("/healthz")).await, 200);
    }
}

#[tokio::test]
async fn it_serves_while_redis_is_down_and_moves_to_it_unaided() {
    if !is_alone("redis::outages::it_serves_while_redis_is_down_and_moves_to_it_unaided") {
        return;
    }
    let (logs, mut server) = (Logs::capture(), Server::stopped(""));
    let store = RedisStore::builder(server.url()).timeout(20 * SECOND).build().unwrap();
    let limiter = log(&store, total(2));
    assert_eq!(store.health(), Health::Unknown);
    let local = limiter.try_acquire("ann", 1).await.unwrap();
    assert!(until_down(&store).await.contains("refused"));
    assert_eq!((passes(&limiter, "ann", 9).await, limiter.backend().stats().keys), (1, 1));
    sleep(500 * MS).await;

    server.resume();
    wait_until_async("a probe succeeds", async || store.health() == Health::Up).await;
    assert_eq!(passes(&limiter, "ann", 9).await, 2);
    let _ = limiter.refund(local).await;
    assert_eq!(remaining(&limiter, "ann").await, 0, "a local charge is refunded locally");
    assert_eq!((logs.count_anywhere("Redis is down"), logs.count_anywhere("Redis is up")), (1, 1));
}

#[tokio::test]
async fn nothing_is_replayed_after_a_lost_reply() {
    let server = Server::start();
    let relay = Relay::start(&server, MS);
    let store = strict(&relay.url).build().unwrap();
    let limiter = log(&store, total(100));
    assert_eq!(passes(&limiter, "ann", 1).await, 1);
    relay.cut(true);
    for _ in 0..21 {
        assert_eq!(passes(&limiter, "ann", 1).await, 0);
    }
    relay.cut(false);
    until_up(&store).await;
    // Three calls are cut before the node counts as down. Each ran once.
    assert_eq!((remaining(&limiter, "ann").await, store.lost()), (96, 3));
}

#[tokio::test]
async fn a_lost_script_cache_and_a_closed_idle_connection_cost_no_request() {
    let server = Server::start();
    let limiter = log(&strict(&server.url()).build().unwrap(), total(9));
    for mishap in ["PING", "SCRIPT FLUSH", "CLIENT KILL TYPE normal"] {
        server.run(mishap);
        sleep(100 * MS).await;
        assert_eq!(passes(&limiter, "ann", 1).await, 1, "{mishap}");
    }
    assert_eq!(remaining(&limiter, "ann").await, 6);
}

#[tokio::test]
async fn a_read_only_or_full_server_is_an_outage_that_ends_by_itself() {
    let (server, primary) = (Server::start(), Server::stopped(""));
    let demote = format!("REPLICAOF 127.0.0.1 {}", primary.port);
    let cases = [
        (&*demote, "REPLICAOF NO ONE", "read only"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "maxmemory"),
    ];
    for (harm, mend, cause) in cases {
        let store = strict(&server.url()).build().unwrap();
        until_up(&store).await;
        server.run(harm);
        for algorithm in 0..6 {
            let store = strict(&server.url()).build().unwrap();
            assert_eq!(passes(&each_algorithm(&store, total(9))[algorithm], "new", 1).await, 0);
        }
        let found = until_down(&store).await;
        assert!(found.contains(cause), "{found}");
        sleep(300 * MS).await;
        assert!(store.health() != Health::Up && server.keys().is_empty());
        server.run(mend);
        until_up(&store).await;
        assert_eq!(passes(&log(&store, total(1)), "ann", 2).await, 1);
        server.run("FLUSHALL");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_kill_and_a_restart() {
    let mut server = Server::start();
    let load = Load::start(&server.url()).await;
    server.kill();
    load.until_all_down().await;
    server.resume();
    load.finish(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_frozen_server() {
    let server = Server::start();
    let load = Load::start(&server.url()).await;
    server.signal("STOP");
    load.until_all_down().await;
    server.signal("CONT");
    load.finish(0).await;
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn an_outage_shows_in_the_metrics() {
    if !is_alone("redis::outages::an_outage_shows_in_the_metrics") {
        return;
    }
    let recorder =
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let value = |name: &str| {
        let (page, series) = (recorder.render(), format!("weir_redis_{name}{{store=\"weir\"}} "));
        page.lines().find_map(|line| line.strip_prefix(&series)?.parse::<u64>().ok())
    };
    let mut server = Server::start();
    let store = strict(&server.url()).build().unwrap();
    let limiter = log(&store, total(9));
    let receipt = limiter.try_acquire("ann", 1).await.unwrap();
    let is_up = async || value("down") == Some(0) && value("latency_seconds_count") > Some(0);
    wait_until_async("it shows as up", is_up).await;

    // The refund is sent, and its connection dies before the reply.
    server.run("CLIENT PAUSE 60000 WRITE");
    drop(limiter.refund(receipt));
    wait_until_async("Redis holds it", async || server.stat("blocked_clients") == 1.0).await;
    server.kill();
    until_down(&store).await;
    wait_until_async("it shows as down", async || value("down") == Some(1)).await;
    for counter in ["errors_total", "fallbacks_total"] {
        assert!(value(counter) > Some(0), "{counter}");
    }
    assert_eq!(store.lost(), 1);
    wait_until_async("the loss is counted", async || value("lost_total") == Some(1)).await;
}
