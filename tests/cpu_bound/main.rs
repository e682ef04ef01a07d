//! The tests that take minutes without optimization. `scripts/test` builds this binary optimized,
//! and plain `cargo test` leaves it out.
#![cfg(feature = "axum")]

mod memory;
mod shedding;

// The shedding simulator, which the benchmarks also use.
#[path = "../it/shedding/scenarios.rs"]
mod scenarios;
#[path = "../it/shedding/score.rs"]
mod score;
#[path = "../it/shedding/workers.rs"]
mod workers;
#[path = "../it/shedding/world.rs"]
mod world;
