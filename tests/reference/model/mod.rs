//! A naive model of one key under one rule: a list of charges, and bounds on what they add up to.
//!
//! It shares no code with the crate and knows nothing of the driver. The caller records what the
//! system did, and asks whether that was within the bounds. Where the manual is exact, the lower
//! and upper bounds are equal. Times are microseconds since the Unix epoch.

mod account;
mod bucket;
mod calendar;
mod charge;
mod checks;
mod window;

pub(crate) use {
    account::Account,
    charge::{ChargeKind, Stage},
    checks::{BanTrigger, Query, Verdict},
};

pub(crate) const SECOND: u64 = 1_000_000;
pub(crate) const HOUR: u64 = 3_600 * SECOND;
pub(crate) const DAY: u64 = 24 * HOUR;
/// The default `max_delay` of a leaky bucket.
pub(crate) const MAX_DELAY: u64 = 10 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    SlidingWindow,
    SlidingLog,
    FixedWindow,
    SlidingCounter,
    TokenBucket,
    LeakyBucket,
}

impl Algorithm {
    pub(crate) fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket)
    }
}

/// One limit. Every plan of a rule has the same periods, in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limit {
    pub(crate) period: u64,
    pub(crate) count: u64,
    /// The most that can be spent at once: a bucket's burst, or else `count`.
    pub(crate) capacity: u64,
    /// For a calendar day, its start as an offset from midnight UTC.
    pub(crate) anniversary: Option<u64>,
}

/// The largest cost that can pass under `limits`.
pub(crate) fn find_capacity(limits: &[Limit]) -> u64 {
    limits.iter().map(|limit| limit.capacity).min().expect("a plan has at least one limit")
}

/// Which side of the documented slack to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bound {
    Lower,
    Upper,
}

/// Which charges to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum View {
    /// Reserved, committed and abandoned: what admission counts.
    All,
    /// Committed and abandoned: what a long wait needs.
    Unreserved,
    /// What a ban needs.
    Committed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Invariant {
    NeverOver,
    NoFalseRejection,
    TrueRetryAfter,
    ExactAccounting,
    EarnedBans,
    ReadsChangeNothing,
    NoLeaks,
    NoPanics,
}

#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) invariant: Invariant,
    /// Which check failed. Shrinking preserves it, and a survey groups by it.
    pub(crate) check: &'static str,
    pub(crate) detail: String,
}

pub(crate) type Checked<T = ()> = Result<T, Violation>;

/// Returns a [`Violation`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $invariant:ident, $check:literal, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::reference::model::Violation {
                invariant: $crate::reference::model::Invariant::$invariant,
                check: $check,
                detail: format!($($detail)+),
            });
        }
    };
}
pub(crate) use ensure;
