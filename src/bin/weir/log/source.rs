//! One log file, read a few requests ahead.

use std::{io, path::Path};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;

use super::{
    Record, Summary,
    entry::{Entry, EntryReader},
    format::Formats,
    json,
    lines::{Line, Lines, MAX_UNREAD},
    record::Builder,
    skip::Skip,
};
use crate::text;

/// Enough that one line with a wrong date does not decide the file's turn.
const AHEAD: usize = 64;

pub(super) struct Source {
    pub(super) name: String,
    /// The next requests, with their line numbers.
    pub(super) ahead: Vec<(u64, Record)>,
    /// The first line that held a request.
    pub(super) opening: Option<String>,
    lines: Lines,
    reader: EntryReader,
    line: Line,
    number: u64,
    requests: u64,
    /// The format of the last of `ahead`, unless its double has been seen.
    last_format: Option<&'static str>,
    /// Until a line has been read: the most telling one that could not be, and the bytes so far.
    unread: Option<(u64, Skip)>,
    unread_bytes: usize,
    /// The first line that fitted two formats, and how many have.
    ambiguous: Option<(u64, Skip)>,
    ambiguous_lines: u64,
    has_peeked: bool,
}

impl Source {
    pub(super) fn open(path: &Path, formats: &Formats, bar: &ProgressBar) -> Result<Self> {
        let stdin = path.as_os_str() == "-";
        let name =
            text::line(&if stdin { "standard input".into() } else { path.to_string_lossy() });
        Ok(Self {
            lines: Lines::open(path, bar).with_context(|| format!("cannot read {name}"))?,
            name,
            ahead: Vec::new(),
            opening: None,
            reader: EntryReader::new(formats),
            line: Line::default(),
            number: 0,
            requests: 0,
            last_format: None,
            unread: None,
            unread_bytes: 0,
            ambiguous: None,
            ambiguous_lines: 0,
            has_peeked: false,
        })
    }

    /// Removes the requests that are ready. The last waits, since the next line may be its double.
    pub(super) fn take(&mut self) -> (&str, impl Iterator<Item = (u64, Record)>) {
        let waiting = usize::from(self.line.length > 0);
        (&self.name, self.ahead.drain(..self.ahead.len().saturating_sub(waiting)))
    }

    /// Leaves `ahead` empty at the end of the file.
    pub(super) fn read_ahead(
        &mut self,
        builder: &mut Builder,
        summary: &mut Summary,
    ) -> Result<()> {
        while self.ahead.len() < AHEAD {
            self.number += 1;
            let entry = self.next_entry(builder);
            match entry
                .with_context(|| format!("cannot read {}, line {}", self.name, self.number))?
            {
                _ if self.line.length == 0 || self.unread_bytes >= MAX_UNREAD => {
                    return self.finish();
                }
                Ok(Some(entry)) => self.add(entry, summary),
                Ok(None) => {}
                Err(cause) => self.skip(cause, summary),
            }
        }
        Ok(())
    }

    fn next_entry(&mut self, builder: &mut Builder) -> io::Result<Result<Option<Entry>, Skip>> {
        self.lines.next(&mut self.line)?;
        let entry = self.reader.read(&self.line, builder);
        if self.has_peeked || !matches!(entry, Err(Skip::Ambiguous(..))) {
            return Ok(entry);
        }
        self.has_peeked = true;
        self.reader.learn_from(self.lines.peek()?, builder);
        Ok(self.reader.read(&self.line, builder))
    }

    fn add(&mut self, entry: Entry, summary: &mut Summary) {
        if self.is_double(&entry) {
            self.last_format = None;
            summary.notes.doubles += 1;
            return;
        }
        self.lines.is_log = true;
        self.opening.get_or_insert_with(|| self.line.text().into());
        self.last_format = Some(entry.layout.format);
        self.requests += entry.count as u64;
        summary.count(&entry);
        for record in std::iter::repeat_n(entry.record, entry.count) {
            self.ahead.push((self.number, record));
        }
    }

    /// A server with two access logs on one stream writes each request in one format, then in the
    /// other. Two lines in one format are two requests, however alike.
    fn is_double(&self, entry: &Entry) -> bool {
        let (Some(last), format) = (self.last_format, entry.layout.format) else { return false };
        last != format
            && !(json::NAMES.contains(&last) && json::NAMES.contains(&format))
            && self.ahead.last().is_some_and(|(_, record)| record.is_same_request(&entry.record))
    }

    fn skip(&mut self, cause: Skip, summary: &mut Summary) {
        match cause {
            Skip::NotAccessLog => summary.notes.other_logs += 1,
            _ => summary.skip(&self.name, self.number, cause),
        }
        if let Skip::Ambiguous(..) = cause {
            self.ambiguous.get_or_insert((self.number, cause));
            self.ambiguous_lines += 1;
        }
        self.lines.is_log |= cause == Skip::NoRequest;
        if !self.lines.is_log {
            self.unread_bytes += self.line.length;
            // A server's start-up messages come first, and say nothing of its access log.
            let is_vague = |it: Skip| matches!(it, Skip::UnknownFormat | Skip::NoTime);
            if self.unread.is_none_or(|(_, first)| is_vague(first) && !is_vague(cause)) {
                self.unread = Some((self.number, cause));
            }
        }
    }

    /// An empty file is fine among others: it is what a log looks like just after rotation.
    fn finish(&self) -> Result<()> {
        let name = &self.name;
        if let Some((line, cause)) = self.ambiguous.filter(|_| self.ambiguous_lines > self.requests)
        {
            bail!("{name}, line {line}: {cause}");
        }
        if let Some((line, cause)) = self.unread.filter(|_| !self.lines.is_log) {
            bail!("{name}: no line is readable (line {line}: {cause}){}", cause.fix());
        }
        Ok(())
    }
}
