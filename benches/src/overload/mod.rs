//! Goodput under overload, over real sockets. The servers run on one core and the load on another.
//!
//! On the pool, where work is waiting, every protection runs at once. On CPU-bound work they take
//! turns, and only the two peers that did best on the pool take part.

mod chart;
mod load;
pub mod server;

use std::{env, fs, time::Duration};

use futures_util::future::join_all;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{
    process::{Running, on_first_core},
    server::free_port,
    timing::*,
};
use load::Second;
use server::{PEERS, PLAIN, POOL_SIZE, SERVE};

const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    workers: usize,
    /// The seconds of work in a request.
    mean: f64,
    warm_up: usize,
    seconds: usize,
}

const POOL: Workload =
    Workload { name: "pool", workers: POOL_SIZE, mean: 0.05, warm_up: 5, seconds: 20 };
const CPU: Workload = Workload { name: "cpu", workers: 1, mean: 0.002, warm_up: 2, seconds: 8 };

impl Workload {
    fn capacity(self) -> f64 {
        self.workers as f64 / self.mean
    }
}

struct Scenario {
    name: &'static str,
    /// As a share of the healthy capacity.
    load: f64,
    slowdown: f64,
    /// Seconds added to each request that take no worker.
    wait: f64,
    rival: Rival,
}

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    None,
    /// All but half the capacity is of low priority, and is not scored.
    Edge,
    Exports,
}

impl Scenario {
    const CALM: Self =
        Self { name: "half load", load: 0.5, slowdown: 1.0, wait: 0.0, rival: Rival::None };
    const ALL: [Self; 6] = [
        Self::CALM,
        Self { name: "3x overload", load: 3.0, ..Self::CALM },
        Self { name: "10x slowdown", slowdown: 10.0, ..Self::CALM },
        Self { name: "200 ms more", wait: 0.2, ..Self::CALM },
        Self { name: "edge flood", load: 3.0, rival: Rival::Edge, ..Self::CALM },
        Self { name: "exports", rival: Rival::Exports, ..Self::CALM },
    ];
    const SLOWDOWN: usize = 2;

    /// Good answers in the incident, in percent of the smaller of the load and the capacity.
    fn goodput(&self, workload: Workload, seconds: &[Second]) -> f64 {
        let incident = &seconds[workload.warm_up..][..workload.seconds];
        let [sent, good] = [|it: &Second| it.sent, |it: &Second| it.good]
            .map(|it| incident.iter().map(it).sum::<f64>());
        100.0 * good / sent.min(workload.capacity() / self.slowdown * workload.seconds as f64)
    }
}

async fn measure(protection: &str, workload: Workload, scenario: &Scenario) -> Vec<Second> {
    let (port, mut command) = (free_port(), on_first_core(env::current_exe().unwrap()));
    let _server =
        Running::start(command.args([SERVE, protection, workload.name, &port.to_string()]), port);
    // Let the other servers start before any load does.
    tokio::time::sleep(Duration::from_millis(300)).await;
    let is_drawn = workload.name == POOL.name && scenario.slowdown > 1.0;
    load::drive(port, workload, scenario, if is_drawn { 10 } else { 0 }).await
}

/// Prints a table from the runs of each scenario. Returns each protection's mean goodput.
fn report(workload: Workload, protections: &[&str], runs: &[Vec<Vec<Second>>]) -> Vec<f64> {
    let (title, names) = (format!("goodput %, {}", workload.name), Scenario::ALL.map(|it| it.name));
    table(&[&[&*title][..], &names, &["worst", "refused at half load"]].concat());
    let mut means = Vec::new();
    for (at, protection) in protections.iter().enumerate() {
        let goodputs =
            Scenario::ALL.iter().zip(runs).map(|(it, runs)| it.goodput(workload, &runs[at]));
        let goodputs = Vec::from_iter(goodputs);
        let worst = goodputs.iter().copied().fold(f64::MAX, f64::min);
        let cells: String =
            goodputs.iter().chain([&worst]).map(|it| format!(" {it:.1} |")).collect();
        let refused: f64 = runs[0][at].iter().map(|it| it.refused).sum();
        println!("| {protection} |{cells} {refused} |");
        means.push(goodputs.iter().sum::<f64>() / goodputs.len() as f64);
    }
    means
}

/// The best algorithm of each of the two best crates.
fn best_two(means: &[f64]) -> Vec<&'static str> {
    let mut ranked = Vec::from_iter(PEERS.into_iter().zip(means));
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let (first, of_crate) = (ranked[0].0, |peer: &'static str| peer.split(',').next());
    let second = ranked.iter().find(|it| of_crate(it.0) != of_crate(first));
    vec![first, second.unwrap().0]
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() {
    let mut core = CpuSet::new();
    core.set(1);
    sched_setaffinity(None, &core).unwrap();

    let (mut all, mut runs) = ([&PLAIN[..], &PEERS].concat(), Vec::new());
    all.retain(|protection| wanted(protection));
    for scenario in &Scenario::ALL {
        runs.push(join_all(all.iter().map(|it| measure(it, POOL, scenario))).await);
    }
    let (means, mut finalists) = (report(POOL, &all, &runs), all.clone());
    if all.len() == PLAIN.len() + PEERS.len() {
        finalists = [&PLAIN[..], &best_two(&means[PLAIN.len()..])].concat();
        let slowdown = all.iter().zip(&runs[Scenario::SLOWDOWN]);
        let drawn =
            slowdown.filter(|it| finalists[..4].contains(it.0)).map(|it| (*it.0, &it.1[..]));
        let svg = chart::draw(&Vec::from_iter(drawn), POOL, POOL.capacity() / 10.0);
        fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/overload.svg"), svg).unwrap();
    }

    runs.clear();
    for scenario in &Scenario::ALL {
        let mut turns = Vec::new();
        for protection in &finalists {
            turns.push(measure(protection, CPU, scenario).await);
        }
        runs.push(turns);
    }
    report(CPU, &finalists, &runs);
}
