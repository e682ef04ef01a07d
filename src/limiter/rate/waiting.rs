//! Waits for quota, in FIFO order.

use std::time::Duration;

use super::{
    direct::Limiter,
    pool::Pool,
    record::{ChargeRecord, Receipt},
};
use crate::{
    backend::Backend,
    key::KeyPart,
    model::{Decision, Op, Reason, Rejection},
    util::{
        clock::{Clock, FOREVER, SECOND, micros},
        semaphore::Arrival,
        sync::call_from_drop,
    },
};

impl<A: Backend> Limiter<A> {
    /// Waits until `cost` can pass, and charges it. Callers in this process that wait for one key
    /// go in the order they came, and ahead of other requests for the key.
    ///
    /// With a `timeout`, it fails as soon as it knows that the wait would be longer. It also
    /// fails if the cost can never fit, or if the store is down and set to reject.
    ///
    /// Dropping the future leaves the queue, and costs nothing unless a leaky bucket has scheduled
    /// others behind it.
    ///
    /// ```
    /// # use tower_weir::*;
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(1)));
    /// limiter.acquire("vendor", 1, None).await?;
    ///
    /// // The next turn is 60 s away, so this fails without waiting for its 5 s.
    /// assert!(limiter.acquire("vendor", 1, Some(Duration::from_secs(5))).await.is_err());
    /// # Ok(()) }
    /// ```
    pub async fn acquire(
        &self,
        key: impl KeyPart,
        cost: u32,
        timeout: Option<Duration>,
    ) -> Result<Receipt, Rejection> {
        let (mut record, clock) = (self.new_record(cost), self.pool.backend.clock());
        self.write_key(key, &mut record.key);
        let deadline = clock.now() + timeout.map_or(FOREVER, micros);
        loop {
            record.decision = self.wait_for_quota(&mut record, deadline, &clock).await;
            let decision = record.decision;
            if decision.delay().is_zero() || self.wait_for_slot(&record, &clock).await {
                return self.build_result(record, decision);
            }
        }
    }

    /// Sleeps for a leaky bucket's delay. Returns false if the key was blocked meanwhile.
    async fn wait_for_slot(&self, record: &ChargeRecord, clock: &Clock) -> bool {
        let mut refund = RefundOnDrop(self, Some(record));
        clock.sleep(record.decision.wait).await;
        let is_blocked = self.apply(record, Op::Peek).get().await.reason == Some(Reason::Banned);
        refund.1 = refund.1.filter(|_| is_blocked);
        !is_blocked
    }

    async fn wait_for_quota(
        &self,
        record: &mut ChargeRecord,
        deadline: u64,
        clock: &Clock,
    ) -> Decision {
        let time_left = || deadline.saturating_sub(clock.now());
        let should_retry = |decision: &Decision| {
            matches!(decision.reason, Some(Reason::RateLimited | Reason::Banned))
                && decision.wait <= time_left()
        };
        let (Pool { arrivals, waiters, .. }, cost) = (&*self.pool, record.cost);
        let build_op = || Op::Acquire {
            cost,
            max_delay: Duration::from_micros(time_left()),
            ban: Duration::ZERO,
        };
        let (mut decision, mut retry_delay) = (Decision::refuse(Reason::RateLimited), 0);
        decision.wait = SECOND;

        // While there are no waiters, callers charge in parallel, and take their decisions in
        // order.
        let arrival = arrivals.get(record.key.bytes()).enter(1, u32::MAX);
        let charges_eagerly = !waiters.is_in_use(record.key.bytes());
        if charges_eagerly {
            record.decision = self.apply(record, build_op()).get().await;
        }
        let mut refund = RefundOnDrop(
            self,
            (charges_eagerly && record.decision.is_admitted()).then_some(record),
        );
        let arrival = arrival.slot().await;
        if charges_eagerly && !record.decision.is_admitted() {
            (decision, retry_delay) = (record.decision, record.decision.wait);
            if !should_retry(&decision) {
                return decision;
            }
        } else if charges_eagerly && !waiters.is_in_use(record.key.bytes()) {
            refund.1 = None;
            return record.decision;
        }
        // Refunds a charge that overtook an earlier caller that is now waiting.
        drop(refund);

        let queue_entry = waiters.get(record.key.bytes()).enter(1, u32::MAX);
        drop(arrival);
        if !matches!(queue_entry, Arrival::Admitted(_)) {
            retry_delay = 0;
        }
        let Some(_front_slot) = clock.timeout_at(deadline, queue_entry.slot()).await else {
            return decision;
        };
        loop {
            if retry_delay > 0 {
                // A refund, a reset or a new quota may end the wait early.
                clock.sleep(retry_delay.min(SECOND)).await;
            }
            record.quota = self.quota();
            decision = self.apply(record, build_op()).get().await;
            if !should_retry(&decision) {
                return decision;
            }
            retry_delay = decision.wait.max(1);
        }
    }
}

struct RefundOnDrop<'a, A: Backend>(&'a Limiter<A>, Option<&'a ChargeRecord>);

impl<A: Backend> Drop for RefundOnDrop<'_, A> {
    fn drop(&mut self) {
        if let Some(record) = self.1 {
            call_from_drop(|| self.0.close_charge(record, 0));
        }
    }
}
