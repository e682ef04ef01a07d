//! The in-flight cap's rule and layer.

mod kept;
mod layer;
mod rule;

pub(crate) use rule::CapRule;
pub use {
    kept::KeptPermit,
    layer::{InFlightLimit, InFlightLimitLayer},
};
