use std::{fmt, time::Duration};

use super::quota::Limit;
use crate::util::clock::{SECOND, micros};

/// Why a request was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The key has used its quota. 429.
    RateLimited,
    /// The key is banned. 429.
    Banned,
    /// The cost is more than the quota can ever allow, so waiting does not help. 429.
    TooCostly,
    /// The key has too many requests in flight. 429.
    TooManyInFlight,
    /// The request lacks the key, and the layer rejects such requests. 400.
    MissingKey,
    /// The server gave no peer address, which is a configuration error. 500.
    NoPeerAddress,
    /// The cap shared by all keys is full. 503.
    Overloaded,
    /// The store failed, and is set to reject when it does. 503.
    StoreUnavailable,
    /// The circuit breaker is open. 503.
    CircuitOpen,
    /// The call exceeded the circuit breaker's timeout. 504.
    TimedOut,
    /// The service is at its adaptive concurrency limit. 503.
    Shed,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label())
    }
}

impl Reason {
    /// The name in logs, metrics and problem bodies.
    pub(crate) const fn label(self) -> &'static str {
        match self {
            Self::RateLimited => "rate_limited",
            Self::Banned => "banned",
            Self::TooCostly => "too_costly",
            Self::TooManyInFlight => "too_many_in_flight",
            Self::MissingKey => "missing_key",
            Self::NoPeerAddress => "no_peer_address",
            Self::Overloaded => "overloaded",
            Self::StoreUnavailable => "store_unavailable",
            Self::CircuitOpen => "circuit_open",
            Self::TimedOut => "timed_out",
            Self::Shed => "shed",
        }
    }
}

/// A key's remaining quota under its tightest limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub(crate) period: u64,
    pub(crate) reset: u64,
    /// The time until `remaining` next rises, or 0 if it is fully replenished.
    pub(crate) next: u64,
    pub(crate) limit: u64,
    pub(crate) remaining: u64,
}

impl Allowance {
    /// A sentinel: no real limit has a period of zero.
    pub(crate) const NONE: Self = Self { period: 0, reset: 0, next: 0, limit: 0, remaining: 0 };

    /// `remaining` is left of `limit`, which is fully replenished after `reset`.
    pub fn new(limit: Limit, remaining: u32, reset: Duration) -> Self {
        let reset = micros(reset);
        Self {
            period: limit.identity(),
            reset,
            next: reset,
            limit: limit.burst.into(),
            remaining: remaining.into(),
        }
    }

    /// Sets a limit's count and what remains of it in 64 bits, for a calendar limit that may pass
    /// `u32::MAX`.
    #[must_use]
    pub fn with_u64(self, limit: u64, remaining: u64) -> Self {
        Self { limit, remaining, ..self }
    }

    /// Sets the time until `remaining` next rises, which the IETF fields report. It is `reset` by
    /// default.
    #[must_use]
    pub fn with_next(self, next: Duration) -> Self {
        Self { next: micros(next), ..self }
    }

    /// The most that can be spent at once: a window's count, or a bucket's burst.
    pub fn limit(&self) -> u32 {
        self.limit.try_into().unwrap_or(u32::MAX)
    }

    /// Like [`limit`](Self::limit), for a calendar limit that may pass `u32::MAX`.
    pub fn limit_u64(&self) -> u64 {
        self.limit
    }

    /// How many requests of cost 1 would pass now.
    pub fn remaining(&self) -> u32 {
        self.remaining.try_into().unwrap_or(u32::MAX)
    }

    /// Like [`remaining`](Self::remaining), for a calendar limit that may pass `u32::MAX`.
    pub fn remaining_u64(&self) -> u64 {
        self.remaining
    }

    /// The time until the allowance is fully replenished.
    pub fn reset(&self) -> Duration {
        Duration::from_micros(self.reset)
    }

