//! What containers and syslog put around a server's own line.

use std::{borrow::Cow, mem};

use memchr::{memchr, memmem};
use serde::Deserialize;

use super::{address, lines::MAX_LINE};

/// Docker cuts a longer line into pieces of this size.
const DOCKER_PIECE: usize = 16 << 10;
/// The most repeats that one line of syslog may stand for. It bounds memory.
const MAX_REPEATS: usize = 100_000;
const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
const WEEKDAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wrapper {
    DockerJson,
    Cri,
    Timestamp,
    Syslog,
    Compose,
    Kubectl,
}

impl Wrapper {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::DockerJson => "docker json-file",
            Self::Cri => "CRI",
            Self::Timestamp => "timestamp",
            Self::Syslog => "syslog",
            Self::Compose => "compose",
            Self::Kubectl => "kubectl",
        }
    }
}

/// Opens the lines of a container runtime's file, and joins those that it cut into pieces.
#[derive(Default)]
pub(super) struct Runtime {
    /// The unfinished lines of standard output and standard error.
    pieces: [String; 2],
}

#[derive(Deserialize)]
struct DockerLine<'a> {
    log: String,
    stream: &'a str,
}

impl Runtime {
    /// `None` if the line is a piece and more is to come.
    pub(super) fn open<'a>(&mut self, line: &'a str) -> Option<(Cow<'a, str>, Option<Wrapper>)> {
        let (wrapper, stream, text, is_piece) = if let Some(docker) = docker(line) {
            let is_piece = docker.log.len() >= DOCKER_PIECE && !docker.log.ends_with('\n');
            (Wrapper::DockerJson, docker.stream, Cow::from(docker.log), is_piece)
        } else if let Some((stream, tag, text)) = cri(line) {
            (Wrapper::Cri, stream, Cow::from(text), tag == "P")
        } else {
            return Some((line.into(), None));
        };
        let pieces = &mut self.pieces[usize::from(stream == "stderr")];
        if pieces.is_empty() && !is_piece {
            return Some((text, Some(wrapper)));
        }
        if pieces.len() <= MAX_LINE {
            pieces.push_str(&text);
        }
        (!is_piece).then(|| (mem::take(pieces).into(), Some(wrapper)))
    }
}

fn docker(line: &str) -> Option<DockerLine<'_>> {
    let is_likely = line.starts_with('{') && memmem::find(line.as_bytes(), b"\"log\"").is_some();
    is_likely.then(|| serde_json::from_str(line).ok())?
}

/// `2026-03-01T00:00:00Z stdout F text`.
fn cri(line: &str) -> Option<(&str, &str, &str)> {
    let (stream, rest) = word(word(Some(line).filter(|it| is_date(it))?).1);
    let (tag, text) = rest.split_once(' ').unwrap_or((rest, ""));
    (matches!(stream, "stdout" | "stderr") && matches!(tag, "F" | "P"))
        .then_some((stream, tag, text))
}

/// Takes one prefix off the line.
pub(super) fn peel(line: &str) -> Option<(&str, Wrapper)> {
    if line.starts_with('{') {
        return None;
    }
    let (first, rest) = word(line);
    if let Some(rest) = rest.strip_prefix('|') {
        // Compose resets its colour on either side of the space.
        return Some((
            rest.trim_start().trim_start_matches("\x1b[0m").trim_start(),
            Wrapper::Compose,
        ));
    }
    if first.starts_with("[pod/") && first.ends_with(']') {
        return Some((rest, Wrapper::Kubectl));
    }
    if let Some(header) = after_priority(line) {
        let rest = header.strip_prefix("1 ").and_then(after_rfc5424_header);
        return Some((rest.unwrap_or(header), Wrapper::Syslog));
    }
    if let Some(rest) = after_syslog_time(first, rest) {
        return Some((after_tag(rest).unwrap_or_else(|| after_bare_tag(rest)), Wrapper::Syslog));
    }
    if is_date(first) {
        let rest = if first.len() == "2026-03-01".len() { word(rest).1 } else { rest };
        return Some(
            after_tag(rest).map_or((rest, Wrapper::Timestamp), |it| (it, Wrapper::Syslog)),
        );
    }
    is_tag(first, rest).then_some((rest, Wrapper::Syslog))
}

/// rsyslog writes a run of equal lines as `message repeated 3 times: [ line]`.
pub(super) fn repeats(line: &str) -> Option<(&str, usize)> {
    let (count, rest) = line.strip_prefix("message repeated ")?.split_once(" times: [")?;
    let count = count.parse().ok().filter(|it| (1..=MAX_REPEATS).contains(it))?;
    Some((rest.strip_suffix(']')?.trim_ascii(), count))
}

/// `<134>`.
fn after_priority(line: &str) -> Option<&str> {
    let (priority, rest) = line.strip_prefix('<')?.split_once('>')?;
    priority.parse::<u8>().is_ok().then_some(rest)
}

/// The time, host, application, process and message id, then `-` or `[structured data]`.
fn after_rfc5424_header(header: &str) -> Option<&str> {
    let data = header.splitn(6, ' ').nth(5)?;
    let message = data.strip_prefix("- ").or_else(|| Some(data.split_once("] ")?.1))?;
    Some(message.trim_start_matches([' ', '\u{feff}']))
}

/// `Mar  1 00:00:00`, with or without a year, or journalctl's `Sun 2026-03-01 00:00:00`.
fn after_syslog_time<'a>(first: &str, mut rest: &'a str) -> Option<&'a str> {
    if first.len() != 3 || !(MONTHS.contains(&first) || WEEKDAYS.contains(&first)) {
        return None;
    }
    for _ in 0..3 {
        let (next, after) = word(rest);
        if next.as_bytes().get(2) == Some(&b':') {
            return Some(after);
        }
        rest = after;
    }
    None
}

/// A host, perhaps a zone or a facility, then `nginx[7]:`.
fn after_tag(mut text: &str) -> Option<&str> {
    for _ in 0..4 {
        let (next, rest) = word(text);
        if next == "-" || next.starts_with(['[', '{', '"']) {
            break;
        }
        if is_tag(next, rest) {
            return Some(rest);
        }
        text = rest;
    }
    None
}

/// A host, and a tag with no colon or no tag at all.
fn after_bare_tag(text: &str) -> &str {
    let after_host = word(text).1;
    let (next, rest) = word(after_host);
    let is_message = next.starts_with('{')
        || rest.starts_with("- ")
        || address::parse(next.trim_end_matches(',')).is_some();
    if is_message { after_host } else { rest }
}

/// The clients `unix:` and `2001:db8::` end in a colon too.
fn is_tag(word: &str, rest: &str) -> bool {
    word.ends_with(':') && !word.ends_with("::") && word != "unix:" && !rest.starts_with("- ")
}

/// Whether it starts like `2026-03-01`.
fn is_date(text: &str) -> bool {
    matches!(text.as_bytes(), [b'1' | b'2', _, _, _, b'-', b'0' | b'1', _, b'-', b'0'..=b'3', _, rest @ ..]
        if matches!(rest, [] | [b'T' | b' ', ..]))
}

/// The first word, and what follows the spaces after it.
fn word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_at(memchr(b' ', text.as_bytes()).unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}
