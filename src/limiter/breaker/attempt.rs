//! One call that a circuit has admitted.

use std::sync::Arc;

use super::{
    circuit::Circuit,
    machine::{Outcome, isolation::AdmittedCall},
};
use crate::{
    model::{Decision, Reason, Rejection},
    telemetry::Reporter,
    util::sync::call_from_drop,
};

/// Its outcome is recorded on drop, so a probe's slot cannot leak.
pub(crate) struct Attempt {
    circuit: Arc<Circuit>,
    call: AdmittedCall,
    /// From this time on the call is slow, if that is measured.
    slow_at: Option<u64>,
    slow: bool,
    /// `None` until it has answered.
    outcome: Option<Outcome>,
    /// For a call that may time out: the reporter that counts it, once, when the result is known.
    pending_reporter: Option<Arc<Reporter>>,
}

impl Attempt {
    pub(super) fn new(
        circuit: Arc<Circuit>,
        call: AdmittedCall,
        slow_after: Option<u64>,
        pending_reporter: Option<Arc<Reporter>>,
    ) -> Self {
        let slow_at = slow_after.map(|span| circuit.config.clock.now() + span);
        Self { circuit, call, slow_at, slow: false, outcome: None, pending_reporter }
    }

    /// Records the call's outcome, though a body may follow. Only the first one counts.
    pub(crate) fn answer(&mut self, outcome: Outcome) {
        if self.outcome.is_some() {
            return;
        }
        self.count_as_admitted();
        self.slow = self.is_late();
        self.outcome = Some(outcome);
        if outcome == Outcome::Success && !self.slow && !self.circuit.is_closed() {
            self.circuit.step(|machine| machine.answered(self.call));
        }
    }

    /// Replaces the answer's outcome with that of the body which followed it.
    pub(crate) fn revise(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }

    /// Records that the call exceeded the breaker's timeout, which is a failure.
    pub(crate) fn time_out(&mut self) -> Rejection {
        let reporter =
            self.pending_reporter.take().expect("only a call with a timeout times out, once");
        reporter.report(&Decision::refuse(Reason::TimedOut), None);
        self.answer(Outcome::Failure);
        // In a dry run the call continues, so the failure is recorded now and not on drop.
        self.record();
        self.outcome = Some(Outcome::Ignore);
        Rejection::by(reporter.name, Reason::TimedOut, 0)
    }

    /// Whether nothing that follows can make the outcome worse.
    pub(crate) fn is_final(&self) -> bool {
        self.slow || self.outcome != Some(Outcome::Success)
    }

    fn is_late(&self) -> bool {
        self.slow_at.is_some_and(|slow_at| self.circuit.config.clock.now() > slow_at)
    }

    fn count_as_admitted(&mut self) {
        if let Some(reporter) = self.pending_reporter.take() {
            reporter.count(&Decision::admit(), || None);
        }
    }

    fn record(&self) {
        let (outcome, slow) = match self.outcome {
            Some(outcome) => (outcome, self.slow),
            // Callers cancel calls to a hung service, and those must still count as slow.
            None if self.is_late() => (Outcome::Success, true),
            None => (Outcome::Ignore, false),
        };
        let now = self.circuit.config.clock.now();
        self.circuit.step(|machine| machine.record(self.call, outcome, slow, now));
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        // These call the metrics recorder and the `on_change` listener.
        call_from_drop(|| {
            self.count_as_admitted();
            self.record();
        });
    }
}
