//! Stores the totals of a key's calendar limits.

use super::{KeyState, Operation};
use crate::{
    algorithm::{
        calendar::{PeriodTotal, Periods},
        limit_state::{LimitState, Query},
    },
    model::Limit,
};

/// The total of one period of one calendar unit.
#[derive(Clone, Copy)]
pub(super) struct CalendarCount {
    /// The limit that it was last changed under.
    pub(super) limit: Limit,
    pub(super) total: PeriodTotal,
    /// The end of its period, by the clock that the key is kept by.
    pub(super) ends: u64,
}

impl CalendarCount {
    /// The total stays readable for one period past its end.
    pub(super) fn expires(&self) -> u64 {
        self.ends + self.limit.calendar().map_or(0, |calendar| calendar.max_length())
    }
}

impl<S: LimitState> KeyState<S> {
    pub(super) fn calendars(&self) -> &[CalendarCount] {
        self.extra().map_or(&[], |extra| &extra.calendars)
    }

    /// `query.now` is by the wall clock.
    pub(super) fn periods(&self, limit: Limit, query: &Query) -> Periods {
        let mut stored = [PeriodTotal::default(); 2];
        for count in self.calendars().iter().filter(|count| count.limit.slot() == limit.slot()) {
            stored = [stored[1], count.total];
        }
        Periods::resolve(stored, limit.calendar().expect("it is a calendar limit"), query)
    }

    /// Changes the charge made at `time`, by the key's clock, under each calendar limit.
    pub(super) fn adjust_calendars(
        &mut self,
        time: u64,
        charged: u32,
        actual: u32,
        operation: &Operation<'_>,
    ) {
        for &limit in operation.calendars {
            let mut periods = self.periods(limit, &operation.wall_query());
            periods.adjust(operation.to_wall_time(time), charged, actual);
            let calendars = &mut self.extra_mut().calendars;
            calendars.retain(|count| count.limit.slot() != limit.slot());
            for total in
                [periods.previous, periods.current].into_iter().filter(|total| total.used > 0)
            {
                calendars.reserve_exact(1);
                calendars.push(CalendarCount {
                    limit,
                    total,
                    ends: operation.to_key_time(total.end),
                });
            }
        }
    }
}
