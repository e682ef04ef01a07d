//! The rate-limit headers of one response. Where several limits share a family of `X-RateLimit`
//! headers, in one layer or in stacked ones, it shows the tightest.

use std::sync::Arc;

use hashbrown::{HashTable, hash_table::Entry};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{ietf, names::hash_name, number};
use crate::{
    model::{Allowance, Decision, Limit},
    util::{clock::SECOND, error::ConfigError},
};

/// The families of rate-limit headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "policy", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Headers {
    /// `X-RateLimit-Limit`, `-Remaining`, and `-Reset` in seconds from now.
    #[default]
    #[cfg_attr(feature = "policy", serde(rename = "x-ratelimit"))]
    XRateLimit,
    /// `RateLimit` and `RateLimit-Policy`, readable under IETF drafts 8 to 12.
    Ietf,
    /// Both families.
    Both,
    /// Neither.
    None,
}

/// The names of one family of `X-RateLimit` headers.
#[derive(Clone, PartialEq)]
pub(crate) struct HeaderNames {
    limit: HeaderName,
    remaining: HeaderName,
    reset: HeaderName,
    suffix_hash: u64,
}

const PLAIN: HeaderNames = HeaderNames {
    limit: HeaderName::from_static("x-ratelimit-limit"),
    remaining: HeaderName::from_static("x-ratelimit-remaining"),
    reset: HeaderName::from_static("x-ratelimit-reset"),
    suffix_hash: 0,
};

impl HeaderNames {
    pub(crate) fn with_suffix(suffix: &str) -> Result<Self, ConfigError> {
        let name = |plain: HeaderName| {
            let name = format!("{plain}-{suffix}").parse().ok().filter(|_| !suffix.is_empty());
            name.ok_or_else(|| {
                ConfigError::new(format!(
                    "{suffix:?} cannot end a header's name: write a word such as tokens"
                ))
            })
        };
        let HeaderNames { limit, remaining, reset, .. } = PLAIN;
        Ok(Self {
            limit: name(limit)?,
            remaining: name(remaining)?,
            reset: name(reset)?,
            suffix_hash: hash_name(suffix),
        })
    }
}

/// `names` builds the header names for each use, which is free for the default family.
#[inline]
fn write_family(
    names: impl Fn() -> HeaderNames,
    allowance: &ReportedLimit,
    headers: &mut HeaderMap,
) {
    let (left, seconds) = (allowance.remaining, allowance.reset.div_ceil(SECOND));
    let HeaderNames { limit, remaining, reset, .. } = names();
    if let Some(existing) = headers.insert(remaining, number::to_header_value(left)) {
        let parse = |value: &HeaderValue| value.to_str().ok()?.parse::<u64>().ok();
        let (existing_remaining, existing_seconds) =
            (parse(&existing).unwrap_or(u64::MAX), headers.get(&reset).and_then(parse));
        if existing_remaining < left
            || existing_remaining == left && existing_seconds >= Some(seconds)
        {
            return drop(headers.insert(names().remaining, existing));
        }
    }
    headers.insert(limit, number::limit_to_header_value(allowance.limit));
    headers.insert(reset, number::to_header_value(seconds));
}

/// Which headers one limit sends.
#[derive(Clone, Default)]
pub(crate) struct HeaderStyle {
    pub(crate) families: Headers,
    pub(crate) suffixed_names: Option<Arc<HeaderNames>>,
    pub(crate) rejections_only: bool,
}

/// The headers for a request's decisions, held until there is a response to put them on.
#[derive(Default)]
pub(crate) struct Fields {
    plain: Option<ReportedLimit>,
    more: Option<Box<MoreFields>>,
}

#[derive(Default)]
struct MoreFields {
    suffixed: HashTable<(Arc<HeaderNames>, ReportedLimit)>,
    ietf: Vec<ietf::Item>,
}

/// The limit that a header family reports.
#[derive(Clone, Copy)]
struct ReportedLimit {
    limit: u64,
    remaining: u64,
    /// In microseconds.
    reset: u64,
    is_rejecting: bool,
}

impl ReportedLimit {
    /// The one that rejected the request, or else the one with less left.
    fn tighter(self, other: Self) -> Self {
        let rank = |limit: &Self| (!limit.is_rejecting, limit.remaining, !limit.reset);
        std::cmp::min_by_key(self, other, rank)
    }
}

impl Fields {
    /// Adds one limit's decision. `is_rejecting` marks the limit that the rejection names.
    #[inline]
    pub(crate) fn add<'a>(
        &mut self,
        style: &HeaderStyle,
        name: &'static str,
        limits: impl FnOnce() -> &'a [Limit],
        decision: &Decision,
        is_rejecting: bool,
    ) {
        let Some(Allowance { limit, remaining, reset, .. }) = decision.allowance() else { return };
        let reported = ReportedLimit { limit, remaining, reset, is_rejecting };
        if let Headers::XRateLimit | Headers::Both = style.families {
            match &style.suffixed_names {
                None => {
                    self.plain = Some(self.plain.map_or(reported, |other| other.tighter(reported)))
                }
                Some(names) => self.add_suffixed(names, reported),
            }
        }
        if let Headers::Ietf | Headers::Both = style.families {
            self.add_ietf(ietf::Item::new(name, limits(), decision));
        }
    }

    fn add_suffixed(&mut self, names: &Arc<HeaderNames>, reported: ReportedLimit) {
        let suffixed = &mut self.more.get_or_insert_default().suffixed;
        match suffixed.entry(
            names.suffix_hash,
            |(known, _)| known == names,
            |(known, _)| known.suffix_hash,
        ) {
            Entry::Occupied(entry) => {
                let (_, other) = entry.into_mut();
                *other = other.tighter(reported);
            }
            Entry::Vacant(entry) => _ = entry.insert((names.clone(), reported)),
        }
    }

    fn add_ietf(&mut self, item: ietf::Item) {
        self.more.get_or_insert_default().ietf.push(item);
    }

    #[inline]
    pub(crate) fn write(&self, status: StatusCode, headers: &mut HeaderMap) {
        match (&self.plain, &self.more) {
            (Some(reported), None) => write_family(|| PLAIN, reported, headers),
            (None, None) => {}
            _ => self.write_and_list_violated(status, headers, &mut String::new()),
        }
    }

    /// Also appends to `violated` the IETF policies that rejected the request, as JSON array
    /// elements.
    pub(crate) fn write_and_list_violated(
        &self,
        status: StatusCode,
        headers: &mut HeaderMap,
        violated: &mut String,
    ) {
        if let Some(reported) = &self.plain {
            write_family(|| PLAIN, reported, headers);
        }
        let Some(more) = &self.more else { return };
        for (names, reported) in &more.suffixed {
            write_family(|| HeaderNames::clone(names), reported, headers);
        }
        // The draft asks that redirects go without.
        if !more.ietf.is_empty() && !status.is_redirection() {
            ietf::write(&more.ietf, headers, violated);
        }
    }
}
