//! The circuit breaker's state machine. It takes the time as an argument and does no I/O.

pub(super) mod isolation;
#[cfg(test)]
mod tests;
pub(super) mod vote;
mod window;

use std::hash::{DefaultHasher, Hasher};

use crate::util::clock::SECOND;
pub(crate) use {isolation::IsolatingMachine, vote::ClientId};
use {vote::Vote, window::Window};

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Calls pass, and their outcomes are counted.
    Closed,
    /// Calls are rejected.
    Open,
    /// A few probes pass, to see whether the service has recovered.
    HalfOpen,
}

/// What a finished call says about the service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The call succeeded.
    Success,
    /// The call failed.
    Failure,
    /// The call is not counted.
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Settings {
    pub(crate) failure_rate: f64,
    pub(crate) slow_rate: f64,
    pub(crate) window: u64,
    pub(crate) min_calls: u32,
    pub(crate) consecutive: u32,
    pub(crate) open_for: u64,
    pub(crate) max_open_for: u64,
    pub(crate) probes: u32,
    pub(crate) probe_timeout: u64,
}

/// Identifies an admitted call. Numbers only increase, so one from an earlier phase is detectable.
pub(crate) type CallNumber = u64;

enum Phase {
    Closed {
        window: Box<Window>,
        /// The failures since the last success.
        streak: Vote,
    },
    /// `seed` picks the jitter of this opening.
    Open {
        since: u64,
        seed: u64,
    },
    HalfOpen {
        probes_in_flight: Vec<Probe>,
        passed: u32,
    },
    Forced(State),
}

impl Phase {
    fn half_open() -> Self {
        Self::HalfOpen { probes_in_flight: Vec::new(), passed: 0 }
    }
}

/// The decision to open a circuit.
struct Trip {
    /// The client that made most of the calls that led to it, if one did.
    dominant_client: Option<ClientId>,
}

struct Probe {
    number: CallNumber,
    started: u64,
    /// It has a good response head, and its body is still streaming.
    answered: bool,
}

pub(crate) struct Machine {
    pub(crate) settings: Settings,
    phase: Phase,
    /// The first number of this phase, which all calls share while closed.
    first: CallNumber,
    latest: CallNumber,
    /// Openings since it was last closed.
    trips: u32,
    seed: u64,
}

impl Machine {
    pub(crate) fn new(settings: Settings, seed: u64) -> Self {
        Self { settings, phase: Self::closed(), first: 1, latest: 1, trips: 0, seed }
    }

    fn closed() -> Phase {
        Phase::Closed { window: Box::default(), streak: Vote::default() }
    }

    fn enter(&mut self, phase: Phase) {
        self.latest += 1;
        (self.phase, self.first) = (phase, self.latest);
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        match self.phase {
            Phase::Closed { .. } => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
            Phase::Forced(state) => state,
        }
    }

    pub(crate) fn forced(&self) -> Option<State> {
        matches!(self.phase, Phase::Forced(_)).then(|| self.state())
    }

    /// The number that every call gets, while it is closed.
    #[inline]
    pub(crate) fn number_if_closed(&self) -> Option<CallNumber> {
        (self.state() == State::Closed).then_some(self.first)
    }

    /// Forces `state`, or with `None` resets to closed.
    pub(crate) fn force(&mut self, state: Option<State>) {
        self.trips = 0;
        self.enter(state.map_or_else(Self::closed, Phase::Forced));
    }

    /// Applies the transitions that are due at `now`.
    pub(crate) fn tick(&mut self, now: u64) {
        let (open_until, timeout) = (self.open_until(), self.settings.probe_timeout);
        match &mut self.phase {
            Phase::Open { .. } if open_until <= now => {
                self.enter(Phase::half_open());
            }
            Phase::HalfOpen { probes_in_flight, passed } => {
                // After `probe_timeout`, an unanswered probe loses its slot, and a streaming one
                // counts as passed.
                probes_in_flight.retain(|probe| probe.answered || probe.started + timeout > now);
                let streaming =
                    probes_in_flight.iter().filter(|probe| probe.started + timeout <= now).count();
                if *passed + streaming as u32 >= self.settings.probes {
                    self.force(None);
                }
            }
            _ => {}
        }
    }

