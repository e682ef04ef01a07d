use std::{fmt, hash::Hash, marker::PhantomData, sync::Arc, time::Duration};

use http::{request::Parts, response};
use tower_layer::Layer;

use super::{
    plan::{Plan, PlanLookup, PlanSource, PlanValidator},
    plan_cache::{CacheLookup, CachedPlan, PlanCache},
    rule::RateRule,
};
use crate::{
    algorithm::{QuotaFor, SlidingWindow},
    backend::{Backend, Memory},
    key::{ClientIp, Key, KeyExtractor},
    limiter::rate::{Limiter, Pool},
    middleware::{LimitService, options::common_options, rules::Rules},
    model::Quota,
    telemetry::Settlement,
    util::clock::Clock,
};

/// Limits how often each key may call a service.
///
/// Clones of a layer share their counts, which these docs call a *pool*. Separate layers in memory
/// do not. `K` is the [`KeyExtractor`], and `A` the [`Backend`].
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_weir::{Quota, RateLimitLayer};
///
/// let router: Router = Router::new().route("/", get(|| async { "hello" }));
/// let app = router.layer(RateLimitLayer::per_ip(Quota::per_minute(100)));
/// ```
#[must_use]
pub struct RateLimitLayer<K = ClientIp, A = Memory> {
    pub(super) rules: Arc<Rules>,
    /// The pool of the one rule in `rules`, with its backend's type.
    pool: Arc<Pool<A>>,
    key: PhantomData<fn() -> K>,
}

/// The service of a [`RateLimitLayer`].
pub type RateLimit<S, K, A> = LimitService<S, RateLimitLayer<K, A>>;

impl<S, K, A> Layer<S> for RateLimitLayer<K, A> {
    type Service = RateLimit<S, K, A>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.rules.clone())
    }
}

impl RateLimitLayer {
    /// A strict sliding window for each peer address, in memory.
    ///
    /// Behind a proxy every client has the proxy's address: use [`new`](Self::new) with
    /// [`ClientIp::behind`]. For a burst, use it with a [`TokenBucket`](crate::TokenBucket).
    pub fn per_ip(quota: impl QuotaFor<SlidingWindow>) -> Self {
        Self::new(ClientIp::peer(), Memory::new(SlidingWindow::default(), quota))
    }
}

impl<K: KeyExtractor> RateLimitLayer<K, Memory> {
    /// Takes the time from `clock`, as [`Memory::clock`] does, for the layer's whole pool.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        self.pool.backend.set_clock(clock.into());
        self
    }
}

impl<K: KeyExtractor, A: Backend> RateLimitLayer<K, A> {
    /// Counts requests by `key`, in `backend`.
    pub fn new(key: K, backend: A) -> Self {
        Self::on(Arc::new(key), Limiter::new(backend))
    }

    pub(crate) fn on(key: Arc<dyn KeyExtractor>, limiter: Limiter<A>) -> Self {
        let Limiter { pool, reporter, quota } = limiter;
        pool.key_shape.get_or_init(|| key.shape());
        let rule = RateRule::new(key, Limiter { pool: pool.clone(), reporter, quota });
        Self {
            rules: Rules::new(vec![Arc::new(rule)], vec![], vec![], None),
            pool,
            key: PhantomData,
        }
    }

    /// Chooses the quota for each request, with `None` for the layer's own. A change of plan
    /// applies at once, and keeps what was used of limits with the same period.
    ///
    /// ```
    /// # use tower_weir::{Quota, RateLimitLayer};
    /// #[derive(Clone)]
    /// struct Pro; // Authentication puts this in the request's extensions.
    ///
    /// let layer = RateLimitLayer::per_ip(Quota::per_minute(20))
    ///     .plan(|request| request.extensions.get::<Pro>().map(|_| Quota::per_minute(1_000)));
    /// ```
    pub fn plan<const BURST: bool>(
        self,
        plan: impl Fn(&Parts) -> Option<Quota<BURST>> + Send + Sync + 'static,
    ) -> Self {
        let validator = PlanValidator::new(self.limiter());
        self.with_planner(move |head| {
            PlanLookup::Ready(validator.validate(plan(head), PlanSource::Current))
        })
    }

