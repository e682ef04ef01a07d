//! Load shedding's rule and layer.

mod layer;
mod rule;

pub use layer::{Shed, ShedLayer};
pub(crate) use rule::{ShedRule, classify_response};
