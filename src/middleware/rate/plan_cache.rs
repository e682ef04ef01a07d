//! Caches the plans that an application looks up.

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::request::Parts;
use tokio::sync::watch;

use super::plan::PlanSource;
use crate::util::{
    clock::{Clock, SECOND, micros},
    error::{ConfigError, require},
    key_table::{Evictable, KeyTable},
    sync::BoxFuture,
};

/// After a failed query, the same identity is not queried again for this long.
const RETRY_DELAY: u64 = SECOND;
/// A query outlives the requests that wait for it, so that a slow one still fills the cache. It is
/// cancelled after this long, or after the cache's timeout if that is longer.
const MAX_QUERY_TIME: u64 = 10 * SECOND;

/// Looks up each client's plan, of any type `P`, by an identity `I`, and caches it.
///
/// Concurrent requests and joined limits share one query. If a query fails or outlasts the
/// [`timeout`](Self::timeout), the last known plan applies. Clones share their entries.
///
/// ```
/// use tower_weir::{PlanCache, Quota, RateLimitLayer};
///
/// #[derive(Clone)]
/// struct User { id: u64 }
///
/// async fn fetch_quota(user_id: u64) -> std::io::Result<Quota> {
///     Ok(Quota::per_minute(600))
/// }
///
/// // The limit counts by address, and the plan is looked up by user.
/// let plans = PlanCache::new(|request| Some(request.extensions.get::<User>()?.id), fetch_quota);
/// let layer = RateLimitLayer::per_ip(Quota::per_minute(20)).plan_from(&plans, |quota| Some(*quota));
/// ```
#[must_use]
pub struct PlanCache<I, P>(Arc<Shared<I, P>>);

type Identify<I> = dyn Fn(&Parts) -> Option<I> + Send + Sync;

struct Shared<I, P> {
    identify: Box<Identify<I>>,
    query: Box<dyn Fn(I) -> BoxFuture<Option<P>> + Send + Sync>,
    settings: ArcSwap<CacheSettings>,
    entries: KeyTable<CacheEntry<P>>,
}

#[derive(Clone)]
struct CacheSettings {
    lifetime: u64,
    timeout: u64,
    clock: Clock,
}

struct CacheEntry<P> {
    plan: Option<Arc<P>>,
    /// When the next query may start.
    expires: u64,
    last_read: u64,
    has_failed: bool,
    query: Option<Query<P>>,
}

impl<P> Evictable for CacheEntry<P> {
    /// The time.
    type Context = u64;

    /// An expired plan is still the last known one.
    fn is_expired(&self, _: u64) -> bool {
        false
    }

    /// The least recently read goes first.
    fn eviction_priority(&self, now: u64) -> u64 {
        u64::from(u32::MAX).saturating_sub(now.saturating_sub(self.last_read) / 1_000)
    }
}

/// A query under way. Its sender is dropped with no plan if it fails.
struct Query<P> {
    result: watch::Receiver<Option<Arc<P>>>,
    /// When requests stop waiting for it.
    deadline: u64,
}

/// A plan and where it came from, or `None` if none is known.
pub(super) type CachedPlan<P> = Option<(Arc<P>, PlanSource)>;

pub(super) enum CacheLookup<P> {
    Ready(CachedPlan<P>),
    Pending(BoxFuture<CachedPlan<P>>),
}

impl<I: Hash + Send + 'static, P: Send + Sync + 'static> PlanCache<I, P> {
    /// `identify` names the request's client, with `None` for one that has the layer's own quota.
    /// `query` fetches a client's plan, in a task of its own.
    pub fn new<F, E>(
        identify: impl Fn(&Parts) -> Option<I> + Send + Sync + 'static,
        query: impl Fn(I) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<P, E>> + Send + 'static,
    {
        let settings =
            CacheSettings { lifetime: 60 * SECOND, timeout: SECOND / 10, clock: Clock::default() };
        let query = move |identity| -> BoxFuture<Option<P>> {
            let plan = query(identity);
            Box::pin(async { plan.await.ok() })
        };
        Self(Arc::new(Shared {
            identify: Box::new(identify),
            query: Box::new(query),
            settings: ArcSwap::from_pointee(settings),
            entries: KeyTable::new(100_000),
        }))
    }

    /// How long a plan is used before it is queried again. Default 1 minute. Fails if it is zero.
    pub fn lifetime(self, lifetime: Duration) -> Result<Self, ConfigError> {
        require!(
            !lifetime.is_zero(),
            "a plan cache lifetime of {lifetime:?} caches nothing: use a longer one, or `plan_lookup`"
        );
        Ok(self.configure(|settings| settings.lifetime = micros(lifetime)))
    }

    /// How long requests wait for a query. Default 100 ms. Fails if it is zero.
    pub fn timeout(self, timeout: Duration) -> Result<Self, ConfigError> {
        require!(
            !timeout.is_zero(),
            "a plan cache timeout of {timeout:?} fails every query: use one such as 100 ms"
        );
        Ok(self.configure(|settings| settings.timeout = micros(timeout)))
    }

    /// How many identities it holds. Those not in use are evicted first. Default 100,000. Fails if
    /// it is 0.
    pub fn max_entries(self, max_entries: usize) -> Result<Self, ConfigError> {
        require!(max_entries > 0, "a plan cache's max_entries is 0: use 1 or more");
        self.0.entries.set_max_len(max_entries, self.0.settings.load().clock.now());
        Ok(self)
    }

    /// Measures the lifetime and the timeout by `clock`.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        self.configure(|settings| settings.clock = clock.into())
    }

