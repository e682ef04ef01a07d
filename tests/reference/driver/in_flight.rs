//! Admitted requests: their futures, their handlers, and the cap that they pass through.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    mem,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use tokio::sync::oneshot;

use super::{AccountId, Driver, admission::Claim, run_tasks};
use crate::{
    Charge,
    reference::model::{Account, BanTrigger, Checked, Query, Stage, ensure},
};

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

type Output = Result<http::Response<()>, Infallible>;

/// A response future that is polled only after a wake-up, so that a lost one is noticed.
pub(super) struct ResponseFuture {
    future: Option<Pin<Box<dyn Future<Output = Output>>>>,
    is_woken: Arc<WakeFlag>,
    pub(super) response: Option<http::Response<()>>,
}

impl ResponseFuture {
    pub(super) fn new(future: impl Future<Output = Output> + 'static) -> Self {
        let is_woken = Arc::new(WakeFlag(AtomicBool::new(true)));
        Self { future: Some(Box::pin(future)), is_woken, response: None }
    }

    /// Returns whether it had been woken.
    pub(super) async fn poll_until_idle(&mut self) -> bool {
        let mut was_polled = false;
        while let Some(future) = &mut self.future
            && self.is_woken.0.swap(false, SeqCst)
        {
            was_polled = true;
            let waker = Waker::from(self.is_woken.clone());
            if let Poll::Ready(Ok(response)) =
                future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                (self.future, self.response) = (None, Some(response));
            }
            run_tasks().await;
        }
        was_polled
    }
}

pub(super) struct InFlight {
    id: usize,
    future: ResponseFuture,
    /// The rules that charged it.
    claims: Vec<Claim>,
    stage: Stage,
    /// When its longest leaky bucket delay ends.
    release_time: u64,
    /// When it reached the cap. After a clock jump, that is later than `release_time`.
    queue_time: Option<u64>,
    charge: Option<Charge>,
    status: Option<oneshot::Sender<u16>>,
}

impl InFlight {
    pub(super) fn new(
        id: usize,
        future: ResponseFuture,
        claims: Vec<Claim>,
        release_time: u64,
    ) -> Self {
        Self {
            id,
            future,
            claims,
            stage: Stage::Delayed,
            release_time,
            queue_time: None,
            charge: None,
            status: None,
        }
    }

    pub(super) fn set_stage(&mut self, accounts: &mut BTreeMap<AccountId, Account>, stage: Stage) {
        self.stage = stage;
        for claim in &self.claims {
            accounts.get_mut(&claim.account).unwrap().set_stage(self.id, stage, &claim.limits);
        }
    }

    /// The claims under `count_if` whose response counted, and whose cost is still open.
    fn list_counted_estimates(&self) -> Vec<Claim> {
        let is_open = |claim: &&Claim| {
            self.stage == Stage::Streaming && claim.kind.has_count_if && claim.kind.is_estimate
        };
        self.claims.iter().filter(is_open).cloned().collect()
    }

    fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Delayed | Stage::Queued)
    }
}

impl Driver {
    fn select_request(
        &self,
        index: usize,
        is_eligible: impl Fn(&InFlight) -> bool,
    ) -> Option<usize> {
        let eligible =
            Vec::from_iter((0..self.requests.len()).filter(|&it| is_eligible(&self.requests[it])));
        Some(eligible[index.checked_rem(eligible.len())?])
    }

    /// Polls until nothing can progress, and records the requests that started or were rejected.
    pub(super) async fn run_until_idle(&mut self) -> Checked {
        let mut has_progressed = true;
        while mem::take(&mut has_progressed) {
            run_tasks().await;
            for request in &mut self.requests {
                has_progressed |= request.future.poll_until_idle().await;
            }
        }
        let now = self.read_clock();
        let calls = mem::take(&mut self.system.shared.lock().unwrap().handler_calls);
        for call in calls {
            let request = self.requests.iter_mut().find(|request| request.id == call.id);
            let request = request.filter(|request| request.release_time <= now);
            ensure!(
                request.is_some(),
                NeverOver,
                "a handler ran while rejected or delayed",
                "request {}",
                call.id
            );
            let request = request.unwrap();
            (request.charge, request.status) = (call.charge, Some(call.status));
            request.set_stage(&mut self.accounts, Stage::Running);
        }
        self.check_cap(now)
    }

