//! One logged request, from the fields that any format gives.

use std::{borrow::Cow, net::IpAddr};

use http::{HeaderName, HeaderValue, Method, StatusCode, request::Parts, uri::PathAndQuery};
use jiff::tz::TimeZone;
use memchr::{memchr, memrchr};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tower_weir::key::Peer;

use super::{
    Names, address,
    fields::{Field, Fields, header},
    notes::Caveats,
    skip::Skip,
    time::Times,
};

/// What old clients sent raw, and a URI cannot hold.
const NOT_IN_URI: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Stands for a status that was not logged. No policy can list it.
const NO_STATUS: StatusCode = match StatusCode::from_u16(999) {
    Ok(status) => status,
    Err(_) => unreachable!(),
};

#[derive(Clone)]
pub struct Record {
    /// Microseconds since the Unix epoch.
    pub time: u64,
    pub status: StatusCode,
    pub(super) caveats: Caveats,
    peer: Peer,
    method: Method,
    target: PathAndQuery,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Record {
    /// The text that it holds.
    pub(super) fn size(&self) -> usize {
        self.target.as_str().len() + self.headers.iter().map(|it| it.1.len()).sum::<usize>()
    }

    /// To the second, since one format may give fractions and another not.
    pub(super) fn is_same_request(&self, other: &Self) -> bool {
        (self.time / 1_000_000, self.peer, self.status, &self.method, &self.target)
            == (other.time / 1_000_000, other.peer, other.status, &other.method, &other.target)
    }

    pub(super) fn move_into(&mut self, head: &mut Parts) {
        head.method = std::mem::take(&mut self.method);
        head.uri = std::mem::replace(&mut self.target, PathAndQuery::from_static("/")).into();
        *head.extensions.get_or_insert(self.peer) = self.peer;
        if !(head.headers.is_empty() && self.headers.is_empty()) {
            head.headers.clear();
            head.headers.extend(self.headers.drain(..));
        }
    }
}

/// Makes records from fields.
pub(super) struct Builder {
    /// The headers to keep.
    pub(super) wanted: Vec<HeaderName>,
    pub(super) names: Names,
    times: Times,
    /// Whether one of `wanted` is a header that proxies give the client's address in.
    trusts_proxies: bool,
}

impl Builder {
    pub(super) fn new(wanted: &[HeaderName], zone: Option<TimeZone>) -> Self {
        let gives_address = |name: &str| name.contains("forwarded") || name.ends_with("-ip");
        Self {
            wanted: wanted.into(),
            names: Names::default(),
            times: Times::new(zone),
            trusts_proxies: wanted.iter().any(|name| gives_address(name.as_str())),
        }
    }

    pub(super) fn build(&mut self, mut fields: Fields<'_>, format: &str) -> Result<Record, Skip> {
        let mut headers = std::mem::take(&mut fields.headers);
        let time = self.times.read(&fields[Field::Time]).ok_or(Skip::NoTime)?;
        // HAProxy's format never has a zone, and its servers mostly run on UTC.
        if time.lacks_zone && format != "haproxy" {
            return Err(Skip::NoZone);
        }
        let (method, sent) = method_and_target(&fields);
        let target = path(sent.unwrap_or(&fields[Field::FinalPath]));
        let (method, target) = method.parse().ok().zip(target).ok_or(Skip::NoRequest)?;
        let status = fields[Field::Status].parse().ok();

        let (logged, forwarded) = (&fields[Field::Client], &fields[Field::Forwarded]);
        if logged.is_empty() && !address::ends_in_address(forwarded) {
            return Err(Skip::NoClient);
        }
        let client = address::last_entry(if logged.is_empty() { forwarded } else { logged });
        let peer = self.peer(client).ok_or(Skip::NoClient)?;
        // A chain in the client's place is kept whole, so that hops count as on the live service.
        let is_chain = client.len() < logged.len();
        let chain = if forwarded.is_empty() && is_chain { logged } else { forwarded };
        headers.extend(header(&self.wanted, "x-forwarded-for", chain));
        headers.extend(header(&self.wanted, "host", &fields[Field::Host]));

        let caveats = Caveats {
            lacks_status: status.is_none(),
            lacks_zone: time.lacks_zone,
            final_path: sent.is_none(),
            lacks_peer: logged.is_empty(),
            unused_chain: !self.trusts_proxies
                && !chain.is_empty()
                && address::first_entry(chain) != client,
        };
        let status = status.unwrap_or(NO_STATUS);
        Ok(Record { time: time.micros, status, caveats, peer, method, target, headers })
    }

    fn peer(&mut self, client: &str) -> Option<Peer> {
        match address::parse(client) {
            Some(address) => Some(Peer::Ip(address)),
            None if matches!(client, "" | "-") => None,
            None if client.starts_with("unix:") => Some(Peer::Unix),
            None => Some(Peer::Ip(IpAddr::V6(self.names.address(client)))),
        }
    }
}

/// The method, and the target as the client sent it if that was logged.
fn method_and_target<'a>(fields: &'a Fields<'_>) -> (&'a str, Option<&'a str>) {
    let (method, request) = (&fields[Field::Method], &fields[Field::Request]);
    let target = Some(&fields[Field::Target]).filter(|it| !it.is_empty());
    if !method.is_empty() && (target.is_some() || request.starts_with('/')) {
        return (method, target.or(Some(request)));
    }
    let Some((method, rest)) = cut(request, memchr(b' ', request.as_bytes())) else {
        return (method, target);
    };
    let version = cut(rest, memrchr(b' ', rest.as_bytes())).filter(|it| it.1.starts_with("HTTP/"));
    (method, Some(version.map_or(rest, |it| it.0).trim_ascii()))
}

/// The text on either side of the byte `at`.
fn cut(text: &str, at: Option<usize>) -> Option<(&str, &str)> {
    at.map(|at| (&text[..at], &text[at + 1..]))
}

fn path(target: &str) -> Option<PathAndQuery> {
    let target = match target.as_bytes().first()? {
        b'/' => target,
        // A whole URL, or `*`, or the host of a CONNECT.
        _ => {
            let rest = target.split_once("://").map_or("", |url| url.1);
            rest.find('/').map_or("/", |start| &rest[start..])
        }
    };
    let encoded = || Cow::from(utf8_percent_encode(target, NOT_IN_URI)).parse();
    target.parse().or_else(|_| encoded()).ok()
}
