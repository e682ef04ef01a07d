//! What one line says of a request, as text, whatever its format.

use std::{borrow::Cow, ops::Index};

use http::{HeaderName, HeaderValue};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    /// An address, a host name, or a forwarding chain that ends in the client.
    Client,
    /// `X-Forwarded-For`.
    Forwarded,
    Time,
    /// `GET /path HTTP/1.1`.
    Request,
    Method,
    /// The path and query as the client sent them.
    Target,
    /// The path after any rewrite, as in nginx's `$uri`.
    FinalPath,
    Status,
    Host,
}

const FIELDS: usize = Field::Host as usize + 1;

impl Field {
    /// The field for an nginx variable or a JSON key, and its rank: of two names for one field,
    /// the higher wins.
    pub(super) fn named(name: &str) -> Option<(Self, u8)> {
        Some(match name {
            "client_ip" | "ClientHost" => (Self::Client, 3),
            "remote_addr" | "remote_ip" | "ClientAddr" => (Self::Client, 2),
            "proxy_protocol_addr" | "proxy_add_x_forwarded_for" => (Self::Client, 1),
            "http_x_forwarded_for" => (Self::Forwarded, 1),
            "msec" | "ts" | "StartUTC" | "request_creation_time" => (Self::Time, 2),
            "time_iso8601" | "time_local" | "time" | "timestamp" | "@timestamp" | "StartLocal" => {
                (Self::Time, 1)
            }
            "request" => (Self::Request, 1),
            "request_method" | "method" | "RequestMethod" => (Self::Method, 1),
            "request_uri" | "RequestPath" => (Self::Target, 1),
            "uri" | "document_uri" | "path" => (Self::FinalPath, 1),
            "status" | "DownstreamStatus" => (Self::Status, 1),
            "host" | "http_host" | "RequestHost" => (Self::Host, 1),
            _ => return None,
        })
    }
}

/// Indexed by [`Field`]. One that was not logged is empty.
#[derive(Default)]
pub(super) struct Fields<'a> {
    values: [Cow<'a, str>; FIELDS],
    ranks: [u8; FIELDS],
    pub(super) headers: Vec<(HeaderName, HeaderValue)>,
}

impl<'a> Fields<'a> {
    pub(super) fn set(&mut self, field: Field, rank: u8, value: Cow<'a, str>) {
        if rank > self.ranks[field as usize] && !matches!(&*value, "" | "-") {
            self.ranks[field as usize] = rank;
            self.values[field as usize] = value;
        }
    }

    /// Adds one more line of `X-Forwarded-For`.
    pub(super) fn extend_forwarded(&mut self, value: Cow<'a, str>) {
        let chain = &mut self.values[Field::Forwarded as usize];
        match &*value {
            "" | "-" | "REDACTED" => {}
            _ if chain.is_empty() => *chain = value,
            _ => *chain = format!("{chain}, {value}").into(),
        }
    }

    /// Whether two readings of one line give the same request.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.values == other.values
    }
}

impl Index<Field> for Fields<'_> {
    type Output = str;

    fn index(&self, field: Field) -> &str {
        &self.values[field as usize]
    }
}

/// The header, if it is `wanted` and its value was logged.
pub(super) fn header(
    wanted: &[HeaderName],
    name: &str,
    value: &str,
) -> Option<(HeaderName, HeaderValue)> {
    let name = wanted.iter().find(|it| is_same_header(it.as_str(), name))?;
    if matches!(value, "" | "-" | "REDACTED") {
        return None;
    }
    Some((name.clone(), HeaderValue::from_bytes(value.as_bytes()).ok()?))
}

/// nginx writes `-` as `_`.
pub(super) fn is_same_header(a: &str, b: &str) -> bool {
    let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    a.len() == b.len() && a.bytes().map(plain).eq(b.bytes().map(plain))
}