    /// Checks that requests wait or are rejected only at a full cap, and refunds the rejected.
    fn check_cap(&mut self, now: u64) -> Checked {
        let is_rejected =
            |request: &InFlight| request.is_waiting() && request.future.response.is_some();
        let rejected = Vec::from_iter(self.requests.extract_if(.., |request| is_rejected(request)));
        let running = self.requests.iter().filter(|it| it.stage == Stage::Running).count();
        let queued =
            self.requests.iter().filter(|it| it.is_waiting() && it.release_time <= now).count();
        let max = self.config.cap.map_or(usize::MAX, |cap| cap.max);
        let counts = format_args!("{running} running and {queued} queued");
        ensure!(running <= max, NeverOver, "the cap was exceeded", "{counts}");
        ensure!(
            queued == 0 || running == max,
            NoLeaks,
            "a request waits for a free permit",
            "{counts}"
        );
        let has_timed_out = |request: &InFlight, max_wait| request.release_time + max_wait <= now;
        let is_overdue = |request: &InFlight| {
            request.is_waiting()
                && self.config.cap.is_some_and(|cap| {
                    request.queue_time.is_some_and(|time| time + cap.max_wait <= now)
                })
        };
        ensure!(
            !self.requests.iter().any(is_overdue),
            NoLeaks,
            "a request outlasted max_wait",
            "{counts}"
        );
        for request in self.requests.iter_mut().filter(|request| request.release_time <= now) {
            request.queue_time.get_or_insert(now);
        }
        // A request that timed out just now may still have filled the queue for another.
        let timeout_count = self
            .config
            .cap
            .map_or(0, |cap| rejected.iter().filter(|it| has_timed_out(it, cap.max_wait)).count());
        for mut request in rejected {
            let is_due = self.config.cap.is_some_and(|cap| {
                running == max
                    && (queued + timeout_count >= cap.queue
                        || has_timed_out(&request, cap.max_wait))
            });
            ensure!(is_due, NoFalseRejection, "rejected below the cap", "{counts}");
            request.set_stage(&mut self.accounts, Stage::Released);
        }
        Ok(())
    }

    pub(super) async fn respond(&mut self, index: usize, counts: bool, streams: bool) -> Checked {
        let Some(index) = self.select_request(index, |it| it.stage == Stage::Running) else {
            return Ok(());
        };
        let mut request = self.requests.remove(index);
        request.charge = request.charge.take().filter(|_| streams);
        let expected = if counts { 401 } else { 200 };
        request.status.take().unwrap().send(expected).unwrap();
        request.future.poll_until_idle().await;
        let status = request.future.response.take().map(|response| response.status().as_u16());
        ensure!(
            status == Some(expected),
            NoLeaks,
            "a response was held back",
            "status {status:?}, expected {expected}"
        );
        request.stage = Stage::Streaming;
        for claim in &request.claims {
            let is_refunded = claim.kind.has_count_if && !counts;
            let cost = if claim.kind.is_estimate { 1 } else { claim.cost.max(1) };
            let account = self.get_account(claim.account);
            let stage = if is_refunded { Stage::Released } else { Stage::Streaming };
            account.set_stage(request.id, stage, &claim.limits);
            // The ban may be decided before or after the `Charge` is dropped.
            let is_due = account.is_ban_due(&Query { cost, ..claim.to_query() });
            if request.charge.is_none() || !claim.kind.is_estimate {
                account.set_stage(request.id, Stage::Finished, &claim.limits);
            }
            let trigger = match (claim.kind.has_count_if && counts, is_due) {
                (false, _) => BanTrigger::Never,
                (true, false) => BanTrigger::Optional,
                (true, true) => BanTrigger::Required,
            };
            self.check_ban(claim, cost, trigger).await?;
        }
        if request.charge.is_some() {
            self.requests.insert(index, request);
        }
        Ok(())
    }

    pub(super) async fn end_stream(&mut self, index: usize) -> Checked {
        let Some(index) = self.select_request(index, |it| it.stage == Stage::Streaming) else {
            return Ok(());
        };
        let claims = self.requests[index].list_counted_estimates();
        self.requests.remove(index).set_stage(&mut self.accounts, Stage::Finished);
        self.check_commit_bans(claims).await
    }

    /// Checks the bans that a buffered `add` may have started on reaching the store.
    pub(super) async fn check_stream_bans(&mut self) -> Checked {
        let claims = self.requests.iter().flat_map(InFlight::list_counted_estimates).collect();
        self.check_commit_bans(claims).await
    }

    /// Each commit of a counted response's cost may start the ban.
    async fn check_commit_bans(&mut self, claims: Vec<Claim>) -> Checked {
        for claim in &claims {
            run_tasks().await;
            self.check_ban(claim, 1, BanTrigger::Optional).await?;
        }
        Ok(())
    }

    pub(super) fn hang_up(&mut self, index: usize) {
        if let Some(index) = self.select_request(index, |it| it.stage != Stage::Streaming) {
            let mut request = self.requests.remove(index);
            let stage = if request.is_waiting() { Stage::Released } else { Stage::Abandoned };
            request.set_stage(&mut self.accounts, stage);
        }
    }

    /// Calls `Charge::settle` if `is_final`, and otherwise `Charge::add`.
    pub(super) async fn report_cost(
        &mut self,
        index: usize,
        amount: u32,
        is_final: bool,
    ) -> Checked {
        let Some(index) = self.select_request(index, |it| it.charge.is_some()) else {
            return Ok(());
        };
        let request = &self.requests[index];
        let charge = request.charge.as_ref().unwrap();
        if is_final {
            charge.settle(amount)
        } else {
            charge.add(amount)
        }
        for claim in request.claims.iter().filter(|claim| claim.kind.is_estimate) {
            let account = self.accounts.get_mut(&claim.account).unwrap();
            if is_final {
                account.settle(request.id, amount.into(), &claim.limits);
            } else {
                account.add(request.id, amount.into(), &claim.limits);
            }
        }
        self.check_commit_bans(request.list_counted_estimates()).await
    }
}
