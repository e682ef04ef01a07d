//! Where a job's answer is left. It outlives the request's wait, so that a charge which lands late
//! can still be found and changed.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use crate::{backend::redis::script::ServerReply, util::sync::lock};

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "nearly every job is answered")]
pub(crate) enum JobOutcome {
    Answered(ServerReply),
    NotRun,
    /// Its connection was cut before the reply.
    Unknown,
}

#[derive(Default)]
pub(crate) struct Exchange(Mutex<ExchangeState>);

#[derive(Default)]
struct ExchangeState {
    outcome: Option<JobOutcome>,
    /// Its node is down, so the request goes on without the answer, which may yet come.
    is_overdue: bool,
    waker: Option<Waker>,
}

impl Exchange {
    pub(crate) fn outcome(&self) -> Option<JobOutcome> {
        lock(&self.0).outcome
    }

    /// Whether it has charged anything, or still may.
    pub(crate) fn may_charge(&self) -> bool {
        match self.outcome() {
            Some(JobOutcome::Answered(reply)) => reply.decision.is_admitted(),
            Some(JobOutcome::NotRun) => false,
            Some(JobOutcome::Unknown) | None => true,
        }
    }

    /// Its outcome, however late that comes.
    pub(crate) async fn wait_for_outcome(&self) -> JobOutcome {
        poll_fn(|cx| {
            let mut state = lock(&self.0);
            state.waker = Some(cx.waker().clone());
            state.outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub(super) fn resolve(&self, outcome: JobOutcome) {
        self.update(|state| state.outcome = Some(outcome));
    }

    pub(super) fn stop_waiting(&self) {
        self.update(|state| state.is_overdue = true);
    }

    fn update(&self, change: impl FnOnce(&mut ExchangeState)) {
        let mut state = lock(&self.0);
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// Redis's reply, or `None` if the request must do without it.
pub(crate) struct Reply(pub(crate) Arc<Exchange>);

impl Future for Reply {
    type Output = Option<ServerReply>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = lock(&self.0.0);
        match state.outcome {
            Some(JobOutcome::Answered(reply)) => Poll::Ready(Some(reply)),
            None if !state.is_overdue => {
                state.waker = Some(cx.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(None),
        }
    }
}
