//! The arguments of the application's hooks.

use std::{fmt, sync::Arc};

use http::request::Parts;

use crate::{key::Key, model::Decision};

pub(crate) type Hook = Arc<dyn Fn(&Event<'_>) + Send + Sync>;
pub(crate) type SettlementHook = Arc<dyn Fn(&Settlement<'_>) + Send + Sync>;

/// One decision, as a layer's `on_decision` hook sees it. Exempt requests make none.
///
/// ```
/// # use tower_weir::{Quota, RateLimitLayer};
/// // Logs what the limit would reject, before it is enforced.
/// let layer = RateLimitLayer::per_ip(Quota::per_minute(100)).dry_run(true).on_decision(|event| {
///     if let Some(reason) = event.decision.reason() {
///         println!("{} would reject: {reason}", event.name);
///     }
/// });
/// ```
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The limiter's name.
    pub name: &'a str,
    /// What was decided or, in a dry run, would have been.
    pub decision: Decision,
    /// The cost or the estimate that a rate limit charged, or rejected. 1 for the other limiters.
    pub cost: u32,
    /// Whether the decision goes unenforced.
    pub dry_run: bool,
    /// The request, unless the decision had none or came after it was passed to the inner service.
    pub request: Option<&'a Parts>,
    /// The key that a rate limit, a cap or shedding counted, in the form that its direct limiter
    /// takes. It may be a credential. `None` for a breaker, a cap with no key, and a request
    /// rejected for lack of one.
    pub key: Option<&'a Key>,
}

/// Leaves out the key, and the request, whose headers may hold it.
impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("name", &self.name)
            .field("decision", &self.decision)
            .field("cost", &self.cost)
            .field("dry_run", &self.dry_run)
            .finish_non_exhaustive()
    }
}

/// A change to the cost of an admitted request, as an `on_settlement` hook sees it.
///
/// The costs of the admitted [`Event`]s and these changes add up to what a client was charged.
///
/// ```
/// use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
/// use tower_weir::{Limiter, Memory, Quota, SlidingLog};
///
/// static BILLED: AtomicI64 = AtomicI64::new(0);
///
/// let limiter = Limiter::new(Memory::new(SlidingLog, Quota::per_minute(1_000)))
///     .on_decision(|event| {
///         if event.decision.is_admitted() {
///             BILLED.fetch_add(event.cost.into(), Relaxed);
///         }
///     })
///     .on_settlement(|settlement| _ = BILLED.fetch_add(settlement.change(), Relaxed));
/// let receipt = limiter.try_acquire("ann", 500).now()?;
/// let _ = limiter.settle(receipt, 120).now();
/// assert_eq!(BILLED.load(Relaxed), 120);
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settlement<'a> {
    /// The limiter's name.
    pub name: &'a str,
    /// The key that was charged. It may be a credential.
    pub key: &'a Key,
    /// The request's cost before the change.
    pub charged: u32,
    /// Its cost now: 0 after a refund.
    pub actual: u32,
    /// Whether the limit is a dry run.
    pub dry_run: bool,
    /// Whether the request was admitted without the store, which was failing.
    pub is_fallback: bool,
}

impl Settlement<'_> {
    /// `actual - charged`.
    pub fn change(&self) -> i64 {
        i64::from(self.actual) - i64::from(self.charged)
    }
}
