//! The trailers-only form of a rejection. A gRPC client would read a plain 429 as UNAVAILABLE.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, header::CONTENT_TYPE, request::Parts,
};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{number, problem};
use crate::model::{Reason, Rejection};

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// What `grpc-message` must percent-encode, besides all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// The request's content type, if this is a gRPC or gRPC-Web call.
pub(super) fn content_type(request: &Parts) -> Option<&HeaderValue> {
    if request.method != Method::POST {
        return None;
    }
    let content_type = request.headers.get(CONTENT_TYPE)?;
    content_type.as_bytes().starts_with(b"application/grpc").then_some(content_type)
}

pub(super) fn build_rejection(
    content_type: &HeaderValue,
    rejection: &Rejection,
) -> Response<Bytes> {
    let code = match rejection.reason() {
        Reason::RateLimited | Reason::Banned | Reason::TooCostly | Reason::TooManyInFlight => "8",
        Reason::MissingKey => "3",
        Reason::TimedOut => "4",
        Reason::NoPeerAddress => "13",
        Reason::Overloaded | Reason::Shed | Reason::StoreUnavailable | Reason::CircuitOpen => "14",
    };
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type.clone());
    headers.insert(STATUS, HeaderValue::from_static(code));
    headers.insert(MESSAGE, message(rejection));
    match rejection.decision().wait.div_ceil(1_000).min(i32::MAX as u64) {
        // A negative pushback tells the client not to retry.
        0 if code == "8" => headers.insert(PUSHBACK, HeaderValue::from_static("-1")),
        0 => None,
        millis => headers.insert(PUSHBACK, number::to_header_value(millis)),
    };
    response
}

fn message(rejection: &Rejection) -> HeaderValue {
    let detail = problem::detail(rejection.reason());
    let named = rejection.limit().and_then(|limit| {
        format!("{detail} (limit: {})", utf8_percent_encode(limit, ESCAPED)).try_into().ok()
    });
    named.unwrap_or(HeaderValue::from_static(detail))
}

/// UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE or DATA_LOSS. Not UNIMPLEMENTED, which any
/// client can cause by naming a method that does not exist.
#[inline]
pub(crate) fn is_server_error(headers: &HeaderMap) -> bool {
    matches!(status(headers), Some(b"2" | b"4" | b"13" | b"14" | b"15"))
}

/// Any status but OK.
#[inline]
pub(crate) fn is_error(headers: &HeaderMap) -> bool {
    status(headers).is_some_and(|code| code != b"0")
}

#[inline]
fn status(headers: &HeaderMap) -> Option<&[u8]> {
    // A response has few headers, and comparing their names is cheaper than hashing this one.
    headers.iter().find(|(name, _)| *name == STATUS).map(|(_, code)| code.as_bytes())
}
