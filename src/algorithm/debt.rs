//! Usage that a settlement added to a full window. It is repaid as if it had queued: in whole
//! periods of the limit's count, and then the remainder as one ordinary charge.
//!
//! A bucket does not use this, since its own debt can exceed its capacity.

use super::limit_state::MAX_USED;
use crate::{model::Limit, util::clock::FOREVER};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Debt {
    pub(crate) period: u64,
    /// How much each period pays: the limit's count when the debt last grew. Never 0.
    pub(crate) count: u32,
    /// The amount outstanding, including the part that the current period repays. Never 0.
    pub(crate) amount: u64,
    /// When the [rest](Self::rest) is charged. Nothing is admitted before then.
    pub(crate) until: u64,
}

impl Debt {
    /// The limit that it is paid under.
    pub(super) fn limit(&self) -> Limit {
        Limit { period: self.period, count: self.count, burst: self.count }
    }

    pub(super) fn whole_periods(&self) -> u64 {
        (self.amount - 1) / u64::from(self.count)
    }

    /// `amount - whole_periods * count`: from 1 to the count.
    pub(super) fn rest(&self) -> u32 {
        ((self.amount - 1) % u64::from(self.count) + 1) as u32
    }

    /// Drops the whole periods that have passed, so that a higher quota is not charged for them.
    pub(super) fn drop_paid(&mut self, now: u64) {
        let periods_left = self.until.saturating_sub(now).div_ceil(self.period).max(1);
        self.amount -= self.whole_periods().saturating_sub(periods_left) * u64::from(self.count);
    }

    /// When the debt stops counting. Its `rest` can weigh on a sliding counter for two periods.
    pub(super) fn expires(&self) -> u64 {
        self.until + 2 * self.period
    }

    /// Adds `increase` to `old`. `room_at` returns the time at which the window has room for an
    /// amount under a limit.
    pub(super) fn increase(
        old: Option<Self>,
        increase: u64,
        limit: Limit,
        now: u64,
        room_at: impl Fn(Limit, u32) -> u64,
    ) -> Self {
        let old = old.map(|old| Self { count: old.count.max(limit.count), ..old });
        let mut new =
            old.unwrap_or(Self { period: limit.period, count: limit.count, amount: 0, until: now });
        new.amount = (new.amount + increase).min(MAX_USED);
        let old_periods = old.map_or(0, |old| old.whole_periods());
        if old_periods == 0 {
            new.until =
                new.until.max(room_at(new.limit(), new.amount.min(new.count.into()) as u32));
        }
        let extension = (new.whole_periods() - old_periods).saturating_mul(limit.period);
        Self { until: new.until.saturating_add(extension).min(now + FOREVER), ..new }
    }

    /// The debt after `refund`, or `None` if that clears it.
    pub(super) fn after_refund(self, refund: u64, now: u64) -> Option<Self> {
        let new =
            Self { amount: self.amount.checked_sub(refund).filter(|&left| left > 0)?, ..self };
        let reduction = (self.whole_periods() - new.whole_periods()).saturating_mul(self.period);
        Some(Self { until: self.until.saturating_sub(reduction).max(now), ..new })
    }
}
