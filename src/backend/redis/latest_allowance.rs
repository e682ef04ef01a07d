//! The tightest allowance in Redis's latest reply for a key.

use crate::model::Allowance;

#[derive(Clone, Copy)]
pub(super) struct LatestAllowance {
    pub(super) allowance: Allowance,
    /// When the request was sent and its reply received, by this instance's clock.
    pub(super) sent: u64,
    pub(super) received: u64,
}

impl LatestAllowance {
    pub(super) const NONE: Self = Self { allowance: Allowance::NONE, sent: 0, received: 0 };

    /// Replies may be read out of order. Within a microsecond, the later one has less remaining.
    pub(super) fn supersedes(&self, old: &Self) -> bool {
        (self.sent, !self.allowance.remaining) >= (old.sent, !old.allowance.remaining)
    }

    pub(super) fn update(&mut self, allowance: Allowance, sent: u64, received: u64) {
        let new = Self { allowance, sent, received };
        if new.supersedes(self) {
            *self = new;
        }
    }
}
