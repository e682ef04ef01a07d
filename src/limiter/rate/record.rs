use std::{fmt, sync::Arc};

use crate::{
    key::Key,
    model::{Decision, Quota},
};

/// Proof of a charge. Refunding or settling uses it up, so nothing is returned twice.
#[derive(Debug)]
pub struct Receipt(pub(super) ChargeRecord);

impl Receipt {
    /// The decision that admitted it.
    pub fn decision(&self) -> Decision {
        self.0.decision
    }
}

/// What was asked of a backend and what it answered, which is all that a settlement needs.
#[derive(Clone)]
pub(crate) struct ChargeRecord {
    /// The id of the pool that was asked.
    pub(crate) pool: u64,
    pub(crate) key: Key,
    pub(crate) cost: u32,
    /// `None` is the backend's own.
    pub(crate) quota: Option<Arc<Quota>>,
    /// Whether `quota` stands in for a plan that could not be looked up.
    pub(crate) is_guess: bool,
    /// Set while the backend holds the charge as a reservation, or is being asked to.
    pub(crate) reservation_id: Option<u64>,
    pub(crate) decision: Decision,
}

impl fmt::Debug for ChargeRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.decision.fmt(f)
    }
}
