//! The values that the other modules exchange: quotas, operations and decisions.

mod decision;
mod op;
mod quota;

pub(crate) use op::{BatchOp, MAX_BATCH_LIFETIME, MIN_BATCHES_PER_PERIOD};
#[cfg(feature = "redis")]
pub(crate) use quota::Window;
pub(crate) use quota::{MAX_CALENDAR_COUNT, MAX_LIMITS, split_calendars};
pub use {
    decision::{Allowance, Decision, Reason, Rejection},
    op::{Op, OpContext, Reservation},
    quota::{Calendar, Limit, Quota},
};
