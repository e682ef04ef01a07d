//! What each gateway's forward-auth call holds, and what it takes for an answer.

use http::{
    HeaderMap, HeaderName, Method, Request, Response, StatusCode, Uri,
    header::{CONTENT_TYPE, HOST},
    uri::PathAndQuery,
};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

const METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
/// For nginx: the status that the client should get.
const STATUS: HeaderName = HeaderName::from_static("x-weir-status");

/// What nginx lets through in a target and `Uri` does not.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Gateway {
    Nginx,
    Caddy,
    Traefik,
    Apisix,
}

impl Gateway {
    /// Whether a refusal with some status can reach the client. A gateway takes 2xx for a pass, and
    /// nginx's configuration has a line for each status.
    pub fn passes_on(self) -> fn(u16) -> bool {
        match self {
            Self::Nginx => |status| matches!(status, 400 | 403 | 429 | 503),
            _ => |status| status >= 300,
        }
    }

    /// nginx turns any refusal but 401 and 403 into 500.
    pub fn adapt<B>(self, response: &mut Response<B>) {
        if self == Self::Nginx && !response.status().is_success() {
            let status = std::mem::replace(response.status_mut(), StatusCode::FORBIDDEN);
            response.headers_mut().insert(STATUS, status.as_u16().into());
        }
    }
}

/// Whether it came through a gateway, and so may be a client's doing.
pub fn is_forwarded(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().starts_with("x-forwarded-"))
}

/// Why a call cannot be read.
pub enum Unreadable {
    /// The gateway's configuration lacks this header, or repeats it.
    Header(HeaderName),
    /// The client sent a path that is not one.
    Target,
}

/// Turns the gateway's call into the request that it asks about.
pub fn restore<B>(request: &mut Request<B>) -> Result<(), Unreadable> {
    let headers = request.headers();
    let only = |name| {
        let mut values = headers.get_all(name).iter();
        values.next().filter(|_| values.next().is_none())
    };
    let method = only(METHOD).and_then(|method| Method::from_bytes(method.as_bytes()).ok());
    let method = method.ok_or(Unreadable::Header(METHOD))?;
    let uri =
        target(only(URI).ok_or(Unreadable::Header(URI))?.as_bytes()).ok_or(Unreadable::Target)?;
    let host = only(FORWARDED_HOST).cloned();
    if host.is_none() && headers.contains_key(FORWARDED_HOST) {
        return Err(Unreadable::Header(FORWARDED_HOST));
    }
    let headers = request.headers_mut();
    match host {
        Some(host) => headers.insert(HOST, host),
        None => headers.remove(HOST),
    };
    // gRPC's refusal is a 200, which the gateway would take for a pass.
    if method == Method::POST
        && headers
            .get(CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
    {
        headers.remove(CONTENT_TYPE);
    }
    (*request.method_mut(), *request.uri_mut()) = (method, uri);
    Ok(())
}

/// Upstreams differ on whether `#` ends the path, and no client has reason to send one.
fn target(text: &[u8]) -> Option<Uri> {
    if text.contains(&b'#') || !(text.starts_with(b"/") || text == b"*") {
        return None;
    }
    let escaped = std::borrow::Cow::from(percent_encode(text, UNSAFE));
    PathAndQuery::try_from(&*escaped).ok().map(Uri::from)
}
