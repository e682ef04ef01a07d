//! Overload protection with nothing to tune: [`ShedLayer`] for HTTP, and [`Shedder`] for
//! everything else.
//!
//! ```
//! use axum::{Router, routing::get};
//! use tower_weir::ShedLayer;
//!
//! let app: Router = Router::new().route("/", get(|| async { "Hello!" })).layer(ShedLayer::new());
//! ```
//!
//! It finds how many requests the service can run at once without queueing them inside, and lets
//! the rest wait briefly outside. A running request holds a permit. One that gets no permit in time
//! is rejected with 503: low priorities first, and then the clients that hold the most permits.
//! [The manual](crate::manual::overload) says how the limit is found.

pub use crate::{
    limiter::load_shed::{Priority, Shedder},
    middleware::load_shed::{Shed, ShedLayer},
};
