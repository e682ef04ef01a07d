//! Finds the client that made most of some calls, without a count for each client.

use std::num::NonZeroU64;

/// A hash of a client's key.
pub(crate) type ClientId = NonZeroU64;

/// The Boyer-Moore majority vote: a call by the leader adds 1 to its lead, and any other call
/// takes 1 away. So the lead is at most the leader's calls, and at least those less all others.
#[derive(Clone, Copy, Default)]
pub(super) struct Vote {
    /// `None` stands for the calls that have no client.
    leader: Option<ClientId>,
    lead: u64,
    pub(super) calls: u64,
}

impl Vote {
    pub(super) fn add(&mut self, client: Option<ClientId>) {
        *self = self.merge(Self { leader: client, lead: 1, calls: 1 });
    }

    pub(super) fn merge(self, other: Self) -> Self {
        let leader = if self.lead >= other.lead { self.leader } else { other.leader };
        let agree = self.leader == other.leader;
        let lead = if agree { self.lead + other.lead } else { self.lead.abs_diff(other.lead) };
        Self { leader, lead, calls: self.calls + other.calls }
    }

    /// Always names a client that made 2/3 of the calls, and never one that made under 1/3.
    pub(super) fn dominant_client(self) -> Option<ClientId> {
        self.leader.filter(|_| self.lead * 3 >= self.calls)
    }
}