    /// The allowance after `elapsed` microseconds.
    #[cfg(feature = "redis")]
    #[inline]
    pub(crate) fn aged(self, elapsed: u64) -> Self {
        Self {
            reset: self.reset.saturating_sub(elapsed),
            next: self.next.saturating_sub(elapsed),
            ..self
        }
    }

    /// Applies a refund that was made after the decision.
    pub(crate) fn credit(&mut self, amount: u32) {
        self.remaining = self.remaining.saturating_add(amount.into()).min(self.limit);
        if self.remaining == self.limit {
            (self.reset, self.next) = (0, 0);
        }
    }
}

/// A limiter's result for one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    pub(crate) reason: Option<Reason>,
    pub(crate) allowance: Allowance,
    /// The delay of an admission or the retry time of a rejection, with zero for none.
    pub(crate) wait: u64,
    pub(crate) stamp: u64,
    pub(crate) is_fallback: bool,
    /// For a peek at one limit: what counts against it, with any debt.
    pub(crate) used: u64,
    /// For a peek at one calendar limit: the total of the period before the current one.
    pub(crate) previous_used: u64,
    /// Whether the backend reported `used` and `previous_used`.
    pub(crate) has_usage: bool,
    /// For a reserved admission: the seconds for which the reservation lasts without a renewal.
    /// 0 if it is not reserved, and `u16::MAX` if it needs no renewal.
    pub(crate) reservation_lifetime: u16,
    /// Whether the rejected cost would fit if all open reservations were released.
    pub(crate) is_blocked_by_reservations: bool,
}

impl Decision {
    /// Whether the request may go ahead.
    #[inline]
    pub fn is_admitted(&self) -> bool {
        self.reason.is_none()
    }

    /// Why the request was rejected. `None` if it was admitted.
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// What is left. `None` when no quota was consulted.
    #[inline]
    pub fn allowance(&self) -> Option<Allowance> {
        (self.allowance.period != 0).then_some(self.allowance)
    }

    /// After how long the rejected request would pass. `None` if admitted, or if it never would.
    pub fn retry_after(&self) -> Option<Duration> {
        (!self.is_admitted() && self.wait > 0).then(|| Duration::from_micros(self.wait))
    }

    /// How long a leaky bucket or a queue delays the admitted request.
    pub fn delay(&self) -> Duration {
        Duration::from_micros(if self.is_admitted() { self.wait } else { 0 })
    }

    /// Whether it was made without the store, which was failing. Its allowance is then only this
    /// instance's estimate.
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }

    /// The rejection, if this is one, as made by the limiter named `limit`.
    #[inline]
    pub(crate) fn rejection(&self, limit: &'static str) -> Option<Rejection> {
        let Self { allowance, wait, is_fallback, .. } = *self;
        Some(Rejection { reason: self.reason?, allowance, wait, is_fallback, limit: Some(limit) })
    }
}

/// For authors of a [`Backend`](crate::Backend).
impl Decision {
    /// An admission.
    pub const fn admit() -> Self {
        Self {
            reason: None,
            allowance: Allowance::NONE,
            wait: 0,
            stamp: 0,
            is_fallback: false,
            used: 0,
            previous_used: 0,
            has_usage: false,
            reservation_lifetime: 0,
            is_blocked_by_reservations: false,
        }
    }

    /// A rejection.
    pub const fn refuse(reason: Reason) -> Self {
        Self { reason: Some(reason), ..Self::admit() }
    }

    /// Sets the delay of an admission, or the retry time of a rejection.
    pub fn with_wait(self, wait: Duration) -> Self {
        Self { wait: micros(wait), ..self }
    }

    /// Sets what the headers report.
    pub fn with_allowance(self, allowance: Allowance) -> Self {
        Self { allowance, ..self }
    }

    /// Sets the value that [`Op::Settle`](crate::backend::Op::Settle) brings back to find the
    /// charge, usually its time.
    pub fn with_stamp(self, stamp: u64) -> Self {
        Self { stamp, ..self }
    }

