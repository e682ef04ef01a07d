//! A rejected request, as data, and its response.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request::Parts};

use super::{
    options::Options,
    rate::{Claim, RateRule},
};
use crate::{
    model::{Reason, Rejection},
    response::{Fields, Responder, finish_generated},
    util::sync::BoxFuture,
};

/// Responds instead of a service whose circuit is open.
pub(crate) type Fallback = Arc<dyn Fn(Parts) -> BoxFuture<Response<Bytes>> + Send + Sync>;

pub(crate) struct RejectedRequest {
    rejection: Rejection,
    responder: Responder,
    fields: Fields,
    fallback: Option<Fallback>,
}

impl RejectedRequest {
    pub(super) fn new(rejection: Rejection, options: &Options) -> Self {
        let responder = options.responder.clone();
        Self { rejection, responder, fields: Fields::default(), fallback: None }
    }

    /// The rejection by `claims[rejecting_index]`, with the headers of all the claims.
    pub(super) fn by_claim(
        rules: &[Arc<RateRule>],
        claims: &[Claim],
        rejecting_index: usize,
    ) -> Self {
        let (claim, rule) = (&claims[rejecting_index], &rules[claims[rejecting_index].rule_index]);
        let rejection = claim.record.decision.rejection(rule.reporter().name);
        let mut this = Self::new(rejection.expect("this claim was refused"), &rule.options);
        for (index, claim) in claims.iter().enumerate() {
            let (rule, record) = (&rules[claim.rule_index], &claim.record);
            let (style, reporter) = (&rule.options.responder.style, rule.reporter());
            if !reporter.dry_run {
                let limits = || rule.limiter.limits(record);
                this.fields.add(
                    style,
                    reporter.name,
                    limits,
                    &record.decision,
                    index == rejecting_index,
                );
            }
        }
        this
    }

    pub(super) fn or_fallback(self, fallback: Option<&Fallback>) -> Self {
        let is_open = self.rejection.reason() == Reason::CircuitOpen;
        Self { fallback: fallback.filter(|_| is_open).cloned(), ..self }
    }

    pub(super) fn has_fallback(&self) -> bool {
        self.fallback.is_some()
    }

    /// The fallback's response if there is one, or else the rejection's own.
    pub(super) async fn respond(self, request: Parts) -> Response<Bytes> {
        let Some(fallback) = &self.fallback else { return self.render(Some(&request)) };
        let method = request.method.clone();
        finish_generated(fallback(request).await, Reason::CircuitOpen, Some(&method))
    }

    /// `request` may be `None` unless [`Responder::needs_head`] returned true.
    pub(super) fn render(&self, request: Option<&Parts>) -> Response<Bytes> {
        self.responder.render(&self.rejection, &self.fields, request)
    }
}
