//! The policy file: its schema, validation and description.

mod check;
pub(super) mod cost;
mod describe;
pub(super) mod forward_auth;
pub(super) mod key_expr;
mod policy;
mod rate;
pub(super) mod schema;
pub(super) mod values;
mod yaml;

pub use policy::Policy;
pub(super) use policy::{in_file, read};
