//! Turns decisions into HTTP and gRPC: rate-limit headers, and the response to a rejection.

pub(crate) mod grpc;
mod headers;
mod ietf;
mod names;
mod number;
mod problem;
mod responder;

pub(crate) use {headers::Fields, names::UniqueNames, responder::finish_generated};
pub use {headers::Headers, responder::Responder};
