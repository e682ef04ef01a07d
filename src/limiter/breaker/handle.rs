use std::{error::Error, fmt, future::poll_fn, pin::pin, sync::Arc, task::Poll};

use http::request::Parts;

use super::{
    attempt::Attempt,
    circuit::{Circuit, CircuitConfig, Listener},
    keyed::Circuits,
    machine::{Outcome, Settings, State, isolation::IsolatingMachine, vote::ClientId},
};
use crate::{
    key::{Key, KeyPart, Shape},
    model::{Decision, Reason, Rejection},
    telemetry::Reporter,
    util::{
        clock::{Clock, Sleep},
        hash::random,
        sync::{lock, on_panic},
    },
};

/// The settings that belong to a handle, and not to its circuits.
#[derive(Clone, Copy)]
pub(super) struct CallSettings {
    pub(super) slow_after: Option<u64>,
    pub(super) timeout: Option<u64>,
    pub(super) max_keys: usize,
}

/// A circuit breaker, and the handle to read and force it. Clones share one state.
///
/// ```
/// use tower_weir::{CircuitBreaker, breaker::{CallError, State}};
///
/// # #[tokio::main] async fn main() -> Result<(), tower_weir::ConfigError> {
/// let database = CircuitBreaker::builder().name("database").consecutive_failures(1).build()?;
/// let query = || async { Err::<u32, _>("connection refused") };
///
/// std::assert_matches!(database.call(query()).await, Err(CallError::Failed(_)));
/// std::assert_matches!(database.call(query()).await, Err(CallError::Rejected(_)));
/// assert_eq!(database.state(), State::Open);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct CircuitBreaker {
    pub(super) circuit: Arc<Circuit>,
    pub(crate) reporter: Arc<Reporter>,
    settings: CallSettings,
    /// `None` in the handle of a single key.
    keyed: Option<Arc<Circuits>>,
}

/// Why a call through a [`CircuitBreaker`] failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallError<E> {
    /// The circuit is open, the call timed out, or a [`Shedder`](crate::Shedder) shed it.
    Rejected(Rejection),
    /// The call's own error.
    Failed(E),
}

impl CircuitBreaker {
    pub(super) fn from_parts(
        name: &str,
        machine: Settings,
        settings: CallSettings,
        clock: Clock,
        listener: Option<Listener>,
    ) -> Self {
        let reporter = Arc::new(Reporter::new(name, Reason::CircuitOpen));
        let config = CircuitConfig::new(reporter.name, clock, listener);
        let circuit = Circuit::new(IsolatingMachine::new(machine, random()), config, None);
        Self { circuit, reporter, settings, keyed: Some(Circuits::new(settings.max_keys)) }
    }

