//! The four limiters. Each decides by a key and returns data, and reads nothing from a request.

pub(crate) mod breaker;
pub(crate) mod concurrency;
pub(crate) mod handles;
pub(crate) mod load_shed;
pub(crate) mod rate;
