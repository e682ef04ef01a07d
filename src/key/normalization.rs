//! Maps the spellings of a header value that servers treat as equal to one key. The canonical
//! spelling is the usual one, so that its stored key is the header's own bytes.

use http::{HeaderName, header};
use smallvec::SmallVec;

use super::Key;

type Buffer = SmallVec<u8, 128>;

/// The schemes whose usual spelling is not an initial capital followed by lower case.
const IRREGULAR_SCHEMES: &[&str] = &[
    "Api-Key",
    "ApiKey",
    "AWS",
    "AWS4-HMAC-SHA256",
    "DPoP",
    "GenieKey",
    "GNAP",
    "HMAC",
    "HMAC-SHA256",
    "HOBA",
    "JWT",
    "MAC",
    "NTLM",
    "OAuth",
    "PrivateToken",
    "SCRAM-SHA-1",
    "SCRAM-SHA-256",
    "SharedAccessSignature",
    "SharedKey",
    "SSWS",
    "vapid",
];

const BASE64_ALPHABET: &[u8; 64] =
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/// How a header's value is normalized. Surrounding whitespace is always removed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeaderSyntax {
    /// Compared byte for byte.
    Opaque,
    /// An authentication scheme and its credentials.
    Credentials,
    /// A host and an optional port.
    Host,
}

impl HeaderSyntax {
    pub(super) fn from_name(name: &HeaderName) -> Self {
        match *name {
            header::AUTHORIZATION | header::PROXY_AUTHORIZATION => Self::Credentials,
            header::HOST => Self::Host,
            _ => Self::Opaque,
        }
    }

    #[inline]
    pub(super) fn write_value(self, value: &[u8], key: &mut Key) {
        let value = value.trim_ascii();
        match self {
            Self::Opaque => key.push(value),
            Self::Credentials if is_canonical_credentials(value) => key.push(value),
            Self::Credentials => key.push(&normalize_credentials(value)[..]),
            Self::Host if is_canonical_host(value) => key.push(value),
            Self::Host => key.push(&normalize_host(value)[..]),
        }
    }
}

/// Recognizes the common canonical values, which need no copy.
#[inline]
fn is_canonical_credentials(value: &[u8]) -> bool {
    if let Some([first, ..]) = value.strip_prefix(b"Bearer ") {
        return !first.is_ascii_whitespace();
    }
    value.strip_prefix(b"Basic ").is_some_and(is_canonical_base64)
}

fn normalize_credentials(value: &[u8]) -> Buffer {
    // A value with no scheme is an opaque, case-sensitive token.
    let Some(scheme_length) = value.iter().position(u8::is_ascii_whitespace) else {
        return value.into();
    };
    let (scheme, credentials) = (&value[..scheme_length], value[scheme_length..].trim_ascii());
    let mut normalized = Buffer::from(scheme);
    match IRREGULAR_SCHEMES.iter().find(|known| known.as_bytes().eq_ignore_ascii_case(scheme)) {
        Some(known) => normalized.copy_from_slice(known.as_bytes()),
        None => {
            normalized.make_ascii_lowercase();
            normalized[..1].make_ascii_uppercase();
        }
    }
    normalized.push(b' ');
    if scheme.eq_ignore_ascii_case(b"basic")
        && let Some(user_and_password) = decode_basic(credentials)
    {
        encode_base64(&user_and_password, &mut normalized);
    } else {
        normalized.extend(credentials);
    }
    normalized
}

/// Whether `text` has the standard alphabet, full padding and no unused bits set.
fn is_canonical_base64(text: &[u8]) -> bool {
    let (digits, unused_bits) = match text {
        [digits @ .., b'=', b'='] => (digits, 0b1111),
        [digits @ .., b'='] => (digits, 0b11),
        digits => (digits, 0),
    };
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() | (*byte == b'+') | (*byte == b'/');
    text.len().is_multiple_of(4)
        && digits.iter().fold(true, |all, byte| all & is_digit(byte))
        && digits.last().and_then(decode_base64_digit).is_some_and(|last| last & unused_bits == 0)
}

fn decode_base64_digit(digit: &u8) -> Option<u8> {
    match digit {
        b'A'..=b'Z' => Some(digit - b'A'),
        b'a'..=b'z' => Some(digit - b'a' + 26),
        b'0'..=b'9' => Some(digit - b'0' + 52),
        b'+' | b'-' => Some(62),
        b'/' | b'_' => Some(63),
        _ => None,
    }
}

/// Decodes as lenient servers do: either alphabet, ignoring padding, unused bits and other bytes.
/// `None` unless the result is `user:password`, since some APIs send a raw token after `Basic`.
fn decode_basic(text: &[u8]) -> Option<Buffer> {
    let (mut decoded, mut bits, mut bit_count) = (Buffer::new(), 0_u32, 0);
    for digit in text.iter().filter_map(decode_base64_digit) {
        bits = bits << 6 | u32::from(digit);
        bit_count += 6;
        if bit_count >= 8 {
            bit_count -= 8;
            decoded.push((bits >> bit_count) as u8);
        }
    }
    (decoded.contains(&b':') && !decoded.iter().any(u8::is_ascii_control)).then_some(decoded)
}

fn encode_base64(bytes: &[u8], output: &mut Buffer) {
    for chunk in bytes.chunks(3) {
        let mut group = [0; 4];
        group[1..=chunk.len()].copy_from_slice(chunk);
        let bits = u32::from_be_bytes(group);
        for index in 0..4 {
            let digit = BASE64_ALPHABET[(bits >> (18 - 6 * index) & 63) as usize];
            output.push(if index <= chunk.len() { digit } else { b'=' });
        }
    }
}

/// Recognizes a lower-case host with no port, which needs no copy.
#[inline]
fn is_canonical_host(value: &[u8]) -> bool {
    let needs_parsing = |byte: &u8| byte.is_ascii_uppercase() | (*byte == b':') | (*byte == b'@');
    !value.ends_with(b".") && !value.iter().fold(false, |any, byte| any | needs_parsing(byte))
}

/// Lowers the case, and removes userinfo, a trailing dot, a default port and a port's leading
/// zeros.
fn normalize_host(value: &[u8]) -> Buffer {
    let authority = value.rsplit(|&byte| byte == b'@').next().unwrap_or(value);
    let (host, mut port) = match authority.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(index) if authority[index] == b':' => (&authority[..index], &authority[index + 1..]),
        _ => (authority, &[][..]),
    };
    while let [b'0', rest @ ..] = port {
        port = rest;
    }
    let mut normalized = Buffer::from(host.strip_suffix(b".").unwrap_or(host));
    normalized.make_ascii_lowercase();
    if !matches!(port, b"" | b"80" | b"443") {
        normalized.push(b':');
        normalized.extend(port);
    }
    normalized
}
