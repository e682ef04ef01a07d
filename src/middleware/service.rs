//! The service of every layer: it applies the layer's rules to a request's head, and acts on the
//! verdict.

use std::{
    fmt,
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_service::Service;

use super::{
    admission::Admission,
    body::ResponseBody,
    evaluation::{Evaluation, PendingEvaluation},
    future::ResponseFuture,
    rate::Claim,
    rejected::RejectedRequest,
    rules::{RuleSource, Rules, Selection},
};
use crate::limiter::concurrency::Acquiring;

/// The service that the layer `L` wraps around `S`.
///
/// `poll_ready` is always ready. The inner service's readiness is awaited once a request is
/// admitted, so one that waits or is rejected takes none of its capacity.
pub struct LimitService<S, L> {
    inner: S,
    rules: RuleSource,
    layer: PhantomData<fn() -> L>,
}

pub(crate) enum Verdict {
    Admitted(Admission),
    Rejected(Box<Response<Bytes>>),
    /// A breaker's fallback will answer.
    Fallback(Box<RejectedRequest>),
    /// It needs a plan, a remote store, a delay or a position in a queue.
    Pending(Box<PendingEvaluation>),
}

impl<S, L, In, Out> Service<Request<In>> for LimitService<S, L>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let verdict = match &self.rules {
            RuleSource::Fixed(rules) => rules.apply(&rules.all, &mut head),
            #[cfg(feature = "policy")]
            RuleSource::Selected(selector) => selector.select_and_apply(&mut head),
        };
        match verdict {
            Verdict::Admitted(admission) => {
                ResponseFuture::call(&mut self.inner, head, body, admission)
            }
            Verdict::Rejected(response) => ResponseFuture::answer(Ok(response)),
            Verdict::Fallback(rejected) => ResponseFuture::wait(
                self.inner.clone(),
                body,
                Box::pin(async { Err(rejected.respond(head).await) }),
            ),
            Verdict::Pending(pending) => {
                ResponseFuture::wait(self.inner.clone(), body, Box::pin(pending.finish(head)))
            }
        }
    }
}

impl Rules {
    /// Decides a request under the selected rules.
    #[inline]
    pub(crate) fn apply(self: &Arc<Self>, selection: &Selection, head: &mut Parts) -> Verdict {
        if let Some(index) = selection.sole_rate_limit() {
            self.apply_rate_limit(index, selection, head)
        } else if let Some(index) = selection.sole_cap() {
            self.apply_cap(index, selection, head)
        } else {
            Evaluation::start(self, selection, head)
        }
    }

    fn apply_rate_limit(
        self: &Arc<Self>,
        index: usize,
        selection: &Selection,
        head: &mut Parts,
    ) -> Verdict {
        let rule = &self.rates[index];
        let mut claim = Claim::new(index, rule);
        claim.read_request(rule, head);
        if claim.is_due() {
            claim.send(rule, true);
        }
        if !claim.is_charged() || claim.record.decision.wait > 0 {
            return Evaluation::resume_claim(claim, self, selection, head);
        }
        claim.report(rule, head);
        let mut admission = Admission::default();
        admission.add_claim(rule, &claim, head);
        Verdict::Admitted(admission)
    }

    fn apply_cap(
        self: &Arc<Self>,
        index: usize,
        selection: &Selection,
        head: &mut Parts,
    ) -> Verdict {
        let (rule, mut admission) = (&self.caps[index], Admission::default());
        match rule.acquire(head) {
            None => {}
            Some(Acquiring::Now(granted @ Ok(_))) => {
                if let Ok(permit) = rule.report_result(granted, head) {
                    admission.add_permit(rule, permit, head);
                }
            }
            Some(acquiring) => {
                return Evaluation::resume_cap(index, acquiring, self, selection, head);
            }
        }
        Verdict::Admitted(admission)
    }
}

impl<S, L> LimitService<S, L> {
    pub(crate) fn new(inner: S, rules: impl Into<RuleSource>) -> Self {
        Self { inner, rules: rules.into(), layer: PhantomData }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, without the layer.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S: Clone, L> Clone for LimitService<S, L> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.rules.clone())
    }
}

impl<S, L> fmt::Debug for LimitService<S, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitService").finish_non_exhaustive()
    }
}
