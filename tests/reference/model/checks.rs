//! The invariants, as checks of what the system answered against an account's bounds.

use super::{
    Account, Algorithm,
    Bound::{self, Lower, Upper},
    Checked, Limit, SECOND, Stage, View, ensure, find_capacity,
};

/// A request for room.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query<'a> {
    pub(crate) limits: &'a [Limit],
    pub(crate) cost: u64,
    /// The longest delay that the caller accepts from a leaky bucket.
    pub(crate) max_delay: u64,
    pub(crate) is_guess: bool,
    /// A `peek` may give the true wait even if reservations are the only cause.
    pub(crate) is_read: bool,
}

/// What the system answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Admitted { delay: u64 },
    Limited { wait: u64 },
    Banned { wait: u64 },
    TooCostly,
}

/// Whether an event starts a ban, given that committed charges leave no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BanTrigger {
    Never,
    Optional,
    Required,
}

impl Account {
    /// The usage of `limits[index]` at `time`, multiplied by its period.
    fn measure(
        &self,
        query: &Query<'_>,
        index: usize,
        time: u64,
        view: View,
        bound: Bound,
    ) -> u128 {
        let limit = query.limits[index];
        let used = match limit.anniversary {
            Some(anniversary) => self.sum_calendar(anniversary, query.is_guess, time, view, bound),
            None if self.algorithm.is_bucket() => {
                return self.replay_bucket(index, limit, time, view, bound);
            }
            None => self.sum_window(index, limit, time, view, bound),
        };
        u128::from(used) * u128::from(limit.period)
    }

    /// With `Lower`, whether the cost may fit at `time`. With `Upper`, whether it certainly does.
    fn has_room(&self, query: &Query<'_>, time: u64, view: View, bound: Bound) -> bool {
        query.limits.iter().enumerate().all(|(index, limit)| {
            let level = self.measure(query, index, time, view, bound);
            let free = limit.capacity.checked_sub(query.cost).filter(|_| limit.capacity > 0);
            let delays = self.algorithm == Algorithm::LeakyBucket && limit.anniversary.is_none();
            free.is_some_and(|free| level <= u128::from(free) * u128::from(limit.period))
                && (!delays || level <= u128::from(query.max_delay) * u128::from(limit.count))
        })
    }

    fn find_usage_bounds(&self, query: &Query<'_>, index: usize, view: View) -> [u64; 2] {
        let period = u128::from(query.limits[index].period);
        [Lower, Upper]
            .map(|it| self.measure(query, index, self.now, view, it).div_ceil(period) as u64)
    }

    fn describe_usage(&self, query: &Query<'_>) -> String {
        let [all, unreserved, committed] =
            [View::All, View::Unreserved, View::Committed].map(|view| {
                Vec::from_iter(
                    (0..query.limits.len()).map(|it| self.find_usage_bounds(query, it, view)),
                )
            });
        let cost = query.cost;
        format!("cost {cost}, used {all:?}, unreserved {unreserved:?}, committed {committed:?}")
    }

    /// Checks one decision. Call it before recording the charge, and after `check_ban`.
    pub(crate) fn check_verdict(&self, query: &Query<'_>, verdict: Verdict) -> Checked {
        let (now, capacity) = (self.now, find_capacity(query.limits));
        let (is_banned, can_fit) = (now < self.banned_until, query.cost.max(1) <= capacity);
        let describe = || format!("{verdict:?} with {}", self.describe_usage(query));
        let wait = match verdict {
            Verdict::Admitted { delay } => {
                ensure!(!is_banned, EarnedBans, "a ban ended early", "{}", describe());
                let has_room = self.has_room(query, now, View::All, Lower);
                ensure!(has_room, NeverOver, "admitted with no room", "{}", describe());
                return self.check_delay(query, delay);
            }
            _ if capacity == 0 && !query.is_guess => return Ok(()),
            Verdict::TooCostly => {
                ensure!(
                    !query.is_guess,
                    NoFalseRejection,
                    "too costly under a guess",
                    "{}",
                    describe()
                );
                ensure!(!can_fit, NoFalseRejection, "too costly, but can fit", "{}", describe());
                return Ok(());
            }
            Verdict::Banned { wait } => {
                ensure!(is_banned, EarnedBans, "banned with no ban", "{}", describe());
                wait
            }
            Verdict::Limited { wait } => {
                ensure!(!is_banned || !can_fit, EarnedBans, "a ban ended early", "{}", describe());
                let has_room = self.has_room(query, now, View::All, Upper);
                ensure!(!has_room, NoFalseRejection, "rejected with room", "{}", describe());
                wait
            }
        };
        if query.is_guess {
            let is_short = (1..=SECOND).contains(&wait);
            ensure!(
                is_short || is_banned,
                TrueRetryAfter,
                "a long wait under a guess",
                "{}",
                describe()
            );
            return Ok(());
        }
        ensure!(can_fit, TrueRetryAfter, "a wait for a cost that never fits", "{}", describe());
        if wait > SECOND && !is_banned && !query.is_read {
            let fits = self.has_room(query, now, View::Unreserved, Upper);
            ensure!(!fits, TrueRetryAfter, "a long wait for reservations", "{}", describe());
        }
        let earlier = now + wait.saturating_sub(1);
        let fits = self.banned_until <= earlier && self.has_room(query, earlier, View::All, Upper);
        ensure!(!fits, TrueRetryAfter, "the wait is too long", "{}", describe());
        self.check_retry(query, wait)
    }

