//! From a line of a file to a request: takes off the wrappers, then finds the format.

use memchr::memchr;
use smallvec::SmallVec;

use super::{
    format::{Detector, Formats},
    lines::{Line, MAX_LINE},
    record::{Builder, Record},
    skip::Skip,
    wrapper::{self, Runtime, Wrapper},
};

const MAX_WRAPPERS: usize = 6;

/// How a line was read.
#[derive(Clone, PartialEq)]
pub(super) struct Layout {
    pub(super) format: &'static str,
    /// The outermost first.
    pub(super) wrappers: SmallVec<Wrapper, MAX_WRAPPERS>,
}

pub(super) struct Entry {
    pub(super) record: Record,
    pub(super) layout: Layout,
    /// The requests that it stands for: 1, unless syslog folded equal lines into it.
    pub(super) count: usize,
}

/// Reads the lines of one file.
pub(super) struct EntryReader {
    runtime: Runtime,
    detector: Detector,
}

impl EntryReader {
    pub(super) fn new(formats: &Formats) -> Self {
        Self { runtime: Runtime::default(), detector: Detector::new(formats) }
    }

    /// `None` for a line that is blank, or that the next one continues.
    pub(super) fn read(
        &mut self,
        line: &Line,
        builder: &mut Builder,
    ) -> Result<Option<Entry>, Skip> {
        let text = line.text();
        // Every request after the first would pass for further fields.
        if memchr(b'\r', text.trim_ascii_end().as_bytes()).is_some() {
            return Err(Skip::CarriageReturn);
        }
        if line.length > MAX_LINE {
            return Err(Skip::TooLong);
        }
        let Some((text, runtime)) = self.runtime.open(&text) else { return Ok(None) };
        if text.len() > MAX_LINE && runtime.is_some() {
            return Err(Skip::TooLong);
        }
        let mut text = text.trim_ascii();
        let (mut wrappers, mut count) = (SmallVec::new(), 1);
        if let Some(runtime) = runtime {
            wrappers.push(runtime);
        }
        // The line as it was before each prefix came off.
        let mut unpeeled = SmallVec::<&str, MAX_WRAPPERS>::new();
        while wrappers.len() < MAX_WRAPPERS
            && let Some((rest, wrapper)) = wrapper::peel(text)
        {
            unpeeled.push(text);
            wrappers.push(wrapper);
            (text, count) = wrapper::repeats(rest).unwrap_or((rest, count));
        }
        if text.is_empty() && unpeeled.is_empty() {
            return Ok(None);
        }
        let (format, fields) = loop {
            match (self.detector.read(text, &builder.wanted), unpeeled.pop()) {
                // A given format may itself start with what looks like a prefix, such as a time.
                (Err(Skip::NotGivenFormat), Some(outer)) => (text, _) = (outer, wrappers.pop()),
                (result, _) => break result?,
            }
        };
        wrappers.dedup();
        let record = builder.build(fields, format)?;
        Ok(Some(Entry { record, layout: Layout { format, wrappers }, count }))
    }

    /// Lets later lines show which format the file is in.
    pub(super) fn learn_from<'a>(
        &mut self,
        lines: impl Iterator<Item = &'a Line>,
        builder: &mut Builder,
    ) {
        let unfinished = std::mem::take(&mut self.runtime);
        for line in lines {
            // Each is read again in its turn, and any fault is counted then.
            let _ = self.read(line, builder);
        }
        self.runtime = unfinished;
    }
}
