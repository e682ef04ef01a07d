//! A semaphore whose size is an argument of each acquisition, with a bounded FIFO queue. It caps
//! requests in flight, and orders the direct limiter's waiters.

mod keyed;
mod queue;
#[cfg(test)]
mod tests;

pub(crate) use keyed::{Arrival, Semaphore, Semaphores, Slot, Waiter};
