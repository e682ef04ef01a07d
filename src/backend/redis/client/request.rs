//! What the [`Client`](super::Client) is given, and what it asks its caller to do.

use crate::{
    algorithm::AlgorithmConfig,
    backend::redis::prefetch::BatchRequest,
    model::{Decision, Limit, Op, OpContext, Quota},
    util::hash::KeyDigest,
};

/// One operation of a limiter, apart from its key's bytes and its limits.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) digest: KeyDigest,
    pub(crate) op: Op,
    pub(crate) context: OpContext,
    /// A hash of its limits. Cached rejections and batches apply only under the same hash.
    pub(crate) quota_hash: u64,
    /// When it was last sent, in microseconds by this instance's clock.
    pub(crate) sent: u64,
    /// Whether it was sent again because this instance's own batches had filled its key.
    pub(crate) is_retry: bool,
    /// Whether it has already waited for a pause to end.
    pub(crate) has_waited: bool,
}

/// What to do with a request next.
pub(crate) enum NextStep {
    Done(Decision),
    /// Send it, and report the reply or the failure.
    Send,
    /// Until this time, wait for its reply, or send it as soon as possible if Redis has not run
    /// it. Then report the reply or the failure.
    WaitUntil(u64),
}

/// The arguments of one operation in Redis, apart from its key.
#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub(crate) config: AlgorithmConfig,
    pub(crate) quota: Quota,
    pub(crate) op: Op,
    pub(crate) context: OpContext,
}

impl Command {
    pub(crate) fn new(
        config: AlgorithmConfig,
        limits: &[Limit],
        op: Op,
        context: OpContext,
    ) -> Self {
        Self { config, quota: Quota::unlimited().with_all(limits), op, context }
    }
}

/// A call that the client initiates, for the key of the current operation.
pub(crate) enum BatchCall {
    /// Report its outcome to `record_grant`.
    Reserve(BatchRequest),
    /// It must reach Redis, but its reply is not needed.
    Commit(Command),
}

/// Sends a call. It runs under the key's lock, so that a key's calls keep their order, and must
/// not call back into the client.
pub(crate) type SendBatchCall<'a> = &'a mut dyn FnMut(BatchCall);
