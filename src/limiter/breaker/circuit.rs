//! A running circuit: the state machine behind a lock, with a clock and its listeners.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering},
};

use super::machine::{
    State,
    isolation::{AdmittedCall, IsolatingMachine},
    vote::ClientId,
};
use crate::{
    key::Key,
    util::{
        clock::Clock,
        sync::{call_from_drop, lock},
    },
};

pub(super) type Listener = Arc<dyn Fn(&Change<'_>) + Send + Sync>;

/// A change of state, as [`Builder::on_change`](crate::breaker::Builder::on_change) sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// The state before.
    pub from: State,
    /// The state now.
    pub to: State,
    /// Whose circuit it is, if there is one per key.
    pub key: Option<&'a Key>,
}

/// What all the circuits of one breaker share.
pub(super) struct CircuitConfig {
    pub(super) clock: Clock,
    listener: Option<Listener>,
    /// The name in the log and on the gauge, and how many circuits are not closed.
    open: Mutex<(&'static str, i64)>,
}

pub(super) struct Circuit {
    /// The machine's call number while it is closed for every client, and zero otherwise, so that
    /// admission takes no lock.
    number_if_closed: AtomicU64,
    pub(super) machine: Mutex<IsolatingMachine>,
    pub(super) config: Arc<CircuitConfig>,
    key: Option<Key>,
}

impl Circuit {
    pub(super) fn new(
        machine: IsolatingMachine,
        config: Arc<CircuitConfig>,
        key: Option<Key>,
    ) -> Arc<Self> {
        let number_if_closed = AtomicU64::new(machine.number_if_closed().unwrap_or(0));
        config.add_open((machine.state() != State::Closed).into());
        Arc::new(Self { number_if_closed, machine: Mutex::new(machine), config, key })
    }

    /// Whether it is closed for every client.
    pub(super) fn is_closed(&self) -> bool {
        self.number_if_closed.load(Ordering::Acquire) != 0
    }

    /// Runs one step of the machine, and reports any change once the lock is released.
    pub(super) fn step<T>(&self, step: impl FnOnce(&mut IsolatingMachine) -> T) -> T {
        let mut machine = lock(&self.machine);
        let from = machine.state();
        let result = step(&mut machine);
        let to = machine.state();
        self.number_if_closed.store(machine.number_if_closed().unwrap_or(0), Ordering::Release);
        drop(machine);
        if from != to {
            self.config.report_change(&Change { from, to, key: self.key.as_ref() });
        }
        result
    }

    /// The admitted call, or the retry time.
    pub(super) fn admit(&self, client: Option<ClientId>) -> Result<AdmittedCall, u64> {
        match self.number_if_closed.load(Ordering::Acquire) {
            0 => self.step(|machine| machine.admit(client, self.config.clock.now())),
            number => Ok(AdmittedCall::shared(number, client)),
        }
    }
}

impl Drop for Circuit {
    fn drop(&mut self) {
        let state = lock(&self.machine).state();
        call_from_drop(|| _ = self.config.add_open(-i64::from(state != State::Closed)));
    }
}

impl CircuitConfig {
    pub(super) fn new(name: &'static str, clock: Clock, listener: Option<Listener>) -> Arc<Self> {
        Arc::new(Self { clock, listener, open: Mutex::new((name, 0)) })
    }

    /// Moves the open circuits to the gauge of another name.
    pub(super) fn rename(&self, name: &'static str) {
        let mut open = lock(&self.open);
        let (old, count) = *open;
        open.0 = name;
        drop(open);
        publish(old, -count);
        publish(name, count);
    }

    fn report_change(&self, change: &Change<'_>) {
        let Change { from, to, .. } = *change;
        let breaker =
            self.add_open(i64::from(from == State::Closed) - i64::from(to == State::Closed));
        if to == State::Open {
            tracing::warn!(breaker, ?from, ?to, "circuit opened");
        } else {
            tracing::info!(breaker, ?from, ?to, "circuit changed state");
        }
        if let Some(listener) = &self.listener {
            listener(change);
        }
    }

    /// Adds `change` to the count of open circuits, and returns the breaker's name.
    fn add_open(&self, change: i64) -> &'static str {
        let mut open = lock(&self.open);
        open.1 += change;
        let name = open.0;
        drop(open);
        publish(name, change);
        name
    }
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
fn publish(name: &'static str, change: i64) {
    #[cfg(feature = "metrics")]
    if change != 0 {
        crate::telemetry::meters::add_open_circuits(name, change);
    }
}
