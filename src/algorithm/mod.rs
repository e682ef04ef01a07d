//! The algorithms: a key's state, a time, its limits and an operation go in, and a decision comes
//! out. Nothing here does I/O or reads a clock.

mod bucket;
mod calendar;
mod choice;
mod counter;
mod debt;
pub(crate) mod decide;
mod key_state;
mod limit_state;
mod reservations;
pub(crate) mod stamp;
#[cfg(test)]
pub(crate) mod tests;
mod window;

pub use choice::{
    Algorithm, FixedWindow, LeakyBucket, QuotaFor, SlidingCounter, SlidingLog, SlidingWindow,
    TokenBucket,
};
pub(crate) use {
    bucket::Bucket,
    choice::{AlgorithmConfig, Family, Kind},
    counter::Counter,
    key_state::KeyState,
    limit_state::LimitState,
    window::Log,
};
#[cfg(feature = "redis")]
pub(crate) use {
    bucket::BucketSnapshot,
    calendar::CalendarSnapshot,
    counter::CounterSnapshot,
    debt::Debt,
    limit_state::{Query, Snapshot},
    window::LogSnapshot,
};
