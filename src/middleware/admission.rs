//! What an admitted request carries: headers for its response, charges to settle, permits to
//! release, and attempts to report to their breakers.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Method, Response, StatusCode, header::UPGRADE, request::Parts, response};
use smallvec::SmallVec;

use super::{
    breaker::{BreakerRule, Observed},
    concurrency::{CapRule, KeptPermit},
    load_shed::classify_response,
    rate::{Charge, Claim, OpenCharge, RateRule},
    rejected::RejectedRequest,
};
use crate::{
    limiter::{
        breaker::{Attempt, Outcome},
        concurrency::Permit,
        load_shed::ShedPermit,
        rate::ChargeRecord,
    },
    model::{Decision, Reason},
    response::Fields,
    telemetry::Reporter,
    util::clock::Sleep,
};

#[derive(Default)]
pub(crate) struct Admission {
    fields: Fields,
    pub(super) guards: Guards,
}

/// The part of an admission that lasts until the response's body ends. Dropping it releases the
/// permits, and records the attempts. Under plain rate limits it is empty.
#[derive(Default)]
pub(super) struct Guards {
    /// The last cap's permit, which owns those of the caps before it. A handler may share it,
    /// through a [`KeptPermit`].
    permit: Option<Arc<Permit>>,
    observers: Option<Box<ResponseObservers>>,
}

/// Whatever depends on the request's response.
#[derive(Default)]
struct ResponseObservers {
    charges: Vec<Arc<OpenCharge>>,
    /// If the request asks to become a socket: its cap's reporter, and whether it is a CONNECT.
    upgrade: Option<(Arc<Reporter>, bool)>,
    /// Released when the response starts.
    shed_permit: Option<ShedPermit>,
    calls: SmallVec<BreakerCall, 1>,
}

/// The inner service's call, as one breaker follows it.
struct BreakerCall {
    rule: Arc<BreakerRule>,
    attempt: Attempt,
    /// The breaker's timeout, and a copy of the request if the response to it needs one.
    deadline: Option<(Sleep, Option<Box<Parts>>)>,
}

impl Admission {
    fn observers(&mut self) -> &mut ResponseObservers {
        self.guards.observers.get_or_insert_default()
    }

    #[inline]
    pub(super) fn add_claim(&mut self, rule: &Arc<RateRule>, claim: &Claim, head: &mut Parts) {
        if rule.exposes_decision {
            head.extensions.insert(claim.record.decision);
        }
        if claim.is_charged() && rule.has_open_charges() {
            return self.add_open_charge(rule, claim, head);
        }
        claim.commit(rule);
        add_headers(&mut self.fields, rule, &claim.record, &claim.record.decision);
    }

    #[inline(never)]
    fn add_open_charge(&mut self, rule: &Arc<RateRule>, claim: &Claim, head: &mut Parts) {
        let charge = OpenCharge::new(rule, claim.record.clone(), claim.ban(rule));
        if rule.is_estimate {
            head.extensions.get_or_insert_default::<Charge>().estimates.push(charge.clone());
        }
        // Its headers, or whether it can lead to a ban, may depend on the response.
        if rule.count_if.is_some() || !rule.ban.is_zero() {
            self.observers().charges.push(charge);
        } else {
            add_headers(&mut self.fields, rule, &claim.record, &claim.record.decision);
        }
    }

    pub(super) fn add_permit(&mut self, rule: &CapRule, mut permit: Permit, head: &mut Parts) {
        if let Some(earlier) = self.guards.permit.take() {
            permit.attach(earlier);
        }
        KeptPermit::offer(self.guards.permit.insert(Arc::new(permit)), &mut head.extensions);
        let is_connect = head.method == Method::CONNECT;
        if is_connect || head.headers.contains_key(UPGRADE) {
            self.observers().upgrade = Some((rule.limiter.reporter.clone(), is_connect));
        }
    }

    pub(super) fn add_shed_permit(&mut self, permit: ShedPermit) {
        self.observers().shed_permit = Some(permit);
    }

    pub(super) fn add_attempt(&mut self, rule: &Arc<BreakerRule>, attempt: Attempt, head: &Parts) {
        let copy_head = || rule.options.responder.needs_head(head).then(|| Box::new(head.clone()));
        let deadline = rule.breaker.timeout().map(|timeout| (timeout, copy_head()));
        self.observers().calls.push(BreakerCall { rule: rule.clone(), attempt, deadline });
    }

