//! Who holds the permits: how many for each priority, and for each client.

use hashbrown::HashTable;

/// Who goes first when there is not room for all. A waiter gets a permit only if none of a higher
/// priority can take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "policy", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Priority {
    /// Shed last, such as checkout.
    High,
    /// The default.
    #[default]
    Normal,
    /// Shed first, such as recommendations or crawlers.
    Low,
}

impl Priority {
    pub(super) const ALL: [Self; 3] = [Self::High, Self::Normal, Self::Low];

    #[cfg(any(feature = "metrics", feature = "policy"))]
    pub(crate) fn label(self) -> &'static str {
        ["high", "normal", "low"][self as usize]
    }
}

/// A keyed hash of a client's key.
pub(super) type ClientHash = u64;

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) client: ClientHash,
    pub(super) priority: Priority,
}

/// A permit that has been given out.
#[derive(Clone, Copy)]
pub(super) struct Seating {
    pub(super) at: u64,
    cohort: u64,
}

/// A client that holds permits. One that holds none takes no memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Client {
    id: ClientHash,
    pub(super) held: usize,
    /// How many permits its finished requests have shown that it can turn over.
    pub(super) earned: usize,
    pub(super) last_seated: u64,
}

#[derive(Default)]
pub(super) struct InFlightCounts {
    /// The number of the newest cohort: the permits given out since the last [`age`](Self::age).
    cohort: u64,
    /// By priority, for the newest cohort and the one before. Older permits are not in flight.
    taken: [[usize; 3]; 2],
    clients: HashTable<Client>,
    /// How many clients hold at least 1 permit, at least 2, and so on, with no zeros.
    holding: Vec<usize>,
}

impl InFlightCounts {
    pub(super) fn in_flight(&self) -> usize {
        self.taken.as_flattened().iter().sum()
    }

    /// How many permits are in flight at priorities lower than `priority`.
    pub(super) fn below(&self, priority: Priority) -> usize {
        self.taken.iter().flat_map(|cohort| &cohort[priority as usize + 1..]).sum()
    }

    pub(super) fn client(&self, id: ClientHash) -> Client {
        self.clients.find(id, |it| it.id == id).copied().unwrap_or_default()
    }

    /// The most permits that any one client holds.
    pub(super) fn most_held(&self) -> usize {
        self.holding.len()
    }

    /// Starts a new cohort. The permits of the oldest stop counting as in flight, though they still
    /// count against their clients.
    pub(super) fn age(&mut self) {
        self.cohort += 1;
        self.taken = [[0; 3], self.taken[0]];
    }

    /// Returns the permit, and how many its client now holds.
    pub(super) fn take(&mut self, caller: Caller, now: u64) -> (Seating, usize) {
        let Caller { client: id, priority } = caller;
        self.taken[0][priority as usize] += 1;
        let entry = self.clients.entry(id, |it| it.id == id, |it| it.id);
        let client = entry.or_insert(Client { id, ..Client::default() }).into_mut();
        match self.holding.get_mut(client.held) {
            Some(clients) => *clients += 1,
            None => self.holding.push(1),
        }
        (client.held, client.last_seated) = (client.held + 1, now);
        (Seating { at: now, cohort: self.cohort }, client.held)
    }

    /// Returns how many permits the client still holds. If the request `earns`, it may take one more.
    pub(super) fn release(&mut self, caller: Caller, grant: Seating, earns: bool) -> usize {
        let Caller { client: id, priority } = caller;
        if let Some(cohort) = self.taken.get_mut((self.cohort - grant.cohort) as usize) {
            cohort[priority as usize] -= 1;
        }
        let Ok(mut entry) = self.clients.find_entry(id, |it| it.id == id) else { return 0 };
        let client = entry.get_mut();
        client.earned = (client.earned + usize::from(earns)).min(client.held);
        client.held -= 1;
        let held = client.held;
        if held == 0 {
            entry.remove();
        }
        self.holding[held] -= 1;
        self.holding.pop_if(|clients| *clients == 0);
        held
    }
}
