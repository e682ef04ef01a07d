//! Applies one operation to a key, and decides its answer.

use std::time::Duration;

use smallvec::SmallVec;

use super::KeyState;
use crate::{
    algorithm::{
        choice::AlgorithmConfig,
        decide,
        limit_state::{LimitState, Query, Snapshot},
        reservations::Reservations,
    },
    model::{Decision, Limit, MAX_LIMITS, Op, OpContext, Reason, Reservation, split_calendars},
    util::clock::micros,
};

/// The limits and the times of one operation.
pub(super) struct Operation<'a> {
    pub(super) limits: &'a [Limit],
    /// `limits`, split by kind.
    pub(super) ordinary: &'a [Limit],
    pub(super) calendars: &'a [Limit],
    pub(super) query: Query,
    /// The wall clock's time when the key's clock shows `query.now`.
    wall: u64,
}

impl Operation<'_> {
    pub(super) fn wall_query(&self) -> Query {
        Query { now: self.wall, ..self.query }
    }

    pub(super) fn to_key_time(&self, wall_time: u64) -> u64 {
        (wall_time + self.query.now).saturating_sub(self.wall)
    }

    pub(super) fn to_wall_time(&self, key_time: u64) -> u64 {
        (key_time + self.wall).saturating_sub(self.query.now)
    }
}

impl<S: LimitState> KeyState<S> {
    /// What [`apply`](Self::apply) answers, if `op` is an admission that needs only the limits'
    /// states: no ban, debt, reservation or calendar is involved.
    #[inline(always)]
    pub(crate) fn try_admit(
        &mut self,
        config: &AlgorithmConfig,
        limits: &[Limit],
        op: &Op,
        context: &OpContext,
        now: u64,
    ) -> Option<Decision> {
        let is_plain = matches!(op, Op::Acquire { .. })
            && matches!(context, OpContext { reservation: None, batch: None, .. })
            && self.extra().is_none();
        let query = Query::new(*config, op, context, now);
        match *limits {
            [a] if is_plain && !a.is_calendar() => self.try_charge_ordinary(&[a], &query),
            [a, b] if is_plain && !a.is_calendar() && !b.is_calendar() => {
                self.try_charge_ordinary(&[a, b], &query)
            }
            _ => None,
        }
    }

    /// `wall` gives the time by the wall clock, which only calendar limits ask for.
    #[inline(never)]
    pub(crate) fn apply(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        op: &Op,
        context: &OpContext,
        now: u64,
        wall: impl FnOnce() -> u64,
    ) -> Decision {
        let query = Query::new(config, op, context, now);
        if self.extra().is_some() {
            self.drop_expired(config, now);
        }
        let mut operation =
            Operation { limits, ordinary: limits, calendars: &[], query, wall: now };
        let split;
        if limits.iter().any(Limit::is_calendar) {
            split = split_calendars(limits);
            (operation.calendars, operation.ordinary, operation.wall) =
                (&split[0], &split[1], wall());
        }
        self.review_debts(
            operation.ordinary,
            &query,
            matches!(op, Op::Acquire { .. } | Op::Settle { .. }),
        );
        let is_acquire = matches!(op, Op::Acquire { .. });
        if is_acquire
            && !self.is_held_back(context.batch, &operation)
            && let Some(mut decision) = self.try_charge(&operation)
        {
            if context.batch.is_some() {
                self.reserve_batch(&operation);
            }
            if let Some(Reservation::Open { id, amount }) = context.reservation {
                self.reserve(id, amount, &operation, &mut decision);
            }
            return decision;
        }
        let mut decision = self.apply_uncharged(op, context, &operation);
        if is_acquire && decision.is_admitted() {
            decision = decision.held_back();
        }
        self.exclude_batches(&mut decision, &operation);
        Decision { stamp: decide::stamp_increase(op, now, self.generation()), ..decision }
    }

