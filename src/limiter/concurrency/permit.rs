use std::{any::Any, fmt};

use crate::{
    model::Reason,
    util::{semaphore::Slot, sync::BoxFuture},
};

/// A permit under an in-flight cap. It is released when dropped.
#[must_use = "the place is freed as soon as the permit is dropped"]
pub struct Permit {
    /// Its slot under the key's cap and under the shared cap, indexed by [`Cap`].
    pub(super) slots: [Option<Slot>; 2],
    /// Leases on Redis, or the queue entry that a dry run keeps.
    pub(super) other: Vec<Box<dyn Any + Send + Sync>>,
    /// The microseconds that it queued for.
    pub(super) waited: u64,
}

impl Permit {
    /// Keeps `other` alive until this permit is dropped.
    pub(crate) fn attach(&mut self, other: impl Any + Send + Sync) {
        self.other.push(Box::new(other));
    }

    pub(super) const fn empty() -> Self {
        Self { slots: [None, None], other: Vec::new(), waited: 0 }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}

/// The two caps, in acquisition order. The per-key cap is first, so that one client's excess never
/// fills the shared queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cap {
    PerKey,
    Shared,
}

impl Cap {
    pub(super) fn reason(self) -> Reason {
        if self == Self::PerKey { Reason::TooManyInFlight } else { Reason::Overloaded }
    }
}

pub(crate) type Granted = Result<Permit, Reason>;

pub(crate) enum Acquiring {
    Now(Granted),
    Later(BoxFuture<Granted>),
}
