// README.md, with its links rewritten for rustdoc by build.rs.
#![doc = include_str!(concat!(env!("OUT_DIR"), "/README.md"))]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]

mod algorithm;
mod api;
pub mod backend;
#[cfg(feature = "conformance")]
pub mod conformance;
pub mod key;
mod limiter;
#[cfg(any(doc, doctest))]
pub mod manual;
mod middleware;
mod model;
#[cfg(feature = "policy")]
pub mod policy;
#[cfg(test)]
#[path = "../tests/reference/mod.rs"]
mod reference;
mod response;
mod telemetry;
mod util;

#[cfg(feature = "redis")]
pub use backend::redis::{Redis, RedisStore};
#[cfg(feature = "policy")]
pub use policy::{Policy, PolicyLayer};
pub use {
    algorithm::{
        Algorithm, FixedWindow, LeakyBucket, QuotaFor, SlidingCounter, SlidingLog, SlidingWindow,
        TokenBucket,
    },
    api::{breaker, concurrency, rate_limit, shed},
    backend::{Backend, Memory},
    breaker::{CircuitBreaker, CircuitBreakerLayer},
    concurrency::{InFlightLimitLayer, InFlightLimiter, KeptPermit},
    key::{ClientIp, KeyExtractor, path::full_path},
    middleware::{LimitService, ResponseBody, ResponseFuture},
    model::{Allowance, Calendar, Decision, Limit, Quota, Reason, Rejection},
    rate_limit::{Charge, CombinedLimitLayer, Limiter, PlanCache, RateLimitLayer, Usage},
    response::{Headers, Responder},
    shed::{Priority, ShedLayer, Shedder},
    telemetry::{Event, Settlement},
    util::{
        clock::{Clock, ManualClock},
        error::ConfigError,
    },
};