    /// Charges every limit if all have room.
    fn try_charge(&mut self, operation: &Operation<'_>) -> Option<Decision> {
        let is_in_debt = operation.ordinary.iter().any(|&limit| self.debt(limit).is_some());
        if is_in_debt || self.ban_left(operation.query.now) > 0 {
            return None;
        }
        let (query, wall_query) = (&operation.query, operation.wall_query());
        let mut snapshots = SmallVec::<_, MAX_LIMITS>::new();
        for &limit in operation.calendars {
            let mut snapshot = self.periods(limit, &wall_query).snapshot();
            if !(decide::can_ever_fit(limit, query.cost) && snapshot.fits(limit, &wall_query)) {
                return None;
            }
            snapshot.used += u64::from(query.cost);
            snapshots.push((limit, snapshot));
        }
        let ordinary = self.try_charge_ordinary(operation.ordinary, query)?;
        if snapshots.is_empty() {
            return Some(ordinary);
        }
        if query.cost > 0 {
            self.adjust_calendars(query.now, 0, query.cost, operation);
        }
        Some(decide::add_charged_calendars(ordinary, &snapshots, &wall_query, query.now))
    }

    #[inline(always)]
    fn try_charge_ordinary(&mut self, limits: &[Limit], query: &Query) -> Option<Decision> {
        let mut snapshots = [S::Snapshot::default(); MAX_LIMITS];
        let snapshots = snapshots.get_mut(..limits.len())?;
        for (&limit, snapshot) in limits.iter().zip(&mut *snapshots) {
            *snapshot = self.read(limit, query);
            if !(decide::can_ever_fit(limit, query.cost) && snapshot.fits(limit, query)) {
                return None;
            }
        }
        // A cost of zero stores nothing.
        if query.cost > 0 {
            for (&limit, snapshot) in limits.iter().zip(&mut *snapshots) {
                *snapshot = self.state_mut(limit, query.config).charge(limit, query, *snapshot);
            }
            if self.others().len() >= limits.len() {
                self.prune(query);
            }
        }
        let snapshots = limits.iter().copied().zip(snapshots.iter().copied());
        Some(decide::charged(snapshots, query, self.generation()))
    }

    /// Any operation but an admitted `Acquire`.
    fn apply_uncharged(
        &mut self,
        op: &Op,
        context: &OpContext,
        operation: &Operation<'_>,
    ) -> Decision {
        let mut ban_if_full = Duration::ZERO;
        match *op {
            Op::Acquire { ban, .. } => ban_if_full = ban,
            Op::Settle { stamp, charged, actual, ban } => {
                if self.settle(stamp, charged, actual, context, operation) {
                    ban_if_full = ban;
                }
            }
            Op::Reset => self.reset(operation.ordinary, &operation.query),
            Op::Block { duration } => self.extend_ban(operation.query.now + micros(duration)),
            Op::Peek | Op::Quote { .. } => {}
        }
        let decision = self.quote(operation);
        if decision.reason != Some(Reason::RateLimited) {
            return decision;
        }
        if !ban_if_full.is_zero() && !self.fits_without(Reservations::sum_uncommitted, operation) {
            self.extend_ban(operation.query.now + micros(ban_if_full));
            return self.quote(operation);
        }
        if self.fits_without(Reservations::sum_open, operation) {
            return decision.blocked_by_reservations();
        }
        decision
    }

    fn extend_ban(&mut self, until: u64) {
        let banned_until = &mut self.extra_mut().banned_until;
        *banned_until = until.max(*banned_until);
    }

    /// The answer for `query.cost` with nothing charged.
    fn quote(&self, operation: &Operation<'_>) -> Decision {
        let (query, ban_left) = (&operation.query, self.ban_left(operation.query.now));
        let snapshots = operation.ordinary.iter().map(|&limit| {
            let debt = self.debt(limit).map(|debt| self.reschedule(debt, limit, query));
            let behind_debt = debt.map_or(*query, |debt| decide::behind_debt(query, debt));
            (limit, self.read(limit, &behind_debt), debt)
        });
        let ordinary = decide::uncharged(snapshots, query, ban_left);
        if operation.calendars.is_empty() {
            return ordinary;
        }
        let wall_query = operation.wall_query();
        let read = |&limit| (limit, self.periods(limit, &wall_query).snapshot(), None);
        let snapshots = operation.calendars.iter().map(read);
        decide::merge(ordinary, decide::uncharged(snapshots, &wall_query, ban_left))
    }
}
