//! Logs, the hook and metrics.

use std::sync::{Arc, Mutex};

use tower_weir::key;

use crate::support::*;

#[tokio::test]
async fn a_flood_makes_one_log_line_and_no_key_is_shown() {
    let (logs, seen) = (Logs::capture(), Arc::new(Mutex::new(Vec::new())));
    let sink = seen.clone();
    let layer = limit(key::header("x-api-key").unwrap(), 1)
        .name("api")
        .on_decision(move |event| sink.lock().unwrap().push(format!("{event:?}")));
    let app = open().layer(layer.clone());
    for _ in 0..500 {
        send(&app, get("/").header("x-api-key", "MARKER")).await;
    }
    assert_eq!((logs.count("refused requests"), logs.count("limiter=\"api\"")), (1, 1));
    let receipt = layer.limiter().try_acquire("MARKER2", 1).await;
    let seen = seen.lock().unwrap();
    assert_eq!(seen.len(), 501);
    let shown = format!("{seen:?} {layer:?} {receipt:?} {:?}", layer.limiter().backend());
    assert!(!shown.contains("MARKER") && logs.count("MARKER") == 0);
}

#[tokio::test]
async fn a_layer_that_never_sees_its_key_says_to_check_the_order() {
    let (logs, app) = (Logs::capture(), open().layer(limit(key::extension(|id: &u64| *id), 99)));
    for _ in 0..50 {
        send(&app, get("/")).await;
    }
    assert_eq!(logs.count("add its layer after this one"), 1);
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_count_outcomes_and_their_labels_come_from_settings() {
    use tower_weir::{ClientIp, Memory, Quota, RateLimitLayer, SlidingLog};

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let memory = Memory::new(SlidingLog, Quota::per_hour(1)).max_keys(100);
    let app = open().layer(RateLimitLayer::new(ClientIp::peer(), memory).name("api"));
    statuses(&app, ["/"; 3].map(get)).await;
    let series = recorder.handle().render().lines().count();
    for n in 0..10_000 {
        send(&app, from(&format!("10.1.{}.{}", n / 256, n % 256)).uri(format!("/{n}"))).await;
    }
    let decisions = r#"weir_decisions_total{limiter="api",layer="rate_limit",outcome="#;
    let page = recorder.handle().render();
    assert_eq!(page.lines().count(), series);
    assert!(page.contains(&format!(r#"{decisions}"admitted",dry_run="false"}} 10001"#)), "{page}");
    assert!(page.contains(&format!(r#"{decisions}"rate_limited",dry_run="false"}} 2"#)));
    wait_until_async("the table's figures are published", async || {
        send(&app, from("10.1.39.15")).await;
        let page = recorder.handle().render();
        page.contains(r#"weir_tracked_keys{limiter="api"} 100"#)
            && page.contains(r#"weir_forgiven_total{limiter="api"} 9901"#)
    })
    .await;
}
