use std::{fmt, ops::RangeInclusive, sync::Arc};

use http::request::Parts;
use tower_layer::Layer;

use super::rule::ShedRule;
use crate::{
    key::{ClientIp, KeyExtractor},
    limiter::{
        handles::Handles,
        load_shed::{Priority, Shedder},
    },
    middleware::{
        LimitService,
        options::{Options, common_options},
        rules::Rules,
    },
    util::{clock::Clock, error::ConfigError},
};

/// Keeps a service at its capacity, which it finds by itself, and answers the excess with 503 and
/// `Retry-After`.
///
/// Put one around the whole service. A request holds its permit until its response starts, so
/// streams and WebSockets hold none. Clones of a layer share one limit, until
/// [`initial`](Self::initial), [`bounds`](Self::bounds) or [`clock`](Self::clock) is called on one.
///
/// ```
/// use tower_weir::{ClientIp, Priority, ShedLayer, full_path};
///
/// let layer = ShedLayer::new()
///     .key(ClientIp::behind(["10.0.0.0/8"])?)
///     .exempt(|request| full_path(request) == "/healthz")
///     .priority(|request| match full_path(request) {
///         "/checkout" => Priority::High,
///         "/suggestions" => Priority::Low,
///         _ => Priority::Normal,
///     });
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct ShedLayer {
    rules: Arc<Rules>,
    handles: Handles<Shedder>,
}

/// The service of a [`ShedLayer`].
pub type Shed<S> = LimitService<S, ShedLayer>;

impl<S> Layer<S> for ShedLayer {
    type Service = Shed<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.rules.clone())
    }
}

impl Default for ShedLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl ShedLayer {
    /// Every request has the same priority, and a client is a peer address.
    pub fn new() -> Self {
        let (shedder, options) = (Shedder::new(), Options::default());
        let rule = ShedRule { shedder, options, key: Arc::new(ClientIp::peer()), ranking: None };
        Self {
            rules: Rules::new(vec![], vec![], vec![], Some(Arc::new(rule))),
            handles: Handles::default(),
        }
    }

    /// Says who the clients are, for fairness between them.
    pub fn key(self, key: impl KeyExtractor) -> Self {
        self.with(|rule| rule.key = Arc::new(key))
    }

    /// Chooses each request's priority.
    pub fn priority(self, rank: impl Fn(&Parts) -> Priority + Send + Sync + 'static) -> Self {
        self.with(|rule| rule.ranking = Some(Arc::new(rank)))
    }

    /// The limit to start from, in place of 20. See [`Shedder::initial`].
    pub fn initial(self, initial: u32) -> Self {
        self.with(|rule| rule.shedder = rule.shedder.clone().initial(initial))
    }

    /// Keeps the limit within a range. Fails as [`Shedder::bounds`] does.
    pub fn bounds(self, bounds: RangeInclusive<u32>) -> Result<Self, ConfigError> {
        let shedder = self.rule().shedder.clone().bounds(bounds)?;
        Ok(self.with(|rule| rule.shedder = shedder))
    }

    /// Takes the time from `clock`. See [`Shedder::clock`].
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        self.with(|rule| rule.shedder = rule.shedder.clone().clock(clock))
    }

    common_options!();

    /// A direct shedder on this layer's limit, to read it or to run jobs under it. It enforces even
    /// if the layer is a dry run.
    ///
    /// It names clients as [a rate limit's limiter](crate::RateLimitLayer::limiter) does.
    /// Setters that are called on this layer afterwards apply to it too.
    pub fn shedder(&self) -> Shedder {
        let mut shedder = self.build_shedder();
        shedder.source = Some(self.handles.subscribe(|| shedder.clone()));
        shedder
    }

    fn build_shedder(&self) -> Shedder {
        let mut shedder = self.rule().shedder.clone();
        shedder.reporter = shedder.reporter.enforcing();
        shedder.key_shape = Some(Arc::new(self.rule().key.shape()));
        shedder
    }

    pub(crate) fn rule(&self) -> &Arc<ShedRule> {
        self.rules.shed_rule()
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut ShedRule)) -> Self {
        if let Some(rule) = &mut Arc::make_mut(&mut self.rules).shed {
            change(Arc::make_mut(rule));
        }
        self.handles.publish(|| self.build_shedder());
        self
    }
}

impl fmt::Debug for ShedLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ShedLayer").field(&self.rule().shedder).finish()
    }
}
