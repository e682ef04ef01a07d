//! The tests that use the crate from outside, other than those in `tests/cpu_bound/`.
#![cfg(feature = "axum")]

mod admin;
mod backends;
mod breaker;
#[cfg(feature = "cli")]
mod cli;
mod combined;
mod concurrency;
mod examples;
mod forms;
mod handles;
mod in_flight;
mod kept_permits;
mod keys;
mod layout;
mod limiter;
mod links;
mod memory;
mod metering;
#[cfg(feature = "metrics")]
mod metrics;
mod missing_keys;
mod panics;
#[cfg(feature = "policy")]
mod policy;
mod readiness;
#[cfg(feature = "redis")]
mod redis;
mod refunds;
mod refusals;
mod reports;
mod responses;
mod shedding;
mod support;
#[cfg(feature = "tonic")]
mod tls;
mod wiring;
