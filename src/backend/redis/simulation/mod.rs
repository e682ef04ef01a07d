//! A fleet of clients in one thread on a virtual clock, against a server made of the Rust
//! algorithms, which `script::tests` holds equal to the Lua.
//!
//! `WEIR_SEED` picks the first seed, and `WEIR_SIMULATED_HOURS` makes each of four seeds that long.

mod fleet;
mod generate;
mod network;
mod oracle;
mod outages;
mod prefetch;

use crate::util::clock::SECOND;

const MILLI: u64 = 1_000;
const MINUTE: u64 = 60 * SECOND;
const DAY: u64 = 86_400 * SECOND;
