//! A circuit breaker, which stops calling a service that is already failing.
//!
//! ```
//! use axum::{Router, body::Body, http::{Request, StatusCode}, routing::get};
//! use tower::ServiceExt;
//! use tower_weir::{CircuitBreaker, CircuitBreakerLayer};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let breaker = CircuitBreaker::builder().consecutive_failures(2).build()?;
//! let app = Router::new()
//!     .route("/", get(|| async { StatusCode::BAD_GATEWAY }))
//!     .layer(CircuitBreakerLayer::new(breaker));
//!
//! // After two failures the circuit is open, and the handler is not called.
//! for status in [502, 502, 503] {
//!     assert_eq!(app.clone().oneshot(Request::new(Body::empty())).await?.status(), status);
//! }
//! # Ok(()) }
//! ```
//!
//! A [`CircuitBreaker`] holds the state, and wraps any future. A [`CircuitBreakerLayer`] puts one
//! around a server's routes or an outbound client. By default it opens for 5 s when half of 20 or
//! more calls in 30 s have failed, and closes once 3 probes succeed: see [`Builder`].

pub use crate::{
    limiter::breaker::{Builder, CallError, Change, CircuitBreaker, Outcome, State},
    middleware::breaker::{CircuitBreakerLayer, CircuitBreakerService, Observed},
};
