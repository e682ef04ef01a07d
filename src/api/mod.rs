//! The public modules. Each gathers one limiter and its layer.

pub mod breaker;
pub mod concurrency;
pub mod rate_limit;
pub mod shed;
