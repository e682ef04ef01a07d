//! The charges and the ban of one key under one rule, and the events that change them.

use super::{
    Algorithm, Limit, SECOND,
    calendar::PeriodEnd,
    charge::{Change, Charge, ChargeKind, Moment, Stage},
    find_capacity,
    window::Debt,
};

/// What is known about one of the rule's periods.
#[derive(Clone, Debug)]
pub(super) struct PeriodHistory {
    /// The lowest and highest counts that have applied to the key.
    pub(super) min_count: u64,
    pub(super) max_count: u64,
    pub(super) debt: Option<Debt>,
}

#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub(super) algorithm: Algorithm,
    pub(super) charges: Vec<Charge>,
    pub(super) histories: Vec<PeriodHistory>,
    /// Each distinct plan that has applied to the key.
    pub(super) plans: Vec<Vec<Limit>>,
    pub(super) banned_until: u64,
    pub(super) now: u64,
    sequence: usize,
}

impl Account {
    pub(crate) fn new(algorithm: Algorithm, period_count: usize, now: u64) -> Self {
        let history = PeriodHistory { min_count: u64::MAX, max_count: 0, debt: None };
        let histories = vec![history; period_count];
        let (charges, plans) = (Vec::new(), Vec::new());
        Self { algorithm, charges, histories, plans, banned_until: 0, now, sequence: 0 }
    }

    /// Notes that an operation which writes to the key may use `limits`.
    pub(crate) fn record_plan(&mut self, limits: &[Limit]) {
        for (history, limit) in self.histories.iter_mut().zip(limits) {
            history.min_count = history.min_count.min(limit.count);
            history.max_count = history.max_count.max(limit.count);
        }
        if !self.plans.iter().any(|plan| plan == limits) {
            self.plans.push(limits.to_vec());
        }
    }

    /// Moves to `now`. With `may_lapse`, the open reservations may have missed their renewal.
    pub(crate) fn advance_to(&mut self, now: u64, may_lapse: bool) {
        self.now = now;
        for index in 0..self.charges.len() {
            let charge = &mut self.charges[index];
            charge.may_have_lapsed |= may_lapse && charge.is_open();
            self.deliver_changes(index, now - SECOND);
        }
    }

    /// Records an admission, which a leaky bucket holds back for `delay`.
    pub(crate) fn admit(
        &mut self,
        id: usize,
        kind: ChargeKind,
        limits: &[Limit],
        cost: u64,
        delay: u64,
    ) {
        self.record_plan(limits);
        // A cost of 0 writes nothing.
        let period_end =
            if cost == 0 { PeriodEnd::NONE } else { self.open_period(limits, kind.is_guess) };
        let moment = self.next_moment();
        let (delta, latest) = (cost as i64, Some(moment));
        self.charges.push(Charge {
            id,
            kind,
            stage: Stage::Running,
            changes: vec![Change { delta, earliest: moment, latest, is_certain: true, period_end }],
            amount: cost,
            reported: None,
            is_settled: false,
            capacity: find_capacity(limits),
            admission_time: self.now,
            release_time: self.now + delay,
            reset_time: None,
            may_have_lapsed: false,
        });
    }

    /// Moves charge `id` to `stage`. A final stage bills what was reported, or refunds it all.
    pub(crate) fn set_stage(&mut self, id: usize, stage: Stage, limits: &[Limit]) {
        let Some(index) = self.find_unreleased(id) else { return };
        let charge = &mut self.charges[index];
        charge.stage = stage;
        let amount = if stage == Stage::Released { Some(0) } else { charge.reported };
        if let Some(amount) = amount.filter(|_| !charge.is_open()) {
            self.deliver_changes(index, self.now);
            self.set_amount(index, amount, limits);
            self.deliver_changes(index, self.now);
        }
    }

    /// Records `Charge::add`.
    pub(crate) fn add(&mut self, id: usize, amount: u64, limits: &[Limit]) {
        let Some(index) = self.find_unreleased(id) else { return };
        let charge = &mut self.charges[index];
        let reported = charge.reported.unwrap_or(0) + amount;
        // A first report above the whole capacity certainly crosses the remaining quota.
        // After 5 s, the answer to a renewal may have shown more quota.
        let is_immediate = charge.reported.is_none()
            && reported > charge.capacity
            && self.now < charge.admission_time + 5 * SECOND;
        charge.reported = Some(reported);
        if reported > charge.amount {
            self.set_amount(index, reported, limits);
            if is_immediate {
                self.deliver_changes(index, self.now);
            }
        }
    }

