use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock, Weak},
};

use super::{
    late_charges::LateCharges,
    name::{Digest, Names},
    transport::{
        Discovery, Driver, Exchange, FLUSH_TIME, Health, Job, Reply, Ticket, Transport, Work,
    },
};
use crate::{backend::failure::OnFailure, util::sync::lock};

/// A connection to Redis or Valkey, for any number of limiters. Clones share it. Needs feature
/// `redis`.
///
/// Making one needs neither a runtime nor a running server. At its first use it starts a thread of
/// its own, which connects and reconnects by itself.
///
/// ```
/// use tower_weir::{RedisStore, backend::redis::OnFailure};
///
/// let store = RedisStore::builder("redis://127.0.0.1:6379")
///     .prefix("shop")
///     .on_failure(OnFailure::Local)
///     .instances(5)
///     .build()?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisStore(pub(super) Arc<StoreState>);

pub(super) struct StoreState {
    pub(super) transport: Arc<Transport>,
    pub(super) names: Names,
    pub(super) on_failure: OnFailure,
    pub(super) instances: u32,
    pub(super) prefetches: bool,
    pub(super) late_charges: Mutex<LateCharges>,
    /// Where Redis is, until the thread takes it.
    pub(super) discovery: Mutex<Option<Discovery>>,
    pub(super) driver: OnceLock<Result<Driver, Unavailable>>,
}

/// Why Redis could not be used.
///
/// Needs feature `redis`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unavailable(String);

impl RedisStore {
    /// What the latest calls showed. Asking sends nothing.
    pub fn health(&self) -> Health {
        self.0.transport.health.get()
    }

    /// Makes a short-lived write on every primary, for a readiness check. It fails at once while a
    /// node is known to be down, and names what the server lacks if it cannot run the scripts.
    ///
    /// If the ACL allows `INFO`, it also reads each primary's eviction policy and count. Eviction
    /// does not make it fail, but is in the log and the metrics by the time it returns.
    pub async fn ping(&self) -> Result<(), Unavailable> {
        let transport = &self.0.transport;
        // Behind a proxy, the probe's key may belong to a shard that is up.
        if let Health::Degraded { cause } = self.health() {
            return Err(Unavailable(cause));
        }
        let probe = |digest| self.send_request(&transport.probe_stem, digest, Work::probe(None));
        // The first call finds the nodes.
        if lock(&transport.probe_keys).is_empty() {
            self.check_reply(probe(0)).await?;
        }
        let keys: Vec<_> = lock(&transport.probe_keys).values().copied().collect();
        for reply in Vec::from_iter(keys.into_iter().map(probe)) {
            self.check_reply(reply).await?;
        }
        Ok(())
    }

    async fn check_reply(&self, reply: Option<Reply>) -> Result<(), Unavailable> {
        self.driver()?;
        if let Some(reply) = reply
            && reply.await.is_some()
        {
            return Ok(());
        }
        Err(Unavailable(self.0.transport.health.latest_cause()))
    }

    /// Settles what running requests have reported to their [`Charge`](crate::Charge), commits
    /// prefetched batches, and waits until every settlement, refund and release made so far has
    /// reached Redis. Call it last in a graceful shutdown.
    ///
    /// It fails if Redis has not taken them within 10 s, or if any was [`lost`](Self::lost)
    /// meanwhile.
    ///
    /// ```no_run
    /// # async fn stop(server: impl Future<Output = ()>, store: tower_weir::RedisStore) {
    /// server.await; // Returns once the last request has been answered.
    /// if let Err(error) = store.flush().await {
    ///     eprintln!("some refunds may not have reached Redis: {error}");
    /// }
    /// # }
    /// ```
    pub async fn flush(&self) -> Result<(), Unavailable> {
        let Some(Ok(driver)) = self.0.driver.get() else { return Ok(()) };
        let (transport, lost) = (&self.0.transport, self.lost());
        let hooks = lock(&transport.flush_hooks).clone();
        hooks.iter().filter_map(Weak::upgrade).for_each(|hook| hook());
        let (delivered, shared) = (transport.backlog.end_epoch(), transport.clone());
        let all_delivered = async move {
            let _ = delivered.await;
            // A concurrent request may have committed a batch, under a ticket of the next epoch.
            shared.backlog.end_epoch().await
        };
        // On the store's own thread, so that the caller needs no timer.
        let wait =
            driver.runtime.spawn(async { tokio::time::timeout(FLUSH_TIME, all_delivered).await });
        let missing = match wait.await {
            Ok(Ok(_)) => self.lost() - lost,
            _ => transport.backlog.owed().max(1) as u64,
        };
        match missing {
            0 => Ok(()),
            _ => Err(Unavailable(format!(
                "{missing} settlements may not have arrived: {}",
                transport.health.latest_cause()
            ))),
        }
    }

