//! The layers. A *rule* is a limiter and the closures that read a request for it. [`LimitService`]
//! applies a layer's rules to each request, and [`ResponseFuture`] completes its response.

mod admission;
mod body;
pub(crate) mod breaker;
pub(crate) mod concurrency;
pub(crate) mod evaluation;
mod future;
pub(crate) mod load_shed;
mod options;
pub(crate) mod rate;
mod rejected;
pub(crate) mod rules;
pub(crate) mod service;

pub use {body::ResponseBody, future::ResponseFuture, service::LimitService};
