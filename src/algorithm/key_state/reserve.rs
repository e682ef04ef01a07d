//! Opens and ends a key's reservations, and tells whether they explain a rejection.

use super::{KeyState, Operation};
use crate::{
    algorithm::{
        limit_state::{LimitState, Snapshot},
        reservations::{OpenReservation, Reservations, Uncommitted},
    },
    model::{Decision, Reservation},
    util::clock::{FOREVER, SECOND},
};

impl<S: LimitState> KeyState<S> {
    /// Reserves `amount` of the charge that `decision` admitted.
    pub(super) fn reserve(
        &mut self,
        id: u64,
        amount: u32,
        operation: &Operation<'_>,
        decision: &mut Decision,
    ) {
        let charge = Uncommitted::new(amount, operation.query.now, operation.limits);
        if self.insert_reservation(id, charge, operation) {
            decision.reservation_lifetime = operation.query.config.reservation_lifetime;
        }
    }

    /// Applies `reservation` to a settlement that leaves its charge at `actual`. Returns whether
    /// the reservation was open.
    pub(super) fn update_reservation(
        &mut self,
        reservation: Reservation,
        actual: u32,
        is_increase: bool,
        operation: &Operation<'_>,
    ) -> bool {
        let now = operation.query.now;
        let found = self.extra_mut().reservations.remove(reservation.id());
        // An increase counts from now, and reopens a reservation that the store has lost.
        let time = if is_increase { Some(now) } else { found.map(|found| found.charge.time) };
        let Some(time) = time else { return false };
        match reservation {
            Reservation::Open { id, amount } => {
                let charge = Uncommitted::new(amount, time, operation.limits);
                self.insert_reservation(id, charge, operation);
            }
            Reservation::Abandon { .. } => {
                let charge = Uncommitted::new(actual, time, operation.limits);
                self.extra_mut().reservations.abandon(charge, now);
            }
            Reservation::Close { .. } => {}
        }
        found.is_some()
    }

    fn insert_reservation(
        &mut self,
        id: u64,
        charge: Uncommitted,
        operation: &Operation<'_>,
    ) -> bool {
        let now = operation.query.now;
        let deadline = match operation.query.config.reservation_lifetime {
            u16::MAX => now + FOREVER,
            // Redis stores it in milliseconds.
            seconds => now - now % 1_000 + u64::from(seconds) * SECOND,
        };
        self.extra_mut().reservations.insert(OpenReservation { id, deadline, charge }, now)
    }

    /// Whether every limit would have room without the amount that `sum` gives for it.
    pub(super) fn fits_without(
        &self,
        sum: fn(&Reservations, u64, u64) -> u64,
        operation: &Operation<'_>,
    ) -> bool {
        let Some(extra) = self.extra().filter(|extra| !extra.reservations.is_empty()) else {
            return false;
        };
        let Operation { query, ordinary, calendars, .. } = operation;
        let covers =
            |deficit: i64, since| sum(&extra.reservations, since, query.now) as i64 >= deficit;
        ordinary.iter().all(|&limit| {
            let snapshot = self.read(limit, query);
            let debt = self.debt(limit).map_or(0, |debt| debt.amount as i64);
            let deficit = snapshot.deficit(limit, query);
            // A refund pays off debt however old its charge is, but frees the window only while
            // its charge counts.
            covers(deficit, snapshot.counts_since(limit, query))
                && (debt == 0 || covers(deficit + debt, 0))
        }) && calendars.iter().all(|&limit| {
            let wall_query = operation.wall_query();
            let snapshot = self.periods(limit, &wall_query).snapshot();
            let since = operation.to_key_time(snapshot.counts_since(limit, &wall_query));
            covers(snapshot.deficit(limit, &wall_query), since)
        })
    }
}
