//! The rate limiter's public operations.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    call::Call,
    pool::Pool,
    record::{ChargeRecord, Receipt},
    usage::Usage,
};
use crate::{
    backend::{Answer, Backend, Memory},
    key::{Key, KeyPart},
    model::{Decision, Op, Quota, Reason, Rejection},
    telemetry::{Event, Reporter, Settlement},
    util::{clock::SECOND, error::ConfigError, hash::random},
};

/// A rate limit without HTTP: for jobs, WebSocket messages and handlers. Clones share one pool.
///
/// ```
/// use tower_weir::{Limiter, Memory, Quota, SlidingWindow};
///
/// # #[tokio::main] async fn main() -> Result<(), tower_weir::Rejection> {
/// let limiter = Limiter::new(Memory::new(SlidingWindow::default(), Quota::per_minute(100)));
/// let receipt = limiter.try_acquire("user:123", 1).await?;
/// limiter.refund(receipt).await;
///
/// // On memory there is no need for async.
/// assert_eq!(limiter.peek("user:123").now().allowance().unwrap().remaining(), 100);
/// # Ok(()) }
/// ```
pub struct Limiter<A: ?Sized = Memory> {
    pub(crate) pool: Arc<Pool<A>>,
    pub(crate) reporter: Arc<Reporter>,
    /// Set by `with_quota`.
    pub(crate) quota: Option<Arc<Quota>>,
}

impl<A: Backend> Limiter<A> {
    /// A limiter with a pool of its own. To share a layer's, use
    /// [`RateLimitLayer::limiter`](crate::RateLimitLayer::limiter).
    pub fn new(backend: A) -> Self {
        Self::on(random(), backend)
    }

    fn on(id: u64, backend: A) -> Self {
        let reporter = Arc::new(Reporter::new(backend.name(), Reason::RateLimited));
        Self { pool: Pool::new(id, backend), reporter, quota: None }
    }

