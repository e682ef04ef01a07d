use std::{fmt, sync::Arc, time::Duration};

use http::request::Parts;
use tower_layer::Layer;

use super::rule::CapRule;
use crate::{
    key::KeyExtractor,
    limiter::{concurrency::InFlightLimiter, handles::Handles},
    middleware::{
        LimitService,
        options::{Options, common_options},
        rules::Rules,
    },
    util::clock::Clock,
};

/// Caps the requests in flight: for each key, for the whole layer, or both.
///
/// A request holds its permit until its response body ends. Over its own cap a client gets 429,
/// and over the shared cap 503. Clones of a layer share their counts.
///
/// ```
/// use std::time::Duration;
/// use tower_weir::{ClientIp, InFlightLimitLayer};
///
/// // Two exports for each client and six in all. Up to 16 more may wait for two seconds.
/// let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 2)
///     .total(6)
///     .queue(16, Duration::from_secs(2));
/// ```
#[derive(Clone)]
#[must_use]
pub struct InFlightLimitLayer {
    rules: Arc<Rules>,
    handles: Handles<InFlightLimiter>,
}

/// The service of an [`InFlightLimitLayer`].
pub type InFlightLimit<S> = LimitService<S, InFlightLimitLayer>;

impl<S> Layer<S> for InFlightLimitLayer {
    type Service = InFlightLimit<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.rules.clone())
    }
}

impl InFlightLimitLayer {
    /// At most `max` requests in flight, whoever sent them.
    pub fn new(max: u32) -> Self {
        Self::on(None, InFlightLimiter::new(max))
    }

    /// At most `max` requests in flight for each key.
    pub fn per_key(key: impl KeyExtractor, max: u32) -> Self {
        Self::on(Some(Arc::new(key)), InFlightLimiter::per_key(max))
    }

    fn on(key: Option<Arc<dyn KeyExtractor>>, mut limiter: InFlightLimiter) -> Self {
        limiter.key_shape = key.as_ref().map(|key| Arc::new(key.shape()));
        let rule = CapRule { limiter, options: Options::default(), key, planner: None };
        Self {
            rules: Rules::new(vec![], vec![Arc::new(rule)], vec![], None),
            handles: Handles::default(),
        }
    }

    /// Also at most `max` in all.
    pub fn total(self, max: u32) -> Self {
        self.with_limiter(|limiter| limiter.total(max))
    }

    /// Chooses the cap of each request's key, with `None` for the layer's own.
    ///
    /// ```
    /// # use tower_weir::{ClientIp, InFlightLimitLayer};
    /// #[derive(Clone)]
    /// struct Pro;
    ///
    /// let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 2)
    ///     .plan(|request| request.extensions.get::<Pro>().map(|_| 20));
    /// ```
    pub fn plan(self, plan: impl Fn(&Parts) -> Option<u32> + Send + Sync + 'static) -> Self {
        self.with(|rule| rule.planner = Some(Arc::new(plan)))
    }

    /// Lets up to `depth` requests wait at each full cap, first come first served, for up to
    /// `max_wait` in all. Without it they are rejected at once. On Redis each instance has its own
    /// queue.
    pub fn queue(self, depth: u32, max_wait: Duration) -> Self {
        self.with_limiter(|limiter| limiter.queue(depth, max_wait))
    }

    /// Times the queue by `clock`.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        self.with_limiter(|limiter| limiter.clock(clock))
    }

    /// Holds the caps across every instance that uses this store and name. Each permit is a
    /// lease that is renewed while its request runs. `name` is also the layer's
    /// [`name`](Self::name), unless that is set.
    ///
    /// Needs feature `redis`.
    ///
    /// ```
    /// # use tower_weir::{ClientIp, InFlightLimitLayer, RedisStore};
    /// let store = RedisStore::new("redis://127.0.0.1:6379")?;
    /// let layer = InFlightLimitLayer::per_key(ClientIp::peer(), 2).redis(&store, "exports")?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    #[cfg(feature = "redis")]
    pub fn redis(
        self,
        store: &crate::backend::redis::RedisStore,
        name: &str,
    ) -> Result<Self, crate::util::error::ConfigError> {
        let limiter = self.rule().limiter.clone().redis(store, name)?;
        Ok(self.with_limiter(|_| limiter))
    }

    /// What a cap on Redis does while Redis fails, in place of the store's setting.
    ///
    /// Needs feature `redis`.
    #[cfg(feature = "redis")]
    pub fn on_failure(self, on_failure: crate::backend::redis::OnFailure) -> Self {
        self.with_limiter(|limiter| limiter.on_failure(on_failure))
    }

    common_options!();

    /// A direct limiter on this layer's counts. It enforces even if the layer is a dry run.
    ///
    /// It names keys as [a rate limit's](crate::RateLimitLayer::limiter) does.
    /// Setters that are called on this layer afterwards apply to it too.
    pub fn limiter(&self) -> InFlightLimiter {
        let mut limiter = self.build_limiter();
        limiter.source = Some(self.handles.subscribe(|| limiter.clone()));
        limiter
    }

    fn build_limiter(&self) -> InFlightLimiter {
        let mut limiter = self.rule().limiter.clone();
        limiter.reporter = limiter.reporter.enforcing();
        limiter
    }

    pub(crate) fn rule(&self) -> &Arc<CapRule> {
        &self.rules.caps[0]
    }

    pub(crate) fn with_limiter(
        self,
        change: impl FnOnce(InFlightLimiter) -> InFlightLimiter,
    ) -> Self {
        self.with(|rule| rule.limiter = change(rule.limiter.clone()))
    }

    fn with(mut self, change: impl FnOnce(&mut CapRule)) -> Self {
        change(Arc::make_mut(&mut Arc::make_mut(&mut self.rules).caps[0]));
        self.handles.publish(|| self.build_limiter());
        self
    }
}

impl fmt::Debug for InFlightLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlightLimitLayer").field(&self.rule().limiter).finish()
    }
}
