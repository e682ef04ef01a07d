//! Load shedding: an adaptive concurrency limit, with a fair queue in front of it.

mod admission;
mod controller;
mod in_flight_counts;
mod lines;
mod permit;
mod shedder;
mod stall;
mod window;

pub(crate) use {
    admission::RequestOutcome,
    permit::{Entering, ShedPermit},
};
pub use {in_flight_counts::Priority, shedder::Shedder};
