//! `weir` on generated logs: 50,000 clients of skewed popularity, 200 requests a second, each up
//! to three seconds out of order.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{process, timing::*};

const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0";
const ONE_RULE: &str = "rules: [{name: all, limits: 100/min}]";

fn generate(path: &Path, lines: usize, json: bool) {
    let (mut out, mut random) =
        (BufWriter::new(File::create(path).unwrap()), fastrand::Rng::with_seed(1));
    for line in 0..lines {
        let (client, second) =
            (ip(50_000_f64.powf(random.f64()) as usize), line / 200 + random.usize(..3));
        let path = format!(
            "/{}/{}",
            ["orders", "search", "static/img"][random.usize(..3)],
            random.u32(..100_000)
        );
        let time = format!("{:02}:{:02}:{:02}", second / 3_600, second / 60 % 60, second % 60);
        if json {
            writeln!(out, r#"{{"time_iso8601":"2026-03-01T{time}+00:00","remote_addr":"{client}","request":"GET {path} HTTP/1.1","status":200,"body_bytes_sent":512,"http_referer":"","http_user_agent":"{AGENT}"}}"#)
        } else {
            writeln!(out, r#"{client} - - [01/Mar/2026:{time} +0000] "GET {path} HTTP/1.1" 200 512 "-" "{AGENT}""#)
        }.unwrap();
    }
    out.into_inner().unwrap().sync_all().unwrap();
}

pub fn run() {
    let (weir, dir) =
        (process::build("--features cli --bin weir").join("weir"), tempfile::tempdir().unwrap());
    fs::write(dir.path().join("one"), ONE_RULE).unwrap();
    fs::write(dir.path().join("sample"), include_str!("../../examples/policy.yaml")).unwrap();
    table(&["weir", "thousand lines a second", "peak MiB"]);
    for (log, lines, json) in [
        ("1M Combined", 1_000_000, false),
        ("10M Combined", 10_000_000, false),
        ("1M JSON", 1_000_000, true),
    ] {
        if !wanted(log) {
            continue;
        }
        generate(&dir.path().join("log"), lines, json);
        for (name, words) in [
            ("replay, one rule", "replay one"),
            ("replay, the sample policy", "replay sample"),
            ("suggest", "suggest"),
        ] {
            let mut memory = 0.0;
            let round = |_| {
                let (mut command, start) = (Command::new(&weir), Instant::now());
                command.args(words.split(' ')).args(["log", "--json"]).current_dir(&dir);
                let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
                while child.try_wait().unwrap().is_none() {
                    memory = process::mebibytes(child.id(), "VmHWM").unwrap_or(memory);
                    sleep(Duration::from_millis(5));
                }
                let (seconds, report) =
                    (start.elapsed().as_secs_f64(), child.wait_with_output().unwrap());
                assert!(
                    String::from_utf8_lossy(&report.stdout)
                        .contains(&format!("\"requests\": {lines},"))
                );
                lines as f64 / seconds / 1e3
            };
            let rate = median((0..3).map(round).collect());
            row(&format!("{name}, {log} lines"), [rate, memory]);
        }
    }
}