    /// The name in logs, metrics and rejections.
    #[must_use]
    pub fn name(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.reporter).rename(name);
        self
    }

    /// Calls `hook` with each decision of `try_acquire` and `acquire`, outside any lock.
    #[must_use]
    pub fn on_decision(mut self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.reporter).hook = Some(Arc::new(hook));
        self
    }

    /// Calls `hook` with each change that `settle` or `refund` makes to a charge.
    #[must_use]
    pub fn on_settlement(mut self, hook: impl Fn(&Settlement<'_>) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.reporter).settlement_hook = Some(Arc::new(hook));
        self
    }

    /// Charges `cost` to `key` if it can pass at once, and otherwise charges nothing. Dropping the
    /// [`Receipt`] keeps the charge.
    ///
    /// ```
    /// # use tower_weir::*;
    /// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(10)));
    /// assert!(limiter.try_acquire("ann", 8).now().is_ok());
    ///
    /// let rejection = limiter.try_acquire("ann", 3).now().unwrap_err();
    /// assert_eq!(rejection.reason(), Reason::RateLimited);
    /// assert_eq!(rejection.allowance().unwrap().remaining(), 2);
    /// ```
    #[inline]
    pub fn try_acquire(&self, key: impl KeyPart, cost: u32) -> Call<Result<Receipt, Rejection>, A> {
        let mut record = self.new_record(cost);
        self.write_key(key, &mut record.key);
        let answer = self.charge(&record, Duration::ZERO, Duration::ZERO);
        let Answer::Now(decision @ Decision { reason: None, .. }) = answer else {
            return self.finish_acquire(record, answer);
        };
        record.decision = decision;
        self.report(&record.decision, None, &record);
        Call::ready(Ok(self.issue_receipt(record)))
    }

    /// The result of a charge that was rejected, or is still being decided.
    #[inline(never)]
    fn finish_acquire(
        &self,
        record: ChargeRecord,
        answer: Answer,
    ) -> Call<Result<Receipt, Rejection>, A> {
        match answer {
            Answer::Now(decision) => Call::ready(self.build_result(record, decision)),
            Answer::Later(decision) => {
                let this = self.clone();
                Call::pending(Box::pin(async move { this.build_result(record, decision.await) }))
            }
        }
    }

    /// Whether a cost of 1 would pass, and what is left. Charges nothing.
    pub fn peek(&self, key: impl KeyPart) -> Call<Decision, A> {
        Call::of(self.apply(&ChargeRecord { key: self.key(key), ..self.new_record(1) }, Op::Peek))
    }

    /// Gives a charge back, unless it has expired or its key has been reset since.
    pub fn refund(&self, receipt: Receipt) -> Call<Decision, A> {
        self.settle(receipt, 0)
    }

    /// Changes a charge to what it really cost. What it adds counts from now, and what exceeds the
    /// limit is debt that later requests wait out. Another limiter's receipt changes nothing.
    ///
    /// ```
    /// # use tower_weir::*;
    /// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(1_000)));
    /// let receipt = limiter.try_acquire("ann", 500).now()?;
    /// let after = limiter.settle(receipt, 120).now();
    /// assert_eq!(after.allowance().unwrap().remaining(), 880);
    /// # Ok::<(), Rejection>(())
    /// ```
    pub fn settle(&self, receipt: Receipt, actual: u32) -> Call<Decision, A> {
        let Receipt(record) = receipt;
        if record.pool != self.pool.id {
            return self.peek(record.key);
        }
        let answer = match record.decision.allowance() {
            Some(_) => self.send_settlement(&record, record.cost, actual, Duration::ZERO, None),
            // It was let through uncounted, so there is nothing to change.
            None => self.apply(&record, Op::Peek),
        };
        self.report_settlement(&record, record.cost, actual);
        Call::of(answer)
    }

    /// Forgets a key's usage and debt, and lifts its ban. [`Usage::previous`] stays.
    pub fn reset(&self, key: impl KeyPart) -> Call<Decision, A> {
        Call::of(self.apply(&ChargeRecord { key: self.key(key), ..self.new_record(1) }, Op::Reset))
    }

    /// Refuses a key for `duration`, unless it is already banned for longer. It is for an admin's
    /// ban, or a vendor's `Retry-After`: [`acquire`](Self::acquire) waits it out.
    ///
    /// The decision's reason is [`Banned`](Reason::Banned) if it took effect. A request under an
    /// unlimited quota is never looked up, so it cannot be blocked.
    ///
    /// ```
    /// # use tower_weir::*;
    /// # use std::time::Duration;
    /// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(100)));
    /// let blocked = limiter.block("ann", Duration::from_hours(1)).now();
    /// assert_eq!(blocked.reason(), Some(Reason::Banned));
    /// assert!(limiter.try_acquire("ann", 1).now().is_err());
    /// ```
    pub fn block(&self, key: impl KeyPart, duration: Duration) -> Call<Decision, A> {
        Call::of(self.apply(
            &ChargeRecord { key: self.key(key), ..self.new_record(1) },
            Op::Block { duration },
        ))
    }

    /// How a key stands under each limit of the quota. Charges nothing. Fails if the store is down.
    ///
    /// ```
    /// # use tower_weir::*;
    /// let quota = Quota::per_second(10).and(Quota::per_day(1_000));
    /// let limiter = Limiter::new(Memory::new(SlidingWindow::default(), quota));
    /// limiter.try_acquire("ann", 3).now()?;
    /// let today = limiter.usage("ann").now()?[1];
    /// assert_eq!((today.used, today.limit), (3, 1_000));
    /// # Ok::<(), Rejection>(())
    /// ```
    pub fn usage(&self, key: impl KeyPart) -> Call<Result<Vec<Usage>, Rejection>, A> {
        let (key, record) = (self.key(key), self.new_record(1));
        let peek = |&limit| (limit, self.pool.backend.apply(key.bytes(), &[limit], Op::Peek));
        let peeks = Vec::from_iter(self.limits(&record).iter().map(peek));
        let unavailable = Rejection::by(self.reporter.name, Reason::StoreUnavailable, SECOND);
        Call::started(async move {
            let mut all = Vec::new();
            for (limit, peek) in peeks {
                all.push(Usage::new(limit, peek.get().await).ok_or(unavailable)?);
            }
            Ok(all)
        })
    }

    /// Changes the default quota of the whole pool, at once. Usage carries over between limits of
    /// the same period. Fails if the algorithm is a window and the quota has a burst.
    ///
    /// ```
    /// # use tower_weir::*;
    /// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(10)));
    /// limiter.try_acquire("ann", 10).now()?;
    /// limiter.set_quota(Quota::per_minute(25))?;
    /// assert_eq!(limiter.peek("ann").now().allowance().unwrap().remaining(), 15);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_quota<const BURST: bool>(&self, quota: Quota<BURST>) -> Result<(), ConfigError> {
        self.accept(quota).map(|quota| self.pool.set_quota(quota))
    }

    /// A limiter on the same pool that applies this quota, such as one user's plan. Fails as
    /// [`set_quota`](Self::set_quota) does.
    ///
    /// ```
    /// # use tower_weir::*;
    /// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(10)));
    /// let pro = limiter.with_quota(Quota::per_minute(1_000))?;
    /// assert!(pro.try_acquire("ann", 50).now().is_ok());
    /// assert!(limiter.try_acquire("ann", 1).now().is_err()); // The 50 count here too.
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn with_quota<const BURST: bool>(&self, quota: Quota<BURST>) -> Result<Self, ConfigError> {
        Ok(Self { quota: Some(Arc::new(self.accept(quota)?)), ..self.clone() })
    }

    /// The backend, for its [`stats`](Backend::stats).
    pub fn backend(&self) -> &A {
        &self.pool.backend
    }

    /// The limiter of a policy's rule. It honours the receipts of `old`, whose usage it has taken
    /// over, and its own receipts keep their limits through a reload.
    #[cfg(feature = "policy")]
    pub(crate) fn succeeding(old: Option<&Self>, backend: A) -> Self {
        let this = Self::on(old.map_or_else(random, |old| old.pool.id), backend);
        this.pool
            .receipt_quota
            .get_or_init(|| Quota::unlimited().with_all(this.backend().limits()).into());
        this
    }

    /// Writes the key that a caller named, as the pool's layer would write it.
    #[inline]
    pub(super) fn write_key(&self, part: impl KeyPart, key: &mut Key) {
        match self.pool.key_shape.get() {
            Some(shape) => part.write_as(shape, key),
            None => key.push(part),
        }
    }

    fn key(&self, part: impl KeyPart) -> Key {
        let mut key = Key::new();
        self.write_key(part, &mut key);
        key
    }

    pub(super) fn build_result(
        &self,
        record: ChargeRecord,
        decision: Decision,
    ) -> Result<Receipt, Rejection> {
        self.report(&decision, None, &record);
        match decision.rejection(self.reporter.name) {
            None => Ok(self.issue_receipt(ChargeRecord { decision, ..record })),
            Some(rejection) => Err(rejection),
        }
    }

    #[inline(always)]
    fn issue_receipt(&self, mut record: ChargeRecord) -> Receipt {
        if let Some(quota) = self.pool.receipt_quota.get() {
            record.quota.get_or_insert_with(|| quota.clone());
        }
        Receipt(record)
    }
}

impl<A: ?Sized> Clone for Limiter<A> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), reporter: self.reporter.clone(), quota: self.quota.clone() }
    }
}

impl<A: ?Sized> fmt::Debug for Limiter<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("name", &self.reporter.name).finish_non_exhaustive()
    }
}
