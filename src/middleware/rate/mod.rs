//! The rate limit's rule and layers, with plans and the charges that a handler settles.

mod charge;
mod claim;
mod claims;
mod combined;
mod layer;
mod plan;
mod plan_cache;
mod recent_rejections;
mod rule;

pub use {
    charge::Charge,
    combined::{CombinedLimit, CombinedLimitLayer},
    layer::{RateLimit, RateLimitLayer},
    plan_cache::PlanCache,
};
pub(crate) use {charge::OpenCharge, claim::Claim, claims::Claims, rule::RateRule};
