//! Reports decisions to the hook, the log and the metrics.

mod event;
#[cfg(feature = "metrics")]
pub(crate) mod meters;
mod reporter;
mod throttle;

pub use event::{Event, Settlement};
#[cfg(feature = "policy")]
pub(crate) use event::{Hook, SettlementHook};
pub(crate) use reporter::Reporter;
pub(crate) use throttle::Throttle;