    /// Like [`plan`](Self::plan), for plans that are looked up and cached. `quota_of` gives this
    /// limit's part of a plan. See [`PlanCache`] for an example.
    pub fn plan_from<I, P, const BURST: bool>(
        self,
        cache: &PlanCache<I, P>,
        quota_of: impl Fn(&P) -> Option<Quota<BURST>> + Send + Sync + 'static,
    ) -> Self
    where
        I: Hash + Send + 'static,
        P: Send + Sync + 'static,
    {
        let (cache, validator) = (cache.clone(), PlanValidator::new(self.limiter()));
        let to_plan = Arc::new(move |cached: CachedPlan<P>| match cached {
            Some((plan, source)) => validator.validate(quota_of(&plan), source),
            None => validator.guess("the plan lookup failed or timed out"),
        });
        self.with_planner(move |head| {
            match cache.identify(head).map(|identity| cache.look_up(identity)) {
                None => PlanLookup::Ready(Plan { quota: None, source: PlanSource::Current }),
                Some(CacheLookup::Ready(cached)) => PlanLookup::Ready(to_plan(cached)),
                Some(CacheLookup::Pending(cached)) => {
                    let to_plan = to_plan.clone();
                    PlanLookup::Pending(Box::pin(async move { to_plan(cached.await) }))
                }
            }
        })
    }

