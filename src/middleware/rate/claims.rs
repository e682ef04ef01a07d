//! Several rate limits as one decision: a request is charged to all of them, or to none.
//!
//! A backend takes one key at a time, so the claims are sent together, and if any is rejected the
//! others are refunded. [`Phase`] has the exceptions to "together".

use std::{cmp::Reverse, future::poll_fn, ops::Deref, sync::Arc, task::Poll};

use http::request::Parts;
use smallvec::SmallVec;

use super::{
    claim::{Claim, ClaimState, Phase},
    rule::RateRule,
};
use crate::util::clock::Sleep;

/// One request's claims. Every method takes the list of rules that they index.
#[derive(Default)]
pub(crate) struct Claims {
    list: SmallVec<Claim, 1>,
    has_phases: bool,
    /// Whether the hook has seen the charges, and so must see their refunds.
    is_reported: bool,
}

impl From<Claim> for Claims {
    fn from(claim: Claim) -> Self {
        Self { list: SmallVec::from([claim]), has_phases: false, is_reported: false }
    }
}

impl Deref for Claims {
    type Target = [Claim];

    fn deref(&self) -> &[Claim] {
        &self.list
    }
}

impl Claims {
    /// A claim under each of the rules at `indices`.
    #[inline]
    pub(crate) fn read_request(rules: &[Arc<RateRule>], indices: &[u32], head: &mut Parts) -> Self {
        let mut claims = Self::default();
        claims.list.reserve(indices.len());
        for &index in indices {
            let mut claim = Claim::new(index as usize, &rules[index as usize]);
            claim.read_request(&rules[index as usize], head);
            claims.list.push(claim);
        }
        claims
    }

    /// Sends whatever can be sent. Returns false if there are answers to [`wait`](Self::wait) for.
    /// `is_last_stage` says that no cap or breaker follows.
    pub(crate) fn advance(&mut self, rules: &[Arc<RateRule>], is_last_stage: bool) -> bool {
        loop {
            if self.iter().any(Claim::is_waiting) {
                return false;
            }
            if self.iter().any(|claim| claim.rejects(&rules[claim.rule_index])) {
                self.refund(rules);
                for claim in self.list.iter_mut().filter(|claim| claim.is_due()) {
                    claim.phase = Phase::AfterRejection;
                    claim.send(&rules[claim.rule_index], false);
                }
                return !self.iter().any(Claim::is_waiting);
            }
            if self.len() > 1 && !self.has_phases {
                self.assign_phases(rules);
            }
            let due = || self.iter().filter(|claim| claim.is_due());
            let Some(phase) = due().map(|claim| claim.phase).min() else { return true };
            let is_last = is_last_stage && due().count() == 1;
            for claim in self.list.iter_mut().filter(|claim| claim.is_due() && claim.phase == phase)
            {
                claim.send(&rules[claim.rule_index], is_last);
                if claim.rejects(&rules[claim.rule_index]) {
                    break;
                }
            }
        }
    }

    /// Waits for all the plans and answers that are under way, in parallel.
    pub(crate) async fn wait(&mut self, rules: &[Arc<RateRule>]) {
        poll_fn(|cx| {
            let mut all = Poll::Ready(());
            for claim in &mut self.list {
                if claim.poll(&rules[claim.rule_index], cx).is_pending() {
                    all = Poll::Pending;
                }
            }
            all
        })
        .await;
    }

    fn assign_phases(&mut self, rules: &[Arc<RateRule>]) {
        self.has_phases = true;
        for claim in self.list.iter_mut().filter(|claim| claim.is_due()) {
            let rule = &*rules[claim.rule_index];
            let was_rejected = rule
                .recent_rejections
                .contains(claim.record.key.bytes(), || rule.backend().clock());
            claim.phase = claim.select_charging_phase(rule, was_rejected);
            if was_rejected && claim.phase != Phase::Early {
                claim.phase = Phase::Recheck;
            }
        }
        // Two `Early` claims would be charged together, and a rejection of one would then leave the
        // other charged until its refund. So each is first read with no charge.
        if self.iter().filter(|claim| claim.phase == Phase::Early).count() > 1 {
            for claim in self.list.iter_mut().filter(|claim| claim.phase == Phase::Early) {
                claim.phase = Phase::Recheck;
            }
        }
    }

    /// Refunds every charge, for a request that will not proceed.
    pub(crate) fn refund(&mut self, rules: &[Arc<RateRule>]) {
        for claim in self.list.iter_mut().filter(|claim| claim.is_charged()) {
            let limiter = &rules[claim.rule_index].limiter;
            claim.state = ClaimState::Uncharged;
            claim.record.decision.allowance.credit(claim.record.cost);
            limiter.close_charge(&claim.record, 0);
            if self.is_reported {
                limiter.report_settlement(&claim.record, claim.record.cost, 0);
            }
        }
    }

    /// Reports the decisions, once [`advance`](Self::advance) is done. If the request is rejected,
    /// returns the index of the rejecting claim with the longest wait.
    pub(crate) fn report(&mut self, rules: &[Arc<RateRule>], head: &Parts) -> Option<usize> {
        self.is_reported = true;
        for claim in self.iter() {
            let (rule, record) = (&*rules[claim.rule_index], &claim.record);
            if matches!(claim.state, ClaimState::Charged | ClaimState::Rejected) {
                claim.report(rule, head);
            }
            if self.len() > 1 && claim.rejects(rule) && record.decision.allowance().is_some() {
                rule.recent_rejections.insert(
                    record.key.bytes(),
                    record.decision.wait,
                    &rule.backend().clock(),
                );
            }
        }
        let rejecting =
            self.iter().enumerate().filter(|(_, claim)| claim.rejects(&rules[claim.rule_index]));
        // A wait of zero means that waiting is no use, which is the longest of all.
        let longest =
            rejecting.min_by_key(|(_, claim)| Reverse(claim.record.decision.wait.wrapping_sub(1)));
        longest.map(|(index, _)| index)
    }

    /// Starts the longest delay that a leaky bucket asks of the admitted request.
    pub(crate) fn start_delay(&self, rules: &[Arc<RateRule>]) -> Option<Sleep> {
        let is_enforced = |claim: &&Claim| !rules[claim.rule_index].reporter().dry_run;
        let longest =
            self.iter().filter(is_enforced).max_by_key(|claim| claim.record.decision.wait)?;
        let delay = longest.record.decision.wait;
        (delay > 0).then(|| rules[longest.rule_index].backend().clock().sleep(delay))
    }
}
