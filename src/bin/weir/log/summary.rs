//! What reading found apart from the requests, and how a report says it.

use std::fmt::{self, Write};

use serde_json::{Value, json};

use super::{
    Names,
    entry::{Entry, Layout},
    notes::Notes,
    skip::Skip,
};
use crate::text::{self, counted};

const SKIPS_SHOWN: usize = 5;

#[derive(Default)]
pub struct Summary {
    pub requests: u64,
    pub names: Names,
    pub(super) notes: Notes,
    /// The times of the first and last request.
    pub(super) span: (u64, u64),
    skipped: u64,
    first_skipped: Vec<String>,
    /// Each with the requests that were read in it.
    layouts: Vec<(Layout, u64)>,
}

impl Summary {
    pub(super) fn skip(&mut self, file: &str, line: u64, cause: Skip) {
        self.skipped += 1;
        if self.first_skipped.len() < SKIPS_SHOWN {
            self.first_skipped.push(format!("{file}, line {line}: {cause}"));
        }
    }

    pub(super) fn count(&mut self, entry: &Entry) {
        let count = entry.count as u64;
        self.notes.add(&entry.record, count);
        match self.layouts.iter_mut().find(|it| it.0 == entry.layout) {
            Some((_, requests)) => *requests += count,
            None => self.layouts.push((entry.layout.clone(), count)),
        }
    }

    /// The opening lines of a report.
    pub fn describe(&self, out: &mut String) -> fmt::Result {
        let [from, to] = [self.span.0, self.span.1].map(|time| text::utc(time, "%F %T"));
        writeln!(out, "{}, from {from} to {to} UTC.", counted(self.requests, "request"))?;
        for (layout, requests) in &self.layouts {
            write!(out, "Format: {}", layout.format)?;
            for wrapper in layout.wrappers.iter().rev() {
                write!(out, ", inside {}", wrapper.name())?;
            }
            if self.layouts.len() > 1 {
                write!(out, " ({})", counted(*requests, "request"))?;
            }
            writeln!(out, ".")?;
        }
        if self.skipped > 0 {
            writeln!(out, "Skipped {}, starting with:", counted(self.skipped, "line"))?;
        }
        self.first_skipped.iter().try_for_each(|skip| writeln!(out, "  {skip}"))?;
        self.notes.sentences().iter().try_for_each(|note| writeln!(out, "Note: {note}."))
    }

    /// Adds the same to a report in JSON.
    pub fn add_to(&self, report: &mut Value) {
        let format = |(layout, requests): &(Layout, u64)| {
            let wrappers: Value = layout.wrappers.iter().map(|it| it.name()).collect();
            json!({"format": layout.format, "wrappers": wrappers, "requests": requests})
        };
        report["requests"] = self.requests.into();
        report["formats"] = self.layouts.iter().map(format).collect();
        report["skipped_lines"] = self.skipped.into();
        report["first_skipped"] = self.first_skipped.clone().into();
        report["notes"] = self.notes.sentences().into();
    }
}
