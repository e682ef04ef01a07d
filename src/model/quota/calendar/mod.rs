//! Days, weeks, months and years as a wall calendar has them.

#[cfg(test)]
mod tests;
mod zones;

use std::{
    fmt,
    ops::Range,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use jiff::{
    Span, Timestamp,
    civil::{Date, DateTime, Time},
    tz::TimeZone,
};

use crate::util::{clock::SECOND, error::ConfigError};

/// The maximum count, so that counts fit Redis's stored format and are exact in its arithmetic.
pub(crate) const MAX_CALENDAR_COUNT: u64 = (1 << 47) - 1;
/// How many bits [`Calendar::pack`] fills.
pub(super) const CALENDAR_BITS: u32 = 47;
const DAY: u64 = 86_400 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum CalendarUnit {
    Day,
    Week,
    Month,
    Year,
}

/// When the periods of a [`Quota::calendar`](crate::Quota::calendar) begin.
///
/// By default that is at midnight UTC: each day, on Monday, on the 1st, or on 1 January.
///
/// ```
/// use std::time::SystemTime;
/// use tower_weir::{Calendar, ConfigError, Quota};
///
/// fn monthly(signed_up: SystemTime) -> Result<Quota, ConfigError> {
///     Ok(Quota::calendar(1_000_000, Calendar::month().starting(signed_up)?))
/// }
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Calendar {
    unit: CalendarUnit,
    /// Its number in [`zones`].
    zone: u16,
    /// Where in the year, the month, the week (from Monday as 0) and the day a period begins.
    month: u8,
    day: u8,
    weekday: u8,
    second: u32,
}

/// One period, in microseconds since the Unix epoch. `end` is the start of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl Calendar {
    /// From midnight to midnight.
    pub const fn day() -> Self {
        Self { unit: CalendarUnit::Day, zone: zones::UTC, month: 1, day: 1, weekday: 0, second: 0 }
    }

    /// From Monday.
    pub const fn week() -> Self {
        Self { unit: CalendarUnit::Week, ..Self::day() }
    }

    /// From the 1st.
    pub const fn month() -> Self {
        Self { unit: CalendarUnit::Month, ..Self::day() }
    }

    /// From 1 January.
    pub const fn year() -> Self {
        Self { unit: CalendarUnit::Year, ..Self::day() }
    }

    /// Follows the clocks of an IANA time zone, such as `Asia/Tokyo`. Fails if there is no such
    /// zone. Any but `UTC` needs feature `time-zones`.
    ///
    /// ```
    /// # use tower_weir::{Calendar, Quota};
    /// # #[cfg(feature = "time-zones")]
    /// let daily = Quota::calendar(1_000, Calendar::day().in_zone("Asia/Tokyo")?);
    /// assert!(Calendar::day().in_zone("Asia/Atlantis").is_err());
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn in_zone(self, name: &str) -> Result<Self, ConfigError> {
        Ok(Self { zone: zones::number(name)?, ..self })
    }

    /// Begins each period at the date and time of day that `anniversary` has in this calendar's
    /// zone, so call [`in_zone`](Self::in_zone) first. The 31st means the last day of a shorter
    /// month. Fails if the time is outside the years -9999 to 9999.
    pub fn starting(self, anniversary: SystemTime) -> Result<Self, ConfigError> {
        let anniversary = Timestamp::try_from(anniversary).map_err(|_| {
            ConfigError::new("the anniversary is out of range: use a year up to 9999")
        })?;
        let local = zones::get(self.zone).to_datetime(anniversary);
        Ok(Self {
            month: local.month() as u8,
            day: local.day() as u8,
            weekday: local.weekday().to_monday_zero_offset() as u8,
            second: local.time().duration_since(Time::MIN).as_secs() as u32,
            ..self
        })
    }

    pub(super) const fn pack(self) -> u64 {
        let date = (self.month as u64) << 8 | (self.day as u64) << 3 | self.weekday as u64;
        (self.unit as u64) << 45 | (self.zone as u64) << 29 | date << 17 | self.second as u64
    }

    pub(super) const fn unpack(bits: u64) -> Self {
        use CalendarUnit::*;
        Self {
            unit: [Day, Week, Month, Year][(bits >> 45 & 3) as usize],
            zone: (bits >> 29) as u16,
            month: (bits >> 25 & 15) as u8,
            day: (bits >> 20 & 31) as u8,
            weekday: (bits >> 17 & 7) as u8,
            second: (bits & ((1 << 17) - 1)) as u32,
        }
    }

    /// The unit as a number from 1 to 4, which is part of Redis's stored format.
    pub(super) const fn unit_number(self) -> u64 {
        self.unit as u64 + 1
    }

    pub(crate) const fn unit_name(self) -> &'static str {
        ["day", "week", "month", "year"][self.unit as usize]
    }

    pub(super) const fn usual_length(self) -> u64 {
        [1, 7, 30, 365][self.unit as usize] * DAY
    }

    /// No period is longer than this, with any daylight saving.
    pub(crate) const fn max_length(self) -> u64 {
        [1, 7, 31, 366][self.unit as usize] * DAY + DAY / 12
    }

    /// No two consecutive periods are shorter than this.
    pub(crate) const fn min_length_of_two(self) -> u64 {
        [2, 14, 59, 730][self.unit as usize] * DAY - DAY / 12
    }

    /// The start and the end of the period that `time` is in.
    ///
    /// ```
    /// # use std::time::{Duration, UNIX_EPOCH};
    /// let noon = UNIX_EPOCH + Duration::from_hours(36);
    /// let day = tower_weir::Calendar::day().period_at(noon);
    /// assert_eq!(day.end, noon + Duration::from_hours(12));
    /// ```
    pub fn period_at(self, time: SystemTime) -> Range<SystemTime> {
        let micros = time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64);
        let Window { start, end } = self.window(micros);
        UNIX_EPOCH + Duration::from_micros(start)..UNIX_EPOCH + Duration::from_micros(end)
    }

    /// [`period_at`](Self::period_at), in microseconds.
    pub(crate) fn window(self, time: u64) -> Window {
        let zone = zones::get(self.zone);
        // A clock at the very end of jiff's range has no next year.
        let found = Timestamp::from_microsecond(time as i64).and_then(|now| {
            let today = zone.to_datetime(now).date();
            let mut window = Window { start: 0, end: self.start(&zone, today, 0)? };
            let mut step = 0;
            while window.end > time {
                step -= 1;
                window = Window { start: self.start(&zone, today, step)?, ..window };
                if window.start <= time {
                    return Ok(window);
                }
                window.end = window.start;
            }
            while window.end <= time {
                step += 1;
                window = Window { start: window.end, end: self.start(&zone, today, step)? };
            }
            Ok(window)
        });
        found.unwrap_or(Window { start: time, end: time + self.usual_length() })
    }

    /// When a period begins in the day, week, month or year that is `step` after that of `today`. A
    /// time of day that the zone skips is moved later, and one that it repeats is the first.
    fn start(self, zone: &TimeZone, today: Date, step: i32) -> Result<u64, jiff::Error> {
        let on_day =
            |month: Date| month.with().day(month.days_in_month().min(self.day as i8)).build();
        let date = match self.unit {
            CalendarUnit::Day => today.checked_add(Span::new().days(step))?,
            CalendarUnit::Week => {
                let ahead = self.weekday as i8 - today.weekday().to_monday_zero_offset();
                today.checked_add(Span::new().days(i32::from(ahead) + 7 * step))?
            }
            CalendarUnit::Month => {
                on_day(today.first_of_month().checked_add(Span::new().months(step))?)?
            }
            CalendarUnit::Year => {
                on_day(Date::new(today.year() + step as i16, self.month as i8, 1)?)?
            }
        };
        let time = Time::MIN.checked_add(Span::new().seconds(self.second))?;
        Ok(zone.to_timestamp(DateTime::from_parts(date, time))?.as_microsecond().max(0) as u64)
    }
}

impl fmt::Debug for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let zone = zones::get(self.zone);
        write!(f, "calendar {} in {}", self.unit_name(), zone.iana_name().unwrap_or("UTC"))
    }
}
