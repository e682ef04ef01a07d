//! One charge: the changes to its amount, and whether it is reserved, committed or abandoned.

use super::{Bound, View, calendar::PeriodEnd};

/// A time, with a sequence number that orders the events of one microsecond.
pub(super) type Moment = (u64, usize);

/// The admission of a charge, a later increase or a refund.
#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    pub(super) delta: i64,
    /// When it was reported.
    pub(super) earliest: Moment,
    /// When it had certainly reached the store. `None` while an `add` may still be buffered.
    pub(super) latest: Option<Moment>,
    /// False if the manual allows it to have less than its full effect.
    pub(super) is_certain: bool,
    pub(super) period_end: PeriodEnd,
}

impl Change {
    /// Whether `bound` includes it: a doubtful change is included only if it widens the bounds.
    pub(super) fn applies_to(&self, bound: Bound) -> bool {
        let widens = (self.delta > 0) == (bound == Bound::Upper);
        widens || self.is_certain && self.latest.is_some()
    }

    /// The moment that `bound` dates it by. A later charge counts for longer.
    pub(super) fn select_moment(&self, bound: Bound, now: u64) -> Moment {
        match bound {
            Bound::Lower => self.earliest,
            Bound::Upper => self.latest.unwrap_or((now, usize::MAX)),
        }
    }
}

/// The settings under which a charge was made.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ChargeKind {
    pub(crate) is_estimate: bool,
    pub(crate) has_count_if: bool,
    pub(crate) has_ban: bool,
    /// The plan lookup failed, so the limits are a guess.
    pub(crate) is_guess: bool,
}

/// How far the charge's request has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Held back by a leaky bucket, with no later stage that could reject it.
    Delayed,
    /// A cap could still reject it.
    Queued,
    Running,
    /// The response counted, and the handler still holds its `Charge`.
    Streaming,
    Finished,
    Abandoned,
    Released,
}

#[derive(Clone, Debug)]
pub(super) struct Charge {
    pub(super) id: usize,
    pub(super) kind: ChargeKind,
    pub(super) stage: Stage,
    pub(super) changes: Vec<Change>,
    /// What it stands at, including any part that a reset erased.
    pub(super) amount: u64,
    /// The real cost so far, from `add` and `settle`.
    pub(super) reported: Option<u64>,
    pub(super) is_settled: bool,
    /// The smallest capacity of the limits that it was admitted under.
    pub(super) capacity: u64,
    /// Outlives a reset, which removes the admission from `changes`.
    pub(super) admission_time: u64,
    /// When a leaky bucket releases it.
    pub(super) release_time: u64,
    /// When its key was last reset, if that was after its admission.
    pub(super) reset_time: Option<u64>,
    /// Its reservation may have passed its deadline.
    pub(super) may_have_lapsed: bool,
}

impl Charge {
    pub(super) fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Finished | Stage::Abandoned | Stage::Released)
    }

    /// The most of this charge that `view` counts: 0, the reported part, or `u64::MAX` for all.
    pub(super) fn find_share(&self, view: View, bound: Bound) -> u64 {
        let is_upper = bound == Bound::Upper;
        let all_if = |condition: bool| if condition { u64::MAX } else { 0 };
        let ChargeKind { is_estimate, has_count_if, has_ban, .. } = self.kind;
        if view == View::All || view == View::Unreserved && is_upper && self.may_have_lapsed {
            return u64::MAX;
        }
        match self.stage {
            Stage::Finished => all_if(is_upper || view != View::Committed || !self.may_have_lapsed),
            Stage::Released => 0,
            Stage::Abandoned if view == View::Unreserved => u64::MAX,
            Stage::Abandoned if has_count_if => 0,
            Stage::Abandoned if is_estimate => all_if(is_upper && self.reported.is_some()),
            // A plain charge was committed when its handler was called.
            Stage::Abandoned => u64::MAX,
            Stage::Delayed | Stage::Queued | Stage::Running if has_count_if => 0,
            Stage::Delayed | Stage::Queued if is_estimate => 0,
            Stage::Queued => all_if(!has_ban),
            Stage::Delayed => all_if(!has_ban || is_upper),
            Stage::Running | Stage::Streaming if !is_estimate || self.is_settled => u64::MAX,
            Stage::Running | Stage::Streaming if is_upper => self.reported.unwrap_or(0),
            // The store need not learn of an `add` until it exceeds the estimate.
            Stage::Running | Stage::Streaming => {
                all_if(self.changes.iter().skip(1).any(|it| it.delta > 0 && it.latest.is_some()))
            }
        }
    }

    /// What it adds to a window that holds the increases for which `is_live` is true.
    pub(super) fn sum_live(
        &self,
        view: View,
        bound: Bound,
        is_live: impl Fn(&Change) -> bool,
    ) -> u64 {
        let (mut live, mut refunded, mut increase_count, mut are_all_live) = (0, 0, 0, true);
        for change in self.changes.iter().filter(|change| change.applies_to(bound)) {
            let amount = change.delta.unsigned_abs();
            if change.delta > 0 {
                increase_count += 1;
                if is_live(change) {
                    live += amount;
                } else {
                    are_all_live = false;
                }
            } else if increase_count <= 1 && change.is_certain {
                live = live.saturating_sub(amount);
            } else {
                refunded += amount;
            }
        }
        // A refund that spans several entries may come out of the ones that expire first.
        if are_all_live || bound == Bound::Lower {
            live = live.saturating_sub(refunded);
        }
        live.min(self.find_share(view, bound))
    }
}
