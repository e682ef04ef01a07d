//! Makes text from logs and files safe to show, and numbers easy to read.

use std::time::Duration;

pub use indicatif::HumanCount as Count;
use jiff::Timestamp;

/// Control characters, and those that break a line or reorder it.
pub fn acts(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that a terminal will show and not obey.
pub fn line(text: &str) -> String {
    let shown = |c: char| if acts(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(shown).collect()
}

/// The same for text whose line breaks are our own.
pub fn lines(text: &str) -> String {
    text.lines().map(|it| line(it) + "\n").collect()
}

/// A line of at most about 60 characters.
pub fn brief(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => line(&text[..end]) + "...",
        None => line(text),
    }
}

/// `1 client`, `2,000 clients`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", Count(count), if count == 1 { "" } else { "s" })
}

/// Never rounds a share that is there down to nothing.
pub fn share(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        percent if part > 0 && percent < 0.01 => "under 0.01%".into(),
        percent => format!("{percent:.2}%"),
    }
}

pub fn span(span: Duration) -> String {
    humantime::format_duration(span).to_string()
}

/// `time` is in microseconds since the Unix epoch.
pub fn utc(time: u64, format: &str) -> String {
    Timestamp::from_microsecond(time as i64).unwrap_or(Timestamp::MAX).strftime(format).to_string()
}
