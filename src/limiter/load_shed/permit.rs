//! One request's permit, or its place in the queue for one.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{
    admission::{AdmissionController, AdmissionResult, InLine, RequestOutcome},
    controller::Bounds,
    in_flight_counts::{Caller, Seating},
};
use crate::util::{
    clock::Clock,
    hash::KeyHasher,
    sync::{BoxFuture, lock},
};

/// A request that takes this many microseconds without once waiting has blocked its thread.
const BLOCKING: u64 = 100;
/// After one has blocked, one request yields for each so many microseconds that it took, up to
/// `MAX_YIELDS`. A yield costs about 2 µs, so a thread that was merely preempted loses little more.
const MICROS_PER_YIELD: u64 = 20;
const MAX_YIELDS: u64 = 256;

/// What the clones of a shedder share.
pub(super) struct Shared {
    pub(super) admission: Mutex<AdmissionController>,
    pub(super) clock: Clock,
    pub(super) hasher: KeyHasher,
    /// Requests that never yield queue in the runtime, ahead of this layer, where it cannot count
    /// them. So after one is seen, this many admitted requests yield once before they run. That
    /// lets those behind them reach the layer.
    yields_due: AtomicU32,
    #[cfg(feature = "metrics")]
    pub(super) gauges: crate::telemetry::meters::ShedGauges,
}

impl Shared {
    pub(super) fn new(bounds: Bounds, clock: Clock) -> Arc<Self> {
        Arc::new(Self {
            admission: Mutex::new(AdmissionController::new(bounds)),
            clock,
            hasher: KeyHasher::default(),
            yields_due: AtomicU32::new(0),
            #[cfg(feature = "metrics")]
            gauges: Default::default(),
        })
    }

    /// Runs a step of the admission controller, and reports to the gauges of `name` once the lock is released.
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    fn step<T>(
        &self,
        name: &'static str,
        now: u64,
        step: impl FnOnce(&mut AdmissionController) -> T,
    ) -> T {
        let mut admission = lock(&self.admission);
        let result = step(&mut admission);
        #[cfg(feature = "metrics")]
        {
            let (limit, in_flight) = (admission.controller.limit(), admission.counts.in_flight());
            drop(admission);
            // `ShedPermit::drop` reaches this, and it calls the metrics recorder.
            crate::util::sync::call_from_drop(|| self.gauges.publish(name, limit, in_flight, now));
        }
        result
    }

    fn should_yield(&self) -> bool {
        self.yields_due.try_update(Relaxed, Relaxed, |due| due.checked_sub(1)).is_ok()
    }
}

/// Dropping it frees the permit or the place, and gives the controller its sample.
pub(crate) struct ShedPermit {
    shared: Arc<Shared>,
    name: &'static str,
    pub(super) caller: Caller,
    state: SeatState,
    /// When the request was let through.
    start: u64,
    /// The microseconds that it queued for: at least 1 if it queued at all.
    pub(super) waited: u64,
    /// Until the request is answered, this is a failure: its caller gave up.
    pub(crate) outcome: RequestOutcome,
    /// Whether the request has returned `Pending`.
    pub(crate) has_yielded: bool,
}

enum SeatState {
    Seated(Seating),
    Queued(InLine),
    Shed,
}

pub(crate) enum Entering {
    Now(ShedPermit),
    Later(BoxFuture<ShedPermit>),
}

impl ShedPermit {
    pub(super) fn enter(
        shared: &Arc<Shared>,
        name: &'static str,
        caller: Caller,
        dry_run: bool,
    ) -> Entering {
        let now = shared.clock.now();
        let (state, waited) =
            match shared.step(name, now, |admission| admission.arrive(caller, now)) {
                AdmissionResult::Seated(grant) => (SeatState::Seated(grant), 0),
                AdmissionResult::Queued(place) => (SeatState::Queued(place), 1),
            };
        let (shared, outcome, has_yielded) = (shared.clone(), RequestOutcome::Failed, false);
        let permit = Self { shared, name, caller, state, start: now, waited, outcome, has_yielded };
        // A dry run goes ahead and keeps its place, so later requests find the queue as it would be.
        let is_seated = matches!(permit.state, SeatState::Seated(_));
        if dry_run || is_seated && permit.shared.yields_due.load(Relaxed) == 0 {
            return Entering::Now(permit);
        }
        Entering::Later(Box::pin(permit.wait()))
    }

    async fn wait(mut self) -> Self {
        self.outcome = RequestOutcome::Unused;
        while let SeatState::Queued(place) = &mut self.state {
            match self.shared.clock.timeout_at(place.check_at, &mut place.granted).await {
                Some(Ok(grant)) => {
                    self.waited = grant.at.saturating_sub(self.start).max(1);
                    (self.start, self.state) = (grant.at, SeatState::Seated(grant));
                }
                Some(Err(_)) => self.state = SeatState::Shed,
                None => {
                    let now = self.shared.clock.now();
                    place.check_at = self.shared.step(self.name, now, |admission| {
                        admission.serve(now);
                        now + admission.queue_timeout()
                    });
                }
            }
        }
        self.outcome = RequestOutcome::Failed;
        if !self.is_shed() && self.shared.should_yield() {
            self.has_yielded = true;
            tokio::task::yield_now().await;
        }
        self
    }

    /// In a dry run, whether it probably would have been.
    pub(super) fn is_shed(&self) -> bool {
        match &self.state {
            SeatState::Seated(_) => false,
            SeatState::Queued(place) => place.is_hopeless,
            SeatState::Shed => true,
        }
    }
}

impl Drop for ShedPermit {
    fn drop(&mut self) {
        if let SeatState::Shed = self.state {
            return;
        }
        let now = self.shared.clock.now();
        let latency = now.saturating_sub(self.start);
        if !self.has_yielded && latency >= BLOCKING && self.outcome != RequestOutcome::Unused {
            let yields = (latency / MICROS_PER_YIELD).min(MAX_YIELDS);
            self.shared.yields_due.fetch_max(yields as u32, Relaxed);
        }
        self.shared.step(self.name, now, |admission| {
            let grant = match &mut self.state {
                SeatState::Seated(grant) => Some(*grant),
                SeatState::Queued(place) => {
                    admission.leave(place.ticket);
                    place.granted.try_recv().ok()
                }
                SeatState::Shed => None,
            };
            if let Some(grant) = grant {
                admission.release(self.caller, grant, self.outcome, self.start, now);
            }
        });
    }
}
