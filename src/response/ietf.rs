//! The `RateLimit` and `RateLimit-Policy` fields. Both are lists, so ours go after any that the
//! response already has.

use std::fmt::Write;

use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use super::names::UniqueNames;
use crate::{
    model::{Decision, Limit},
    util::clock::SECOND,
};

const STATE: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// One limiter: an item in `RateLimit` for its tightest period, and one in `RateLimit-Policy` for
/// each of its periods.
pub(super) struct Item {
    name: &'static str,
    limits: SmallVec<Limit, 2>,
    tightest: u64,
    remaining: u64,
    /// The seconds until `remaining` next rises.
    window: u64,
    /// Whether its tightest period rejected the request.
    is_violated: bool,
}

impl Item {
    pub(super) fn new(name: &'static str, limits: &[Limit], decision: &Decision) -> Self {
        let allowance = decision.allowance;
        let single_limit =
            [Limit { period: allowance.period, count: 0, burst: 0 }.with_count(allowance.limit)];
        // Retry-After must not point before the end of the window that we announce.
        let window = decision.retry_after().map_or(allowance.next, |_| decision.wait);
        Self {
            name,
            limits: SmallVec::from(if limits.is_empty() { &single_limit } else { limits }),
            tightest: allowance.period,
            remaining: allowance.remaining,
            window: window.div_ceil(SECOND),
            is_violated: !decision.is_admitted(),
        }
    }
}

/// Appends to `violated` the announced names of the violated policies, as JSON array elements.
pub(super) fn write(items: &[Item], headers: &mut HeaderMap, violated: &mut String) {
    let (mut state, mut policy) = (join_lines(headers, &STATE), join_lines(headers, &POLICY));
    // Draft 7's `limit=20, remaining=7` is not a list, and appending to it would corrupt both.
    if names(&state).any(|name| name.contains('=')) && !state.starts_with('"') {
        return;
    }
    let mut unique_names = UniqueNames::from_iter(names(&state).chain(names(&policy)));
    for item in items {
        // A structured-field string holds printable ASCII, with escapes for these two.
        let mut stem = item.name.replace(|c| !matches!(c, ' '..='~') || c == '"' || c == '\\', "_");
        for limit in &item.limits {
            let name = match (item.limits.len(), limit.calendar()) {
                (1, _) => std::mem::take(&mut stem),
                (_, Some(calendar)) => format!("{stem}-{}", calendar.unit_name()),
                _ => format!("{stem}-{}s", limit.period as f64 / SECOND as f64),
            };
            // No two items of a field may share a name.
            let name = unique_names.assign(name);
            let _ = write!(policy, "{}\"{name}\";q={}", separator(&policy), limit.count_u64());
            if limit.span().is_multiple_of(SECOND) {
                let _ = write!(policy, ";w={}", limit.span() / SECOND);
            }
            if limit.identity() == item.tightest {
                // Draft 12 renamed `r` and `t` to `a` and `w`. Each ignores the other's names.
                let (comma, left, window) = (separator(&state), item.remaining, item.window);
                let _ = write!(state, "{comma}\"{name}\";a={left};w={window};r={left};t={window}");
                if item.is_violated {
                    violated.extend([if violated.is_empty() { "\"" } else { ",\"" }, name, "\""]);
                }
            }
        }
    }
    if let (Ok(state), Ok(policy)) = (state.try_into(), policy.try_into()) {
        headers.insert(STATE, state);
        headers.insert(POLICY, policy);
    }
}

/// All the lines of a field, as one list.
fn join_lines(headers: &HeaderMap, field: &HeaderName) -> String {
    let mut list = String::with_capacity(64);
    for line in headers.get_all(field).iter().filter(|line| !line.is_empty()) {
        list += separator(&list);
        list += &String::from_utf8_lossy(line.as_bytes());
    }
    list
}

fn separator(list: &str) -> &'static str {
    if list.is_empty() { "" } else { ", " }
}

fn names(list: &str) -> impl Iterator<Item = &str> {
    list.split_terminator(',')
        .filter_map(|item| Some(item.split(';').next()?.trim_matches([' ', '"'])))
}
