//! Parses YAML within size limits, and rewrites the parser's errors for the file's author.

use serde_saphyr::Error;

use super::schema::File;
use crate::util::error::{ConfigError, require};

pub(crate) const MAX_BYTES: usize = 1 << 20;

pub(crate) fn parse(bytes: &[u8]) -> Result<File, ConfigError> {
    require!(bytes.len() <= MAX_BYTES, "the policy is larger than 1 MiB: shorten it");
    let options = serde_saphyr::options! {
        // A quoted line could hold a password.
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 16,
            max_total_scalar_bytes: 8 * MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
    };
    let file = serde_saphyr::from_reader_with_options(bytes, options);
    file.map(Option::unwrap_or_default).map_err(|error| {
        let text = redact_credentials(&explain(&error));
        ConfigError::new(
            match error.location().map(|location| (location.line(), location.column())) {
                Some((line, column)) => format!("line {line}, column {column}: {text}"),
                None => text,
            },
        )
    })
}

fn explain(error: &Error) -> String {
    match error {
        Error::AliasError { error, .. } => return explain(error),
        Error::AliasReplayLimitExceeded { .. } => {
            "aliases expand to more than 100,000 values: use fewer, or shorter lists"
        }
        Error::InvalidScalar { ty: "boolean" | "bool", .. } => "write true or false",
        Error::InvalidScalar { ty: "f64", .. } => "write a share such as 0.5",
        Error::InvalidScalar { .. } => "write a whole number, not negative and within range",
        Error::Unexpected { expected: "mapping start", .. } => {
            "named fields belong here: write `name: value`, with a space after the colon"
        }
        Error::Unexpected { expected: "sequence start", .. } => {
            "a list belongs here: start each item with `- `"
        }
        _ => {
            let text = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            return text.rsplit_once(" at line ").map_or(&*text, |parts| parts.0).into();
        }
    }
    .into()
}

/// Removes the credentials from a URL in `text`, since an error may quote a misplaced one.
pub(crate) fn redact_credentials(text: &str) -> String {
    match text.split_once("://").and_then(|(front, rest)| Some((front, rest.rsplit_once('@')?.1))) {
        Some((front, back)) => format!("{front}://...@{back}"),
        None => text.into(),
    }
}
