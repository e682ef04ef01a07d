//! The charges of one key that are not committed. They are also part of its limits' usage: this
//! only says how much of that usage may be refunded, or must not start a ban.

use std::collections::VecDeque;

use crate::{
    model::Limit,
    util::clock::{FOREVER, SECOND},
};

/// Beyond this many open reservations, a further charge is recorded as abandoned.
const MAX_OPEN: usize = 1_024;
/// Beyond this many abandoned charges, the two oldest merge.
const MAX_ABANDONED: usize = 16;
/// A batch that is not committed within this time of its grant is treated as abandoned.
const BATCH_TIMEOUT: u64 = 3 * SECOND;

#[derive(Clone, Copy)]
pub(super) struct Uncommitted {
    pub(super) amount: u32,
    /// When the amount was last raised.
    pub(super) time: u64,
    /// From this time on it counts against no limit.
    pub(super) expires: u64,
}

#[derive(Clone, Copy)]
pub(super) struct OpenReservation {
    pub(super) id: u64,
    /// From this time on it is treated as abandoned, though its holder can still close it.
    pub(super) deadline: u64,
    pub(super) charge: Uncommitted,
}

#[derive(Default)]
pub(super) struct Reservations {
    /// In the order of their last renewal.
    open: VecDeque<OpenReservation>,
    abandoned: Vec<Uncommitted>,
    /// Prefetched batches, in the order of their grants.
    pub(super) batches: Vec<Uncommitted>,
}

impl Uncommitted {
    pub(super) fn new(amount: u32, time: u64, limits: &[Limit]) -> Self {
        // A sliding counter counts a charge for two periods, and a bucket until its burst drains.
        let retention = |limit: &Limit| match limit.calendar() {
            Some(calendar) => calendar.max_length(),
            None => {
                let period_count = limit.burst.div_ceil(limit.count.max(1)).max(2);
                limit.period.saturating_mul(period_count.into()).min(FOREVER)
            }
        };
        Self { amount, time, expires: time + limits.iter().map(retention).max().unwrap_or(0) }
    }
}

impl Reservations {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.abandoned.is_empty() && self.batches.is_empty()
    }

    /// The latest deadline of an open reservation or expiry of a batch, or 0.
    pub(super) fn needed_until(&self) -> u64 {
        let deadline = self.open.back().map_or(0, |reservation| reservation.deadline);
        self.batches.iter().map(|batch| batch.expires).fold(deadline, u64::max)
    }

    /// Returns false if there is no room, and its charge was recorded as abandoned.
    pub(super) fn insert(&mut self, mut reservation: OpenReservation, now: u64) -> bool {
        let is_full = self.open.len() >= MAX_OPEN;
        let is_evictable = |oldest: &mut OpenReservation| {
            oldest.deadline <= now && (is_full || oldest.charge.expires <= now)
        };
        if let Some(oldest) = self.open.pop_front_if(is_evictable) {
            self.abandon(oldest.charge, now);
        } else if is_full {
            self.abandon(reservation.charge, now);
            return false;
        }
        reservation.charge.expires = reservation.charge.expires.max(reservation.deadline);
        self.open.push_back(reservation);
        true
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<OpenReservation> {
        let index = self.open.iter().position(|reservation| reservation.id == id)?;
        self.open.remove(index)
    }

    pub(super) fn abandon(&mut self, charge: Uncommitted, now: u64) {
        self.abandoned.push(charge);
        self.abandoned.retain(|charge| charge.expires > now && charge.amount > 0);
        if self.abandoned.len() > MAX_ABANDONED {
            // The later times make the merged amount count too long, which can only delay a ban.
            let (oldest, next) = (self.abandoned.remove(0), &mut self.abandoned[0]);
            next.amount = next.amount.saturating_add(oldest.amount);
            next.time = next.time.max(oldest.time);
            next.expires = next.expires.max(oldest.expires);
        }
    }

    /// The sum of the reservations that are open at `now`, and were made at or after `since`.
    pub(super) fn sum_open(&self, since: u64, now: u64) -> u64 {
        let open = self.open.iter().filter(|reservation| reservation.deadline > now);
        let batches = self.batches.iter().filter(|batch| batch.time + BATCH_TIMEOUT > now);
        sum(open.map(|reservation| &reservation.charge).chain(batches), since, now)
    }

    /// Like [`sum_open`](Self::sum_open), with the abandoned charges.
    pub(super) fn sum_uncommitted(&self, since: u64, now: u64) -> u64 {
        let open = self.open.iter().map(|reservation| &reservation.charge);
        sum(open.chain(&self.abandoned).chain(&self.batches), since, now)
    }
}

fn sum<'a>(charges: impl Iterator<Item = &'a Uncommitted>, since: u64, now: u64) -> u64 {
    let counted = charges.filter(|charge| charge.time >= since && charge.expires > now);
    counted.map(|charge| u64::from(charge.amount)).sum()
}
