//! The circuit breaker: its state machine, one circuit or one for each key, and its handle.

mod attempt;
mod builder;
mod circuit;
mod handle;
mod keyed;
mod machine;

pub(crate) use {attempt::Attempt, machine::ClientId};
pub use {
    builder::Builder,
    circuit::Change,
    handle::{CallError, CircuitBreaker},
    machine::{Outcome, State},
};
