//! Chooses the format of each line: the one that was given, or the known one that fits best.

use std::{str::FromStr, sync::Arc};

use anyhow::{Error, Result, ensure};
use http::HeaderName;

use super::{
    fields::Fields,
    json,
    skip::Skip,
    text::{KNOWN, Pattern},
};

/// The formats that a line may be in.
#[derive(Clone)]
pub(super) struct Formats {
    patterns: Arc<[(&'static str, Pattern)]>,
    reads_json: bool,
    /// Whether `--log-format` chose them.
    is_given: bool,
}

impl Formats {
    pub(super) fn all() -> Result<Self> {
        Ok(Self { patterns: known(|_| true)?, reads_json: true, is_given: false })
    }
}

/// A known format's name, or a `log_format`.
impl FromStr for Formats {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let reads_json = json::NAMES.contains(&text);
        let patterns = if text.contains('$') {
            [("custom", text.parse()?)].into()
        } else {
            known(|name| name == text)?
        };
        let mut names: Vec<_> = KNOWN.iter().map(|it| it.name).collect();
        names.dedup();
        ensure!(
            reads_json || !patterns.is_empty(),
            "give one of {}, json; or nginx's variables in single quotes, such as \
             '$remote_addr [$time_local] \"$request\" $status'",
            names.join(", ")
        );
        Ok(Self { patterns, reads_json, is_given: true })
    }
}

fn known(keep: impl Fn(&str) -> bool) -> Result<Arc<[(&'static str, Pattern)]>> {
    let kept = KNOWN.iter().filter(|it| keep(it.name));
    kept.map(|it| Ok((it.name, it.layout.concat().parse()?))).collect()
}

/// Picks among [`Formats`] for one file, and learns from the lines that only one of them explains.
pub(super) struct Detector {
    formats: Formats,
    /// For each pattern, the lines that it fitted better than any other.
    wins: Vec<u64>,
    /// The pattern with the most wins, which is tried first.
    usual: Option<usize>,
    /// The patterns that extend it, and so may explain more of a line that it fits.
    longer: Vec<usize>,
}

impl Detector {
    pub(super) fn new(formats: &Formats) -> Self {
        Self {
            wins: vec![0; formats.patterns.len()],
            formats: formats.clone(),
            usual: None,
            longer: Vec::new(),
        }
    }

    /// The format's name, and the line's fields.
    pub(super) fn read<'a>(
        &mut self,
        line: &'a str,
        wanted: &[HeaderName],
    ) -> Result<(&'static str, Fields<'a>), Skip> {
        if self.formats.reads_json && line.starts_with('{') {
            return json::read(line, wanted);
        }
        let patterns = &self.formats.patterns;
        if let Some(usual) = self.usual
            && let (name, pattern) = &patterns[usual]
            && let Some((fields, rest)) = pattern.read(line, wanted)
            && (rest.is_empty()
                || !self.longer.iter().any(|&at| patterns[at].1.fits_rest(pattern, rest)))
        {
            self.wins[usual] += 1;
            return Ok((name, fields));
        }
        self.compare(line, wanted)
    }

    fn compare<'a>(
        &mut self,
        line: &'a str,
        wanted: &[HeaderName],
    ) -> Result<(&'static str, Fields<'a>), Skip> {
        let patterns = &self.formats.patterns;
        // The readings that leave the least of the line over.
        let (mut best, mut least) = (Vec::new(), usize::MAX);
        for (at, (_, pattern)) in patterns.iter().enumerate() {
            let Some((fields, rest)) = pattern.read(line, wanted) else { continue };
            if rest.len() < least {
                least = rest.len();
                best.clear();
            }
            if rest.len() == least {
                best.push((at, fields));
            }
        }
        best.sort_by_key(|(at, _)| std::cmp::Reverse(self.wins[*at]));
        let mut best = best.into_iter().peekable();
        let unfit = if self.formats.is_given { Skip::NotGivenFormat } else { Skip::UnknownFormat };
        let (at, fields) = best.next().ok_or(unfit)?;
        if best.peek().is_none() {
            self.wins[at] += 1;
            if self.usual.is_none_or(|usual| self.wins[at] > self.wins[usual]) {
                self.usual = Some(at);
                let is_longer = |other: &usize| patterns[*other].1.extends(&patterns[at].1);
                self.longer = (0..patterns.len()).filter(is_longer).collect();
            }
        }
        match best.find(|it| self.wins[it.0] == self.wins[at] && !it.1.agrees_with(&fields)) {
            Some((rival, _)) => Err(Skip::Ambiguous(patterns[at].0, patterns[rival].0)),
            None => Ok((patterns[at].0, fields)),
        }
    }
}
