use std::{fmt, sync::Arc, time::Duration};

use http::request::Parts;

use super::{
    local::{CapSettings, InFlight, PermitRequest},
    permit::{Acquiring, Granted, Permit},
};
use crate::{
    key::{Key, KeyPart, Shape},
    limiter::handles::HandleSource,
    model::{Decision, Reason, Rejection},
    telemetry::Reporter,
    util::clock::{Clock, SECOND, micros},
};

/// An in-flight cap without HTTP: for jobs, connections and handlers. Clones share their counts.
///
/// ```
/// use tower_weir::InFlightLimiter;
///
/// # #[tokio::main] async fn main() -> Result<(), tower_weir::Rejection> {
/// let exports = InFlightLimiter::per_key(1).total(6);
/// let permit = exports.try_acquire("user:123").await?;
/// assert!(exports.try_acquire("user:123").await.is_err());
/// assert!(exports.with_max(5).try_acquire("user:123").await.is_ok());
/// drop(permit);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct InFlightLimiter {
    pub(crate) reporter: Arc<Reporter>,
    pub(crate) settings: CapSettings,
    /// Set by `with_max`.
    plan: Option<u32>,
    clock: Clock,
    /// The shape of its layer's keys, if it has a layer.
    pub(crate) key_shape: Option<Arc<Shape>>,
    /// Whether `name` was called, so that `redis` keeps that name.
    pub(crate) is_named: bool,
    /// In a layer's handle, the layer's current limiter, which overrides every field but `plan`.
    pub(crate) source: Option<HandleSource<Self>>,
    pub(super) local: Arc<InFlight>,
    #[cfg(feature = "redis")]
    fleet: Option<Arc<crate::backend::redis::Leases>>,
}

impl InFlightLimiter {
    /// At most `max` permits at once, whatever their keys.
    pub fn new(max: u32) -> Self {
        Self::with(CapSettings { total: Some(max), ..CapSettings::default() })
    }

    /// At most `max` permits at once for each key.
    pub fn per_key(max: u32) -> Self {
        Self::with(CapSettings { per_key: Some(max), ..CapSettings::default() })
    }

    fn with(settings: CapSettings) -> Self {
        Self {
            reporter: Arc::new(Reporter::new("default", Reason::Overloaded)),
            settings,
            plan: None,
            clock: Clock::default(),
            key_shape: None,
            is_named: false,
            source: None,
            local: Arc::default(),
            #[cfg(feature = "redis")]
            fleet: None,
        }
    }

    /// A copy with the current settings, which no longer follows its layer's setters.
    fn into_snapshot(self) -> Self {
        match &self.source {
            Some(source) => Self { plan: self.plan, ..Self::clone(&source.load()) },
            None => self,
        }
    }

    /// Also at most `max` in all.
    pub fn total(mut self, max: u32) -> Self {
        self = self.into_snapshot();
        self.settings.total = Some(max);
        self
    }

    /// Lets up to `depth` callers of [`acquire`](Self::acquire) wait at each full cap, first come
    /// first served, for up to `max_wait` in all. On Redis each instance has its own queue.
    pub fn queue(mut self, depth: u32, max_wait: Duration) -> Self {
        self = self.into_snapshot();
        (self.settings.depth, self.settings.max_wait) = (depth, micros(max_wait));
        self
    }

