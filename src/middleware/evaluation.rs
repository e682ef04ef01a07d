//! Takes a request through several rules, or through one that makes it wait: the rate limits as one
//! decision, any delay, the caps, shedding, and then the breakers.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request::Parts};

use super::{
    admission::Admission,
    load_shed::ShedRule,
    rate::{Claim, Claims},
    rejected::RejectedRequest,
    rules::{Rules, Selection},
    service::Verdict,
};
use crate::{
    limiter::{
        concurrency::{Acquiring, Granted},
        load_shed::{Entering, ShedPermit},
    },
    model::Rejection,
    util::{
        clock::Sleep,
        sync::{BoxFuture, call_from_drop},
    },
};

/// One request's progress.
pub(crate) struct Evaluation {
    pub(crate) claims: Claims,
    stage: Stage,
    admission: Admission,
}

enum Stage {
    Rates,
    /// The index, among the selected caps, of the next one to acquire.
    Caps(usize),
    Shedding,
    Breakers,
    Admitted,
    /// By the claim at this index of the request's claims.
    RejectedByClaim(usize),
    Rejected(Box<RejectedRequest>),
}

pub(crate) enum Wait {
    Claims,
    Delay(Sleep),
    /// For a permit under the cap at this index of `Rules::caps`.
    Permit(usize, BoxFuture<Granted>),
    Shedding(BoxFuture<ShedPermit>),
}

impl Evaluation {
    pub(crate) fn new(claims: Claims) -> Self {
        let stage = if claims.is_empty() { Stage::Caps(0) } else { Stage::Rates };
        Self { claims, stage, admission: Admission::default() }
    }

    #[inline(never)]
    pub(super) fn start(rules: &Arc<Rules>, selection: &Selection, head: &mut Parts) -> Verdict {
        Self::new(Claims::read_request(&rules.rates, &selection.rates, head))
            .run(rules, selection, head)
    }

    /// Continues with the claim of the only selected rule.
    #[inline(never)]
    pub(super) fn resume_claim(
        claim: Claim,
        rules: &Arc<Rules>,
        selection: &Selection,
        head: &mut Parts,
    ) -> Verdict {
        Self::new(claim.into()).run(rules, selection, head)
    }

    /// Continues with the result of the only selected rule, the cap at `index`.
    #[inline(never)]
    pub(super) fn resume_cap(
        index: usize,
        acquiring: Acquiring,
        rules: &Arc<Rules>,
        selection: &Selection,
        head: &mut Parts,
    ) -> Verdict {
        let mut evaluation = Self { stage: Stage::Caps(1), ..Self::new(Claims::default()) };
        match acquiring {
            Acquiring::Now(granted) => {
                evaluation.record_permit(rules, index, granted, head);
                evaluation.run(rules, selection, head)
            }
            Acquiring::Later(granted) => {
                evaluation.suspend(Wait::Permit(index, granted), rules, selection)
            }
        }
    }

    fn suspend(self, wait: Wait, rules: &Arc<Rules>, selection: &Selection) -> Verdict {
        let (rules, selection, wait) = (rules.clone(), selection.clone(), Some(wait));
        Verdict::Pending(Box::new(PendingEvaluation { rules, selection, evaluation: self, wait }))
    }

    #[inline]
    fn run(mut self, rules: &Arc<Rules>, selection: &Selection, head: &mut Parts) -> Verdict {
        if let Some(wait) = self.advance(rules, selection, head) {
            return self.suspend(wait, rules, selection);
        }
        match self.finish(rules, head) {
            Ok(admission) => Verdict::Admitted(admission),
            Err(rejected) if rejected.has_fallback() => Verdict::Fallback(Box::new(rejected)),
            Err(rejected) => Verdict::Rejected(Box::new(rejected.render(Some(head)))),
        }
    }

    /// Continues until the request is decided, or has something to wait for.
    pub(crate) fn advance(
        &mut self,
        rules: &Rules,
        selection: &Selection,
        head: &mut Parts,
    ) -> Option<Wait> {
        if let Stage::Rates = self.stage {
            if !self.claims.advance(&rules.rates, selection.has_only_rate_limits()) {
                return Some(Wait::Claims);
            }
            if let Some(index) = self.claims.report(&rules.rates, head) {
                self.stage = Stage::RejectedByClaim(index);
                return None;
            }
            self.stage = Stage::Caps(0);
            if let Some(delay) = self.claims.start_delay(&rules.rates) {
                return Some(Wait::Delay(delay));
            }
        }
        while let Stage::Caps(next) = self.stage {
            let Some(index) = selection.caps.get(next).map(|&index| index as usize) else {
                self.stage = Stage::Shedding;
                break;
            };
            self.stage = Stage::Caps(next + 1);
            match rules.caps[index].acquire(head) {
                None => {}
                Some(Acquiring::Now(granted)) => self.record_permit(rules, index, granted, head),
                Some(Acquiring::Later(granted)) => return Some(Wait::Permit(index, granted)),
            }
        }
        if let Stage::Shedding = self.stage {
            self.stage = Stage::Breakers;
            if let (Some(priority), Some(rule)) = (selection.priority, &rules.shed) {
                match rule.enter(head, priority) {
                    None => {}
                    Some(Ok(Entering::Now(permit))) => self.record_shed_permit(rule, permit, head),
                    Some(Ok(Entering::Later(permit))) => return Some(Wait::Shedding(permit)),
                    Some(Err(rejection)) => self.record_shed(rule, rejection),
                }
            }
        }
        if let Stage::Breakers = self.stage {
            self.start_attempts(rules, selection, head);
        }
        None
    }