    /// Call it when the inner service is pending. It gives the response that replaces the
    /// service's, once a breaker's timeout has passed.
    pub(super) fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Response<Bytes>> {
        let Some(observers) = &mut self.guards.observers else { return Poll::Pending };
        if let Some(permit) = &mut observers.shed_permit {
            permit.has_yielded = true;
        }
        for call in &mut observers.calls {
            let expired = call.deadline.take_if(|(sleep, _)| sleep.as_mut().poll(cx).is_ready());
            let Some((_, request)) = expired else { continue };
            let rejection = call.attempt.time_out();
            if !call.rule.reporter().dry_run {
                let rejected = RejectedRequest::new(rejection, &call.rule.options);
                return Poll::Ready(rejected.render(request.as_deref()));
            }
        }
        Poll::Pending
    }

    /// Records the response, and adds the headers to it.
    #[inline(always)]
    pub(super) fn complete<B>(&mut self, mut response: Response<B>) -> Response<B> {
        if self.guards.observers.is_some() {
            let (head, body) = response.into_parts();
            self.record_response(&head);
            response = Response::from_parts(head, body);
        }
        // A rejection from an inner layer has the headers that explain it. A timeout and a
        // breaker's fallback are responses like any other.
        let status = response.status();
        let is_inner_rejection = match response.extensions().get::<Reason>() {
            None | Some(Reason::TimedOut) => false,
            Some(reason) => *reason != Reason::CircuitOpen || !status.is_success(),
        };
        if !is_inner_rejection {
            self.fields.write(status, response.headers_mut());
        }
        response
    }

    /// Releases the shedding permit, refunds the charges that this response does not count for,
    /// and tells the breakers.
    pub(crate) fn record_response(&mut self, head: &response::Parts) {
        let Some(observers) = &mut self.guards.observers else { return };
        if let Some(mut permit) = observers.shed_permit.take() {
            permit.outcome = classify_response(head);
        }
        if let Some((reporter, is_connect)) = observers.upgrade.take()
            && (head.status == StatusCode::SWITCHING_PROTOCOLS
                || is_connect && head.status.is_success())
            && self.guards.permit.as_ref().is_some_and(|permit| Arc::strong_count(permit) == 1)
        {
            reporter.warn_of_released_upgrade_permit();
        }
        for charge in observers.charges.drain(..) {
            let is_counted = charge.rule.count_if.as_ref().is_none_or(|count_if| count_if(head));
            let decision = charge.record_response(is_counted);
            add_headers(&mut self.fields, &charge.rule, &charge.record, &decision);
        }
        observers.calls.retain_mut(|call| {
            call.deadline = None;
            call.attempt.answer(match head.extensions.get::<Reason>() {
                None => call.rule.classify(Observed::Response(head)),
                Some(Reason::TimedOut) => Outcome::Failure,
                // One of this crate's layers rejected it, so the service was never called.
                Some(_) => Outcome::Ignore,
            });
            !call.attempt.is_final()
        });
    }

    /// The inner service returned an error, or panicked.
    #[cold]
    pub(super) fn record_failure(&mut self) {
        for mut call in std::mem::take(&mut self.guards).into_calls() {
            call.attempt.answer(call.rule.classify(Observed::Error));
        }
    }
}

#[inline]
fn add_headers(fields: &mut Fields, rule: &RateRule, record: &ChargeRecord, decision: &Decision) {
    let (style, reporter) = (&rule.options.responder.style, rule.reporter());
    if !(style.rejections_only || reporter.dry_run) {
        fields.add(style, reporter.name, || rule.limiter.limits(record), decision, false);
    }
}

impl Guards {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.permit.is_none() && self.observers.is_none()
    }

    fn into_calls(self) -> impl Iterator<Item = BreakerCall> {
        self.observers.into_iter().flat_map(|observers| observers.calls)
    }

    /// The response's body ended with trailers, or with an error.
    pub(super) fn record_end(&mut self, observed: Observed<'_>) {
        for mut call in std::mem::take(self).into_calls() {
            call.attempt.revise(call.rule.classify(observed));
        }
    }
}
