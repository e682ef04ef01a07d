//! The lines of one file, plain or gzip, with a way to look ahead.

use std::{
    borrow::Cow,
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;

pub(super) const MAX_LINE: usize = 64 << 10;
/// After this much with nothing readable, a file is not a log.
pub(super) const MAX_UNREAD: usize = 64 << 20;
const PEEK_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Line {
    /// Cut short if it is longer than `MAX_LINE`.
    bytes: Vec<u8>,
    /// Its whole length, which is 0 at the end of the file.
    pub(super) length: usize,
}

impl Line {
    /// Without its line break.
    pub(super) fn text(&self) -> Cow<'_, str> {
        let bytes = self.bytes.strip_suffix(b"\n").unwrap_or(&self.bytes);
        let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes).trim_ascii_start();
        // The lossy call alone is several times slower on clean text.
        str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from)
    }
}

pub(super) struct Lines {
    reader: BufReader<Box<dyn Read>>,
    peeked: VecDeque<Line>,
    /// Until it is set, the search for the end of a line stops after `MAX_UNREAD`.
    pub(super) is_log: bool,
}

impl Lines {
    pub(super) fn open(path: &Path, bar: &ProgressBar) -> io::Result<Self> {
        let raw: Box<dyn Read> = if path.as_os_str() == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut raw = BufReader::new(bar.wrap_read(raw));
        let is_gzip = raw.fill_buf()?.starts_with(&[0x1f]);
        let plain: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) };
        let decoded: Box<dyn Read> = Box::new(DecodeReaderBytesBuilder::new().build(plain));
        let reader = BufReader::with_capacity(MAX_LINE, decoded);
        Ok(Self { reader, peeked: VecDeque::new(), is_log: false })
    }

    /// Puts the next line in `line`.
    pub(super) fn next(&mut self, line: &mut Line) -> io::Result<()> {
        match self.peeked.pop_front() {
            Some(peeked) => *line = peeked,
            None => self.read(line)?,
        }
        Ok(())
    }

    /// The next 4 MiB of lines, which `next` will still give.
    pub(super) fn peek(&mut self) -> io::Result<impl Iterator<Item = &Line>> {
        let mut bytes = 0;
        while bytes < PEEK_BYTES && self.peeked.back().is_none_or(|last| last.length > 0) {
            let mut line = Line::default();
            self.read(&mut line)?;
            bytes += line.length + size_of::<Line>();
            self.peeked.push_back(line);
        }
        Ok(self.peeked.iter())
    }

    fn read(&mut self, line: &mut Line) -> io::Result<()> {
        line.bytes.clear();
        line.length =
            (&mut self.reader).take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line.bytes)?;
        if line.length > MAX_LINE && !line.bytes.ends_with(b"\n") {
            let most = if self.is_log { u64::MAX } else { MAX_UNREAD as u64 };
            line.length += (&mut self.reader).take(most).skip_until(b'\n')?;
        }
        Ok(())
    }
}
