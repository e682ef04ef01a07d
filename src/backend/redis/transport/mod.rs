//! Sends jobs to Redis and returns their results, on the store's own thread. So a caller's runtime
//! may stall, pause or shut down without causing a timeout.
//!
//! The router finds each job's node. A node's task pipelines all queued jobs at once on one
//! connection, so a key's jobs keep their order and none waits for another's round trip.

mod backlog;
mod call;
mod capabilities;
mod credentials;
mod dial;
mod discovery;
mod driver;
mod eviction;
mod exchange;
mod health;
mod job;
mod link;
mod node;
mod proxy;
mod renewal;
mod router;
mod shared;
#[cfg(feature = "redis-tls")]
mod tls;

#[cfg(feature = "redis-sentinel")]
pub(super) use discovery::sentinel::Sentinels;
pub use health::Health;
pub(super) use {
    backlog::Ticket,
    credentials::Credentials,
    dial::Endpoint,
    discovery::Discovery,
    driver::{Driver, FLUSH_TIME},
    exchange::{Exchange, JobOutcome, Reply},
    job::{Job, LeaseAction, LeaseOp, Work},
    shared::{MaintenanceTask, Transport},
};
