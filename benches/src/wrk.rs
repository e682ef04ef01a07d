//! wrk on the second core, against a server on loopback.

use std::process::Command;

pub struct Report {
    pub per_second: f64,
    /// In microseconds.
    pub p99: f64,
    pub requests: f64,
    pub refused: f64,
}

/// 64 connections for two seconds. `options` go to wrk.
pub fn run(port: u16, options: &[&str]) -> Report {
    let mut command = Command::new("taskset");
    command.args("-c 1 wrk -t1 -c64 -d2s --latency".split(' ')).args(options);
    let output = command.arg(format!("http://127.0.0.1:{port}/")).output().unwrap();
    assert!(output.status.success(), "is wrk installed?");
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(!report.contains("Socket errors"), "{report}");
    let word = |line: &str, at: usize| {
        report.lines().find(|it| it.contains(line))?.split_whitespace().nth(at)
    };
    let number = |line, at| word(line, at).map_or(0.0, |it| it.parse::<f64>().unwrap());
    let (p99, unit) = word(" 99%", 1).map(|it| it.split_at(it.len() - 2)).unwrap();
    Report {
        per_second: number("Requests/sec", 1),
        p99: p99.parse::<f64>().unwrap() * if unit == "ms" { 1e3 } else { 1.0 },
        requests: number("requests in", 0),
        refused: number("Non-2xx", 4),
    }
}
