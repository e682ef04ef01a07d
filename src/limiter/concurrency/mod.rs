//! The in-flight cap, in this process or across a fleet.

#[cfg(feature = "redis")]
mod fleet;
mod limiter;
mod local;
mod permit;

pub use {limiter::InFlightLimiter, permit::Permit};
pub(crate) use {
    local::PermitRequest,
    permit::{Acquiring, Granted},
};
