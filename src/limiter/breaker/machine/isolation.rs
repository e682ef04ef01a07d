//! Keeps one client's failures from opening a circuit for the others.
//!
//! When the shared machine is about to open and one client caused most failures, that client gets
//! its own machine, which opens instead. The shared one is reset for the other clients. If it is
//! about to open again while that client is still failing, it opens for all.

use super::{CallNumber, Machine, Outcome, Phase, Settings, State, vote::ClientId};

/// A call that an [`IsolatingMachine`] has admitted.
#[derive(Clone, Copy)]
pub(crate) struct AdmittedCall {
    number: CallNumber,
    client: Option<ClientId>,
    /// Whether `number` is from the isolated client's machine.
    isolated: bool,
}

impl AdmittedCall {
    pub(crate) fn shared(number: CallNumber, client: Option<ClientId>) -> Self {
        Self { number, client, isolated: false }
    }
}

/// A [`Machine`] for all clients, and another for at most one that is isolated.
pub(crate) struct IsolatingMachine {
    shared: Machine,
    isolated: Option<Box<Isolated>>,
}

struct Isolated {
    client: ClientId,
    /// Open or half-open: the client is released when it closes.
    machine: Machine,
    /// No other client has shown yet whether the service works. Until one does, `machine` gives the
    /// circuit's state and takes the calls that have no client.
    is_representative: bool,
    /// It has failed since the shared machine last opened.
    failing: bool,
    /// One `window` after its open time ends. If it has not failed again by then, it is inactive.
    expires: u64,
}

impl Isolated {
    fn record_opening(&mut self) {
        self.failing = true;
        self.expires = self.machine.open_until().saturating_add(self.machine.settings.window);
    }
}

impl IsolatingMachine {
    pub(crate) fn new(settings: Settings, seed: u64) -> Self {
        Self { shared: Machine::new(settings, seed), isolated: None }
    }

    pub(crate) fn settings(&self) -> Settings {
        self.shared.settings
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        match &self.isolated {
            Some(isolated) if isolated.is_representative => isolated.machine.state(),
            _ => self.shared.state(),
        }
    }

    pub(crate) fn forced(&self) -> Option<State> {
        self.shared.forced()
    }

    /// The number that every call gets, while it is closed for every client.
    #[inline]
    pub(crate) fn number_if_closed(&self) -> Option<CallNumber> {
        self.shared.number_if_closed().filter(|_| self.isolated.is_none())
    }

    pub(crate) fn force(&mut self, state: Option<State>) {
        self.release();
        self.shared.force(state);
    }

    #[cfg(feature = "policy")]
    pub(crate) fn reconfigure(&mut self, settings: Settings, now: u64) {
        self.shared.reconfigure(settings, now);
        if let Some(isolated) = &mut self.isolated {
            isolated.machine.reconfigure(settings, now);
        }
    }

    /// Applies the transitions that are due at `now`.
    pub(crate) fn tick(&mut self, now: u64) {
        self.shared.tick(now);
        if let Some(isolated) = &mut self.isolated {
            isolated.machine.tick(now);
        }
        self.release_if_done(now);
    }

    /// The admitted call, or the retry time.
    pub(crate) fn admit(
        &mut self,
        client: Option<ClientId>,
        now: u64,
    ) -> Result<AdmittedCall, u64> {
        self.tick(now);
        if let Some(isolated) = &mut self.isolated
            && client.map_or(isolated.is_representative, |client| client == isolated.client)
            && self.shared.state() != State::Open
        {
            let number = isolated.machine.admit(now)?;
            return Ok(AdmittedCall { number, client, isolated: true });
        }
        Ok(AdmittedCall::shared(self.shared.admit(now)?, client))
    }

    /// The call has a good response head, and its body may still be streaming.
    pub(crate) fn answered(&mut self, call: AdmittedCall) {
        if !call.isolated {
            self.shared.answered(call.number);
        } else if let Some(isolated) = &mut self.isolated {
            isolated.machine.answered(call.number);
        }
    }

    #[inline]
    pub(crate) fn record(&mut self, call: AdmittedCall, outcome: Outcome, slow: bool, now: u64) {
        if call.isolated {
            return self.record_isolated(call.number, outcome, slow, now);
        }
        if let Some(isolated) = &mut self.isolated
            && call.number >= self.shared.first
            && outcome == Outcome::Success
            && !slow
        {
            isolated.is_representative = false;
        }
        if let Some(trip) = self.shared.count(call.number, call.client, outcome, slow, now) {
            self.trip(trip.dominant_client, now);
        }
    }

    fn record_isolated(&mut self, number: CallNumber, outcome: Outcome, slow: bool, now: u64) {
        let Some(isolated) = &mut self.isolated else { return };
        if isolated.machine.record(number, outcome, slow, now) {
            isolated.record_opening();
        }
        self.release_if_done(now);
    }

    /// Opens for `dominant_client` alone, or for all if there is none or it is the second
    /// client to fail.
    fn trip(&mut self, dominant_client: Option<ClientId>, now: u64) {
        let is_second = self
            .isolated
            .as_ref()
            .is_some_and(|isolated| isolated.failing && now < isolated.expires);
        if let Some(client) = dominant_client.filter(|_| !is_second) {
            return self.isolate(client, now);
        }
        self.shared.trip(now);
        if let Some(isolated) = &mut self.isolated {
            // It stays isolated, so that it cannot take or fail the others' probes.
            (isolated.is_representative, isolated.failing) = (false, false);
        }
    }

    fn isolate(&mut self, client: ClientId, now: u64) {
        self.release();
        let mut machine = Machine { phase: Phase::half_open(), ..self.shared };
        machine.trip(now);
        let mut isolated =
            Isolated { client, machine, is_representative: true, failing: true, expires: 0 };
        isolated.record_opening();
        self.isolated = Some(Box::new(isolated));
        // Re-entering the phase also discards the outcomes of the client's calls in flight.
        let was_closed = self.shared.state() == State::Closed;
        self.shared.enter(if was_closed { Machine::closed() } else { Phase::half_open() });
    }

    /// Releases a client that has passed its probes, or is inactive while others succeed.
    fn release_if_done(&mut self, now: u64) {
        let Some(isolated) = &self.isolated else { return };
        let passed = isolated.machine.state() == State::Closed;
        let is_inactive = !isolated.is_representative && now >= isolated.expires;
        match self.shared.state() {
            // Good probes show that the service works, whoever sent them.
            State::HalfOpen if passed => self.force(None),
            State::Closed if is_inactive => self.release(),
            _ if passed => self.release(),
            _ => {}
        }
    }

    fn release(&mut self) {
        if let Some(isolated) = self.isolated.take() {
            // The next isolated machine must number its calls above this one's.
            self.shared.latest = self.shared.latest.max(isolated.machine.latest);
        }
    }
}
