//! Parses forwarding headers from the right. The client controls the left, so nothing there, not
//! even an unclosed quote, may change how the proxies' entries are parsed.

use std::{iter, net::IpAddr};

/// The entries of one `X-Forwarded-For` line, last first. `None` is a malformed one.
#[inline]
pub(super) fn plain(line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
    let entries = line.rsplit(|byte| matches!(byte, b',' | b' ' | b'\t'));
    entries.filter(|entry| !entry.is_empty()).map(address)
}

/// CloudFront always adds a port and never brackets, so `2001:db8::1:443` is not an address.
pub(super) fn with_port(line: &[u8]) -> Option<IpAddr> {
    let colon = line.iter().rposition(|&byte| byte == b':')?;
    address(&line[..colon])
}

/// The `for` values of one `Forwarded` line (RFC 7239), last first.
pub(super) fn standard(line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
    rsplit_unquoted(line, b',').map(|element| {
        let mut values = rsplit_unquoted(element, b';').filter_map(|pair| {
            let (name, value) = pair.split_at_checked(4)?;
            name.eq_ignore_ascii_case(b"for=").then_some(value)
        });
        let ([b'"', value @ .., b'"'] | value) = values.next()?;
        values.next().is_none().then(|| address(value))?
    })
}

/// The non-empty pieces between separators that are outside quotes, trimmed, last first.
fn rsplit_unquoted(mut rest: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let pieces = iter::from_fn(move || {
        let mut quoted = false;
        let separator_index = (0..rest.len()).rfind(|&index| {
            if rest[index] == b'"' {
                let backslashes = rest[..index].iter().rev().take_while(|&&byte| byte == b'\\');
                quoted = !quoted || backslashes.count() % 2 == 1;
            }
            rest[index] == separator && !quoted
        });
        let piece = &rest[separator_index.map_or(0, |index| index + 1)..];
        let done = rest.is_empty();
        rest = &rest[..separator_index.unwrap_or(0)];
        (!done).then_some(piece.trim_ascii())
    });
    pieces.filter(|piece| !piece.is_empty())
}

/// An address with or without a port: `1.2.3.4:80`, `::1`, `[::1]:80`. An IPv6 address that
/// is written in full may have a port and no brackets.
#[inline]
pub(crate) fn address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Some(ip.to_canonical());
    }
    let (ip, port) = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']')?,
        None => text.split_at(text.rfind(':')?),
    };
    let is_port = |port: &str| port.parse::<u16>().is_ok() || port.starts_with('_');
    if !(port.is_empty() || port.strip_prefix(':').is_some_and(is_port)) {
        return None;
    }
    ip.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}
