//! Reads access logs as one stream of requests, in order of time.

mod address;
mod entry;
mod fields;
mod format;
mod json;
mod lines;
mod names;
mod notes;
mod record;
mod skip;
mod source;
mod summary;
mod text;
mod time;
mod wrapper;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, HashSet},
    path::PathBuf,
    sync::mpsc::{SyncSender, sync_channel},
    thread,
};

use anyhow::{Context, Result, ensure};
use http::{HeaderName, Request, request::Parts};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::tz::TimeZoneDatabase;

use format::Formats;
pub use names::Names;
use record::Builder;
pub use record::Record;
use skip::Skip;
use source::Source;
pub use summary::Summary;

/// How far from its place a line may be. It bounds the memory that sorting takes.
const REORDER_LINES: usize = 100_000;
const REORDER_BYTES: usize = 128 << 20;
const BATCH: usize = 25_000;

#[derive(clap::Args)]
pub struct Logs {
    /// Access logs, in any order; plain or gzip; - for standard input
    ///
    /// The usual formats of nginx, Apache, Caddy, Traefik, APISIX, ingress-nginx, AWS ALB, Envoy,
    /// Istio and HAProxy are recognised, also inside a container's log or syslog.
    #[arg(value_name = "LOG", required = true)]
    paths: Vec<PathBuf>,
    /// The logs' format: a known one's name, or your own in the syntax of nginx's log_format
    ///
    /// For example: --log-format '$remote_addr [$time_local] "$request" $status'
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// The zone of logged times that have none, such as Europe/Paris
    #[arg(long, value_name = "ZONE")]
    log_zone: Option<String>,
}

impl Logs {
    /// Calls `each` with every request and its head, which holds `Host` and the `headers` that
    /// were logged. Parsing runs on a second thread.
    pub fn read(
        &self,
        headers: &[HeaderName],
        mut each: impl FnMut(&Record, &mut Parts),
    ) -> Result<Summary> {
        let (sender, batches) = sync_channel(1);
        thread::scope(|scope| {
            let reader = scope.spawn(|| self.merge(headers, sender));
            let mut head = Request::new(()).into_parts().0;
            for mut record in batches.into_iter().flatten() {
                record.move_into(&mut head);
                each(&record, &mut head);
            }
            reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Always reads on in the file that is furthest behind, and sorts what gathers.
    fn merge(&self, headers: &[HeaderName], out: SyncSender<Vec<Record>>) -> Result<Summary> {
        let zone =
            self.log_zone.as_deref().map(|name| TimeZoneDatabase::bundled().get(name)).transpose();
        let zone = zone.context("--log-zone takes a name such as UTC or Europe/Paris")?;
        let (mut builder, mut summary) = (Builder::new(headers, zone), Summary::default());
        let bar = self.bar()?;
        let mut sources = self.open(&bar, &mut summary)?;
        let mut turns: BinaryHeap<_> = (0..sources.len()).map(|at| Reverse((0, at))).collect();
        let (mut held, mut sorted, mut bytes) = (Vec::new(), 0, 0);
        while let Some(Reverse((_, at))) = turns.pop() {
            let source = &mut sources[at];
            let (name, records) = source.take();
            for (line, record) in records {
                if record.time < summary.span.1 {
                    summary.skip(name, line, Skip::OutOfOrder);
                } else {
                    bytes += record.size();
                    held.push(record);
                }
            }
            if held.len() >= REORDER_LINES + BATCH || bytes >= REORDER_BYTES {
                sort(&mut held, sorted);
                let batch: Vec<_> = held.drain(..BATCH.min(held.len() / 2)).collect();
                bytes -= batch.iter().map(Record::size).sum::<usize>();
                sorted = held.len();
                send(batch, &mut summary, &out);
            }
            source.read_ahead(&mut builder, &mut summary)?;
            let earliest = source.ahead.iter().map(|(_, record)| record.time).min();
            turns.extend(earliest.map(|time| Reverse((time, at))));
        }
        sort(&mut held, sorted);
        send(held, &mut summary, &out);
        ensure!(summary.requests > 0, "{}: there is no request in it", sources[0].name);
        note_copies(&sources, &mut summary);
        summary.names = builder.names;
        Ok(summary)
    }

    /// Opens each file once, however many arguments name it.
    fn open(&self, bar: &ProgressBar, summary: &mut Summary) -> Result<Vec<Source>> {
        let stdins = self.paths.iter().filter(|path| path.as_os_str() == "-").count();
        ensure!(stdins < 2, "standard input can be read only once: give - once");
        let formats = match &self.log_format {
            Some(text) => text.parse().context("--log-format")?,
            None => Formats::all()?,
        };
        let (mut sources, mut opened) = (Vec::new(), HashSet::new());
        for path in &self.paths {
            if opened.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
                sources.push(Source::open(path, &formats, bar)?);
            } else {
                let name = crate::text::line(&path.to_string_lossy());
                summary.notes.files.push(format!("{name} was given twice, and read once"));
            }
        }
        Ok(sources)
    }

    /// It draws only on a terminal.
    fn bar(&self) -> Result<ProgressBar> {
        let size = |path: &PathBuf| Some(path.metadata().ok().filter(|it| it.is_file())?.len());
        let (bar, template) = match self.paths.iter().map(size).sum() {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes} read"),
        };
        Ok(bar
            .with_style(ProgressStyle::with_template(template)?)
            .with_finish(ProgressFinish::AndClear))
    }
}

/// The first `sorted` records are in order already, and most of them need not be looked at.
fn sort(records: &mut [Record], sorted: usize) {
    let earliest = records[sorted..].iter().map(|record| record.time).min().unwrap_or(u64::MAX);
    let settled = records[..sorted].partition_point(|record| record.time <= earliest);
    records[settled..].sort_by_cached_key(|record| record.time);
}

fn send(records: Vec<Record>, summary: &mut Summary, out: &SyncSender<Vec<Record>>) {
    let (Some(first), Some(last)) = (records.first(), records.last()) else { return };
    summary.span = (if summary.requests == 0 { first.time } else { summary.span.0 }, last.time);
    summary.requests += records.len() as u64;
    // The other end goes away only in a panic, which is reported there.
    let _ = out.send(records);
}

/// Two servers can log the same health check first, so this is a note and both files count.
fn note_copies(sources: &[Source], summary: &mut Summary) {
    let mut openings = HashMap::new();
    for Source { name, opening, .. } in sources {
        if let Some(other) = opening.as_ref().and_then(|line| openings.insert(line, name)) {
            summary.notes.files.push(format!(
                "{other} and {name} begin with the same line. If one is a copy, leave it out: its \
                 requests count twice"
            ));
        }
    }
}
