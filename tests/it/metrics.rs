//! Each decision is reported once, under the right name, for as long as the exporter runs.

use std::future::pending;

use axum::{Router, http::StatusCode};
use metrics::set_default_local_recorder;
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, Clock, InFlightLimitLayer, LeakyBucket, Memory, Quota,
    RateLimitLayer, key,
};

use crate::support::*;

/// The sum of the metric's series whose labels hold `label`.
fn sum(page: &str, metric: &str, label: &str) -> f64 {
    let series = page.lines().filter(|line| line.starts_with(metric) && line.contains(label));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

fn failing() -> Router {
    Router::new().fallback(StatusCode::INTERNAL_SERVER_ERROR)
}

fn touchy() -> CircuitBreaker {
    let settings = CircuitBreaker::builder().consecutive_failures(1).timeout(SECOND);
    settings.clock(Clock::tokio()).build().unwrap()
}

#[tokio::test]
async fn a_failed_plan_lookup_is_counted() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = set_default_local_recorder(&recorder);
    let layer =
        limit(key::global(), 9).plan_lookup(SECOND, |_| async { Err::<Option<Quota>, _>(()) });
    assert_eq!(status(&open().layer(layer), get("/")).await, 200);
    assert_eq!(sum(&recorder.handle().render(), "weir_plan_lookup_failures_total", "guessed"), 1.0);
}

/// The exporter's timeout is on the real clock.
#[tokio::test]
async fn counters_come_back_after_the_exporter_drops_idle_ones() {
    let exporter = PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(SECOND));
    let recorder = exporter.build_recorder();
    let _local = set_default_local_recorder(&recorder);
    let layer = limit(key::global(), 9).cost(|head| if head.uri == "/dear" { 9 } else { 1 });
    let app = open().layer(layer);
    let counts = || {
        let page = recorder.handle().render();
        ["admitted", "rate_limited"].map(|outcome| sum(&page, "weir_decisions_total", outcome))
    };
    assert_eq!(statuses(&app, ["/", "/dear"].map(get)).await, [200, 429]);
    assert_eq!(counts(), [1.0, 1.0]);
    tokio::time::sleep(1_100 * MS).await;
    assert_eq!(counts(), [0.0, 0.0], "the exporter has dropped them");
    assert_eq!(statuses(&app, ["/", "/dear"].map(get)).await, [200, 429]);
    assert_eq!(counts(), [1.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_times_out_is_counted_once() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = set_default_local_recorder(&recorder);
    let counts = || {
        let page = recorder.handle().render();
        ["admitted", "timed_out"].map(|outcome| sum(&page, "weir_decisions_total", outcome))
    };
    let app = open().route("/hang", axum::routing::get(pending::<()>));
    let app = app.layer(CircuitBreakerLayer::new(touchy()));
    assert_eq!(statuses(&app, ["/", "/hang"].map(get)).await, [200, 504]);
    assert_eq!(counts(), [1.0, 1.0]);

    assert!(touchy().call(pending::<Result<(), ()>>()).await.is_err());
    assert_eq!(counts(), [1.0, 2.0]);
}

#[tokio::test]
async fn a_breaker_layers_name_is_on_its_gauge() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = set_default_local_recorder(&recorder);
    let breaker = touchy();
    let app = failing().layer(CircuitBreakerLayer::new(breaker.clone()).name("search"));
    let open_circuits = |label| sum(&recorder.handle().render(), "weir_open_circuits", label);
    assert_eq!(statuses(&app, ["/"; 2].map(get)).await, [500, 503]);
    assert_eq!([r#"limiter="search""#, ""].map(open_circuits), [1.0, 1.0]);
    breaker.reset();
    assert_eq!([r#"limiter="search""#, ""].map(open_circuits), [0.0, 0.0]);
}

#[tokio::test(start_paused = true)]
async fn every_metric_has_help_text() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = set_default_local_recorder(&recorder);
    let leaky = Memory::new(LeakyBucket::default(), Quota::per_second(1).burst(2));
    let app = failing()
        .layer(CircuitBreakerLayer::new(touchy()))
        .layer(InFlightLimitLayer::new(1))
        .layer(RateLimitLayer::new(key::global(), leaky.clock(Clock::tokio())));
    assert_eq!(statuses(&app, ["/"; 2].map(get)).await, [500, 503]);
    let page = recorder.handle().render();
    let named = |prefix| {
        let lines = page.lines().filter_map(|line| line.strip_prefix(prefix));
        lines.filter_map(|rest| rest.split(' ').next()).collect::<Vec<_>>()
    };
    assert!(named("# TYPE ").len() >= 4, "{page}");
    assert_eq!(named("# HELP "), named("# TYPE "));
}
