use std::{fmt, sync::Arc};
use tower_layer::Layer;

use super::{layer::RateLimitLayer, rule::RateRule};
use crate::{
    middleware::{LimitService, rules::Rules},
    response::UniqueNames,
};

/// Several rate limits as one decision: a request is charged to all of them, or to none.
///
/// Each keeps its own key, cost, algorithm, backend and headers. Those on Redis are asked in one
/// round trip, and one with a ban or a leaky bucket in another. A rejection names the limit with
/// the longest wait.
///
/// ```
/// use tower_weir::{Memory, Quota, RateLimitLayer, Responder, SlidingWindow, key};
///
/// let window = |count| Memory::new(SlidingWindow::default(), Quota::per_minute(count));
/// let requests = RateLimitLayer::new(key::header("x-api-key")?, window(60)).name("requests");
/// let tokens = RateLimitLayer::new(key::header("x-org")?, window(90_000))
///     .name("tokens")
///     .estimate(|_| 500)
///     .responder(Responder::new().header_suffix("tokens")?);
/// let app: axum::Router = axum::Router::new().layer(requests.and(tokens));
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct CombinedLimitLayer {
    rules: Arc<Rules>,
}

/// The service of a [`CombinedLimitLayer`].
pub type CombinedLimit<S> = LimitService<S, CombinedLimitLayer>;

impl<S> Layer<S> for CombinedLimitLayer {
    type Service = CombinedLimit<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.rules.clone())
    }
}

impl<K, A> RateLimitLayer<K, A> {
    /// Joins two limits into one all-or-nothing layer. Set each one's options first.
    ///
    /// See [`CombinedLimitLayer`] for an example.
    pub fn and<K2, A2>(self, other: RateLimitLayer<K2, A2>) -> CombinedLimitLayer {
        CombinedLimitLayer { rules: self.rules }.and(other)
    }
}

impl CombinedLimitLayer {
    /// Adds another limit. If its name is taken, it gets `-2` at the end, or the next free number.
    pub fn and<K, A>(self, other: RateLimitLayer<K, A>) -> Self {
        let mut rates = self.rules.rates.clone();
        let mut added = RateRule::clone(other.rule());
        let mut names = UniqueNames::from_iter(rates.iter().map(|rule| rule.reporter().name));
        added.rename(names.assign(added.reporter().name.into()));
        added.register_name();
        rates.push(Arc::new(added));
        Self { rules: Rules::new(rates, Vec::new(), Vec::new(), None) }
    }
}

impl fmt::Debug for CombinedLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.rules.rates.iter().map(|rule| rule.reporter().name).collect();
        f.debug_tuple("CombinedLimitLayer").field(&names).finish()
    }
}
