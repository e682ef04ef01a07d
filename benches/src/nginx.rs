//! nginx's `limit_req` and the gateway example's leaky bucket, under the same timed requests.

use std::{fs, process::Command, time::Duration};

use axum::{Router, body::Body};
use futures_util::future::join_all;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::{Instant, sleep_until};

use crate::{
    process::{Running, build},
    server::free_port,
    timing::*,
};

/// The rate is five a second. Arrivals fall 60 ms or more from the 200 ms beat of the first of
/// their run, so that no decision hangs on scheduling.
const RUNS: [&[u64]; 3] = [
    &[0, 60, 70, 80, 90, 100, 110, 120, 280, 300, 320, 700, 720, 740, 1_100],
    &[0, 300, 600, 900, 960],
    &[
        0, 100, 130, 260, 290, 320, 460, 490, 520, 660, 690, 720, 860, 890, 920, 1_060, 1_090,
        1_300, 1_500,
    ],
];
const TOLERANCE_MS: f64 = 25.0;

/// For each request, the milliseconds that it waited, or `None` if it was refused.
async fn play(port: u16) -> Vec<Option<f64>> {
    let start = Instant::now();
    let times = RUNS
        .iter()
        .zip(0..)
        .flat_map(|(run, number)| run.iter().map(move |at| number * 3_000 + at));
    join_all(times.map(async |at| {
        sleep_until(start + Duration::from_millis(at)).await;
        let (client, sent) =
            (Client::builder(TokioExecutor::new()).build_http::<Body>(), Instant::now());
        let status = client
            .get(format!("http://127.0.0.1:{port}/").parse().unwrap())
            .await
            .unwrap()
            .status();
        assert!(status == 200 || status == 429);
        (status == 200).then(|| sent.elapsed().as_secs_f64() * 1e3)
    }))
    .await
}

#[tokio::main]
pub async fn run() {
    let (gateway, dir) = (
        build("--features policy --example gateway").join("examples/gateway"),
        tempfile::tempdir().unwrap(),
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(|| async { "ok" })).into_future());

    let [theirs, ours] = [free_port(), free_port()];
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{
           access_log off; limit_req_status 429; limit_req_zone $binary_remote_addr zone=z:1m rate=5r/s;
           server {{ listen 127.0.0.1:{theirs}; location / {{ limit_req zone=z burst=4; proxy_pass {upstream}; }} }}
         }}"
    );
    fs::write(dir.path().join("nginx.conf"), config).unwrap();
    fs::write(
        dir.path().join("policy"),
        "rules: [{name: z, limits: 5/s, algorithm: leaky-bucket, burst: 5}]",
    )
    .unwrap();
    let _nginx = Running::start(
        Command::new("nginx").args(["-c", "nginx.conf", "-e", "errors", "-p"]).arg(dir.path()),
        theirs,
    );
    let _gateway = Running::start(
        Command::new(gateway)
            .stderr(std::process::Stdio::null())
            .arg(dir.path().join("policy"))
            .args([format!("127.0.0.1:{ours}"), upstream]),
        ours,
    );

    let results = tokio::join!(play(theirs), play(ours));
    table(&["", "passed at once", "waited", "refused"]);
    for (name, waits) in [("nginx", &results.0), ("gateway", &results.1)] {
        let count = |test: fn(&&Option<f64>) -> bool| waits.iter().filter(test).count() as f64;
        row(
            name,
            [
                count(|it| it.is_some_and(|ms| ms < TOLERANCE_MS)),
                count(|it| it.is_some_and(|ms| ms >= TOLERANCE_MS)),
                count(|it| it.is_none()),
            ],
        );
    }
    let gap = |(theirs, ours): (&Option<f64>, &Option<f64>)| {
        assert_eq!(theirs.is_some(), ours.is_some(), "{results:?}");
        (theirs.unwrap_or(0.0) - ours.unwrap_or(0.0)).abs()
    };
    let widest = results.0.iter().zip(&results.1).map(gap).fold(0.0, f64::max);
    assert!(widest < TOLERANCE_MS, "{results:?}");
    println!("\nThey agree on every request. Waits differ by at most {widest:.1} ms.");
}
