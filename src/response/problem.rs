//! The status and the RFC 9457 body for each reason.

use std::{cell::RefCell, fmt::Write};

use bytes::Bytes;
use http::{HeaderValue, StatusCode};

use crate::model::{Reason, Rejection};

pub(super) const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/problem+json");

pub(super) fn status(reason: Reason) -> StatusCode {
    use Reason::*;
    match reason {
        RateLimited | Banned | TooCostly | TooManyInFlight => StatusCode::TOO_MANY_REQUESTS,
        MissingKey => StatusCode::BAD_REQUEST,
        NoPeerAddress => StatusCode::INTERNAL_SERVER_ERROR,
        Overloaded | Shed | StoreUnavailable | CircuitOpen => StatusCode::SERVICE_UNAVAILABLE,
        TimedOut => StatusCode::GATEWAY_TIMEOUT,
    }
}

pub(super) fn detail(reason: Reason) -> &'static str {
    match reason {
        Reason::RateLimited => "The rate limit was reached.",
        Reason::Banned => "Requests are blocked for a time, after the rate limit was reached.",
        Reason::TooCostly => "This request costs more than the rate limit ever allows.",
        Reason::TooManyInFlight => "Too many of your requests are in progress.",
        Reason::MissingKey => "The request does not identify its client.",
        Reason::NoPeerAddress => "The server could not find the client's address.",
        Reason::Overloaded | Reason::Shed => "The service is at capacity.",
        Reason::StoreUnavailable => "The limit could not be checked.",
        Reason::CircuitOpen => "The service is failing, and is being given time to recover.",
        Reason::TimedOut => "The service did not answer in time.",
    }
}

/// The `type` and `title` that the IETF's rate-limit draft defines for `reason`.
fn get_draft_problem_type(reason: Reason) -> Option<(&'static str, &'static str)> {
    use Reason::*;
    match reason {
        RateLimited | Banned | TooCostly | TooManyInFlight => Some((
            "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "Quota Exceeded",
        )),
        Overloaded | Shed => Some((
            "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity",
            "Temporary Reduced Capacity",
        )),
        MissingKey | NoPeerAddress | StoreUnavailable | CircuitOpen | TimedOut => None,
    }
}

struct CachedBody {
    cause: (Reason, Option<&'static str>, StatusCode),
    ietf_policies: Option<String>,
    body: Bytes,
}

/// `ietf_policies` is `Some` if the responder uses the IETF fields. It holds the violated policies
/// that they announce, as JSON array elements.
///
/// A flood repeats one body, so each thread caches its latest. That saves 9% of a rejection.
pub(super) fn body(
    rejection: &Rejection,
    status: StatusCode,
    ietf_policies: Option<&str>,
) -> Bytes {
    thread_local!(static LATEST: RefCell<Option<CachedBody>> = const { RefCell::new(None) });

    let cause = (rejection.reason(), rejection.limit(), status);
    LATEST.with_borrow_mut(|latest| {
        latest.take_if(|cached| {
            cached.cause != cause || cached.ietf_policies.as_deref() != ietf_policies
        });
        let cached = latest.get_or_insert_with(|| CachedBody {
            cause,
            ietf_policies: ietf_policies.map(String::from),
            body: write_body(rejection, status, ietf_policies),
        });
        cached.body.clone()
    })
}

/// `violated-policies` holds `ietf_policies` or, if none is announced, the limit's name.
fn write_body(rejection: &Rejection, status: StatusCode, ietf_policies: Option<&str>) -> Bytes {
    let (problem_type, title) = ietf_policies
        .and_then(|_| get_draft_problem_type(rejection.reason()))
        .unwrap_or(("about:blank", status.canonical_reason().unwrap_or("Refused")));
    let opening = [
        r#"{"type":""#,
        problem_type,
        r#"","title":""#,
        title,
        r#"","status":"#,
        status.as_str(),
        r#","detail":""#,
        detail(rejection.reason()),
    ];
    let mut body = String::with_capacity(256);
    body.extend(opening);
    if let Some(policies) = ietf_policies.filter(|policies| !policies.is_empty()) {
        return (body + r#"","violated-policies":["# + policies + "]}").into();
    }
    let Some(limit) = rejection.limit() else { return (body + r#""}"#).into() };
    body += r#"","violated-policies":[""#;
    for c in limit.chars() {
        match c {
            '"' | '\\' | '\0'..' ' => _ = write!(body, "\\u{:04x}", u32::from(c)),
            _ => body.push(c),
        }
    }
    (body + r#""]}"#).into()
}
