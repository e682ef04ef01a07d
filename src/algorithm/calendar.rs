//! Calendar limits, which count beside any algorithm. Times here are by the wall clock.

use super::limit_state::{Query, Snapshot};
use crate::{
    model::{Allowance, Calendar, Limit, MAX_CALENDAR_COUNT},
    util::clock::SECOND,
};

/// The usage of the calendar period that lasts until `end`.
#[derive(Clone, Copy, Default)]
pub(super) struct PeriodTotal {
    pub(super) used: u64,
    pub(super) end: u64,
    /// The second of its first charge if `end` comes from guessed limits, or else 0.
    pub(super) guessed_since: u64,
}

/// The totals of the running period and of the one before it.
#[derive(Clone, Copy)]
pub(super) struct Periods {
    pub(super) current: PeriodTotal,
    pub(super) previous: PeriodTotal,
    calendar: Calendar,
}

impl Periods {
    /// The periods at `query.now`, from the two latest stored totals, the older first.
    pub(super) fn resolve(stored: [PeriodTotal; 2], calendar: Calendar, query: &Query) -> Self {
        let (now, empty, max_length) = (query.now, PeriodTotal::default(), calendar.max_length());
        // A total stands until its own end, so a clock that steps back gives nothing twice.
        let [mut previous, mut current] =
            if now < stored[1].end { stored } else { [stored[1], empty] };
        if !query.is_guess && current.guessed_since.max(previous.guessed_since) > 0 {
            // The known calendar takes over the guessed totals that began in its running period.
            let start = calendar.window(now).start;
            if previous.guessed_since * SECOND >= start {
                current.used += std::mem::take(&mut previous).used;
            }
            if current.guessed_since * SECOND >= start {
                current = PeriodTotal { used: current.used, ..empty };
            } else if current.guessed_since > 0 {
                let used = current.used + if previous.end >= start { previous.used } else { 0 };
                (previous, current) = (PeriodTotal { used, end: start, ..empty }, empty);
            }
            // A guessed total that began before `start`, and has not expired, ends at `start`.
            if previous.guessed_since > 0 && previous.end + max_length > now {
                previous = PeriodTotal { used: previous.used, end: start, ..empty };
            }
        }
        // An end that is over two periods away came from a clock that was far ahead.
        if current.end <= now || current.end - now > 2 * max_length {
            current.end = calendar.window(now).end;
            current.guessed_since = if query.is_guess { now / SECOND } else { 0 };
        }
        // After a change of anniversary, a part of a period may lie between the two.
        if previous.end + max_length <= now
            || previous.end + calendar.min_length_of_two() <= current.end
        {
            previous = empty;
        }
        Self { current, previous, calendar }
    }

    /// Changes the charge made at `time` from `charged` to `actual`. An increase counts now, and a
    /// refund comes out of the charge's own period.
    pub(super) fn adjust(&mut self, time: u64, charged: u32, actual: u32) {
        let total = if actual > charged || time >= self.current_start() {
            &mut self.current
        } else if self.previous.used > 0 && time >= self.previous_start() {
            &mut self.previous
        } else {
            return;
        };
        total.used =
            (total.used + u64::from(actual)).saturating_sub(charged.into()).min(MAX_CALENDAR_COUNT);
    }

    /// No charge of the running period is older than this, and none of an earlier one is as new.
    pub(super) fn current_start(&self) -> u64 {
        self.previous.end.max(self.current.end.saturating_sub(self.calendar.max_length()))
    }

    /// Exact, unless the period followed another anniversary.
    pub(super) fn previous_start(&self) -> u64 {
        let window = self.calendar.window(self.previous.end - 1);
        if window.end == self.previous.end {
            window.start
        } else {
            self.previous.end - self.calendar.max_length()
        }
    }

    pub(super) fn snapshot(&self) -> CalendarSnapshot {
        CalendarSnapshot {
            used: self.current.used,
            end: self.current.end,
            previous_used: self.previous.used,
            start: self.current_start(),
        }
    }
}

/// What has been used of the period from `start` to `end`, and of the one before.
#[derive(Clone, Copy, Default)]
pub(crate) struct CalendarSnapshot {
    pub(crate) used: u64,
    pub(crate) end: u64,
    pub(crate) previous_used: u64,
    pub(crate) start: u64,
}

impl Snapshot for CalendarSnapshot {
    fn fits(&self, limit: Limit, query: &Query) -> bool {
        self.used + u64::from(query.cost) <= limit.count_u64()
    }

    fn allowance(&self, limit: Limit, query: &Query) -> Allowance {
        let (reset, count) = (self.wait(limit, query), limit.count_u64());
        Allowance {
            period: limit.identity(),
            limit: count,
            remaining: count.saturating_sub(self.used),
            next: reset,
            reset,
        }
    }

    fn wait(&self, _: Limit, query: &Query) -> u64 {
        self.end.saturating_sub(query.now)
    }

    /// The key's other limits give the stamp.
    fn charge_time(&self, _: &Query) -> u64 {
        0
    }

    fn used(&self, _: Limit) -> u64 {
        self.used
    }

    fn previous_used(&self) -> u64 {
        self.previous_used
    }

    fn counts_since(&self, _: Limit, _: &Query) -> u64 {
        self.start
    }
}
