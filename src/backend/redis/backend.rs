//! The Redis backend: it gives each operation to the limiter's client, and sends those that the
//! client cannot answer.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use super::{
    client::{Client, Command, SharedState},
    late_charges::is_late_stamp,
    pending::PendingRequest,
    remote_limiter::RemoteLimiter,
    store::RedisStore,
};
use crate::{
    algorithm::{Algorithm, AlgorithmConfig, QuotaFor},
    backend::{Answer, Backend, failure::OnFailure, memory::Memory},
    model::{Decision, Limit, Op, OpContext},
    util::{error::ConfigError, key_table::Stats, sync::lock},
};

/// The seconds after which the reservations of an instance that has died count as abandoned.
pub(super) const RESERVATION_LIFETIME: u16 = 15;

/// Counts in Redis, so that every instance with the same store and name shares one limit. Needs
/// feature `redis`.
///
/// ```
/// use tower_weir::{ClientIp, Quota, RateLimitLayer, Redis, RedisStore, SlidingWindow};
///
/// let store = RedisStore::new("redis://127.0.0.1:6379")?;
/// let backend = Redis::new(&store, "api", SlidingWindow::default(), Quota::per_minute(100));
/// let layer = RateLimitLayer::new(ClientIp::peer(), backend);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
pub struct Redis {
    limiter: Arc<RemoteLimiter>,
    on_failure: Option<OnFailure>,
}

impl Redis {
    /// Runs `algorithm` under `quota`. Limiters with different names never share a count.
    pub fn new<A: Algorithm>(
        store: &RedisStore,
        name: &str,
        algorithm: A,
        quota: impl QuotaFor<A>,
    ) -> Self {
        let config = algorithm.into();
        let memory = Memory::with_config(config, quota.into().retag());
        Self::with_state(store, name, config, memory, Arc::default())
    }

    /// See [`Client::new`].
    pub(crate) fn with_state(
        store: &RedisStore,
        name: &str,
        config: AlgorithmConfig,
        memory: Memory,
        shared: Arc<SharedState>,
    ) -> Self {
        let config = AlgorithmConfig { reservation_lifetime: RESERVATION_LIFETIME, ..config };
        let client = Client::new(config, memory, store.0.instances, store.0.prefetches, shared);
        Self { limiter: RemoteLimiter::new(store, name, client), on_failure: None }
    }

    /// What this limiter does while Redis fails, in place of the store's setting.
    #[must_use]
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure: Some(on_failure), ..self }
    }

    fn memory(&self) -> &Memory {
        &self.limiter.client.fallback.memory
    }

    /// Sends Redis the settlement of a late charge. Returns the operation for the local count, or
    /// `None` if the charge has expired.
    #[cold]
    fn settle_late_charge(
        &self,
        key: &[u8],
        limits: &[Limit],
        op: Op,
        context: OpContext,
    ) -> Option<Op> {
        let Op::Settle { stamp, charged, actual, ban } = op else { return Some(op) };
        let charge = lock(&self.limiter.store.0.late_charges).get(stamp)?;
        let command = Command::new(self.limiter.client.config, limits, op, context);
        self.limiter.enqueue(key, command, Some(charge.exchange));
        Some(Op::Settle { stamp: charge.local_stamp, charged, actual, ban })
    }
}

impl Backend for Redis {
    fn limits(&self) -> &[Limit] {
        self.memory().limits()
    }

    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        self.apply_with(key, limits, op, OpContext::NONE)
    }

    fn apply_with(&self, key: &[u8], limits: &[Limit], mut op: Op, context: OpContext) -> Answer {
        let (limiter, client) = (&self.limiter, &self.limiter.client);
        if limits.is_empty() {
            return Answer::Now(Decision::admit());
        }
        if matches!(op, Op::Settle { stamp, .. } if is_late_stamp(stamp)) {
            let Some(local_op) = self.settle_late_charge(key, limits, op, context) else {
                let peek = client.fallback.apply(key, limits, Op::Peek, &context);
                return Answer::Now(peek.from_fallback());
            };
            op = local_op;
        }
        let request = client.new_request(key, limits, op, context, limiter.clock.now());
        let send = &mut |call| limiter.send_batch_call(key, request.digest, call);
        if let Some(decision) = client.start(key, limits, &request, send) {
            limiter.count_decision(op, false);
            return Answer::Now(decision);
        }
        PendingRequest::start(limiter, self.on_failure, key, limits, request)
    }

    fn check(&self, limits: &[Limit]) -> Result<(), ConfigError> {
        self.limiter.client.config.check(limits)
    }

    fn delays(&self) -> bool {
        self.memory().delays()
    }

    fn on_flush(&self, hook: Weak<dyn Fn() + Send + Sync>) {
        let mut hooks = lock(&self.limiter.store.0.transport.flush_hooks);
        hooks.retain(|hook| hook.strong_count() > 0);
        hooks.push(hook);
    }

    fn expect_bans(&self) {
        self.limiter.client.expect_bans();
    }

    fn name(&self) -> &str {
        &self.limiter.name
    }

    /// Of the fallback's table.
    fn stats(&self) -> Stats {
        self.memory().stats()
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis")
            .field("name", &self.limiter.name)
            .field("algorithm", &self.limiter.client.config.kind)
            .field("limits", &self.limits())
            .finish_non_exhaustive()
    }
}