    /// The call's number, or the retry time.
    pub(crate) fn admit(&mut self, now: u64) -> Result<CallNumber, u64> {
        self.tick(now);
        let open_until = self.open_until();
        match &mut self.phase {
            Phase::Open { .. } => Err(open_until - now),
            Phase::HalfOpen { probes_in_flight, passed }
                if probes_in_flight.len() as u32 + *passed < self.settings.probes =>
            {
                self.latest += 1;
                probes_in_flight.push(Probe { number: self.latest, started: now, answered: false });
                Ok(self.latest)
            }
            Phase::HalfOpen { .. } => Err(SECOND),
            Phase::Forced(State::Open) => Err(self.settings.open_for),
            Phase::Closed { .. } | Phase::Forced(_) => Ok(self.first),
        }
    }

    pub(crate) fn answered(&mut self, number: CallNumber) {
        if let Phase::HalfOpen { probes_in_flight, .. } = &mut self.phase {
            probes_in_flight.iter_mut().for_each(|probe| probe.answered |= probe.number == number);
        }
    }

    /// Counts a finished call that has no client. Returns whether that opened the circuit.
    pub(crate) fn record(
        &mut self,
        number: CallNumber,
        outcome: Outcome,
        slow: bool,
        now: u64,
    ) -> bool {
        let opens = self.count(number, None, outcome, slow, now).is_some();
        if opens {
            self.trip(now);
        }
        opens
    }

    /// Counts a finished call. If the circuit should now open, that is left to the caller.
    #[inline]
    fn count(
        &mut self,
        number: CallNumber,
        client: Option<ClientId>,
        outcome: Outcome,
        slow: bool,
        now: u64,
    ) -> Option<Trip> {
        if number < self.first {
            return None;
        }
        let failed = outcome == Outcome::Failure;
        match &mut self.phase {
            Phase::Closed { window, streak } if outcome != Outcome::Ignore => {
                if failed {
                    streak.add(client);
                } else {
                    *streak = Vote::default();
                }
                let too_many = window.add(client, failed, slow, now, &self.settings);
                if streak.calls >= self.settings.consecutive.into() {
                    return Some(Trip { dominant_client: streak.dominant_client() });
                }
                if too_many {
                    return Some(Trip { dominant_client: window.dominant_client() });
                }
            }
            Phase::HalfOpen { probes_in_flight, passed } => {
                // A probe that outlived its slot still counts, or slow calls could never close it.
                probes_in_flight.retain(|probe| probe.number != number);
                match outcome {
                    Outcome::Ignore => {}
                    _ if failed || slow => return Some(Trip { dominant_client: client }),
                    _ => *passed += 1,
                }
                self.tick(now);
            }
            _ => {}
        }
        None
    }

    /// Takes new settings, which also apply to an opening or a window that is under way.
    #[cfg(feature = "policy")]
    pub(crate) fn reconfigure(&mut self, settings: Settings, now: u64) {
        self.settings = settings;
        if let Phase::Closed { window, .. } = &mut self.phase {
            window.shorten_step(now, &settings);
        }
    }

    fn trip(&mut self, now: u64) {
        let mut random = DefaultHasher::new();
        random.write_u64(self.seed ^ self.latest);
        self.trips = self.trips.saturating_add(1);
        self.enter(Phase::Open { since: now, seed: random.finish() });
    }

    /// The end of the current open period, or 0. The first lasts `open_for`. Each later one
    /// doubles, up to `max_open_for`, minus up to 20% of jitter so that instances do not probe
    /// together.
    fn open_until(&self) -> u64 {
        let Phase::Open { since, seed } = self.phase else { return 0 };
        let Settings { open_for, max_open_for, .. } = self.settings;
        let span = open_for.saturating_mul(1 << (self.trips - 1).min(62)).min(max_open_for);
        since + (span - seed % (span / 5 + 1)).max(open_for)
    }
}
