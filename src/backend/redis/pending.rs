//! Carries out the client's steps for one request, until it has a decision.

use std::{sync::Arc, time::Duration};

use smallvec::SmallVec;

use super::{
    client::{Command, NextStep, Request},
    late_charges::LateCharge,
    remote_limiter::RemoteLimiter,
    script::ServerReply,
    transport::{Exchange, JobOutcome, Reply},
};
use crate::{
    backend::{Answer, failure::OnFailure},
    model::{Decision, Limit, Op, Reservation},
    util::sync::lock,
};

/// How often a waiting request is sent again if no node reports its recovery, in microseconds.
const RETRY_INTERVAL: u64 = 250_000;

/// If it is dropped with a charge that no request uses, because the request was cancelled or the
/// fallback rejected it, that charge is refunded.
pub(super) struct PendingRequest {
    limiter: Arc<RemoteLimiter>,
    /// The limiter's own failure mode, if it overrides the store's.
    on_failure: Option<OnFailure>,
    key: SmallVec<u8, 48>,
    limits: SmallVec<Limit, 2>,
    request: Request,
    /// The call whose reply has not been used.
    unclaimed: Option<Arc<Exchange>>,
}

impl PendingRequest {
    /// Sends `request`, or follows the failure mode at once if it cannot be sent.
    pub(super) fn start(
        limiter: &Arc<RemoteLimiter>,
        on_failure: Option<OnFailure>,
        key: &[u8],
        limits: &[Limit],
        request: Request,
    ) -> Answer {
        let (limiter, key, limits) = (limiter.clone(), key.into(), limits.into());
        let mut this = Self { limiter, on_failure, key, limits, request, unclaimed: None };
        this.send();
        let first_step = match this.unclaimed {
            Some(_) => {
                this.limiter.count_decision(request.op, true);
                NextStep::Send
            }
            None => this.record_failure(),
        };
        match first_step {
            NextStep::Done(decision) => Answer::Now(decision),
            step => Answer::Later(Box::pin(this.finish(step))),
        }
    }

    fn to_command(&self) -> Command {
        Command::new(
            self.limiter.client.config,
            &self.limits,
            self.request.op,
            self.request.context,
        )
    }

    fn send(&mut self) {
        self.unclaimed = self.limiter.send(&self.key, self.to_command()).map(|reply| reply.0);
    }

    /// If `step` is `Send`, the request has been sent.
    async fn finish(mut self, mut step: NextStep) -> Decision {
        loop {
            let reply = match (step, self.unclaimed.clone()) {
                (NextStep::Done(decision), _) => return decision,
                (NextStep::Send, Some(exchange)) => Reply(exchange).await,
                (NextStep::Send, None) => None,
                (NextStep::WaitUntil(deadline), _) => self.wait_for_recovery(deadline).await,
            };
            step = match reply {
                Some(reply) => self.record_reply(&reply),
                None => self.record_failure(),
            };
        }
    }

    async fn wait_for_recovery(&mut self, deadline: u64) -> Option<ServerReply> {
        // The backlog bounds the number of waiting requests.
        let _ticket = self.limiter.store.0.transport.backlog.admit(false)?;
        loop {
            let outcome = self.unclaimed.as_ref().map(|exchange| exchange.outcome());
            let in_flight = match outcome {
                Some(Some(JobOutcome::Answered(reply))) => return Some(reply),
                // It may have been charged, so it must not be sent again.
                Some(Some(JobOutcome::Unknown)) => return None,
                _ if self.limiter.clock.now() >= deadline => return None,
                Some(None) => self.unclaimed.clone(),
                Some(Some(JobOutcome::NotRun)) | None => None,
            };
            let (limiter, is_unsent) = (self.limiter.clone(), in_flight.is_none());
            let wait = async move {
                let (clock, health) = (&limiter.clock, &limiter.store.0.transport.health);
                if let Some(exchange) = in_flight {
                    clock.timeout_at(deadline, exchange.wait_for_outcome()).await;
                } else {
                    let retry_at = deadline.min(clock.now() + RETRY_INTERVAL);
                    clock.timeout_at(retry_at, health.recoveries.notified()).await;
                }
            };
            // On the store's own thread, so that the caller needs no timer.
            self.limiter.store.driver().ok()?.runtime.spawn(wait).await.ok()?;
            if is_unsent && self.limiter.clock.now() < deadline {
                self.send();
            }
        }
    }

    fn record_reply(&mut self, reply: &ServerReply) -> NextStep {
        self.unclaimed = None;
        let Self { limiter, key, limits, request, .. } = self;
        let (digest, now) = (request.digest, limiter.clock.now());
        let send = &mut |call| limiter.send_batch_call(key, digest, call);
        let step = limiter.client.record_reply(limits, request, reply, now, send);
        if let NextStep::Send = step {
            self.send();
        }
        step
    }

    fn record_failure(&mut self) -> NextStep {
        let Self { limiter, key, limits, request, .. } = self;
        let (mode, now) = (limiter.store.select_failure_mode(self.on_failure), limiter.clock.now());
        let mut step = limiter.client.record_failure(key, limits, request, mode, now);
        let NextStep::Done(decision) = &mut step else { return step };
        limiter.store.count_fallback();
        // A request that is admitted uncounted is never settled, so its charge must not stay.
        if matches!(request.op, Op::Acquire { .. })
            && decision.is_admitted()
            && decision.allowance().is_some()
            && let Some(exchange) = self.unclaimed.take().filter(|exchange| exchange.may_charge())
        {
            let charge = LateCharge { exchange, local_stamp: decision.stamp, admitted_at: now };
            decision.stamp = lock(&limiter.store.0.late_charges).insert(charge);
        }
        step
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        let Request { op, context, .. } = &mut self.request;
        if let (Some(exchange), Op::Acquire { cost: charged, .. }) = (self.unclaimed.take(), *op)
            && (charged > 0 || context.reservation.is_some())
        {
            let close = |open: Reservation| Reservation::Close { id: open.id(), next_cost: 1 };
            context.reservation = context.reservation.map(close);
            *op = Op::Settle { stamp: 0, charged, actual: 0, ban: Duration::ZERO };
            self.limiter.enqueue(&self.key, self.to_command(), Some(exchange));
        }
    }
}