    /// Like [`plan`](Self::plan), for a quota that is looked up for every request. To cache it,
    /// use [`plan_from`](Self::plan_from).
    ///
    /// If the lookup fails or outlasts `timeout`, the layer's own quota applies as a guess: it
    /// starts no ban, and a rejected request is told to retry within a second.
    ///
    /// The future cannot borrow the request, so take what it needs first:
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_weir::{Quota, RateLimitLayer};
    /// # #[derive(Clone)] struct User;
    /// # async fn fetch_plan(_: Option<User>) -> std::io::Result<Option<Quota>> { Ok(None) }
    /// # let layer = RateLimitLayer::per_ip(Quota::per_minute(20));
    /// let layer = layer.plan_lookup(Duration::from_millis(100), |request| {
    ///     let user = request.extensions.get::<User>().cloned();
    ///     async move { fetch_plan(user).await }
    /// });
    /// ```
    pub fn plan_lookup<F, E, const BURST: bool>(
        self,
        timeout: Duration,
        lookup: impl Fn(&Parts) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Option<Quota<BURST>>, E>> + Send + 'static,
    {
        let validator = Arc::new(PlanValidator::new(self.limiter()));
        self.with_planner(move |head| {
            let (validator, lookup) = (validator.clone(), lookup(head));
            PlanLookup::Pending(Box::pin(async move {
                match tokio::time::timeout(timeout, lookup).await {
                    Ok(Ok(quota)) => validator.validate(quota, PlanSource::Current),
                    // The error is left out of the log, since it may name the key.
                    Ok(Err(_)) => validator.guess("the plan lookup failed"),
                    Err(_) => validator.guess("the plan lookup timed out"),
                }
            }))
        })
    }

    fn with_planner(self, planner: impl Fn(&Parts) -> PlanLookup + Send + Sync + 'static) -> Self {
        self.with(|rule| rule.planner = Some(Arc::new(planner)))
    }

    /// What each request costs, in place of 1.
    ///
    /// ```
    /// # use tower_weir::{Quota, RateLimitLayer};
    /// // 100 reads a minute, or 10 exports.
    /// let layer = RateLimitLayer::per_ip(Quota::per_minute(100))
    ///     .cost(|request| if tower_weir::full_path(request) == "/export" { 10 } else { 1 });
    /// ```
    pub fn cost(self, cost: impl Fn(&Parts) -> u32 + Send + Sync + 'static) -> Self {
        self.with(|rule| rule.cost = Some(Arc::new(cost)))
    }

    /// Like [`cost`](Self::cost), and gives the handler a [`Charge`](crate::Charge) to settle.
    /// An estimate above the limit reserves whatever remains.
    ///
    /// ```
    /// use axum::{Extension, Router, routing::post};
    /// use tower_weir::{Charge, Quota, RateLimitLayer};
    ///
    /// // 500 tokens are charged up front, and 380 of them come back.
    /// let complete = |Extension(charge): Extension<Charge>| async move { charge.settle(120) };
    /// let tokens = RateLimitLayer::per_ip(Quota::per_minute(90_000)).estimate(|_| 500);
    /// let app: Router = Router::new().route("/complete", post(complete)).layer(tokens);
    /// ```
    pub fn estimate(self, estimate: impl Fn(&Parts) -> u32 + Send + Sync + 'static) -> Self {
        self.cost(estimate).with(|rule| rule.is_estimate = true)
    }

    /// Counts only responses that pass `test`, such as failed logins.
    ///
    /// Every request is charged first, so that parallel ones cannot outrun the limit, and is
    /// refunded if its response fails the test. One that ends with no response is not refunded.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_weir::{Quota, RateLimitLayer};
    /// // Five wrong passwords in a minute lock an address out for 15 minutes.
    /// let layer = RateLimitLayer::per_ip(Quota::per_minute(5))
    ///     .count_if(|response| response.status == 401)
    ///     .ban(Duration::from_mins(15));
    /// ```
    pub fn count_if(self, test: impl Fn(&response::Parts) -> bool + Send + Sync + 'static) -> Self {
        self.with(|rule| rule.count_if = Some(Arc::new(test)))
    }

    /// Keeps rejecting a key for this long after it is first rejected. With
    /// [`count_if`](Self::count_if), the ban starts when a counted response leaves no allowance.
    pub fn ban(self, ban: Duration) -> Self {
        self.with(|rule| {
            rule.ban = ban;
            if !ban.is_zero() {
                rule.backend().expect_bans();
            }
        })
    }

    /// Puts the [`Decision`](crate::Decision) in the extensions of each request. One that is not
    /// counted gets an admission with no allowance.
    ///
    /// ```
    /// use axum::{Extension, Router, routing::get};
    /// use tower_weir::{Decision, Quota, RateLimitLayer};
    ///
    /// async fn left(Extension(decision): Extension<Decision>) -> String {
    ///     decision.allowance().map_or("unlimited".into(), |quota| quota.remaining().to_string())
    /// }
    ///
    /// let layer = RateLimitLayer::per_ip(Quota::per_minute(100)).expose_decision();
    /// let app: Router = Router::new().route("/left", get(left)).layer(layer);
    /// ```
    pub fn expose_decision(self) -> Self {
        self.with(|rule| rule.exposes_decision = true)
    }

    /// Calls `hook` with each change to the cost of an admitted request: a settlement or a refund.
    /// See [`Settlement`] for an example.
    pub fn on_settlement(self, hook: impl Fn(&Settlement<'_>) + Send + Sync + 'static) -> Self {
        self.with(|rule| rule.reporter_mut().settlement_hook = Some(Arc::new(hook)))
    }

    common_options!();

    /// A direct limiter on this layer's pool, to peek, reset or change the quota. It enforces
    /// even if the layer is a dry run.
    ///
    /// Where the layer counts by [`ClientIp`], it takes an address as text or as an `IpAddr`, and
    /// groups IPv6 by the layer's prefix.
    ///
    /// ```
    /// # use tower_weir::{Quota, RateLimitLayer};
    /// let layer = RateLimitLayer::per_ip(Quota::per_minute(1));
    /// let limiter = layer.limiter();
    /// assert!(limiter.try_acquire("2001:db8::1", 1).now().is_ok());
    /// assert!(!limiter.peek("2001:db8::2").now().is_admitted()); // The same /64.
    /// assert!(limiter.reset("2001:db8::2").now().is_admitted());
    /// ```
    pub fn limiter(&self) -> Limiter<A> {
        let reporter = self.rule().limiter.reporter.enforcing();
        Limiter { pool: self.pool.clone(), reporter, quota: None }
    }

    /// The key that this layer gives a request, to hand to its [`limiter`](Self::limiter). If the
    /// request lacks one, it is the key that [`on_missing_key`](Self::on_missing_key) counts it by.
    pub fn key(&self, head: &Parts) -> Key {
        self.rule().options.resolve_key(&*self.rule().key, head)
    }

    fn with(mut self, change: impl FnOnce(&mut RateRule)) -> Self {
        change(Arc::make_mut(&mut Arc::make_mut(&mut self.rules).rates[0]));
        self.rule().register_name();
        self
    }
}

impl<K, A> RateLimitLayer<K, A> {
    pub(crate) fn rule(&self) -> &Arc<RateRule> {
        &self.rules.rates[0]
    }
}

impl<K, A> Clone for RateLimitLayer<K, A> {
    fn clone(&self) -> Self {
        Self { rules: self.rules.clone(), pool: self.pool.clone(), key: PhantomData }
    }
}

impl<K, A> fmt::Debug for RateLimitLayer<K, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.rule().reporter().name;
        f.debug_struct("RateLimitLayer").field("name", &name).finish_non_exhaustive()
    }
}