    /// Reports, for a peek at one limit, [`Usage::used`](crate::Usage::used) and
    /// [`Usage::previous`](crate::Usage::previous). `previous` is ignored unless it is a calendar
    /// limit.
    pub fn with_usage(self, used: u64, previous: u64) -> Self {
        Self { used, previous_used: previous, has_usage: true, ..self }
    }

    /// Reports that the admitted charge was [reserved](crate::backend::Reservation), and counts as
    /// abandoned unless it is renewed within `lifetime`. `Duration::MAX` asks for no renewals.
    pub fn with_reservation(self, lifetime: Duration) -> Self {
        Self { reservation_lifetime: lifetime.as_secs().clamp(1, u16::MAX.into()) as u16, ..self }
    }

    /// Reports that the rejected cost would fit if all open reservations were released. It
    /// shortens the wait to at most one second, so call it last.
    pub fn blocked_by_reservations(self) -> Self {
        Self { is_blocked_by_reservations: true, ..self.with_short_wait() }
    }

    /// Reports that the decision was made without the store, which is failing.
    pub fn from_fallback(self) -> Self {
        Self { is_fallback: true, ..self }
    }

    /// The rejection of a request that a key held back although its limits' states had room.
    pub(crate) fn held_back(self) -> Self {
        Self { reason: Some(Reason::RateLimited), ..self }.blocked_by_reservations()
    }

    pub(crate) fn subtract_usage(&mut self, current: u64, previous: u64) {
        self.used = self.used.saturating_sub(current);
        self.previous_used = self.previous_used.saturating_sub(previous);
    }

    /// The same rejection, with a wait of at most one second.
    pub(crate) fn with_short_wait(self) -> Self {
        let wait = if self.wait == 0 { SECOND } else { self.wait.min(SECOND) };
        Self { wait, allowance: Allowance { next: wait, ..self.allowance }, ..self }
    }
}

/// A rejection. A [`Responder`](crate::Responder) turns it into a response, and an axum handler can
/// return it as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection {
    reason: Reason,
    allowance: Allowance,
    wait: u64,
    is_fallback: bool,
    limit: Option<&'static str>,
}

impl Rejection {
    /// A rejection of your own, to answer in the same form as the layers do.
    pub fn new(reason: Reason, retry_after: Option<Duration>) -> Self {
        Self {
            reason,
            allowance: Allowance::NONE,
            wait: retry_after.map_or(0, |d| micros(d).max(1)),
            is_fallback: false,
            limit: None,
        }
    }

    /// A rejection with no allowance, by the limiter named `limit`. A `wait` of 0 means no retry
    /// time.
    pub(crate) fn by(limit: &'static str, reason: Reason, wait: u64) -> Self {
        Self { reason, allowance: Allowance::NONE, wait, is_fallback: false, limit: Some(limit) }
    }

    /// Why the request was rejected.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the limiter that rejected it. `None` for a rejection of your own.
    pub fn limit(&self) -> Option<&'static str> {
        self.limit
    }

    /// After how long it would pass. `None` if it never would.
    pub fn retry_after(&self) -> Option<Duration> {
        self.decision().retry_after()
    }

    /// What is left. `None` when no quota was consulted.
    pub fn allowance(&self) -> Option<Allowance> {
        self.decision().allowance()
    }

    /// Whether it was made without the store, which was failing.
    pub fn is_fallback(&self) -> bool {
        self.is_fallback
    }

    pub(crate) fn decision(&self) -> Decision {
        let Self { reason, allowance, wait, is_fallback, .. } = *self;
        Decision { reason: Some(reason), allowance, wait, is_fallback, ..Decision::admit() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused: {}", self.reason)?;
        if let Some(limit) = self.limit {
            write!(f, " by {limit:?}")?;
        }
        self.retry_after().map_or(Ok(()), |wait| write!(f, ", retry after {wait:.3?}"))
    }
}

impl std::error::Error for Rejection {}
