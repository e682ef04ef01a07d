//! The `Backend` trait and its result type.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Weak},
};

use crate::{
    model::{Decision, Limit, Op, OpContext},
    util::{clock::Clock, error::ConfigError, key_table::Stats},
};

/// Keeps each key's usage, and applies an algorithm to it atomically.
///
/// The layer, the direct limiter and the policy all come through [`apply`](Self::apply). To check
/// a backend of your own, run the suite that feature `conformance` provides. One that wraps another
/// backend should forward the provided methods too.
///
/// ```
/// use tower_weir::{Backend, Limit, Limiter, Memory, Quota, SlidingLog};
/// use tower_weir::backend::{Answer, Op};
///
/// /// Counts in memory, and logs each operation.
/// struct Logged(Memory);
///
/// impl Backend for Logged {
///     fn limits(&self) -> &[Limit] {
///         self.0.limits()
///     }
///
///     fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
///         println!("{op:?}");
///         self.0.apply(key, limits, op)
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::new(Logged(Memory::new(SlidingLog, Quota::per_minute(1))));
/// assert!(limiter.try_acquire("ann", 1).await.is_ok());
/// assert!(limiter.try_acquire("ann", 1).await.is_err());
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a rate-limit backend",
    note = "wrap the algorithm and quota in one: `Memory::new(SlidingWindow::default(), quota)`"
)]
pub trait Backend: Send + Sync + 'static {
    /// The limits that apply until a plan or a handle chooses others.
    fn limits(&self) -> &[Limit];

    /// Applies `op` to `key` under `limits`. No two have the same period, unless one is a calendar
    /// limit.
    ///
    /// A backend that ignores [`Limit::calendar`] counts such a limit over its usual period.
    /// Usage belongs to a key and a period, so it carries over when only a count changes. A store
    /// that fails answers too: with [`Decision::admit`], or by rejecting with
    /// [`StoreUnavailable`](crate::Reason::StoreUnavailable). Keys may be secrets.
    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer;

    /// Like [`apply`](Self::apply), for an operation that belongs to a
    /// [`Reservation`](crate::backend::Reservation) or runs under guessed limits.
    ///
    /// By default it ignores `context`. Charges in flight then count as committed, so they can
    /// cause a long wait or start a ban.
    fn apply_with(&self, key: &[u8], limits: &[Limit], op: Op, _context: OpContext) -> Answer {
        self.apply(key, limits, op)
    }

    /// Registers `hook`, which settles what running requests have reported so far. A backend that
    /// is flushed at shutdown calls its hooks first.
    fn on_flush(&self, _hook: Weak<dyn Fn() + Send + Sync>) {}

    /// Validates `limits`. It is called for quotas that are only known at run time.
    fn check(&self, _limits: &[Limit]) -> Result<(), ConfigError> {
        Ok(())
    }

    /// Whether it may admit with a delay, as a leaky bucket does. A scheduled slot cannot always be
    /// refunded, so among several limits this one is charged after the others have passed.
    fn delays(&self) -> bool {
        false
    }

    /// Declares that a key which exhausts its quota will be banned. A backend must then not
    /// prefetch, since prefetched quota could get a key banned that is under its limit.
    fn expect_bans(&self) {}

    /// The limiter's name in logs and metrics, unless it is given another.
    fn name(&self) -> &str {
        "default"
    }

    /// The clock that times delays.
    fn clock(&self) -> Clock {
        Clock::default()
    }

    /// How many keys it holds in this process, and how many it has evicted. All zero by default.
    fn stats(&self) -> Stats {
        Stats::default()
    }
}

/// Lets the backend be chosen at run time, as an `Arc<dyn Backend>`.
impl<B: Backend + ?Sized> Backend for Arc<B> {
    fn limits(&self) -> &[Limit] {
        (**self).limits()
    }

    #[inline]
    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        (**self).apply(key, limits, op)
    }

    fn apply_with(&self, key: &[u8], limits: &[Limit], op: Op, context: OpContext) -> Answer {
        (**self).apply_with(key, limits, op, context)
    }

    fn on_flush(&self, hook: Weak<dyn Fn() + Send + Sync>) {
        (**self).on_flush(hook);
    }

    fn check(&self, limits: &[Limit]) -> Result<(), ConfigError> {
        (**self).check(limits)
    }

    fn delays(&self) -> bool {
        (**self).delays()
    }

    fn expect_bans(&self) {
        (**self).expect_bans();
    }

    fn name(&self) -> &str {
        (**self).name()
    }

    fn clock(&self) -> Clock {
        (**self).clock()
    }

    fn stats(&self) -> Stats {
        (**self).stats()
    }
}

/// A backend's decision, either ready or pending.
#[must_use]
// With a tag of its own, the compiler sees that `Memory` never answers `Later`.
#[repr(usize)]
pub enum Answer {
    /// Known at once, so the layer calls the inner service with no allocation or clone.
    Now(Decision),
    /// Needs I/O.
    Later(Pin<Box<dyn Future<Output = Decision> + Send>>),
}

impl Answer {
    pub(crate) async fn get(self) -> Decision {
        match self {
            Self::Now(decision) => decision,
            Self::Later(future) => future.await,
        }
    }

    /// Chains `next`, synchronously if the decision is ready.
    pub(crate) fn then(self, next: impl FnOnce(Decision) -> Self + Send + 'static) -> Self {
        match self {
            Self::Now(decision) => next(decision),
            Self::Later(future) => Self::Later(Box::pin(async { next(future.await).get().await })),
        }
    }

    /// Spawns a pending operation, and discards its result.
    pub(crate) fn detach(self) {
        if let Self::Later(future) = self
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(future);
        }
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Now(decision) => f.debug_tuple("Now").field(decision).finish(),
            Self::Later(_) => f.write_str("Later"),
        }
    }
}
