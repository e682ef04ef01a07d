//! The public algorithm types, and their configuration.

use std::time::Duration;

use crate::{
    model::{Limit, Op, Quota},
    util::{
        clock::micros,
        error::{ConfigError, require},
    },
};

/// One of the six algorithms: [`SlidingWindow`], [`SlidingLog`], [`SlidingCounter`],
/// [`FixedWindow`], [`TokenBucket`] or [`LeakyBucket`]. [The manual](crate::manual::algorithms)
/// compares them.
///
/// It cannot be implemented outside this crate. For another algorithm, write a
/// [`Backend`](crate::Backend).
pub trait Algorithm: Into<AlgorithmConfig> {}

/// A [`Quota`] that the algorithm `A` can run: any for a bucket, and for a window one with no
/// [`burst`](Quota::burst).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a quota that `{A}` can run",
    note = "a quota looks like `Quota::per_minute(100)`",
    note = "only a bucket has a burst: remove `.burst(..)`, or use `RateLimitLayer::new(key, Memory::new(TokenBucket, quota))`"
)]
pub trait QuotaFor<A>: Into<Quota<true>> {}

#[diagnostic::do_not_recommend]
impl<A: Algorithm> QuotaFor<A> for Quota {}
#[diagnostic::do_not_recommend]
impl QuotaFor<TokenBucket> for Quota<true> {}
#[diagnostic::do_not_recommend]
impl QuotaFor<LeakyBucket> for Quota<true> {}

/// The default: at most the count in any one period, in bounded memory.
///
/// It is exact while the count is at most the number of slots, 128 by default. Above that,
/// admissions within one slot expire together, so it may reject up to one slot early. It never
/// admits too many.
#[derive(Clone, Copy, Debug)]
pub struct SlidingWindow {
    slots: u32,
}

impl SlidingWindow {
    /// Divides the period into this many slots. Fails unless that is from 1 to 1,024.
    pub fn with_slots(slots: u32) -> Result<Self, ConfigError> {
        require!(
            (1..=1_024).contains(&slots),
            "{slots} slots is out of range: use 1 to 1,024, or the sliding log for no merging"
        );
        Ok(Self { slots })
    }
}

impl Default for SlidingWindow {
    fn default() -> Self {
        Self { slots: 128 }
    }
}

/// At most the count in any one period, exactly. Its state grows with the count.
#[derive(Clone, Copy, Debug)]
pub struct SlidingLog;

/// Estimates a sliding window from two fixed ones. It can admit nearly twice the count in one
/// period.
#[derive(Clone, Copy, Debug)]
pub struct SlidingCounter;

/// Counts in windows of one period, aligned to the Unix epoch, so a daily quota resets at midnight,
/// UTC. At 100 a minute, it can admit 200 in the 60 s around the start of a window.
#[derive(Clone, Copy, Debug)]
pub struct FixedWindow;

/// A bucket of [`burst`](Quota::burst) tokens, which starts full and refills at the quota's rate.
/// One period can admit `burst + count - 1`: at 100 a minute and the default burst, 199.
#[derive(Clone, Copy, Debug)]
pub struct TokenBucket;

/// Delays requests so that they reach the service evenly spaced. The burst is how many it accepts
/// at once.
#[derive(Clone, Copy, Debug)]
pub struct LeakyBucket {
    max_delay: Duration,
}

impl LeakyBucket {
    /// Rejects a request that would wait longer than this. The default is 10 s.
    pub fn with_max_delay(max_delay: Duration) -> Self {
        Self { max_delay }
    }
}

impl Default for LeakyBucket {
    fn default() -> Self {
        Self::with_max_delay(Duration::from_secs(10))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    SlidingWindow,
    SlidingLog,
    SlidingCounter,
    FixedWindow,
    TokenBucket,
    LeakyBucket,
}

#[cfg(any(feature = "redis", feature = "policy"))]
impl Kind {
    /// The name in policy files and Redis keys.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::SlidingWindow => "sliding-window",
            Self::SlidingLog => "sliding-log",
            Self::SlidingCounter => "sliding-counter",
            Self::FixedWindow => "fixed-window",
            Self::TokenBucket => "token-bucket",
            Self::LeakyBucket => "leaky-bucket",
        }
    }
}

/// Algorithms of one family keep the same state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Log,
    Counter,
    Bucket,
}

/// An algorithm and its settings, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlgorithmConfig {
    pub(crate) kind: Kind,
    /// How many slots a window's period has. `u32::MAX` never merges entries.
    pub(crate) slots: u32,
    /// A leaky bucket's maximum delay, in microseconds.
    pub(crate) max_delay: u64,
    /// The seconds for which a reservation stays open without a renewal. `u16::MAX` is forever.
    pub(crate) reservation_lifetime: u16,
}

impl AlgorithmConfig {
    const fn from_kind(kind: Kind) -> Self {
        Self { kind, slots: u32::MAX, max_delay: 0, reservation_lifetime: u16::MAX }
    }

    pub(crate) fn family(self) -> Family {
        match self.kind {
            Kind::SlidingWindow | Kind::SlidingLog => Family::Log,
            Kind::SlidingCounter | Kind::FixedWindow => Family::Counter,
            Kind::TokenBucket | Kind::LeakyBucket => Family::Bucket,
        }
    }

    /// The settings for `op`: an `Acquire` may accept a shorter delay than `max_delay`.
    #[inline]
    pub(crate) fn for_op(self, op: &Op) -> Self {
        match op {
            Op::Acquire { max_delay, .. } if self.max_delay > 0 => {
                Self { max_delay: self.max_delay.min(micros(*max_delay)), ..self }
            }
            _ => self,
        }
    }

    /// Rejects a burst on a window algorithm, for quotas that are only known at run time.
    pub(crate) fn check(self, limits: &[Limit]) -> Result<(), ConfigError> {
        for limit in limits {
            require!(
                limit.burst == limit.count() || self.family() == Family::Bucket,
                "{limit:?} has a burst, which a window has no use for: remove it, or use a token or leaky bucket"
            );
        }
        Ok(())
    }
}

macro_rules! algorithms {
    ($($name:ident($this:pat_param) => $config:expr;)*) => {$(
        impl Algorithm for $name {}
        #[doc(hidden)]
        impl From<$name> for AlgorithmConfig {
            fn from($this: $name) -> Self {
                $config
            }
        }
    )*};
}

algorithms! {
    SlidingWindow(algorithm) => Self { slots: algorithm.slots, ..Self::from_kind(Kind::SlidingWindow) };
    SlidingLog(_) => Self::from_kind(Kind::SlidingLog);
    SlidingCounter(_) => Self::from_kind(Kind::SlidingCounter);
    FixedWindow(_) => Self::from_kind(Kind::FixedWindow);
    TokenBucket(_) => Self::from_kind(Kind::TokenBucket);
    LeakyBucket(algorithm) => Self { max_delay: micros(algorithm.max_delay), ..Self::from_kind(Kind::LeakyBucket) };
}