    /// Times the queue by `clock`.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self.into_snapshot() }
    }

    /// The name in logs, metrics and rejections.
    pub fn name(mut self, name: &str) -> Self {
        self = self.into_snapshot();
        Arc::make_mut(&mut self.reporter).rename(name);
        self.is_named = true;
        self
    }

    /// Holds the caps across every instance that uses this store and name. Each permit is a
    /// lease that is renewed until it is dropped. `name` is also the limiter's
    /// [`name`](Self::name), unless that is set.
    ///
    /// Needs feature `redis`.
    #[cfg(feature = "redis")]
    pub fn redis(
        self,
        store: &crate::backend::redis::RedisStore,
        name: &str,
    ) -> Result<Self, crate::util::error::ConfigError> {
        let leases = crate::backend::redis::Leases::new(store, name);
        let mut limiter = self.into_snapshot();
        if !limiter.is_named {
            Arc::make_mut(&mut limiter.reporter).rename(name);
        }
        Ok(Self { fleet: Some(Arc::new(leases)), ..limiter })
    }

    /// What a cap on Redis does while Redis fails, in place of the store's setting.
    ///
    /// Needs feature `redis`.
    #[cfg(feature = "redis")]
    pub fn on_failure(mut self, on_failure: crate::backend::redis::OnFailure) -> Self {
        self = self.into_snapshot();
        self.settings.on_failure = Some(on_failure);
        self
    }

    /// A limiter on the same counts whose cap for each key is `max`, such as one user's plan. If
    /// there is no cap for each key, `max` replaces the total.
    pub fn with_max(&self, max: u32) -> Self {
        Self { plan: Some(max), ..self.clone() }
    }

    /// A permit, if one is free now.
    pub async fn try_acquire(&self, key: impl KeyPart) -> Result<Permit, Rejection> {
        self.acquire_permit(key, false).await
    }

    /// A permit, after a wait in the [`queue`](Self::queue) if necessary. Dropping the future
    /// leaves the queue.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let exports = tower_weir::InFlightLimiter::new(1).queue(16, Duration::from_secs(2));
    /// let first = exports.acquire("ann").await?;
    ///
    /// // Bob waits until Ann's permit is dropped.
    /// let (second, ()) = tokio::join!(exports.acquire("bob"), async { drop(first) });
    /// assert!(second.is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn acquire(&self, key: impl KeyPart) -> Result<Permit, Rejection> {
        self.acquire_permit(key, true).await
    }

    async fn acquire_permit(
        &self,
        key: impl KeyPart,
        may_queue: bool,
    ) -> Result<Permit, Rejection> {
        let current = self.source.as_ref().map(|source| source.load_full());
        let limiter = current.as_deref().unwrap_or(self);
        let key = Key::from_name(key, limiter.key_shape.as_deref());
        let depth = if may_queue { limiter.settings.depth } else { 0 };
        let settings = CapSettings { depth, ..limiter.settings };
        let granted =
            match limiter.start(PermitRequest { key: Some(&key), plan: self.plan, settings }) {
                Acquiring::Now(granted) => granted,
                Acquiring::Later(granted) => granted.await,
            };
        limiter.report_result(granted, None, Some(&key))
    }

    pub(crate) fn start(&self, permit_request: PermitRequest<'_>) -> Acquiring {
        #[cfg(feature = "redis")]
        if let Some(fleet) = &self.fleet {
            // A dry run delays nothing.
            let depth = if self.reporter.dry_run { 0 } else { permit_request.settings.depth };
            let permit_request = PermitRequest {
                settings: CapSettings { depth, ..permit_request.settings },
                ..permit_request
            };
            let queued = super::local::Queued::new(&self.local, &permit_request, &self.clock);
            return super::fleet::LeaseRequest::start(fleet, queued, permit_request.key);
        }
        self.local.acquire(&permit_request, &self.clock, self.reporter.dry_run)
    }

    /// Reports the result of a [`start`](Self::start), and converts a failure to a `Rejection`.
    #[inline]
    pub(crate) fn report_result(
        &self,
        granted: Granted,
        request: Option<&Parts>,
        key: Option<&Key>,
    ) -> Result<Permit, Rejection> {
        let decision = match &granted {
            Ok(permit) => Decision { wait: permit.waited, ..Decision::admit() },
            Err(reason @ (Reason::MissingKey | Reason::NoPeerAddress)) => Decision::refuse(*reason),
            Err(reason) => Decision { wait: SECOND, ..Decision::refuse(*reason) },
        };
        self.reporter.count(&decision, || None);
        self.reporter.notify(&decision, request, key);
        granted.map_err(|reason| Rejection::by(self.reporter.name, reason, decision.wait))
    }

    /// Reuses the permits and the waiters of `old`. The returned closure sends those waiters the
    /// new settings.
    #[cfg(feature = "policy")]
    pub(crate) fn take_over(&mut self, old: &Self) -> impl FnOnce() + use<> {
        self.local = old.local.clone();
        let (local, settings) = (self.local.clone(), self.settings);
        move || _ = local.reloads.send_replace(settings)
    }
}

impl fmt::Debug for InFlightLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlightLimiter")
            .field("name", &self.clone().into_snapshot().reporter.name)
            .field("keys_in_flight", &self.local.own.len())
            .finish_non_exhaustive()
    }
}
