use std::{fmt, sync::Arc, time::Duration};

use super::{
    circuit::{Change, Listener},
    handle::{CallSettings, CircuitBreaker},
    machine::Settings,
};
use crate::util::{
    clock::{Clock, micros},
    error::{ConfigError, require},
};

impl CircuitBreaker {
    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::builder().assemble()
    }
}

/// The settings of a [`CircuitBreaker`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    name: String,
    failure_rate: f64,
    slow: Option<(Duration, f64)>,
    window: Duration,
    min_calls: u32,
    consecutive: Option<u32>,
    open_for: Duration,
    max_open_for: Option<Duration>,
    probes: u32,
    probe_timeout: Duration,
    timeout: Option<Duration>,
    max_keys: usize,
    clock: Clock,
    listener: Option<Listener>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            name: "default".into(),
            failure_rate: 0.5,
            slow: None,
            window: Duration::from_secs(30),
            min_calls: 20,
            consecutive: None,
            open_for: Duration::from_secs(5),
            max_open_for: None,
            probes: 3,
            probe_timeout: Duration::from_secs(10),
            timeout: None,
            max_keys: 10_000,
            clock: Clock::default(),
            listener: None,
        }
    }
}

impl Builder {
    /// The name in logs and metrics.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Opens when this share of the window's calls failed. Default 0.5.
    pub fn failure_rate(self, failure_rate: f64) -> Self {
        Self { failure_rate, ..self }
    }

    /// Opens when the share `rate` of the window's calls took longer than `threshold` to answer.
    /// Off by default.
    ///
    /// ```
    /// # use std::time::Duration;
    /// // Opens when 80% of calls take over 2 s.
    /// let builder = tower_weir::CircuitBreaker::builder().slow_calls(Duration::from_secs(2), 0.8);
    /// ```
    pub fn slow_calls(self, threshold: Duration, rate: f64) -> Self {
        Self { slow: Some((threshold, rate)), ..self }
    }

    /// How far back the rates look. Default 30 s.
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// The rates count only once the window holds this many calls. Default 20.
    pub fn min_calls(self, min_calls: u32) -> Self {
        Self { min_calls, ..self }
    }

    /// Opens after this many failures in a row, however slowly they come. By default the same as
    /// `min_calls`.
    pub fn consecutive_failures(self, count: u32) -> Self {
        Self { consecutive: Some(count), ..self }
    }

    /// How long it stays open the first time. Default 5 s.
    pub fn open_for(self, open_for: Duration) -> Self {
        Self { open_for, ..self }
    }

    /// The open time doubles after each failed probe, up to this. By default 60 s, or `open_for`
    /// if that is longer.
    pub fn max_open_for(self, max: Duration) -> Self {
        Self { max_open_for: Some(max), ..self }
    }

    /// How many calls half-open admits. All must succeed to close it. Default 3.
    pub fn probes(self, probes: u32) -> Self {
        Self { probes, ..self }
    }

    /// A probe with no answer gives up its slot after this. Default 10 s.
    pub fn probe_timeout(self, probe_timeout: Duration) -> Self {
        Self { probe_timeout, ..self }
    }

    /// Cancels a call that has not answered after this, and counts it as failed. In a layer it
    /// includes the wait for the inner service to be ready, and the answer is 504. Off by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// With a circuit per key, keeps at most this many, and drops closed ones first. Default
    /// 10,000.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// Takes the time from `clock`.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self }
    }

    /// Calls `listener` after each change of state, outside any lock. A panic in it fails only the
    /// calling task, and is discarded if that task is already unwinding.
    pub fn on_change(self, listener: impl Fn(&Change<'_>) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// Fails if a setting is out of range.
    pub fn build(self) -> Result<CircuitBreaker, ConfigError> {
        self.check()?;
        Ok(self.assemble())
    }

    /// A description that completes the sentence "A circuit breaker ...".
    #[cfg(feature = "policy")]
    pub(crate) fn describe(&self) -> String {
        let Self { open_for, min_calls, window, probes, .. } = self;
        let slow = self
            .slow
            .map(|(after, rate)| format!(", or {}% take over {after:?}", (rate * 100.0) as f32));
        let timeout = self.timeout.map(|timeout| format!(", and cancels calls after {timeout:?}"));
        format!(
            "opens for {open_for:?} when {}% of {min_calls} or more calls in {window:?} fail{}, or {} in a row. \
             It then tries {probes}{}",
            (self.failure_rate * 100.0) as f32,
            slow.unwrap_or_default(),
            self.consecutive.unwrap_or(*min_calls),
            timeout.unwrap_or_default(),
        )
    }

    fn check(&self) -> Result<(), ConfigError> {
        let (slow_after, slow_rate) = self.slow.unzip();
        for (name, rate) in
            [("failure_rate", Some(self.failure_rate)), ("the slow-call rate", slow_rate)]
        {
            let rate = rate.unwrap_or(1.0);
            require!(
                rate > 0.0 && rate <= 1.0,
                "{name} is {rate}: use a share above 0 and up to 1, such as 0.5 for half"
            );
        }
        let counts = [
            ("min_calls", self.min_calls as usize),
            ("consecutive_failures", self.consecutive.unwrap_or(1) as usize),
            ("probes", self.probes as usize),
            ("max_keys", self.max_keys),
        ];
        for (name, count) in counts {
            require!(count > 0, "{name} is 0: use 1 or more");
        }
        let durations = [
            ("window", Some(self.window)),
            ("open_for", Some(self.open_for)),
            ("probe_timeout", Some(self.probe_timeout)),
            ("timeout", self.timeout),
            ("the slow-call threshold", slow_after),
        ];
        for (name, duration) in durations {
            require!(
                duration != Some(Duration::ZERO),
                "{name} is 0: use a longer time, such as 5s"
            );
        }
        let (open_for, max_open_for) = (self.open_for, self.max_open_for.unwrap_or(Duration::MAX));
        require!(
            open_for <= max_open_for,
            "max_open_for is {max_open_for:?}: raise it to open_for, {open_for:?}, or more"
        );
        Ok(())
    }

    fn assemble(self) -> CircuitBreaker {
        let default_max_open_for = self.open_for.max(Duration::from_mins(1));
        let settings = Settings {
            failure_rate: self.failure_rate,
            slow_rate: self.slow.map_or(1.0, |slow| slow.1),
            window: micros(self.window),
            min_calls: self.min_calls,
            consecutive: self.consecutive.unwrap_or(self.min_calls),
            open_for: micros(self.open_for),
            max_open_for: micros(self.max_open_for.unwrap_or(default_max_open_for)),
            probes: self.probes,
            probe_timeout: micros(self.probe_timeout),
        };
        let calls = CallSettings {
            slow_after: self.slow.map(|slow| micros(slow.0)),
            timeout: self.timeout.map(micros),
            max_keys: self.max_keys,
        };
        CircuitBreaker::from_parts(&self.name, settings, calls, self.clock, self.listener)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).finish_non_exhaustive()
    }
}
