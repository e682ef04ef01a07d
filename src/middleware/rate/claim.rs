//! What one request asks of one rate limit, from its head to the backend's decision.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use http::request::Parts;

use super::{
    charge::Charge,
    plan::{Plan, PlanLookup, PlanSource},
    rule::RateRule,
};
use crate::{
    backend::Answer,
    limiter::rate::ChargeRecord,
    middleware::options::Keyed,
    model::{Decision, Op, Reason},
    util::{hash::random, sync::BoxFuture},
};

/// When a claim is sent to its backend. Those of one phase go together, and the next phase starts
/// once they have all passed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// A key that was rejected recently is read, with no charge.
    Recheck,
    /// It is then charged ahead of the others, since it will probably be rejected again.
    Early,
    Normal,
    /// A leaky bucket's slot cannot always be refunded, so such claims go last and one at a time,
    /// in the order of their rules.
    Sequential(u32),
    /// The request has been rejected, and the claim is only read for its headers and its wait.
    AfterRejection,
}

pub(super) enum ClaimState {
    /// The request is exempt, or lacks the key of a rule that skips those.
    Skipped,
    AwaitingPlan(BoxFuture<Plan>),
    Due,
    AwaitingAnswer(BoxFuture<Decision>),
    Charged,
    Rejected,
    /// Another limit rejected the request, so this one was refunded or only read.
    Uncharged,
}

pub(crate) struct Claim {
    /// The index of its rule in `Rules::rates`.
    pub(crate) rule_index: usize,
    pub(crate) record: ChargeRecord,
    /// False if the request lacks its key, or its plan is a guess.
    may_ban: bool,
    /// Whether its estimate is above the limit, so that it takes whatever remains.
    takes_remainder: bool,
    pub(super) phase: Phase,
    pub(super) state: ClaimState,
}

impl Claim {
    #[inline]
    pub(crate) fn new(rule_index: usize, rule: &RateRule) -> Self {
        let (record, state) = (rule.limiter.new_record(1), ClaimState::Skipped);
        Self {
            rule_index,
            record,
            may_ban: true,
            takes_remainder: false,
            phase: Phase::Normal,
            state,
        }
    }

    /// Reads the key, the cost and the plan.
    #[inline]
    pub(crate) fn read_request(&mut self, rule: &RateRule, head: &mut Parts) {
        // A handler extracts its `Charge` and `Decision` whether or not its request is counted.
        if rule.is_estimate {
            head.extensions.get_or_insert_default::<Charge>();
        }
        if rule.exposes_decision {
            head.extensions.get_or_insert(Decision::admit());
        }
        if rule.options.exempts(head) {
            return;
        }
        match rule.options.key(&*rule.key, head, &mut self.record.key, rule.reporter()) {
            Keyed::Counted => {}
            Keyed::Anonymous => self.may_ban = false,
            Keyed::Skipped => return,
            Keyed::Rejected(reason) => {
                (self.record.decision, self.state) =
                    (Decision::refuse(reason), ClaimState::Rejected);
                return;
            }
        }
        if let Some(cost) = &rule.cost {
            self.record.cost = cost(head);
        }
        match rule.planner.as_ref().map(|planner| planner(head)) {
            None => self.mark_due(rule),
            Some(PlanLookup::Ready(plan)) => self.apply_plan(rule, plan),
            Some(PlanLookup::Pending(plan)) => self.state = ClaimState::AwaitingPlan(plan),
        }
    }

    fn apply_plan(&mut self, rule: &RateRule, Plan { quota, source }: Plan) {
        if quota.is_some() {
            self.record.quota = quota;
        }
        if source != PlanSource::Current {
            rule.reporter().count_plan_failure(source == PlanSource::Guess);
        }
        if source == PlanSource::Guess {
            (self.record.is_guess, self.may_ban) = (true, false);
        }
        self.mark_due(rule);
    }

    #[inline]
    fn mark_due(&mut self, rule: &RateRule) {
        self.state = ClaimState::Due;
        if rule.is_estimate
            && let Some(capacity @ 1..) =
                rule.limiter.limits(&self.record).iter().map(|limit| limit.burst).min()
            && self.record.cost > capacity
        {
            (self.record.cost, self.takes_remainder) = (capacity, true);
        }
    }

    /// Sends the claim to its backend. `is_last` says that nothing can reject the request after it.
    #[inline(always)]
    pub(crate) fn send(&mut self, rule: &RateRule, is_last: bool) {
        let cost = self.record.cost;
        let answer = if let Phase::Recheck | Phase::AfterRejection = self.phase {
            rule.limiter.apply(
                &self.record,
                Op::Quote { cost: if self.takes_remainder { 1 } else { cost } },
            )
        } else {
            // A charge that may yet be refunded must not get another request banned.
            let may_ban_others = !rule.ban.is_zero() && (!is_last || rule.backend().delays());
            if rule.has_open_charges() || may_ban_others {
                self.record.reservation_id = Some(generate_reservation_id());
            }
            let is_final_attempt = !self.takes_remainder || cost == 1;
            let ban = if is_final_attempt { self.ban_on_rejection(rule) } else { Duration::ZERO };
            rule.limiter.charge(&self.record, Duration::MAX, ban)
        };
        match answer {
            Answer::Now(decision) => self.record_decision(rule, decision),
            Answer::Later(decision) => self.state = ClaimState::AwaitingAnswer(decision),
        }
    }