    /// How many settlements, refunds and releases may never have reached Redis: they were in
    /// flight when a connection was cut, or over 65,536 were waiting.
    pub fn lost(&self) -> u64 {
        self.0.transport.backlog.lost()
    }

    pub(super) fn driver(&self) -> Result<&Driver, Unavailable> {
        let StoreState { transport, discovery, driver, .. } = &*self.0;
        let driver = driver.get_or_init(|| {
            let discovery = lock(discovery).take().expect("it is taken once");
            Driver::start(transport.clone(), discovery).map_err(|error| {
                let cause = format!("cannot start the store's thread: {error}");
                transport.health.set("thread", Some(Health::Down { cause: cause.clone() }));
                Unavailable(cause)
            })
        });
        driver.as_ref().map_err(Unavailable::clone)
    }

    /// Sends `work` at once. `None` if it cannot be sent, and the failure mode applies.
    pub(super) fn send_request(
        &self,
        stem: &Arc<str>,
        digest: Digest,
        work: Work,
    ) -> Option<Reply> {
        let (driver, mut job) = (self.driver().ok()?, self.0.transport.job(stem, digest, work)?);
        let exchange = job.exchange.insert(Arc::default()).clone();
        driver.send(job);
        Some(Reply(exchange))
    }

    /// Sends `work`, which is owed, with nobody waiting for it. If it `follows` a job whose answer
    /// has not been seen, it goes once that is known to have taken effect.
    pub(super) fn enqueue_settlement(
        &self,
        stem: &Arc<str>,
        digest: Digest,
        work: Work,
        follows: Option<Arc<Exchange>>,
    ) {
        if follows.as_ref().is_none_or(|earlier| earlier.may_charge())
            && let (Ok(driver), Some(mut job)) =
                (self.driver(), self.0.transport.job(stem, digest, work))
        {
            job.follows = follows;
            driver.send(job);
        }
    }

    /// Sends `work`, which has been owed under `ticket`.
    pub(super) fn send_with_ticket(
        &self,
        stem: &Arc<str>,
        digest: Digest,
        work: Work,
        ticket: Ticket,
    ) {
        if let Ok(driver) = self.driver() {
            driver.send(Job::new(stem, digest, work, ticket));
        }
    }

    /// Counts a decision that is made without Redis.
    pub(super) fn count_fallback(&self) {
        self.0.transport.health.count("weir_redis_fallbacks_total", 1);
    }

    /// The failure mode that the limiter has `chosen`, or else the store's.
    pub(super) fn select_failure_mode(&self, chosen: Option<OnFailure>) -> OnFailure {
        match chosen.unwrap_or(self.0.on_failure) {
            // A long queue of our own is no outage, and must not hand out a second quota.
            OnFailure::Local
                if self.0.transport.backlog.is_crowded() && self.health() == Health::Up =>
            {
                OnFailure::Refuse
            }
            mode => mode,
        }
    }

    /// This instance's part of a fleet-wide amount.
    pub(super) fn share(&self, amount: u32) -> u32 {
        amount.div_ceil(self.0.instances)
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("health", &self.health()).finish_non_exhaustive()
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis is unavailable: {}", self.0)
    }
}

impl std::error::Error for Unavailable {}