    /// Records `Charge::settle`, or the settlement of a receipt.
    pub(crate) fn settle(&mut self, id: usize, actual: u64, limits: &[Limit]) {
        let Some(index) = self.find_unreleased(id) else { return };
        self.charges[index].reported = Some(actual);
        self.charges[index].is_settled = true;
        self.deliver_changes(index, self.now);
        self.set_amount(index, actual, limits);
        self.deliver_changes(index, self.now);
    }

    pub(crate) fn block(&mut self, duration: u64) {
        self.banned_until = self.banned_until.max(self.now + duration);
    }

    pub(crate) fn reset(&mut self) {
        self.banned_until = 0;
        self.histories.iter_mut().for_each(|history| history.debt = None);
        for charge in &mut self.charges {
            charge.reset_time = Some(self.now);
            // A buffered `add` may have reached the store before the reset, or may do so after it.
            charge.changes.retain(|change| change.latest.is_none());
            charge.changes.iter_mut().for_each(|change| change.is_certain = false);
        }
    }

    fn find_unreleased(&self, id: usize) -> Option<usize> {
        self.charges.iter().position(|charge| charge.id == id && charge.stage != Stage::Released)
    }

    fn next_moment(&mut self) -> Moment {
        self.sequence += 1;
        (self.now, self.sequence)
    }

    /// Appends the change that takes a charge to `amount`. An increase starts out buffered.
    fn set_amount(&mut self, index: usize, amount: u64, limits: &[Limit]) {
        let moment = self.next_moment();
        let charge = &mut self.charges[index];
        let (delta, is_guess) = (amount as i64 - charge.amount as i64, charge.kind.is_guess);
        charge.amount = amount;
        let mut change = Change {
            delta,
            earliest: moment,
            latest: None,
            is_certain: true,
            period_end: PeriodEnd::NONE,
        };
        if delta > 0 {
            change.period_end = self.open_period(limits, is_guess);
            // Under a guess, a window drops what does not fit.
            change.is_certain = !is_guess || self.algorithm.is_bucket();
            self.charges[index].changes.push(change);
            self.record_debt(is_guess);
        } else if delta < 0 && !self.is_refund_void(index, limits) {
            change.latest = Some(moment);
            change.is_certain =
                self.charges[index].reset_time.is_none() && !self.may_be_forgotten(index, limits);
            self.charges[index].changes.push(change);
            self.record_debt_refund(index, delta.unsigned_abs());
            self.widen_guessed_periods();
        }
    }

    /// The store may drop a lapsed reservation once its charge counts against no limit.
    fn may_be_forgotten(&self, index: usize, limits: &[Limit]) -> bool {
        let charge = &self.charges[index];
        let age = charge.changes.first().map_or(0, |change| self.now - change.earliest.0);
        // A bucket can drain in less than a period.
        let has_expired = |limit: &Limit| {
            age >= limit.period || self.algorithm.is_bucket() && limit.anniversary.is_none()
        };
        charge.may_have_lapsed && limits.iter().all(has_expired)
    }

    /// A reset voids the refunds of earlier charges, for as long as the key remembers it.
    fn is_refund_void(&self, index: usize, limits: &[Limit]) -> bool {
        let charge = &self.charges[index];
        let is_remembered = |time: u64| match self.algorithm {
            Algorithm::TokenBucket => self.now < time + limits[0].period,
            _ => true,
        };
        charge.changes.is_empty() && charge.reset_time.is_some_and(is_remembered)
    }

    /// Marks the buffered increases that were reported by `reported_by` as stored.
    fn deliver_changes(&mut self, index: usize, reported_by: u64) {
        let is_due = |change: &Change| change.latest.is_none() && change.earliest.0 <= reported_by;
        if !self.charges[index].changes.iter().any(is_due) {
            return;
        }
        let moment = self.next_moment();
        for change in self.charges[index].changes.iter_mut().filter(|change| is_due(change)) {
            change.latest = Some(moment);
            change.period_end.extend_past(moment.0);
        }
        self.record_debt(self.charges[index].kind.is_guess);
    }
}