    /// Ready when it waits for neither a plan nor a backend.
    pub(super) fn poll(&mut self, rule: &RateRule, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.state {
            ClaimState::AwaitingPlan(plan) => {
                plan.as_mut().poll(cx).map(|plan| self.apply_plan(rule, plan))
            }
            ClaimState::AwaitingAnswer(answer) => {
                answer.as_mut().poll(cx).map(|decision| self.record_decision(rule, decision))
            }
            _ => Poll::Ready(()),
        }
    }

    #[inline]
    fn record_decision(&mut self, rule: &RateRule, decision: Decision) {
        self.record.decision = decision;
        if decision.reservation_lifetime == 0 {
            self.record.reservation_id = None;
        }
        self.state = match (self.phase, decision.reason) {
            (Phase::Recheck, None) => self.retry_as_charge(rule),
            // A limit that is only read rejects if it is full, but not if its store is down.
            (Phase::AfterRejection, None | Some(Reason::StoreUnavailable)) => ClaimState::Uncharged,
            (_, None) => ClaimState::Charged,
            (_, Some(reason)) => self.record_rejection(rule, reason),
        };
    }

    fn record_rejection(&mut self, rule: &RateRule, reason: Reason) -> ClaimState {
        let starts_ban = !self.ban_on_rejection(rule).is_zero();
        let ChargeRecord { decision, cost, is_guess, .. } = &mut self.record;
        // The client's real plan may have room, and the next lookup may find it.
        if *is_guess && decision.allowance().is_some() {
            *decision = decision.with_short_wait();
            decision.allowance.reset = decision.wait;
            decision.reason =
                Some(if reason == Reason::Banned { reason } else { Reason::RateLimited });
        }
        match (self.phase, reason) {
            // Only a charge can start the ban that a full key has earned.
            (Phase::Recheck, Reason::RateLimited) if starts_ban => self.retry_as_charge(rule),
            (Phase::Recheck | Phase::AfterRejection, _) => ClaimState::Rejected,
            (_, Reason::RateLimited | Reason::Banned) if self.takes_remainder && *cost > 1 => {
                let remaining = decision.allowance.remaining();
                *cost = if remaining < *cost { remaining.max(1) } else { 1 };
                ClaimState::Due
            }
            _ => ClaimState::Rejected,
        }
    }

    fn retry_as_charge(&mut self, rule: &RateRule) -> ClaimState {
        self.phase = self.select_charging_phase(rule, true);
        ClaimState::Due
    }

    /// The phase in which it is charged, as one of several claims.
    pub(super) fn select_charging_phase(&self, rule: &RateRule, was_rejected: bool) -> Phase {
        if rule.backend().delays() {
            Phase::Sequential(self.rule_index as u32)
        } else if was_rejected {
            Phase::Early
        } else {
            Phase::Normal
        }
    }

    /// Gives the decision to the metrics, the hook and the log.
    #[inline]
    pub(crate) fn report(&self, rule: &RateRule, head: &Parts) {
        rule.limiter.report(&self.record.decision, Some(head), &self.record);
    }

    /// Ends the reservation of a charge that nothing can change any more.
    #[inline]
    pub(crate) fn commit(&self, rule: &RateRule) {
        if self.record.reservation_id.is_some() {
            rule.limiter.close_charge(&self.record, self.record.cost);
        }
    }

    /// The rule's ban, or zero if this request may not start it.
    #[inline]
    pub(crate) fn ban(&self, rule: &RateRule) -> Duration {
        if self.may_ban { rule.ban } else { Duration::ZERO }
    }

    /// With `count_if`, only a counted response starts a ban.
    #[inline]
    fn ban_on_rejection(&self, rule: &RateRule) -> Duration {
        if rule.count_if.is_some() { Duration::ZERO } else { self.ban(rule) }
    }

    pub(crate) fn is_skipped(&self) -> bool {
        matches!(self.state, ClaimState::Skipped)
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        matches!(self.state, ClaimState::Due)
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.state, ClaimState::AwaitingPlan(_) | ClaimState::AwaitingAnswer(_))
    }

    #[inline]
    pub(crate) fn is_charged(&self) -> bool {
        matches!(self.state, ClaimState::Charged)
    }

    /// Whether it is the reason, or one of the reasons, that the request does not proceed.
    pub(crate) fn rejects(&self, rule: &RateRule) -> bool {
        matches!(self.state, ClaimState::Rejected) && !rule.reporter().dry_run
    }
}

/// Consecutive from a random start, so that instances do not collide.
fn generate_reservation_id() -> u64 {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| random().into());
    NEXT.fetch_add(1, Relaxed) % (1 << 47)
}
