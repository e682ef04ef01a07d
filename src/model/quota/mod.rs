mod calendar;
mod limit;

use std::{fmt, time::Duration};

use smallvec::SmallVec;

use crate::util::{
    clock::SECOND,
    error::{ConfigError, require},
};
pub(crate) use calendar::MAX_CALENDAR_COUNT;
#[cfg(feature = "redis")]
pub(crate) use calendar::Window;
pub use {calendar::Calendar, limit::Limit};

/// Enough for a limit each per second, minute, hour, day, month and year.
pub(crate) const MAX_LIMITS: usize = 6;
/// Keeps a period under 2^47 microseconds, which the arithmetic inside Redis relies on.
pub(crate) const MAX_PERIOD: Duration = Duration::from_secs(1_000 * 86_400);

/// The calendar limits among `limits`, and the ordinary ones.
pub(crate) fn split_calendars(limits: &[Limit]) -> [SmallVec<Limit, MAX_LIMITS>; 2] {
    limits.iter().copied().partition(Limit::is_calendar).into()
}

const fn is_valid_period(period: Duration) -> bool {
    period.as_millis() >= 1 && period.as_nanos() <= MAX_PERIOD.as_nanos()
}

/// What one key may spend: one or more [`Limit`]s, all of which must hold.
///
/// ```
/// use tower_weir::Quota;
///
/// const FREE: Quota = Quota::per_second(10).and(Quota::per_hour(1_000));
/// assert_eq!(FREE.limits().len(), 2);
/// ```
///
/// `BURST` records that [`burst`](Self::burst) was called, so that giving a burst to a window
/// algorithm fails to compile:
///
/// ```compile_fail,E0277
/// # use tower_weir::{Memory, Quota, SlidingLog};
/// Memory::new(SlidingLog, Quota::per_second(5).burst(20));
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Quota<const BURST: bool = false> {
    limits: [Limit; MAX_LIMITS],
    len: u8,
    /// The limit that `burst` applies to.
    last: u8,
}

impl Quota {
    /// `count` in any second.
    pub const fn per_second(count: u32) -> Self {
        Self::from_micros(count, SECOND)
    }

    /// `count` in any minute.
    pub const fn per_minute(count: u32) -> Self {
        Self::from_micros(count, 60 * SECOND)
    }

    /// `count` in any hour.
    pub const fn per_hour(count: u32) -> Self {
        Self::from_micros(count, 3_600 * SECOND)
    }

    /// `count` in any 24 hours.
    pub const fn per_day(count: u32) -> Self {
        Self::from_micros(count, 86_400 * SECOND)
    }

    /// `count` per `period`, for a constant. For a period that comes from settings, use
    /// [`new`](Self::new), which returns an error.
    ///
    /// ```
    /// # use {std::time::Duration, tower_weir::Quota};
    /// const LOGINS: Quota = Quota::per(5, Duration::from_mins(15));
    /// ```
    ///
    /// # Panics
    /// Unless the period is from 1 ms to 1,000 days. In a constant that is a compile error.
    #[track_caller]
    pub const fn per(count: u32, period: Duration) -> Self {
        assert!(
            is_valid_period(period),
            "the period is out of range: use one from 1 ms to 1,000 days"
        );
        Self::from_micros(count, period.as_nanos().div_ceil(1_000) as u64)
    }

    /// `count` per `period`. Fails unless the period is from 1 ms to 1,000 days.
    pub fn new(count: u32, period: Duration) -> Result<Self, ConfigError> {
        require!(
            is_valid_period(period),
            "a period of {period:?} is out of range: use one from 1 ms to 1,000 days"
        );
        Ok(Self::per(count, period))
    }

    /// `count` in each day, week, month or year of a [`Calendar`], under any algorithm. A count
    /// over 2^47 - 1 is taken as that.
    ///
    /// ```
    /// use tower_weir::{Calendar, Quota};
    ///
    /// const PRO: Quota = Quota::per_second(10).and(Quota::calendar(5_000_000_000, Calendar::month()));
    /// ```
    #[doc(alias = "per_month", alias = "per_week", alias = "per_year")]
    pub const fn calendar(count: u64, calendar: Calendar) -> Self {
        Self::unlimited().with_all(&[Limit::in_calendar(count, calendar)])
    }

    /// No limit: nothing is counted and no headers are sent.
    pub const fn unlimited() -> Self {
        Self { limits: [Limit { period: 0, count: 0, burst: 0 }; MAX_LIMITS], len: 0, last: 0 }
    }

    /// Both quotas at once. Two limits of one period, or of one calendar unit, merge into the
    /// stricter.
    ///
    /// # Panics
    /// With more than six different periods.
    #[track_caller]
    pub const fn and<const OTHER: bool>(self, other: Quota<OTHER>) -> Quota<OTHER> {
        self.with_all(other.limits()).retag()
    }

    const fn from_micros(count: u32, period: u64) -> Self {
        Self::unlimited().with_all(&[Limit { period, count, burst: count }])
    }
}

impl Quota<true> {
    /// Both quotas at once, as for a quota with no burst.
    #[track_caller]
    pub const fn and<const OTHER: bool>(self, other: Quota<OTHER>) -> Self {
        self.with_all(other.limits())
    }
}

impl<const BURST: bool> Quota<BURST> {
    /// Sets the capacity of the limit added last, for a token or leaky bucket. A calendar limit has
    /// none.
    ///
    /// ```
    /// # use tower_weir::{Limiter, Memory, Quota, TokenBucket};
    /// // Holds 20 tokens, and gains 5 a minute.
    /// let limiter = Limiter::new(Memory::new(TokenBucket, Quota::per_minute(5).burst(20)));
    /// assert!(limiter.try_acquire("ann", 20).now().is_ok());
    /// assert!(limiter.try_acquire("ann", 1).now().is_err());
    /// ```
    pub const fn burst(mut self, burst: u32) -> Quota<true> {
        let limit = &mut self.limits[self.last as usize];
        if !limit.is_calendar() {
            limit.burst = if limit.count == 0 { 0 } else { burst };
        }
        self.retag()
    }

    /// The limits, in the order they were added.
    #[inline]
    pub const fn limits(&self) -> &[Limit] {
        self.limits.split_at(self.len as usize).0
    }

    pub(crate) const fn retag<const TO: bool>(self) -> Quota<TO> {
        Quota { limits: self.limits, len: self.len, last: self.last }
    }

    #[track_caller]
    pub(crate) const fn with_all(mut self, mut limits: &[Limit]) -> Self {
        while let [new, rest @ ..] = limits {
            let mut index = 0;
            while index < self.len && self.limits[index as usize].slot() != new.slot() {
                index += 1;
            }
            assert!((index as usize) < MAX_LIMITS, "a quota holds at most six different periods");
            let limit = &mut self.limits[index as usize];
            if index == self.len {
                *limit = *new;
                self.len += 1;
            }
            *limit = limit.stricter(*new);
            self.last = index;
            limits = rest;
        }
        self
    }
}

/// Lets plans with and without a burst share one `match`.
impl From<Quota> for Quota<true> {
    fn from(quota: Quota) -> Self {
        quota.retag()
    }
}

impl<const BURST: bool> fmt::Debug for Quota<BURST> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Quota")?;
        self.limits().fmt(f)
    }
}
