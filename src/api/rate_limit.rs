//! Limits how often each key may call: [`RateLimitLayer`] for HTTP, and [`Limiter`] for jobs,
//! messages and handlers.
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::get};
//! use tower::ServiceExt;
//! use tower_weir::{Memory, Quota, RateLimitLayer, SlidingWindow, key};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let backend = Memory::new(SlidingWindow::default(), Quota::per_minute(2));
//! let layer = RateLimitLayer::new(key::header("x-api-key")?, backend);
//! let app = Router::new().route("/", get(|| async { "Hello!" })).layer(layer);
//!
//! for (api_key, status) in [("ann", 200), ("ann", 200), ("ann", 429), ("bob", 200)] {
//!     let request = Request::get("/").header("x-api-key", api_key).body(Body::empty())?;
//!     assert_eq!(app.clone().oneshot(request).await?.status(), status);
//! }
//! # Ok(()) }
//! ```
//!
//! A limit is a [key](crate::key), which says who is counted, and a [backend](crate::backend),
//! which holds the algorithm, the [`Quota`](crate::Quota) and the counts. The manual covers
//! [plans and costs](crate::manual::plans_and_costs) and [metering](crate::manual::metering).

pub use crate::{
    limiter::rate::{Call, Limiter, Receipt, Usage},
    middleware::rate::{
        Charge, CombinedLimit, CombinedLimitLayer, PlanCache, RateLimit, RateLimitLayer,
    },
};
