//! One limit for a whole fleet, counted in Redis or Valkey. Needs feature `redis`.
//!
//! ```
//! use tower_weir::{ClientIp, Quota, RateLimitLayer, Redis, RedisStore, SlidingWindow};
//!
//! // 100 a minute between five instances. While Redis is down, each allows 20.
//! let store = RedisStore::builder("redis://127.0.0.1:6379").instances(5).build()?;
//! let backend = Redis::new(&store, "api", SlidingWindow::default(), Quota::per_minute(100));
//! let layer = RateLimitLayer::new(ClientIp::peer(), backend);
//! # Ok::<(), tower_weir::ConfigError>(())
//! ```
//!
//! A [`RedisStore`] is the connection, which many limiters share. [`Redis`] is one limiter's
//! backend on it. [The manual](crate::manual::redis) says what each kind of failure does.

mod backend;
mod builder;
mod cache;
mod client;
mod fallback;
mod late_charges;
mod latest_allowance;
mod lease;
mod name;
mod pending;
mod prefetch;
mod remote_limiter;
mod script;
mod server;
#[cfg(all(test, feature = "policy"))]
mod simulation;
mod store;
mod transport;

pub use super::failure::OnFailure;
#[cfg(feature = "policy")]
pub(crate) use client::SharedState;
pub(crate) use lease::{Leased, Leases};
pub use {
    backend::Redis,
    builder::Builder,
    server::Server,
    store::{RedisStore, Unavailable},
    transport::Health,
};
