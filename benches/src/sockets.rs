//! axum under wrk on loopback, with the server pinned to one core and wrk to another.

use std::{env, net::SocketAddr};

use axum::{
    Router,
    http::{HeaderName, HeaderValue},
    response::Response,
    routing::get,
};
use tower::util::MapResponseLayer;
use tower_weir::{Quota, RateLimitLayer};

use crate::{
    process::{Running, on_first_core},
    server::free_port,
    service::{PLENTY, governed},
    timing::*,
    wrk,
};

/// The argument that makes this program the server.
pub const SERVE: &str = "--serve";
const APPS: [&str; 6] = [
    "bare axum",
    "three constant headers",
    "tower-weir",
    "tower_governor",
    "tower-weir, refusing",
    "tower_governor, refusing",
];
const HEADERS: [(HeaderName, HeaderValue); 3] = [
    (HeaderName::from_static("x-ratelimit-limit"), HeaderValue::from_static("1000000000")),
    (HeaderName::from_static("x-ratelimit-remaining"), HeaderValue::from_static("999999999")),
    (HeaderName::from_static("x-ratelimit-reset"), HeaderValue::from_static("60")),
];
const ROUNDS: usize = 15;

#[tokio::main(flavor = "current_thread")]
pub async fn serve() {
    let [name, port] = [2, 3].map(|at| env::args().nth(at).unwrap());
    let (app, count) = (
        Router::new().route("/", get(|| async { "Hello!" })),
        if name.contains("refusing") { 1 } else { PLENTY },
    );
    let app = match name.split(',').next() {
        Some("tower-weir") => app.layer(RateLimitLayer::per_ip(Quota::per_minute(count))),
        Some("tower_governor") => app.layer(governed(count)),
        // The least that a layer which sends these headers can cost.
        Some("three constant headers") => {
            app.layer(MapResponseLayer::new(|mut response: Response| {
                for (name, value) in HEADERS {
                    response.headers_mut().insert(name, value);
                }
                response
            }))
        }
        _ => app,
    };
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await.unwrap();
}

/// Requests a second, and p99 in microseconds.
fn measure(app: &str) -> [f64; 2] {
    let (port, mut command) = (free_port(), on_first_core(env::current_exe().unwrap()));
    let _server = Running::start(command.args([SERVE, app, &port.to_string()]), port);
    let report = wrk::run(port, &[]);
    let admitted = report.requests - report.refused;
    assert!(if app.contains("refusing") { admitted <= 1.0 } else { report.refused == 0.0 });
    [report.per_second, report.p99]
}

pub fn run() {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| APPS.map(measure)).collect();
    table(&["wrk, 64 connections", "requests a second", "% of bare", "p99, µs"]);
    for (at, app) in APPS.iter().enumerate() {
        let of = |figure: &dyn Fn(&[[f64; 2]; APPS.len()]) -> f64| {
            median(rounds.iter().map(figure).collect())
        };
        row(
            app,
            [of(&|it| it[at][0]), of(&|it| 100.0 * it[at][0] / it[0][0]), of(&|it| it[at][1])],
        );
    }
}
