//! `weir replay`: what a policy would have done to logged requests.

mod chart;
mod report;
mod tally;

use std::{
    fs,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use http::header::HOST;
use tower_weir::{Policy, policy::Simulation};

use crate::log::Logs;
use chart::Timeline;
use report::Report;
use tally::Tally;

#[derive(clap::Args)]
pub struct Options {
    /// The policy, in YAML
    policy: PathBuf,
    #[command(flatten)]
    logs: Logs,
    /// Also plot admitted and refused requests over time
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<String> {
    // `--chart *.log` must not write over the first log.
    let is_svg = |path: &PathBuf| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg"));
    ensure!(
        options.chart.as_ref().is_none_or(is_svg),
        "the chart is an SVG: give --chart a name that ends in .svg"
    );
    let mut simulation = Simulation::new(&Policy::from_file(&options.policy)?)?;
    let mut tallies: Vec<_> = simulation.rules().iter().cloned().map(Tally::new).collect();
    // The headers that the policy reads and no line has had yet.
    let mut unlogged = simulation.headers().to_vec();
    if tallies.iter().any(|tally| tally.rule.by_host) && !unlogged.contains(&HOST) {
        unlogged.push(HOST);
    }
    let (mut timeline, mut whole_seconds) = (Timeline::default(), true);
    let summary = options.logs.read(&unlogged.clone(), |record, head| {
        if !head.headers.is_empty() {
            unlogged.retain(|name| !head.headers.contains_key(name));
        }
        whole_seconds &= record.time.is_multiple_of(1_000_000);
        let time = UNIX_EPOCH + Duration::from_micros(record.time);
        let replayed = simulation.request(time, head, record.status);
        timeline.add(record.time, replayed.refused);
        replayed.rulings.iter().for_each(|it| tallies[it.rule].add(record.time, it, &replayed));
    })?;
    if let Some(path) = &options.chart {
        fs::write(path, timeline.svg()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let report =
        Report { summary, tallies, unlogged, whole_seconds, refused: timeline.totals()[1] };
    Ok(if options.json { format!("{:#}\n", report.json()) } else { report.words()? })
}
