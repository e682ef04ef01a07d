//! Calendar days: which period a charge belongs to, when plans start their days at different times.

use super::{Account, Bound, DAY, Limit, View, charge::Change};

#[derive(Clone, Copy, Debug)]
pub(super) enum PeriodEnd {
    /// The bounds differ only if the period may have been opened by a charge that was refunded.
    Known { earliest: u64, latest: u64 },
    /// A guessed plan opened the period with a charge at `opened`, and no known plan has followed.
    Guessed { opened: u64 },
}

impl PeriodEnd {
    pub(super) const NONE: Self = Self::Known { earliest: 0, latest: 0 };

    /// Allows for a buffered increase that reached the store at `now`, in a later period.
    pub(super) fn extend_past(&mut self, now: u64) {
        match self {
            Self::Known { earliest, latest } if *earliest <= now => *latest = now + DAY,
            _ => {}
        }
    }
}

fn find_day_start(anniversary: u64, time: u64) -> u64 {
    time - (time - anniversary) % DAY
}

impl Account {
    /// The usage of a calendar day at `time`, as a plan with this `anniversary` sees it.
    pub(super) fn sum_calendar(
        &self,
        anniversary: u64,
        is_guess: bool,
        time: u64,
        view: View,
        bound: Bound,
    ) -> u64 {
        let is_live = |change: &Change| match (change.period_end, bound) {
            (_, Bound::Upper) if change.latest.is_none() => time < self.now + DAY,
            (PeriodEnd::Known { earliest, .. }, Bound::Lower) => time < earliest,
            (PeriodEnd::Known { latest, .. }, Bound::Upper) => time < latest,
            (PeriodEnd::Guessed { opened }, Bound::Upper) if is_guess => time < opened + DAY,
            (PeriodEnd::Guessed { opened }, _) => find_day_start(anniversary, time) <= opened,
        };
        self.charges.iter().map(|charge| charge.sum_live(view, bound, is_live)).sum()
    }

    /// The end of the period that a charge made now under `limits` belongs to.
    pub(super) fn open_period(&mut self, limits: &[Limit], is_guess: bool) -> PeriodEnd {
        let Some(anniversary) = limits.iter().find_map(|limit| limit.anniversary) else {
            return PeriodEnd::NONE;
        };
        let (now, start) = (self.now, find_day_start(anniversary, self.now));
        let has_usage = self.sum_calendar(anniversary, is_guess, now, View::All, Bound::Lower) > 0;
        let (mut guessed, mut running) = (None, None::<(u64, u64)>);
        for change in self.charges.iter_mut().flat_map(|charge| &mut charge.changes) {
            if let PeriodEnd::Guessed { opened } = change.period_end {
                change.period_end = match (is_guess, start <= opened) {
                    (true, true) if has_usage => *guessed.insert(change.period_end),
                    // Whether a guess continues an empty or older guessed count is unspecified.
                    (true, _) => PeriodEnd::Known { earliest: now, latest: now + DAY },
                    (false, true) => {
                        PeriodEnd::Known { earliest: start + DAY, latest: start + DAY }
                    }
                    // The guessed total may have expired, and then is not the previous one.
                    (false, false) if opened + DAY <= now => {
                        PeriodEnd::Known { earliest: opened, latest: start }
                    }
                    (false, false) => PeriodEnd::Known { earliest: start, latest: start },
                };
            }
            if let PeriodEnd::Known { earliest, latest } = change.period_end
                && latest > now
            {
                let (first, last) = running.unwrap_or((earliest, latest));
                running = Some((first.min(earliest), last.max(latest)));
            }
        }
        let end = match (guessed, running) {
            (Some(guessed), _) => guessed,
            (None, Some((earliest, latest))) if has_usage && earliest > now => {
                PeriodEnd::Known { earliest, latest }
            }
            (None, Some(_)) if is_guess => PeriodEnd::Known { earliest: now, latest: now + DAY },
            (None, Some((earliest, latest))) => PeriodEnd::Known {
                earliest: earliest.min(start + DAY),
                latest: latest.max(start + DAY),
            },
            (None, None) if is_guess => PeriodEnd::Guessed { opened: now },
            (None, None) => PeriodEnd::Known { earliest: start + DAY, latest: start + DAY },
        };
        // A buffered increase may reach the store in this period.
        for change in self.charges.iter_mut().flat_map(|charge| &mut charge.changes) {
            if let PeriodEnd::Known { earliest: first, latest: last } = end
                && let PeriodEnd::Known { earliest, latest } = &mut change.period_end
                && change.latest.is_none()
            {
                (*earliest, *latest) = (first.min(*earliest), last.max(*latest));
            }
        }
        end
    }

    /// Allows for a write that may or may not have fixed the end of each guessed period.
    pub(crate) fn widen_guessed_periods(&mut self) {
        for change in self.charges.iter_mut().flat_map(|charge| &mut charge.changes) {
            if let PeriodEnd::Guessed { opened } = change.period_end {
                change.period_end = PeriodEnd::Known { earliest: opened, latest: opened + DAY };
            }
        }
    }

    /// The total of the day before the current one. `None` unless every charge certainly belongs
    /// to one of the days of this `anniversary`, as a single entry.
    pub(super) fn sum_previous_day(&self, anniversary: u64) -> Option<u64> {
        let start = find_day_start(anniversary, self.now);
        let is_unambiguous = |change: &Change| match change.period_end {
            PeriodEnd::Known { earliest, latest } => {
                earliest == latest && find_day_start(anniversary, latest) == latest
            }
            PeriodEnd::Guessed { .. } => false,
        };
        let is_previous = |change: &Change| matches!(change.period_end, PeriodEnd::Known { latest, .. } if latest == start);
        let mut total = 0;
        for charge in &self.charges {
            let mut increases = charge.changes.iter().filter(|change| change.delta > 0);
            let lower = charge.sum_live(View::All, Bound::Lower, is_previous);
            let upper = charge.sum_live(View::All, Bound::Upper, is_previous);
            if lower != upper || charge.reset_time.is_some() || !increases.all(is_unambiguous) {
                return None;
            }
            total += lower;
        }
        Some(total)
    }
}
