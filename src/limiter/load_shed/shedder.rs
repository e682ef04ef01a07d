use std::{fmt, future::poll_fn, ops::RangeInclusive, pin::pin, sync::Arc};

use http::request::Parts;

use super::{
    admission::RequestOutcome,
    controller::Bounds,
    in_flight_counts::{Caller, Priority},
    permit::{Entering, Shared, ShedPermit},
};
use crate::{
    key::{Key, KeyPart, Shape},
    limiter::{breaker::CallError, handles::HandleSource},
    model::{Decision, Reason, Rejection},
    telemetry::Reporter,
    util::{
        clock::{Clock, SECOND},
        error::{ConfigError, require},
        sync::lock,
    },
};

/// Overload protection without HTTP: for jobs, queries and messages. Clones share one limit.
///
/// ```
/// use tower_weir::{Priority, Shedder, breaker::CallError};
///
/// # #[tokio::main] async fn main() {
/// let database = Shedder::new();
/// let query = async { Ok::<_, std::io::Error>(42) };
/// match database.call("tenant:7", Priority::Normal, query).await {
///     Ok(rows) => assert_eq!(rows, 42),
///     Err(CallError::Rejected(shed)) => println!("retry in {:?}", shed.retry_after()),
///     Err(error) => println!("the query failed: {error}"),
/// }
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Shedder {
    pub(crate) reporter: Arc<Reporter>,
    shared: Arc<Shared>,
    /// The shape of its layer's keys, if it has a layer.
    pub(crate) key_shape: Option<Arc<Shape>>,
    /// In a layer's handle, the layer's current shedder, which overrides the other fields.
    pub(crate) source: Option<HandleSource<Self>>,
}

impl Default for Shedder {
    fn default() -> Self {
        Self::new()
    }
}

impl Shedder {
    /// A shedder that starts at a limit of 20, and finds the right one from there.
    pub fn new() -> Self {
        let reporter = Arc::new(Reporter::new("default", Reason::Shed));
        Self {
            reporter,
            shared: Shared::new(Bounds::default(), Clock::default()),
            key_shape: None,
            source: None,
        }
    }

    /// The limit to start from, if the service is known to need far more than 20. It is kept
    /// within the [`bounds`](Self::bounds). The result shares no limit with earlier clones.
    pub fn initial(self, initial: u32) -> Self {
        self.anew(Bounds { initial, ..self.bounds_now() }, self.snapshot().shared.clock.clone())
    }

    /// Keeps the limit within a range, which must not be empty or include 0. The result shares no
    /// limit with earlier clones.
    ///
    /// ```
    /// let shedder = tower_weir::Shedder::new().bounds(50..=400)?;
    /// assert_eq!(shedder.limit(), 50); // The usual start, 20, is below the range.
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn bounds(self, bounds: RangeInclusive<u32>) -> Result<Self, ConfigError> {
        let (min, max) = bounds.into_inner();
        require!(min > 0, "a limit of 0 would shed everything: make min at least 1");
        require!(min <= max, "min is {min}, which is more than max, {max}: swap them");
        Ok(self
            .anew(Bounds { min, max, ..self.bounds_now() }, self.snapshot().shared.clock.clone()))
    }

    /// Takes the time from `clock`. The result shares no limit with earlier clones.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        self.anew(self.bounds_now(), clock.into())
    }

    /// The name in logs, metrics and rejections.
    pub fn name(mut self, name: &str) -> Self {
        self = self.snapshot();
        Arc::make_mut(&mut self.reporter).rename(name);
        self
    }

    /// Runs `call` once it has a permit, unless it is shed. Within a `priority`, the `client` that
    /// holds the most permits is shed first.
    ///
    /// The time that `call` takes is what the limit is found from, so wrap all the work and
    /// nothing else. An `Err` that comes quickly is left out.
    pub async fn call<T, E>(
        &self,
        client: impl KeyPart,
        priority: Priority,
        call: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T, CallError<E>> {
        let current = self.source.as_ref().map(|source| source.load_full());
        let shedder = current.as_deref().unwrap_or(self);
        let key = Key::from_name(client, shedder.key_shape.as_deref());
        let mut permit = match shedder.enter(&key, priority) {
            Entering::Now(permit) => permit,
            Entering::Later(permit) => permit.await,
        };
        shedder.conclude(&permit, None, Some(&key)).map_err(CallError::Rejected)?;
        let mut call = pin!(call.into_future());
        let result = poll_fn(|cx| {
            let poll = call.as_mut().poll(cx);
            permit.has_yielded |= poll.is_pending();
            poll
        })
        .await;
        permit.outcome =
            if result.is_ok() { RequestOutcome::Served } else { RequestOutcome::Failed };
        result.map_err(CallError::Failed)
    }

    /// How many requests may be in flight now.
    pub fn limit(&self) -> usize {
        lock(&self.snapshot().shared.admission).controller.limit()
    }

    /// How many requests count against the [`limit`](Self::limit) now. A long poll stops counting
    /// after 20 to 40 times the usual latency, and never within 5 s.
    pub fn in_flight(&self) -> usize {
        lock(&self.snapshot().shared.admission).counts.in_flight()
    }

    /// A copy with the current settings, which does not follow its layer's setters.
    fn snapshot(&self) -> Self {
        self.source.as_ref().map_or_else(|| self.clone(), |source| Self::clone(&source.load()))
    }

    fn bounds_now(&self) -> Bounds {
        lock(&self.snapshot().shared.admission).controller.bounds
    }

    fn anew(&self, bounds: Bounds, clock: Clock) -> Self {
        Self { shared: Shared::new(bounds, clock), ..self.snapshot() }
    }

    pub(crate) fn enter(&self, key: &Key, priority: Priority) -> Entering {
        let hasher = &self.shared.hasher;
        let caller = Caller { client: hasher.digest(key.bytes()).to_hash(), priority };
        ShedPermit::enter(&self.shared, self.reporter.name, caller, self.reporter.dry_run)
    }

    /// Reports what came of an [`enter`](Self::enter).
    pub(crate) fn conclude(
        &self,
        permit: &ShedPermit,
        request: Option<&Parts>,
        key: Option<&Key>,
    ) -> Result<(), Rejection> {
        let decision = match permit.is_shed() {
            true => Decision { wait: SECOND, ..Decision::refuse(Reason::Shed) },
            false => Decision { wait: permit.waited, ..Decision::admit() },
        };
        self.reporter.count(&decision, || None);
        #[cfg(feature = "metrics")]
        if permit.is_shed() {
            let Reporter { name, dry_run, .. } = *self.reporter;
            crate::telemetry::meters::count_shed(name, permit.caller.priority.label(), dry_run);
        }
        self.reporter.notify(&decision, request, key);
        decision.rejection(self.reporter.name).map_or(Ok(()), Err)
    }

    /// Goes on with the limit, the permits and the waiters of `old`, which take this one's bounds
    /// when the closure is called.
    #[cfg(feature = "policy")]
    pub(crate) fn take_over(&mut self, old: &Self) -> impl FnOnce() + use<> {
        let (bounds, shared) = (self.bounds_now(), old.shared.clone());
        self.shared = shared.clone();
        move || lock(&shared.admission).controller.set_bounds(bounds)
    }
}

impl fmt::Debug for Shedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shedder")
            .field("name", &self.snapshot().reporter.name)
            .field("limit", &self.limit())
            .field("in_flight", &self.in_flight())
            .finish()
    }
}
