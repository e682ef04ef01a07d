//! Redis's eviction policy and its evictions show in the log and the metrics.

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use super::{access::ACL, *};

fn read_metric(recorder: &PrometheusHandle, name: &str) -> Option<f64> {
    let series = format!("weir_redis_{name}{{store=\"weir\"}} ");
    recorder.render().lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

/// Writes 8 MB of keys with a TTL.
fn flood_with_keys(server: &Server) {
    let mut connection = server.connect();
    for index in 0..800 {
        let mut command = ::redis::cmd("SET");
        command.arg(index).arg(&[0_u8; 10_000][..]).arg("EX").arg(3_600);
        command.exec(&mut connection).unwrap();
    }
}

#[tokio::test]
async fn the_policy_and_each_eviction_are_reported() {
    if !is_alone("redis::eviction::the_policy_and_each_eviction_are_reported") {
        return;
    }
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().install_recorder().unwrap());
    let server = Server::start();
    let store = strict(&server.url()).build().unwrap();
    let cases = [
        ("maxmemory 0 maxmemory-policy volatile-lru", 0),
        ("maxmemory 4mb maxmemory-policy noeviction", 0),
        ("maxmemory 4mb maxmemory-policy volatile-lru", 1),
        ("maxmemory 5mb", 1),
    ];
    for (settings, expected) in cases {
        server.run(&format!("CONFIG SET {settings}"));
        store.ping().await.unwrap();
        assert_eq!(read_metric(&recorder, "eviction_enabled"), Some(expected as f64), "{settings}");
        assert_eq!(logs.count_anywhere("Redis may evict keys"), expected, "{settings}");
    }
    assert_eq!(read_metric(&recorder, "evicted_keys_total"), Some(0.0));

    // The periodic check finds these, with no ping.
    flood_with_keys(&server);
    let evicted_key_count = server.stat("evicted_keys");
    let is_counted =
        async || read_metric(&recorder, "evicted_keys_total") >= Some(evicted_key_count);
    wait_until_async("the evictions are counted", is_counted).await;
    assert!(logs.anywhere("Redis evicted keys"));
    assert_eq!((store.ping().await, store.health()), (Ok(()), Health::Up));
}

#[tokio::test]
async fn the_documented_acl_works_without_info() {
    if !is_alone("redis::eviction::the_documented_acl_works_without_info") {
        return;
    }
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().install_recorder().unwrap());
    let server = Server::with("maxmemory 4mb\nmaxmemory-policy volatile-lru");
    server.run(&format!("ACL SETUSER app on >secret {ACL} -info"));
    let store = strict(&format!("redis://app:secret@{}", server.address())).build().unwrap();
    for _ in 0..3 {
        store.ping().await.unwrap();
    }
    assert_eq!(passes(&log(&store, total(2)), "ann", 3).await, 2);
    assert_eq!(read_metric(&recorder, "eviction_enabled"), None);
    assert_eq!(read_metric(&recorder, "errors_total"), None);
    assert!(!logs.anywhere("WARN"));
}
