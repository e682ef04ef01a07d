//! Where usage is kept: [`Memory`], Redis (feature `redis`), or a [`Backend`] of your own.
//!
//! ```
//! use std::sync::Arc;
//! use tower_weir::{Backend, Limiter, Memory, Quota, SlidingWindow};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let memory = Memory::new(SlidingWindow::default(), Quota::per_minute(100));
//!
//! // As an `Arc<dyn Backend>`, it can be chosen at run time.
//! let backend: Arc<dyn Backend> = Arc::new(memory);
//! let limiter = Limiter::new(backend);
//! limiter.try_acquire("ann", 1).await?;
//! assert_eq!(limiter.backend().stats().keys, 1);
//! # Ok(()) }
//! ```

#[cfg(any(feature = "redis", feature = "policy"))]
pub(crate) mod failure;
mod interface;
mod memory;
#[cfg(feature = "redis")]
pub mod redis;

pub use crate::model::{Op, OpContext, Reservation};
pub use crate::util::key_table::Stats;
pub use interface::{Answer, Backend};
pub use memory::Memory;