    fn configure(self, change: impl FnOnce(&mut CacheSettings)) -> Self {
        let mut settings = CacheSettings::clone(&self.0.settings.load());
        change(&mut settings);
        self.0.settings.store(settings.into());
        self
    }

    /// The plan that a request by `identity` would get. `None` if the query fails and no earlier
    /// plan is known.
    pub async fn get(&self, identity: I) -> Option<Arc<P>> {
        let cached = match self.look_up(identity) {
            CacheLookup::Ready(cached) => cached,
            CacheLookup::Pending(cached) => cached.await,
        };
        cached.map(|(plan, _)| plan)
    }

    /// Makes the next request by `identity` query again, as after an upgrade. The old plan is kept
    /// in case that query fails.
    pub fn invalidate(&self, identity: &I) {
        if let Some(entry) =
            self.0.entries.lock_entry(self.0.entries.hasher.digest_value(identity)).get_mut()
        {
            (entry.expires, entry.query) = (0, None);
        }
    }

    pub(super) fn identify(&self, request: &Parts) -> Option<I> {
        (self.0.identify)(request)
    }

    pub(super) fn look_up(&self, identity: I) -> CacheLookup<P> {
        let (entries, settings) = (&self.0.entries, self.0.settings.load());
        let (now, mut sender) = (settings.clock.now(), None);
        let create =
            || CacheEntry { plan: None, expires: 0, last_read: 0, has_failed: false, query: None };
        let (cached, query) =
            entries.upsert(entries.hasher.digest_value(&identity), now, create, |entry| {
                entry.last_read = now;
                let is_current = now < entry.expires && !entry.has_failed;
                let source = if is_current { PlanSource::Current } else { PlanSource::LastKnown };
                // A query whose task panicked or whose runtime ended is replaced.
                entry.query.take_if(|query| query.result.has_changed().is_err());
                if now >= entry.expires && entry.query.is_none() {
                    let result = sender.insert(watch::Sender::new(None)).subscribe();
                    entry.query = Some(Query { result, deadline: now + settings.timeout });
                }
                let query = entry.query.as_ref().filter(|query| now < query.deadline);
                (
                    entry.plan.clone().map(|plan| (plan, source)),
                    query.map(|query| (query.result.clone(), query.deadline)),
                )
            });
        let Some((mut result, deadline)) = query else { return CacheLookup::Ready(cached) };
        let (clock, shared) = (settings.clock.clone(), self.0.clone());
        CacheLookup::Pending(Box::pin(async move {
            if let Some(sender) = sender {
                tokio::spawn(shared.run_query(identity, sender));
            }
            clock.timeout_at(deadline, result.changed()).await;
            let current = result.borrow().clone();
            current.map(|plan| (plan, PlanSource::Current)).or(cached)
        }))
    }
}

impl<I: Hash, P> Shared<I, P> {
    async fn run_query(self: Arc<Self>, identity: I, sender: watch::Sender<Option<Arc<P>>>) {
        let (digest, settings) =
            (self.entries.hasher.digest_value(&identity), self.settings.load_full());
        let CacheSettings { lifetime, timeout, clock } = &*settings;
        let deadline = clock.now() + MAX_QUERY_TIME.max(*timeout);
        let plan = clock.timeout_at(deadline, (self.query)(identity)).await.flatten().map(Arc::new);
        let expires = clock.now() + if plan.is_some() { *lifetime } else { RETRY_DELAY };
        // After `invalidate`, this result may be out of date.
        let is_own = |query: &mut Query<P>| query.result.same_channel(&sender.subscribe());
        if let Some(entry) = self.entries.lock_entry(digest).get_mut()
            && entry.query.take_if(is_own).is_some()
        {
            (entry.expires, entry.has_failed) = (expires, plan.is_none());
            entry.plan = plan.clone().or(entry.plan.take());
        }
        sender.send_replace(plan);
    }
}

impl<I, P> Clone for PlanCache<I, P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<I, P> fmt::Debug for PlanCache<I, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry_count = self.0.entries.stats().keys;
        f.debug_struct("PlanCache").field("entries", &entry_count).finish_non_exhaustive()
    }
}
