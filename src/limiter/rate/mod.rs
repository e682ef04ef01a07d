//! The rate limiter: a backend, its quota, and the operations on one key.

mod call;
mod direct;
mod pool;
mod record;
mod steps;
mod usage;
mod waiting;

pub use {call::Call, direct::Limiter, record::Receipt, usage::Usage};
pub(crate) use {pool::Pool, record::ChargeRecord};
