//! What a variable's value looks like. This is what keeps a line from fitting the wrong format.

use memchr::{memchr, memchr2, memrchr};

use crate::log::address;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// Anything.
    Text,
    /// Anything but a space.
    Word,
    /// Anything but a quote.
    Unquoted,
    /// Words joined by `, ` or ` : `, as in nginx's `$upstream_addr`.
    List,
    /// A list that ends in an address or a host name.
    Client,
    /// A list that ends in an address, or `-`.
    Chain,
    Host,
    Ident,
    User,
    Time,
    Status,
    Number,
}

impl Shape {
    /// How much of `text` belongs to the value even if the separator occurs in it.
    pub(super) fn least_length(self, text: &[u8]) -> usize {
        match self {
            Self::List | Self::Client | Self::Chain => last_word_of_list(text),
            // The space in `01/Mar/2026:00:00:00 +0000`.
            Self::Time if matches!(text.get(20..23), Some([b' ', b'+' | b'-', b'0'..=b'9'])) => 23,
            _ => 0,
        }
    }

    pub(super) fn fits(self, value: &str) -> bool {
        let bytes = value.as_bytes();
        match self {
            Self::Text | Self::List => true,
            Self::Word => memchr(b' ', bytes).is_none(),
            Self::Unquoted => memchr(b'"', bytes).is_none(),
            Self::Client => is_client(value),
            Self::Chain => matches!(value, "" | "-") || address::ends_in_address(value),
            Self::Host => is_host(value),
            Self::Ident => {
                value == "-" || !(value.ends_with(',') || address::ends_in_address(value))
            }
            Self::User => matches!(value, "-" | "\"\"") || is_user(value),
            Self::Time => {
                bytes.first().is_some_and(u8::is_ascii_digit)
                    && (9..=40).contains(&bytes.len())
                    && memchr(b'.', bytes) == memrchr(b'.', bytes)
                    && memchr2(b'"', b'[', bytes).is_none()
            }
            Self::Status => {
                matches!(value, "" | "-" | "0" | "-1")
                    || (bytes.len() == 3 && bytes.iter().all(u8::is_ascii_digit))
            }
            Self::Number => bytes.iter().all(|it| matches!(it, b'0'..=b'9' | b'.' | b'-' | b'+')),
        }
    }
}

fn last_word_of_list(text: &[u8]) -> usize {
    let mut start = 0;
    while let Some(space) = memchr2(b' ', b'"', &text[start..]).map(|at| start + at) {
        start = match &text[space..] {
            [b' ', b':', b' ', ..] => space + 3,
            [b' ', ..] if text[..space].ends_with(b",") => space + 1,
            _ => break,
        };
    }
    start
}

fn is_client(chain: &str) -> bool {
    if is_numeric(chain) {
        return chain.bytes().filter(|&it| it == b'.').count() == 3;
    }
    let last = address::last_entry(chain);
    let is_name = !matches!(last, "" | "-") && !last.contains([':', '/', '|', '"', ' ']);
    is_name || last.starts_with("unix:") || address::parse(last).is_some()
}

/// A time, a file's name or a list that stands before the client is not a host.
fn is_host(value: &str) -> bool {
    let name = match value.rsplit_once(':') {
        Some((name, port)) if !port.is_empty() && is_numeric(port) => name,
        _ => value,
    };
    let is_name = !is_numeric(name) && !name.contains([':', '/', ',', '|', '"', ' ', '[']);
    is_name || value.is_empty() || address::parse(name).or(address::parse(value)).is_some()
}

/// A client chooses its user name, spaces and brackets included. A lone `-` in it means that the
/// real `client - user` comes later in the line.
fn is_user(value: &str) -> bool {
    let has_bare_quote = value.match_indices('"').any(|(at, _)| !value[..at].ends_with('\\'));
    !has_bare_quote && !value.split(' ').any(|word| word == "-")
}

fn is_numeric(text: &str) -> bool {
    text.bytes().all(|it| it.is_ascii_digit() || it == b'.')
}