    /// Runs `call` unless the circuit is open. An `Err`, a panic and a timeout are failures.
    pub async fn call<T, E>(
        &self,
        call: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T, CallError<E>> {
        self.call_with(
            call,
            |result| if result.is_ok() { Outcome::Success } else { Outcome::Failure },
        )
        .await
    }

    /// Like [`call`](Self::call), where `classify` says what the result means, so that "no such
    /// row" need not be a failure.
    ///
    /// ```
    /// use std::io::ErrorKind;
    /// use tower_weir::{CircuitBreaker, breaker::{Outcome, State}};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let files = CircuitBreaker::builder().consecutive_failures(1).build()?;
    /// let read = async { Err::<String, _>(ErrorKind::NotFound) };
    /// let result = files.call_with(read, |result| match result {
    ///     Ok(_) | Err(ErrorKind::NotFound) => Outcome::Success,
    ///     Err(_) => Outcome::Failure,
    /// });
    /// assert!(result.await.is_err());
    /// assert_eq!(files.state(), State::Closed);
    /// # Ok(()) }
    /// ```
    pub async fn call_with<T, E>(
        &self,
        call: impl IntoFuture<Output = Result<T, E>>,
        classify: impl FnOnce(&Result<T, E>) -> Outcome,
    ) -> Result<T, CallError<E>> {
        let mut attempt = self.attempt(None, None, None).map_err(CallError::Rejected)?;
        let (mut call, mut timeout) = (pin!(call.into_future()), self.timeout());
        let result = poll_fn(|cx| {
            let failed = |attempt: &mut Attempt| attempt.answer(Outcome::Failure);
            match (on_panic(&mut attempt, failed, || call.as_mut().poll(cx)), &mut timeout) {
                (Poll::Pending, Some(timeout)) => timeout.as_mut().poll(cx).map(|()| None),
                (poll, _) => poll.map(Some),
            }
        });
        let Some(result) = result.await else {
            return Err(CallError::Rejected(attempt.time_out()));
        };
        attempt.answer(classify(&result));
        result.map_err(CallError::Failed)
    }

    /// Asks the circuit of `key`, or the handle's own, to admit a call, and reports its answer.
    pub(crate) fn attempt(
        &self,
        key: Option<&Key>,
        client: Option<ClientId>,
        request: Option<&Parts>,
    ) -> Result<Attempt, Rejection> {
        let circuit = key.map_or_else(|| self.circuit.clone(), |key| self.get_circuit(key));
        let call = circuit.admit(client).map_err(|wait| {
            let decision = Decision { wait, ..Decision::refuse(Reason::CircuitOpen) };
            self.reporter.report(&decision, request);
            Rejection::by(self.reporter.name, Reason::CircuitOpen, wait)
        })?;
        let pending_reporter = self.settings.timeout.map(|_| self.reporter.clone());
        if pending_reporter.is_none() {
            self.reporter.count(&Decision::admit(), || None);
        }
        let attempt = Attempt::new(circuit, call, self.settings.slow_after, pending_reporter);
        self.reporter.notify(&Decision::admit(), request, None);
        Ok(attempt)
    }

    /// Ends when a call that starts now has timed out.
    pub(crate) fn timeout(&self) -> Option<Sleep> {
        self.settings.timeout.map(|timeout| self.circuit.config.clock.sleep(timeout))
    }

    /// The state now. With a circuit per key, ask [`for_key`](Self::for_key).
    ///
    /// A circuit that [one client](crate::CircuitBreakerLayer::clients) has opened is `Closed`
    /// again as soon as another client's call succeeds, though the first is still rejected.
    pub fn state(&self) -> State {
        self.circuit.step(|machine| {
            machine.tick(self.circuit.config.clock.now());
            machine.state()
        })
    }

    /// Rejects every call, of every key, until [`reset`](Self::reset).
    pub fn force_open(&self) {
        self.update_all(|machine| machine.force(Some(State::Open)));
    }

    /// Admits every call, of every key, until [`reset`](Self::reset).
    pub fn force_closed(&self) {
        self.update_all(|machine| machine.force(Some(State::Closed)));
    }

    /// Ends any forcing, and starts again from closed with no history.
    pub fn reset(&self) {
        self.update_all(|machine| machine.force(None));
    }

    /// The handle of one key's circuit, which acts on that circuit alone.
    ///
    /// Once a layer has set [`per_key`](crate::CircuitBreakerLayer::per_key), `key` is named as for
    /// [a rate limit's limiter](crate::RateLimitLayer::limiter). If layers with different kinds of
    /// key share the breaker, the last to set it decides.
    ///
    /// ```
    /// # use tower_weir::{CircuitBreaker, breaker::State};
    /// let vendors = CircuitBreaker::default();
    /// vendors.for_key("payments").force_open();
    /// assert_eq!(vendors.for_key("payments").state(), State::Open);
    /// assert_eq!(vendors.for_key("mail").state(), State::Closed);
    /// ```
    pub fn for_key(&self, key: impl KeyPart) -> Self {
        let key = Key::from_name(key, self.key_shape().as_deref());
        Self { circuit: self.get_circuit(&key), keyed: None, ..self.clone() }
    }

    fn key_shape(&self) -> Option<Arc<Shape>> {
        self.keyed.as_ref()?.key_shape.load_full()
    }

    /// Sets how `for_key` reads its argument, in every clone.
    pub(crate) fn set_key_shape(&self, shape: Option<Shape>) {
        if let Some(keyed) = &self.keyed {
            keyed.key_shape.store(shape.map(Arc::new));
        }
    }

    pub(crate) fn rename(&mut self, name: &str) {
        Arc::make_mut(&mut self.reporter).rename(name);
        self.circuit.config.rename(self.reporter.name);
    }

    fn get_circuit(&self, key: &Key) -> Arc<Circuit> {
        match &self.keyed {
            Some(keyed) => keyed.get_or_create(key, &self.circuit),
            None => self.circuit.clone(),
        }
    }

    /// Reuses the circuits of `old`. The returned closure applies the new settings to them.
    #[cfg(feature = "policy")]
    pub(crate) fn continuing(self, old: &Self) -> (Self, impl FnOnce() + use<>) {
        let settings = lock(&self.circuit.machine).settings();
        let this = Self { circuit: old.circuit.clone(), keyed: old.keyed.clone(), ..self };
        let handle = this.clone();
        let commit = move || {
            let now = handle.circuit.config.clock.now();
            handle
                .keyed
                .iter()
                .for_each(|keyed| keyed.table.set_max_len(handle.settings.max_keys, ()));
            handle.update_all(|machine| machine.reconfigure(settings, now));
        };
        (this, commit)
    }

    fn update_all(&self, change: impl Fn(&mut IsolatingMachine)) {
        self.circuit.step(&change);
        for circuit in self.keyed.iter().flat_map(|keyed| keyed.list()) {
            circuit.step(&change);
        }
    }
}

impl fmt::Debug for CircuitBreaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = lock(&self.circuit.machine).state();
        let name = &self.reporter.name;
        f.debug_struct("CircuitBreaker").field("name", name).field("state", &state).finish()
    }
}

impl<E: fmt::Display> fmt::Display for CallError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(rejection) => rejection.fmt(f),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl<E: Error> Error for CallError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        if let Self::Failed(error) = self { error.source() } else { None }
    }
}