    /// Checks that a retry after `wait` can pass, unless it is the short wait for reservations.
    pub(crate) fn check_retry(&self, query: &Query<'_>, wait: u64) -> Checked {
        let has_reservations = self.charges.iter().any(|charge| {
            charge.amount > 0 && charge.find_share(View::Unreserved, Lower) < charge.amount
        });
        let is_short_wait = wait >= SECOND
            && has_reservations
            && self.banned_until <= self.now
            && (wait == SECOND || query.is_read)
            && (self.has_room(query, self.now, View::Unreserved, Lower)
                // The refund of a reservation of any age pays off debt.
                || self.may_be_in_debt()
                || self.has_partial_charge(query.limits, View::Unreserved));
        let time = self.now + wait;
        let passes = self.banned_until <= time && self.has_room(query, time, View::All, Lower);
        ensure!(
            is_short_wait || passes,
            TrueRetryAfter,
            "the wait is too short",
            "wait {wait} us with {}",
            self.describe_usage(query)
        );
        Ok(())
    }

    /// A leaky bucket releases a request once the level ahead of it has drained.
    fn check_delay(&self, query: &Query<'_>, delay: u64) -> Checked {
        let mut bounds = [0, 0];
        for (index, &limit) in query.limits.iter().enumerate() {
            if self.algorithm == Algorithm::LeakyBucket && limit.anniversary.is_none() {
                for (longest, bound) in bounds.iter_mut().zip([Lower, Upper]) {
                    let level = self.measure(query, index, self.now, View::All, bound);
                    let rate = self.find_drain_rate(index, limit, bound).max(1);
                    *longest = level.div_ceil(rate.into()).max(*longest);
                }
            }
        }
        let is_within = query.is_read || (bounds[0]..=bounds[1]).contains(&delay.into());
        ensure!(is_within, NeverOver, "a wrong delay", "delay {delay} us, expected {bounds:?}");
        Ok(())
    }

    /// Whether a ban must start now, if the event is a `BanTrigger::Required`.
    pub(crate) fn is_ban_due(&self, query: &Query<'_>) -> bool {
        let abandoned =
            self.charges.iter().filter(|it| it.stage == Stage::Abandoned || it.may_have_lapsed);
        // A response to a request from before a reset starts no ban.
        let has_reset_response =
            self.charges.iter().any(|it| it.stage == Stage::Streaming && it.reset_time.is_some());
        !self.algorithm.is_bucket()
            && !has_reset_response
            && abandoned.count() <= 1
            && !self.may_be_in_debt()
            && !self.has_partial_charge(query.limits, View::Committed)
            && query.cost.max(1) <= find_capacity(query.limits)
            && !self.has_room(query, self.now, View::Committed, Lower)
    }

    /// Checks whether the key `is_banned` after an event, and records a new ban of `duration`.
    pub(crate) fn check_ban(
        &mut self,
        query: &Query<'_>,
        trigger: BanTrigger,
        is_banned: bool,
        duration: u64,
    ) -> Checked {
        if self.now < self.banned_until {
            return Ok(());
        }
        if !is_banned {
            let is_due = trigger == BanTrigger::Required && self.is_ban_due(query);
            ensure!(
                !is_due,
                EarnedBans,
                "an earned ban did not start",
                "{}",
                self.describe_usage(query)
            );
            return Ok(());
        }
        ensure!(
            trigger != BanTrigger::Never,
            EarnedBans,
            "banned by an exempt event",
            "{}",
            self.describe_usage(query)
        );
        let has_room = self.has_room(query, self.now, View::Committed, Upper);
        ensure!(
            !has_room,
            EarnedBans,
            "banned for uncommitted charges",
            "{}",
            self.describe_usage(query)
        );
        self.block(duration);
        Ok(())
    }

    /// Checks `Usage::used` of `query.limits[index]`.
    pub(crate) fn check_usage(&self, query: &Query<'_>, index: usize, used: u64) -> Checked {
        let [lower, upper] = self.find_usage_bounds(query, index, View::All);
        ensure!(
            used >= lower,
            ExactAccounting,
            "underbilled",
            "limit {index}: used {used}, expected {lower}..={upper}"
        );
        ensure!(
            used <= upper,
            ExactAccounting,
            "overbilled",
            "limit {index}: used {used}, expected {lower}..={upper}"
        );
        Ok(())
    }

    /// Checks `Usage::previous` of `limit`, where the model knows it exactly.
    pub(crate) fn check_previous(&self, limit: &Limit, previous: Option<u64>) -> Checked {
        let expected = limit.anniversary.map_or(Some(0), |offset| self.sum_previous_day(offset));
        let is_correct = expected.is_none_or(|expected| previous.unwrap_or(0) == expected);
        ensure!(
            is_correct,
            ExactAccounting,
            "a wrong previous total",
            "previous {previous:?}, expected {expected:?}"
        );
        Ok(())
    }
}
