//! The waiters of one queue: a line for each client, and the orders in which lines are served.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use tokio::sync::oneshot;

use super::in_flight_counts::{ClientHash, Seating};

/// A waiter's number. Later arrivals have higher ones.
pub(super) type WaiterId = u64;

pub(super) struct SeatWaiter {
    pub(super) client: ClientHash,
    pub(super) since: u64,
    /// Dropping it tells the waiter that it is shed.
    pub(super) grant: oneshot::Sender<Seating>,
}

#[derive(Default)]
struct Line {
    /// The permits that its client holds.
    held: usize,
    tickets: VecDeque<WaiterId>,
}

#[derive(Default)]
pub(super) struct Lines {
    waiters: BTreeMap<WaiterId, SeatWaiter>,
    lines: BTreeMap<ClientHash, Line>,
    /// Each line once in each: by permits held and then by its first or last waiter, and by length.
    oldest_first: BTreeSet<(usize, WaiterId, ClientHash)>,
    newest_first: BTreeSet<(usize, Reverse<WaiterId>, ClientHash)>,
    by_length: BTreeSet<(usize, Reverse<WaiterId>)>,
}

impl Lines {
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    /// The waiter that came first, and when.
    pub(super) fn oldest(&self) -> Option<(WaiterId, u64)> {
        self.waiters.first_key_value().map(|(&ticket, waiter)| (ticket, waiter.since))
    }

    /// The first waiter of the client that has the most.
    pub(super) fn heaviest(&self) -> Option<WaiterId> {
        self.by_length.last().map(|&(_, Reverse(ticket))| ticket)
    }

    /// The next waiter of the client that holds the fewest permits, among those that are `eligible`.
    pub(super) fn next(
        &self,
        newest_first: bool,
        eligible: impl Fn(ClientHash) -> bool,
    ) -> Option<(WaiterId, ClientHash)> {
        if newest_first {
            self.newest_first.iter().find(|it| eligible(it.2)).map(|it| (it.1.0, it.2))
        } else {
            self.oldest_first.iter().find(|it| eligible(it.2)).map(|it| (it.1, it.2))
        }
    }

    pub(super) fn length_of(&self, client: ClientHash) -> usize {
        self.lines.get(&client).map_or(0, |line| line.tickets.len())
    }

    pub(super) fn join(&mut self, ticket: WaiterId, waiter: SeatWaiter, held: usize) {
        let client = waiter.client;
        self.waiters.insert(ticket, waiter);
        self.edit(client, |line| {
            line.held = held;
            line.tickets.insert(line.tickets.partition_point(|&it| it < ticket), ticket);
        });
    }

    pub(super) fn remove(&mut self, ticket: WaiterId) -> Option<SeatWaiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.edit(waiter.client, |line| {
            line.tickets.binary_search(&ticket).map(|at| line.tickets.remove(at)).ok()
        });
        Some(waiter)
    }

    /// Moves all of a client's waiters to `other`.
    pub(super) fn hand_over(&mut self, client: ClientHash, other: &mut Self) {
        while let Some(Line { held, tickets }) = self.lines.get(&client)
            && let (held, Some(&ticket)) = (*held, tickets.front())
            && let Some(waiter) = self.remove(ticket)
        {
            other.join(ticket, waiter, held);
        }
    }

    pub(super) fn set_held(&mut self, client: ClientHash, held: usize) {
        if self.lines.contains_key(&client) {
            self.edit(client, |line| line.held = held);
        }
    }

    /// Takes a line out of the three orders, changes it, and puts it back unless it is empty.
    fn edit<T>(&mut self, client: ClientHash, change: impl FnOnce(&mut Line) -> T) -> T {
        let ends = |line: &Line| line.tickets.front().copied().zip(line.tickets.back().copied());
        let line = self.lines.entry(client).or_default();
        if let Some((first, last)) = ends(line) {
            self.oldest_first.remove(&(line.held, first, client));
            self.newest_first.remove(&(line.held, Reverse(last), client));
            self.by_length.remove(&(line.tickets.len(), Reverse(first)));
        }
        let result = change(line);
        if let Some((first, last)) = ends(line) {
            self.oldest_first.insert((line.held, first, client));
            self.newest_first.insert((line.held, Reverse(last), client));
            self.by_length.insert((line.tickets.len(), Reverse(first)));
        } else {
            self.lines.remove(&client);
        }
        result
    }
}
