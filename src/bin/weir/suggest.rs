//! `weir suggest`: how busy clients get, and a limit that leaves nearly all of them alone.

use std::{cmp::Reverse, collections::HashMap, fmt::Write, time::Duration};

use anyhow::{Result, ensure};
use http::HeaderName;
use serde_json::json;
use tower_weir::{ClientIp, Memory, Quota, RateLimitLayer, SlidingLog, key::Key};

use crate::{
    log::{Logs, Summary},
    peak::Peak,
    text::{self, Count, counted},
};

const CLIENTS_SHOWN: usize = 10;
const BAR_WIDTH: u64 = 40;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    logs: Logs,
    /// The period of the limit, such as 10s, 1min or 1h
    #[arg(long, default_value = "1min", value_parser = humantime::parse_duration)]
    window: Duration,
    /// Suggest this many times the 99th percentile
    #[arg(long, default_value_t = 2.0)]
    multiple: f64,
    /// Believe the logged X-Forwarded-For from this range of proxies; may be repeated
    #[arg(long, value_name = "RANGE")]
    behind: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Each client with its peak, the highest first. Never empty.
struct Peaks(Vec<(u64, Key)>);

impl Peaks {
    /// By nearest rank.
    fn percentile(&self, percent: usize) -> u64 {
        self.0[self.0.len() - (self.0.len() * percent).div_ceil(100)].0
    }

    fn above(&self, limit: u64) -> &[(u64, Key)] {
        &self.0[..self.0.partition_point(|client| client.0 > limit)]
    }

    /// `(from, to, clients)`, in bins that double.
    fn histogram(&self) -> Vec<(u64, u64, u64)> {
        let bin = |power: u32| {
            let (from, to) = (1 << power, (2 << power) - 1);
            (from, to, (self.above(from - 1).len() - self.above(to).len()) as u64)
        };
        (0..=self.percentile(100).ilog2()).map(bin).collect()
    }
}

fn measure(options: &Options) -> Result<(Summary, Peaks)> {
    // Clients are told apart exactly as the layer would.
    let backend = Memory::new(SlidingLog, Quota::new(1, options.window)?);
    let layer = RateLimitLayer::new(ClientIp::behind(&options.behind)?, backend);
    let header = (!options.behind.is_empty()).then_some(HeaderName::from_static("x-forwarded-for"));
    let (mut clients, window) = (HashMap::<Key, Peak>::new(), options.window.as_micros() as u64);
    let mut is_usable = header.is_none();
    let summary = options.logs.read(header.as_slice(), |record, head| {
        is_usable |= !head.headers.is_empty();
        clients.entry(layer.key(head)).or_default().add(record.time, window);
    })?;
    ensure!(
        is_usable,
        "--behind needs X-Forwarded-For, which no line has: add it to the log's format, or if it is there under another name, give that format with --log-format"
    );
    let mut peaks: Vec<_> = clients.into_iter().map(|(key, peak)| (peak.most, key)).collect();
    peaks.sort_by_cached_key(|(peak, key)| (Reverse(*peak), key.reveal()));
    Ok((summary, Peaks(peaks)))
}

pub fn run(options: &Options) -> Result<String> {
    let multiple = options.multiple;
    ensure!(
        multiple > 0.0 && multiple.is_finite(),
        "--multiple is {multiple}: give a number above 0, such as 2"
    );
    let (summary, peaks) = measure(options)?;
    let [p50, p90, p99, max] = [50, 90, 99, 100].map(|percent| peaks.percentile(percent));
    // The allowance keeps 1.1 x 10 from rounding up to 12.
    let count = ((p99 as f64 * multiple - 1e-9).ceil() as u32).max(1);
    let limit = Quota::new(count, options.window)?.limits()[0];
    let (clients, touched) = (peaks.0.len() as u64, peaks.above(count.into()));
    let shown =
        touched.iter().take(CLIENTS_SHOWN).map(|(peak, key)| (*peak, summary.names.spell(key)));

    if options.json {
        let bins = peaks.histogram().into_iter();
        let mut report = json!({
            "clients": clients, "p50": p50, "p90": p90, "p99": p99, "max": max,
            "histogram": bins.map(|(from, to, clients)| json!({"from": from, "to": to, "clients": clients})).collect::<Vec<_>>(),
            "limit": limit.to_string(), "multiple": multiple, "clients_touched": touched.len(),
            "touched_most": shown.map(|(peak, client)| json!({"client": text::brief(&client), "peak": peak})).collect::<Vec<_>>(),
        });
        summary.add_to(&mut report);
        return Ok(format!("{report:#}\n"));
    }

    let mut out = String::new();
    summary.describe(&mut out)?;
    let window = text::span(options.window);
    writeln!(
        out,
        "\nThe most requests in any {window}, for each of {}:",
        counted(clients, "client")
    )?;
    writeln!(out, "  p50 {p50}, p90 {p90}, p99 {p99}, max {max}\n")?;
    let histogram = peaks.histogram();
    let fullest = histogram.iter().map(|bin| bin.2).max().unwrap_or(1);
    writeln!(out, "{:>15} {:>9}", "peak", "clients")?;
    for (from, to, clients) in histogram {
        let range = if from == to { from.to_string() } else { format!("{from}-{to}") };
        let bar = "#".repeat((clients * BAR_WIDTH).div_ceil(fullest) as usize);
        writeln!(
            out,
            "{}",
            format!("{range:>15} {:>9}  {bar}", Count(clients).to_string()).trim_end()
        )?;
    }
    writeln!(out, "\nSuggested limit: {limit}, which is {multiple} times p99.")?;
    if clients < 100 {
        writeln!(
            out,
            "With under 100 clients, p99 is the busiest one. If that is an abuser, start from p90."
        )?;
    }
    let (touched, share) = (touched.len() as u64, text::share(touched.len() as u64, clients));
    match touched {
        0 => writeln!(out, "It would have touched no client."),
        _ => writeln!(out, "It would have touched {} ({share}):", counted(touched, "client")),
    }?;
    for (peak, client) in shown {
        writeln!(out, "  {}, with a peak of {}", text::brief(&client), Count(peak))?;
    }
    Ok(out)
}
