//! The conditions of one of Kong's routes.

use serde_json::Value;

use super::fields::{has_any, integer, text, texts, unknown};
use crate::import::{
    path::Path,
    route::{Route, Router},
};

pub(super) const CONDITIONS: &str =
    "paths hosts methods headers snis sources destinations expression";

/// The fields that are read, or that have no bearing on which requests match.
const KNOWN: &str = "paths hosts methods protocols regex_priority service plugins name id tags \
    created_at updated_at ws_id strip_path preserve_host path_handling request_buffering \
    response_buffering https_redirect_status_code priority _comment _ignore";

/// How a path shows that it is a regular expression.
#[derive(Clone, Copy)]
pub(super) enum Format {
    /// Before 3.0, by any unusual character.
    Old,
    /// By a leading `~`.
    Current,
    /// The file does not say.
    Unstated,
}

impl Format {
    pub(super) fn of(document: &Value) -> Self {
        let version = text(&document["_format_version"]);
        match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
            Some(..3) => Self::Old,
            Some(_) => Self::Current,
            None => Self::Unstated,
        }
    }

    pub(super) fn path(self, path: &str) -> Path {
        let is_plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/.-_~%".contains(c));
        match (path.strip_prefix('~'), self) {
            (Some(regex), _) => Path::regex(regex),
            (None, Self::Old) if !is_plain => Path::regex(path),
            (None, Self::Unstated) if !is_plain => Path::regex(path).in_doubt(),
            (None, _) => Path::literal(path, true),
        }
    }
}

pub(super) fn route(name: &str, fields: &Value, format: Format) -> Route {
    let mut route = Route::new(name, Router::Kong);
    for path in texts(&fields["paths"]) {
        route.add_paths(&path, [format.path(&path)]);
    }
    route.set_hosts(texts(&fields["hosts"]));
    route.set_methods(texts(&fields["methods"]));
    set_protocols(&mut route, &texts(&fields["protocols"]));
    set_regex_priority(&mut route, &fields["regex_priority"]);
    for field in unknown(fields, KNOWN) {
        route.cannot_match(field);
    }
    if !has_any(fields, CONDITIONS) {
        route.cannot_match("lack of any condition");
    }
    route
}

pub(super) fn set_regex_priority(route: &mut Route, priority: &Value) {
    match integer(priority) {
        Some(priority) => route.priority = priority,
        None => route.cannot_match("regex_priority"),
    }
}

/// A route for HTTPS alone still takes plain requests, to redirect them.
pub(super) fn set_protocols(route: &mut Route, protocols: &[String]) {
    let has = |protocol: &str| protocols.iter().any(|it| it == protocol);
    if protocols.is_empty() || has("https") {
        return;
    }
    let list = protocols.join(", ");
    if ["http", "grpc", "grpcs", "ws", "wss"].into_iter().any(has) {
        route.widen(format!("a policy matches it on any protocol, not only {list}"));
    } else {
        route.cannot_match(&format!("protocols ({list})"));
    }
}

/// Whether it carries only TCP or UDP, and so competes with no HTTP route.
pub(super) fn is_stream(fields: &Value) -> bool {
    let protocols = texts(&fields["protocols"]);
    !protocols.is_empty()
        && protocols.iter().all(|it| matches!(&**it, "tcp" | "udp" | "tls" | "tls_passthrough"))
}
