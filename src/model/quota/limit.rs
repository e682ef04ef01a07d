use std::{fmt, time::Duration};

use super::calendar::{CALENDAR_BITS, Calendar, MAX_CALENDAR_COUNT};
use crate::util::clock::SECOND;

/// Set in the `period` of a calendar limit, whose other bits are the packed calendar and, above it,
/// the part of the count that is past 32 bits. So every limit takes 16 bytes, in every key's state.
const IS_CALENDAR: u64 = 1 << 63;
const HIGH_COUNT: u64 = MAX_CALENDAR_COUNT >> 32 << CALENDAR_BITS;

/// One count per period: a part of a [`Quota`](crate::Quota).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Limit {
    /// In microseconds, or packed as [`IS_CALENDAR`] describes.
    pub(crate) period: u64,
    pub(crate) count: u32,
    pub(crate) burst: u32,
}

impl Limit {
    /// How much one period allows, up to `u32::MAX`.
    pub const fn count(&self) -> u32 {
        if self.is_calendar() { self.burst } else { self.count }
    }

    /// How much one period allows. Only a calendar limit can pass `u32::MAX`.
    pub const fn count_u64(&self) -> u64 {
        let high = if self.is_calendar() { (self.period & HIGH_COUNT) >> CALENDAR_BITS } else { 0 };
        high << 32 | self.count as u64
    }

    /// The length of the period. A calendar month counts as 30 days here, and a year as 365.
    pub const fn period(&self) -> Duration {
        Duration::from_micros(self.span())
    }

    /// How much may be spent at once: the count, unless [`Quota::burst`](crate::Quota::burst) set
    /// it.
    pub const fn burst(&self) -> u32 {
        self.burst
    }

    /// The calendar that it follows, if it is from [`Quota::calendar`](crate::Quota::calendar).
    pub const fn calendar(&self) -> Option<Calendar> {
        if self.is_calendar() { Some(Calendar::unpack(self.period)) } else { None }
    }

    pub(super) const fn in_calendar(count: u64, calendar: Calendar) -> Self {
        Self { period: IS_CALENDAR | calendar.pack(), count: 0, burst: 0 }.with_count(count)
    }

    #[inline]
    pub(crate) const fn is_calendar(&self) -> bool {
        self.period & IS_CALENDAR != 0
    }

    /// The same period with another count, and no burst of its own.
    pub(crate) const fn with_count(self, count: u64) -> Self {
        let max_count = if self.is_calendar() { MAX_CALENDAR_COUNT } else { u32::MAX as u64 };
        let count = if count < max_count { count } else { max_count };
        let burst = if count >> 32 == 0 { count as u32 } else { u32::MAX };
        Self { period: self.identity() | count >> 32 << CALENDAR_BITS, count: count as u32, burst }
    }

    /// The period in microseconds.
    pub(crate) const fn span(&self) -> u64 {
        match self.calendar() {
            Some(calendar) => calendar.usual_length(),
            None => self.period,
        }
    }

    /// `period` without any part of the count.
    pub(crate) const fn identity(&self) -> u64 {
        if self.is_calendar() { self.period & !HIGH_COUNT } else { self.period }
    }

    /// The key of its usage: the period, or for a calendar the unit, as a number from 1 to 4.
    pub(crate) const fn slot(&self) -> u64 {
        match self.calendar() {
            Some(calendar) => calendar.unit_number(),
            None => self.period,
        }
    }

    /// Merges two limits with the same `slot`, taking the lower count and the lower burst.
    pub(super) const fn stricter(self, other: Self) -> Self {
        let lower = if other.count_u64() < self.count_u64() { other } else { self };
        Self { burst: if other.burst < self.burst { other.burst } else { self.burst }, ..lower }
    }
}

/// Prints as a policy file spells it: `100/min`, `5/10s`, `1000/calendar month`.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(calendar) = self.calendar() {
            return write!(f, "{}/calendar {}", self.count_u64(), calendar.unit_name());
        }
        let units = [(86_400 * SECOND, "day"), (3_600 * SECOND, "h"), (60 * SECOND, "min")];
        let (size, unit) = (units.into_iter().chain([(SECOND, "s"), (1_000, "ms")]))
            .find(|(size, _)| self.period.is_multiple_of(*size))
            .unwrap_or((1, "us"));
        match self.period / size {
            1 => write!(f, "{}/{unit}", self.count),
            multiple => write!(f, "{}/{multiple}{unit}", self.count),
        }
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        if self.burst == self.count() { Ok(()) } else { write!(f, " burst {}", self.burst) }
    }
}
