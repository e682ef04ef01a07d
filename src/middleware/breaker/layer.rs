use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{Response, request::Parts};
use tower_layer::Layer;

use super::rule::{BreakerRule, Observed};
use crate::{
    key::KeyExtractor,
    limiter::breaker::{CircuitBreaker, Outcome},
    middleware::{
        LimitService,
        options::{Options, common_options},
        rules::Rules,
    },
};

/// Puts a [`CircuitBreaker`] around a service. While it is open, requests get 503 with
/// `Retry-After`, or the [`fallback`](Self::fallback).
///
/// ```
/// use axum::{Router, http::Response, routing::get};
/// use tower_weir::{CircuitBreaker, CircuitBreakerLayer};
///
/// let breaker = CircuitBreaker::default();
/// let layer = CircuitBreakerLayer::new(breaker.clone())
///     .fallback(|_request| async { Response::new("[]") });
/// let app: Router = Router::new().route("/suggestions", get(|| async { "[1, 2]" })).layer(layer);
/// ```
#[derive(Clone)]
#[must_use]
pub struct CircuitBreakerLayer {
    rules: Arc<Rules>,
}

/// The service of a [`CircuitBreakerLayer`].
pub type CircuitBreakerService<S> = LimitService<S, CircuitBreakerLayer>;

impl<S> Layer<S> for CircuitBreakerLayer {
    type Service = CircuitBreakerService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, self.rules.clone())
    }
}

impl CircuitBreakerLayer {
    /// One circuit for everything that the layer wraps. Keep a clone of `breaker` to read or
    /// force it.
    pub fn new(breaker: CircuitBreaker) -> Self {
        let mut options = Options::default();
        // A circuit tracks a dependency, so requests that lack the key share one.
        options.client_ip = None;
        let rule = BreakerRule {
            breaker,
            options,
            key: None,
            clients: None,
            classifier: None,
            fallback: None,
        };
        Self { rules: Rules::new(vec![], vec![], vec![Arc::new(rule)], None) }
    }

    /// A circuit for each key, such as a host or a route. Requests that lack the key share one.
    pub fn per_key(self, key: impl KeyExtractor) -> Self {
        self.rule().breaker.set_key_shape(Some(key.shape()));
        self.with_extractor(Some(Arc::new(key)))
    }

    /// Sets the key without changing the breaker, which a running policy may share.
    pub(crate) fn with_extractor(self, key: Option<Arc<dyn KeyExtractor>>) -> Self {
        self.with(|rule| rule.key = key)
    }

    /// How to tell clients apart. By default it is by peer address, so set this behind a proxy.
    ///
    /// When one client's failures would open a circuit, it opens for that client alone. The others
    /// are still served, and their own outcomes decide whether it opens for all. Requests that
    /// lack the key count as one client, and `key::global()` makes all requests one.
    ///
    /// ```
    /// use tower_weir::{CircuitBreaker, CircuitBreakerLayer, ClientIp};
    ///
    /// let layer = CircuitBreakerLayer::new(CircuitBreaker::default())
    ///     .clients(ClientIp::behind(["10.0.0.0/8"])?);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn clients(self, key: impl KeyExtractor) -> Self {
        self.with(|rule| rule.clients = Some(Arc::new(key)))
    }

    /// Replaces [`Observed::outcome`]. Rejections from this crate's layers are never counted.
    ///
    /// ```
    /// use tower_weir::{CircuitBreaker, CircuitBreakerLayer, breaker::{Observed, Outcome}};
    ///
    /// // A vendor's 429 is a failure too.
    /// let layer = CircuitBreakerLayer::new(CircuitBreaker::default()).classify(|seen| match seen {
    ///     Observed::Response(head) if head.status == 429 => Outcome::Failure,
    ///     other => other.outcome(),
    /// });
    /// ```
    pub fn classify(
        self,
        classify: impl Fn(Observed<'_>) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        self.with(|rule| rule.classifier = Some(Arc::new(classify)))
    }

    /// Responds instead of the service while the circuit is open, for example from a cache.
    pub fn fallback<F, B>(self, fallback: impl Fn(Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Into<Bytes>,
    {
        self.with(|rule| {
            rule.fallback = Some(Arc::new(move |head| {
                let response = fallback(head);
                Box::pin(async move { response.await.map(B::into) })
            }));
        })
    }

    common_options!();

    pub(crate) fn rule(&self) -> &Arc<BreakerRule> {
        &self.rules.breakers[0]
    }

    fn with(mut self, change: impl FnOnce(&mut BreakerRule)) -> Self {
        change(Arc::make_mut(&mut Arc::make_mut(&mut self.rules).breakers[0]));
        self
    }
}

impl fmt::Debug for CircuitBreakerLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CircuitBreakerLayer").field(&self.rule().breaker).finish()
    }
}