    fn record_permit(&mut self, rules: &Rules, index: usize, granted: Granted, head: &mut Parts) {
        let rule = &rules.caps[index];
        match rule.report_result(granted, head) {
            Ok(permit) => self.admission.add_permit(rule, permit, head),
            Err(_) if rule.limiter.reporter.dry_run => {}
            Err(rejection) => self.reject(RejectedRequest::new(rejection, &rule.options)),
        }
    }

    fn record_shed_permit(&mut self, rule: &ShedRule, permit: ShedPermit, head: &Parts) {
        let key = rule.key_for_hook(head);
        if let Err(rejection) = rule.shedder.conclude(&permit, Some(head), key.as_ref()) {
            self.record_shed(rule, rejection);
        }
        self.admission.add_shed_permit(permit);
    }

    fn record_shed(&mut self, rule: &ShedRule, rejection: Rejection) {
        if !rule.shedder.reporter.dry_run {
            self.reject(RejectedRequest::new(rejection, &rule.options));
        }
    }

    fn start_attempts(&mut self, rules: &Rules, selection: &Selection, head: &Parts) {
        for &index in &selection.breakers {
            let rule = &rules.breakers[index as usize];
            match rule.attempt(head) {
                None => {}
                Some(Ok(attempt)) => self.admission.add_attempt(rule, attempt, head),
                Some(Err(_)) if rule.reporter().dry_run => {}
                Some(Err(rejection)) => {
                    let rejected = RejectedRequest::new(rejection, &rule.options);
                    return self.reject(rejected.or_fallback(rule.fallback.as_ref()));
                }
            }
        }
        self.stage = Stage::Admitted;
    }

    fn reject(&mut self, rejected: RejectedRequest) {
        self.stage = Stage::Rejected(Box::new(rejected));
    }

    /// The result, once [`advance`](Self::advance) has nothing more to wait for.
    #[expect(clippy::result_large_err, reason = "a rejection is as common as an admission")]
    #[inline]
    pub(crate) fn finish(
        &mut self,
        rules: &Rules,
        head: &mut Parts,
    ) -> Result<Admission, RejectedRequest> {
        let mut admission = std::mem::take(&mut self.admission);
        match std::mem::replace(&mut self.stage, Stage::Admitted) {
            Stage::RejectedByClaim(index) => {
                Err(RejectedRequest::by_claim(&rules.rates, &self.claims, index))
            }
            Stage::Rejected(rejected) => {
                // A request that one rule rejects costs nothing under the others.
                self.claims.refund(&rules.rates);
                Err(*rejected)
            }
            _ => {
                for claim in self.claims.iter().filter(|claim| !claim.is_skipped()) {
                    admission.add_claim(&rules.rates[claim.rule_index], claim, head);
                }
                Ok(admission)
            }
        }
    }
}

/// A request that is still being decided, under the rules that it started under.
pub(crate) struct PendingEvaluation {
    rules: Arc<Rules>,
    selection: Selection,
    evaluation: Evaluation,
    wait: Option<Wait>,
}

impl PendingEvaluation {
    /// Returns the request's head if it is admitted, and its response if not.
    pub(super) async fn finish(
        mut self: Box<Self>,
        mut head: Parts,
    ) -> Result<(Parts, Admission), Response<Bytes>> {
        let Self { rules, selection, evaluation, wait } = &mut *self;
        while let Some(next) = wait.take() {
            match next {
                Wait::Claims => evaluation.claims.wait(&rules.rates).await,
                Wait::Delay(delay) => delay.await,
                Wait::Permit(index, granted) => {
                    let granted = granted.await;
                    evaluation.record_permit(rules, index, granted, &mut head);
                }
                Wait::Shedding(permit) => {
                    let permit = permit.await;
                    evaluation.record_shed_permit(rules.shed_rule(), permit, &head);
                }
            }
            *wait = evaluation.advance(rules, selection, &mut head);
        }
        match evaluation.finish(rules, &mut head) {
            Ok(admission) => Ok((head, admission)),
            Err(rejected) => Err(rejected.respond(head).await),
        }
    }
}

/// A request that is dropped before it is decided is charged to none of its limits.
impl Drop for PendingEvaluation {
    fn drop(&mut self) {
        if !matches!(self.evaluation.stage, Stage::Admitted) {
            call_from_drop(|| self.evaluation.claims.refund(&self.rules.rates));
        }
    }
}
