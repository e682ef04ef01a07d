//! Open-loop load: requests leave on a Poisson schedule, however the earlier ones fare.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{DEADLINE, Rival, Scenario, Workload};

/// One second of the scored clients' requests, by when they were sent.
#[derive(Clone, Copy, Default)]
pub struct Second {
    pub sent: f64,
    /// Answered with 200 within the deadline.
    pub good: f64,
    pub refused: f64,
}

/// Idle connections to one server.
#[derive(Clone)]
struct Connections(u16, Arc<Mutex<Vec<TcpStream>>>);

impl Connections {
    /// Whether the answer was 200. `None` if the connection failed.
    async fn send(&self, request: &str) -> Option<bool> {
        let idle = self.1.lock().unwrap().pop();
        let mut stream = match idle {
            Some(stream) => stream,
            None => TcpStream::connect(("127.0.0.1", self.0)).await.ok()?,
        };
        stream.write_all(request.as_bytes()).await.ok()?;
        // The server writes each short response whole.
        let mut response = [0; 1_024];
        stream.read(&mut response).await.ok().filter(|&length| length > 0)?;
        self.1.lock().unwrap().push(stream);
        Some(response.starts_with(b"HTTP/1.1 200"))
    }
}

fn request(client: u32, work: f64, wait: f64, header: &str) -> String {
    let [work, wait] = [work, wait].map(|seconds| (seconds * 1e6) as u64);
    format!("GET /{work}/{wait} HTTP/1.1\r\nhost: shop\r\nx-client: {client}\r\n{header}\r\n")
}

/// With a sigma of 0.5.
fn log_normal(random: &mut fastrand::Rng, mean: f64) -> f64 {
    let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
    mean * (0.5 * radius * (std::f64::consts::TAU * random.f64()).cos() - 0.125).exp()
}

/// One client keeps 200 exports going, each 25 times the usual work.
fn export(connections: &Connections, workload: Workload, from: Instant) -> JoinSet<()> {
    let mut exports = JoinSet::new();
    for seed in 0..200 {
        let (connections, mut random) = (connections.clone(), fastrand::Rng::with_seed(seed));
        exports.spawn(async move {
            sleep_until(from).await;
            loop {
                let request = request(0, log_normal(&mut random, 25.0 * workload.mean), 0.0, "");
                if connections.send(&request).await != Some(true) {
                    sleep(Duration::from_millis(100)).await;
                }
            }
        });
    }
    exports
}

/// The warm-up, the scenario, and then `after` seconds like the warm-up.
pub async fn drive(
    port: u16,
    workload: Workload,
    scenario: &Scenario,
    after: usize,
) -> Vec<Second> {
    let (connections, start) = (Connections(port, Arc::default()), Instant::now());
    let incident = workload.warm_up..workload.warm_up + workload.seconds;
    let from = start + Duration::from_secs(incident.start as u64);
    let _exports = (scenario.rival == Rival::Exports).then(|| export(&connections, workload, from));
    let (mut random, mut time, mut scored) = (fastrand::Rng::with_seed(1), 0.0, Vec::new());
    while (time as usize) < incident.end + after {
        sleep_until(start + Duration::from_secs_f64(time)).await;
        let now = if incident.contains(&(time as usize)) { scenario } else { &Scenario::CALM };
        let is_edge = now.rival == Rival::Edge && random.f64() > Scenario::CALM.load / now.load;
        let work = log_normal(&mut random, now.slowdown * workload.mean);
        let request =
            request(random.u32(1..50), work, now.wait, if is_edge { "x-edge: 1\r\n" } else { "" });
        let connections = connections.clone();
        let answer =
            tokio::spawn(async move { timeout(DEADLINE, connections.send(&request)).await });
        if !is_edge {
            scored.push((time as usize, answer));
        }
        time += -(1.0 - random.f64()).ln() / (now.load * workload.capacity());
    }
    let mut seconds = vec![Second::default(); incident.end + after];
    for (second, answer) in scored {
        let (second, answer) = (&mut seconds[second], answer.await.unwrap().ok().flatten());
        second.sent += 1.0;
        second.good += f64::from(answer == Some(true));
        second.refused += f64::from(answer == Some(false));
    }
    seconds
}
