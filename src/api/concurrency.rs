//! A cap on requests in flight: [`InFlightLimitLayer`] for HTTP, and [`InFlightLimiter`] for
//! everything else.
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::get};
//! use tower::ServiceExt;
//! use tower_weir::InFlightLimitLayer;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let app = Router::new().route("/", get(|| async { "rows" })).layer(InFlightLimitLayer::new(1));
//! let send = || app.clone().oneshot(Request::new(Body::empty()));
//!
//! // A request is in flight until its response body ends or is dropped.
//! let unread = send().await?;
//! assert_eq!(send().await?.status(), 503);
//! drop(unread);
//! assert_eq!(send().await?.status(), 200);
//! # Ok(()) }
//! ```
//!
//! To have the cap found for you, use [`shed`](crate::shed).

pub use crate::{
    limiter::concurrency::{InFlightLimiter, Permit},
    middleware::concurrency::{InFlightLimit, InFlightLimitLayer, KeptPermit},
};
