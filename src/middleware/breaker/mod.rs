//! The circuit breaker's rule and layer.

mod client;
mod layer;
mod rule;

pub(crate) use rule::BreakerRule;
pub use {
    layer::{CircuitBreakerLayer, CircuitBreakerService},
    rule::Observed,
};
