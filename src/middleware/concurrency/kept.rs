//! Lets a handler keep its request's permits for work that outlives the response.

use std::sync::{Arc, Weak};

use http::Extensions;
use smallvec::SmallVec;

use crate::limiter::concurrency::Permit;

/// A request's permits under the in-flight caps, which are held until this is dropped. Move it into
/// a WebSocket's task or into `spawn_blocking`, so that the cap covers that work too.
///
/// With feature `axum` it is an extractor. Elsewhere, use [`of`](Self::of). It holds nothing if no
/// cap counted the request.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_weir::{InFlightLimitLayer, KeptPermit};
///
/// async fn render(permit: KeptPermit) {
///     let work = tokio::task::spawn_blocking(move || {
///         let _permit = permit;
///         // The cap counts this even if the client hangs up.
///     });
///     work.await.unwrap();
/// }
///
/// let app: Router = Router::new().route("/render", post(render).layer(InFlightLimitLayer::new(2)));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "the places are freed with the response unless this is kept"]
pub struct KeptPermit {
    _permits: SmallVec<Arc<Permit>, 1>,
}

/// Weak, so that a copy of the request's extensions keeps nothing by accident.
#[derive(Clone, Default)]
struct WeakPermits(SmallVec<Weak<Permit>, 1>);

impl KeptPermit {
    /// Keeps the permits of the request with these extensions, on hyper or tonic.
    pub fn of(extensions: &Extensions) -> Self {
        let permits = extensions.get::<WeakPermits>().into_iter().flat_map(|permits| &permits.0);
        Self { _permits: permits.filter_map(Weak::upgrade).collect() }
    }

    pub(crate) fn offer(permit: &Arc<Permit>, extensions: &mut Extensions) {
        extensions.get_or_insert_default::<WeakPermits>().0.push(Arc::downgrade(permit));
    }
}

/// Needs feature `axum`.
#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for KeptPermit {
    type Rejection = !;

    async fn from_request_parts(
        request: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(Self::of(&request.extensions))
    }
}
