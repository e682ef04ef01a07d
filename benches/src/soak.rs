//! Ten minutes over sockets, through one policy: a prefetched limit, new keys all the time, a cap,
//! breakers, and shedding in an overload that comes and goes. Redis is killed every 30 s and stays
//! down for 5.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, body::Body, routing::get};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use tower_weir::PolicyLayer;

use crate::{process::mebibytes, server::Server, timing::*};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::main]
pub async fn run() {
    let mut redis = Server::start();
    let policy = format!(
        "store: {{redis: '{}'}}
shedding: {{key: 'query:k'}}
rules:
  - {{name: prefetched, key: global, limits: 5000000/min}}
  - {{name: fleet, key: 'query:k', limits: 10/min, max_keys: 50000, concurrency: {{max: 4}}}}
  - {{name: local, key: 'query:k', limits: 10/h, max_keys: 100000, store: memory, breaker: {{key: 'query:k'}}}}",
        redis.url()
    );
    let layer = PolicyLayer::builder().build(policy.parse().unwrap()).unwrap();
    let (pool, start) = (Arc::new(Semaphore::new(16)), Instant::now());
    let query = async move || {
        // For the first 10 s of each 20, the database is ten times slower.
        let millis = if start.elapsed().as_secs() % 20 < 10 { 50 } else { 5 };
        drop((pool.acquire().await, sleep(Duration::from_millis(millis)).await));
    };
    let app = Router::new().route("/", get(query)).layer(layer.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );

    let (sent, shed) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let caller = |_| {
        let (sent, shed, client) = (
            sent.clone(),
            shed.clone(),
            Client::builder(TokioExecutor::new()).build_http::<Body>(),
        );
        tokio::spawn(async move {
            loop {
                // One request in ten is from the same client, which is refused.
                let key = Some(sent.fetch_add(1, Relaxed)).filter(|n| n % 10 > 0).unwrap_or(0);
                let response = client.get(format!("http://{address}/?k={key}").parse().unwrap());
                let response = timeout(5 * SECOND, response).await.unwrap().unwrap();
                let status = response.status().as_u16();
                std::assert_matches!((status, key), (200 | 503, _) | (429, 0));
                shed.fetch_add(u64::from(status == 503), Relaxed);
                response.into_body().collect().await.unwrap();
            }
        })
    };
    let callers: Vec<_> = (0..200).map(caller).collect();
    table(&["minute", "thousand requests", "thousand shed", "MiB", "tasks", "threads"]);
    for minute in 1..=10 {
        for _ in 0..2 {
            redis.kill();
            sleep(5 * SECOND).await;
            redis.resume();
            sleep(25 * SECOND).await;
            assert!(redis.query::<u64>("DBSIZE") > 0, "it did not go back to Redis");
        }
        assert!(!callers.iter().any(|caller| caller.is_finished()));
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        let memory = mebibytes(std::process::id(), "VmRSS").unwrap();
        let threads = std::fs::read_dir("/proc/self/task").unwrap().count();
        let [sent, shed] = [&sent, &shed].map(|count| count.load(Relaxed) as f64 / 1e3);
        row(&minute.to_string(), [sent, shed, memory, tasks as f64, threads as f64]);
    }
    callers.iter().for_each(|caller| caller.abort());
    sleep(2 * SECOND).await;
    assert_eq!(layer.shedder().unwrap().in_flight(), 0);
}
