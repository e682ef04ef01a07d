//! Charges that a handler or a response may still change.

mod increases;
mod names;
mod open;
mod state;
mod tracker;

use std::{fmt, sync::Arc};

pub(super) use names::register_estimate;
pub(crate) use open::OpenCharge;
pub(super) use tracker::ChargeTracker;

/// What a request was charged, for its handler to correct once it knows the real cost.
///
/// [`RateLimitLayer::estimate`](crate::RateLimitLayer::estimate) puts one in the request's
/// extensions. It can be moved into a streamed body or a task, and settled from there.
///
/// ```
/// use axum::Extension;
/// use tower_weir::Charge;
///
/// async fn complete(Extension(charge): Extension<Charge>) -> String {
///     let answer = String::from("forty-two");
///     charge.settle(answer.len() as u32);
///     answer
/// }
/// ```
#[derive(Clone, Default)]
pub struct Charge {
    /// One for each limit that charged an estimate.
    pub(crate) estimates: Vec<Arc<OpenCharge>>,
}

/// As an axum extractor it is empty, and so settles nothing, if no limit charged an estimate.
#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Charge {
    type Rejection = !;

    async fn from_request_parts(
        request: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(request.extensions.get().cloned().unwrap_or_default())
    }
}

impl Charge {
    /// Sets the request's real cost, without waiting for the store. What it adds counts from now,
    /// and what exceeds the limit is debt that later requests wait out. A second call corrects the
    /// first.
    pub fn settle(&self, actual: u32) {
        self.estimates.iter().for_each(|estimate| estimate.settle(actual));
    }

    /// Adds to the request's real cost, which starts from zero. Call it for each chunk of a stream.
    ///
    /// A cost above the estimate reaches the store within about a second. The charge is settled
    /// when the last clone is dropped, so a client that hangs up pays for what it got.
    pub fn add(&self, amount: u32) {
        self.estimates.iter().for_each(|estimate| estimate.add(amount));
    }

    /// Whether the request has used up its estimate, and the store has answered that its key has
    /// no quota left or is banned. It does not wait for the store, and is false in a dry run.
    ///
    /// ```
    /// use futures_util::{Stream, StreamExt, future::ready};
    /// use tower_weir::Charge;
    ///
    /// // Bills each token, and ends the stream once the quota is spent.
    /// fn meter(tokens: impl Stream<Item = String>, charge: Charge) -> impl Stream<Item = String> {
    ///     tokens.take_while(move |_| {
    ///         let has_quota = !charge.is_exhausted();
    ///         charge.add(has_quota.into());
    ///         ready(has_quota)
    ///     })
    /// }
    /// ```
    pub fn is_exhausted(&self) -> bool {
        self.estimates.iter().any(|estimate| estimate.is_exhausted())
    }

    /// The part of the charge that is under the limit with this name, for limits that count unlike
    /// things. It is empty if that limit did not count this request. If no limit of that name has
    /// an estimate, an error is logged once.
    ///
    /// ```
    /// # let charge = tower_weir::Charge::default();
    /// charge.of("tokens").settle(700);
    /// charge.of("cents").settle(3);
    /// ```
    #[must_use]
    pub fn of(&self, limit: &str) -> Self {
        let has_name = |estimate: &&Arc<OpenCharge>| estimate.rule.reporter().name == limit;
        let estimates = Vec::from_iter(self.estimates.iter().filter(has_name).cloned());
        if estimates.is_empty() && !self.estimates.is_empty() {
            names::log_if_unknown(limit);
        }
        Self { estimates }
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charge").finish_non_exhaustive()
    }
}
