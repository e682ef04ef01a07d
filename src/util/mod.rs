//! Pieces that know nothing of limits: errors, time, hashing and synchronization.

pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod hash;
pub(crate) mod key_table;
pub(crate) mod semaphore;
pub(crate) mod sync;
