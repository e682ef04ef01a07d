//! Finds the limit on requests in flight. It takes the time as an argument and does no I/O.
//!
//! Once a service is busy, more requests in flight add only latency. So the controller knows the
//! `baseline`, the latency with no queue inside, and steers the limit to where latency is 1.5
//! times that. It acts once for each [`SampleWindow`] of samples.
//!
//! Latency alone cannot tell a queue from a dependency that has become slower for good. A *probe*
//! can: cut the limit, and watch the throughput. If that holds up, the permits were only a queue, so
//! cut again. If it falls, the queue is gone, and the latency now is the baseline. The baseline
//! rises in no other way, so it never comes to accept an overload.

#[cfg(test)]
mod tests;

use super::window::{Hold, Sample, SampleWindow, Summary};

/// The latency to steer for, as a multiple of the baseline.
const TOLERANCE: f64 = 1.5;
/// The gain after an overshoot, after a new baseline, and at most.
const SLOW_GAIN: f64 = 0.5;
const FAST_GAIN: f64 = 16.0;
const MAX_GAIN: f64 = 64.0;
/// ln(target / latency) when latency is five times the target.
const FAR_OVER: f64 = -1.6;
/// The samples in a window that may set the baseline, and in any other.
const MANY_SAMPLES: f64 = 50.0;
const MIN_SAMPLES: f64 = 20.0;
/// About how many windows shed between two routine probes.
const PROBE_EVERY: u64 = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Bounds {
    pub(super) initial: u32,
    pub(super) min: u32,
    pub(super) max: u32,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { initial: 20, min: 1, max: u32::MAX }
    }
}

pub(super) struct Controller {
    pub(super) bounds: Bounds,
    limit: f64,
    /// The mean of ln(latency) with no queue inside. `None` until the first window closes.
    baseline: Option<f64>,
    /// Whether the baseline comes from a probe, or from a start with permits to spare. If not, it may
    /// have been taken in overload.
    is_measured: bool,
    /// The share of the gap to the target that one window closes. It doubles while the gap stays
    /// on one side, and starts again once that is crossed.
    gain: f64,
    is_rising: bool,
    probe: Option<BeforeCut>,
    /// The windows that may still shed before the next routine probe.
    probe_in: u64,
    /// The last window's mean of ln(latency).
    recent: Option<f64>,
    hold: Hold,
    window: SampleWindow,
    /// Samples still to pass over, since their requests ran under an earlier limit.
    skip: usize,
    last_closed: u64,
    /// Whether the last window was neither full nor a probe.
    was_calm: bool,
    /// How many samples in a row have found the limit reached and someone waiting.
    full_streak: u32,
}

#[derive(Clone, Copy)]
struct BeforeCut {
    limit: f64,
    goodput: f64,
}

impl Controller {
    pub(super) fn new(bounds: Bounds) -> Self {
        Self {
            bounds,
            limit: bounds.initial.clamp(bounds.min, bounds.max).into(),
            baseline: None,
            is_measured: false,
            gain: FAST_GAIN,
            is_rising: true,
            probe: None,
            probe_in: 2,
            recent: None,
            hold: Hold::default(),
            window: SampleWindow::default(),
            skip: 20,
            last_closed: 0,
            was_calm: false,
            full_streak: 0,
        }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit.ceil() as usize
    }

    #[cfg(feature = "policy")]
    pub(super) fn set_bounds(&mut self, bounds: Bounds) {
        // A new `initial` still applies if nothing has been learned yet.
        let restarts = self.baseline.is_none() && bounds.initial != self.bounds.initial;
        self.bounds = bounds;
        self.set_limit(if restarts { bounds.initial.into() } else { self.limit });
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.clamp(self.bounds.min.into(), self.bounds.max.into());
    }

    /// The limit before the latest cut of a probe, or 0 if there is no probe.
    pub(super) fn limit_before_cut(&self) -> usize {
        self.probe.map_or(0, |before| before.limit as usize)
    }

    /// The typical latency with no queue inside, in seconds.
    pub(super) fn baseline(&self) -> Option<f64> {
        self.baseline.map(f64::exp)
    }

    /// The typical latency of late, queue and all, in seconds.
    pub(super) fn recent(&self) -> Option<f64> {
        self.recent.map(f64::exp)
    }

    /// How long a permit is typically held, in seconds.
    pub(super) fn hold(&self) -> f64 {
        self.hold.seconds()
    }

    pub(super) fn record_shed(&mut self) {
        self.window.has_shed = true;
    }

    /// Doubles the limit, unless a probe is under way or latency is over the target.
    pub(super) fn double(&mut self) {
        let rise = self.recent.zip(self.baseline).map_or(0.0, |(recent, base)| recent - base);
        if self.probe.is_none() && rise <= TOLERANCE.ln() {
            self.set_limit(2.0 * self.limit);
        }
    }

    pub(super) fn record(&mut self, sample: Sample, now: u64) {
        let is_full = sample.has_waiters && sample.in_flight >= self.limit();
        self.full_streak = if is_full { self.full_streak.saturating_add(1) } else { 0 };
        // A queue has formed, and the samples from before it would hide that.
        if self.was_calm && self.full_streak >= 5 {
            (self.was_calm, self.window) = (false, SampleWindow::new(now));
            return;
        }
        if self.skip > 0 {
            let is_fresh = sample.started >= self.last_closed;
            self.skip -= usize::from(is_fresh || sample.in_flight <= self.limit() + 1);
            self.window = SampleWindow::new(now);
            return;
        }
        self.window.add(sample, is_full);
        if let Some(summary) = self.summary_if_sure(now) {
            self.close(summary, sample.has_waiters, now);
        }
    }

    /// A window lasts until its level is known well enough, which is sooner if that is far off.
    fn summary_if_sure(&self, now: u64) -> Option<Summary> {
        let (age, hold) = (self.window.age(now), self.hold());
        let least = if self.baseline.is_some() { MIN_SAMPLES } else { MANY_SAMPLES };
        if age < hold.max(0.05) || self.window.count < least {
            return None;
        }
        let seen = self.window.summary(now);
        let gap = |baseline: f64| (baseline + TOLERANCE.ln() - seen.level).abs();
        let distance = self.baseline.filter(|_| self.probe.is_none()).map_or(0.0, gap);
        (seen.noise <= (distance / 4.0).max(0.07) || age > (2.0 * hold).max(0.5)).then_some(seen)
    }

    fn close(&mut self, seen: Summary, has_waiters: bool, now: u64) {
        let mut baseline = self.baseline.unwrap_or(seen.level + 2.0 * seen.noise);
        let (old_limit, probe) = (self.limit, self.probe.take());
        if probe.is_none() && self.window.count >= MANY_SAMPLES {
            baseline = baseline.min(seen.level + 3.0 * seen.noise);
        }
        if self.baseline.replace(baseline).is_none() && seen.in_flight < self.limit * 0.75 {
            (self.is_measured, self.probe_in) = (true, PROBE_EVERY);
        }
        // Above zero while latency is under the target.
        let headroom = baseline + TOLERANCE.ln() - seen.level;
        let cuts = match probe {
            Some(before) => self.judge_cut(before, seen, baseline, now),
            None if seen.is_full => self.steer(seen, headroom),
            None => {
                // An unused limit is never lowered. It is kept clear of the load, for bursts, unless
                // that would only let in a client that is being held back.
                if headroom > 0.0 && !has_waiters {
                    self.limit = self.limit.max(2.0 * seen.in_flight);
                }
                false
            }
        };
        if cuts {
            self.probe = Some(BeforeCut { limit: self.limit, goodput: seen.goodput });
            self.limit *= headroom.exp().clamp(0.25, 0.5);
        } else if probe.is_none() {
            self.hold.blend(self.window.hold);
        }
        self.set_limit(self.limit);
        let has_moved = seen.is_full && (self.limit / old_limit).ln().abs() > 0.2;
        self.skip = if cuts || has_moved { self.limit() } else { 0 };
        self.was_calm = !seen.is_full && probe.is_none();
        self.recent = Some(seen.level);
        (self.window, self.last_closed) = (SampleWindow::new(now), now);
    }

    /// Moves the limit towards the target after a full window. Returns true to probe instead.
    fn steer(&mut self, seen: Summary, headroom: f64) -> bool {
        if (headroom > 0.0) != self.is_rising {
            self.gain = SLOW_GAIN;
        } else if headroom.abs() > 1.5 * seen.noise {
            self.gain = (2.0 * self.gain).min(MAX_GAIN);
        }
        self.is_rising = headroom > 0.0;
        // By Little's law, rate x (target - latency) is the permits short of the target.
        let step = self.gain * seen.rate * seen.level.exp() * headroom.exp_m1();
        if self.window.has_shed && headroom < 0.2 {
            self.probe_in = self.probe_in.saturating_sub(1);
        }
        // A large step down is taken as a probe, in case the baseline is what has changed.
        let probes = step < -0.4 * self.limit || headroom < FAR_OVER || self.probe_in == 0;
        if !probes {
            self.limit += step.min(self.limit);
        }
        probes
    }

    /// Judges a probe's latest cut. Returns true to cut again, or else ends the probe.
    fn judge_cut(&mut self, before: BeforeCut, seen: Summary, baseline: f64, now: u64) -> bool {
        // While a queue is left, throughput does not fall at all. The rest of the margin is for noise.
        let was_free = seen.goodput >= before.goodput * 0.7;
        let confirms =
            self.is_measured && (seen.level - baseline).abs() < (2.0 * seen.noise).max(0.2);
        if was_free && !confirms && self.limit > self.bounds.min.into() {
            return true;
        }
        self.limit = (self.limit * (before.goodput / seen.goodput).max(2.0)).min(before.limit);
        (self.is_measured, self.is_rising) = (true, true);
        // The microseconds serve as dice, so that the probes of a fleet drift apart.
        let interval = PROBE_EVERY * 3 / 4 + now % (PROBE_EVERY / 2 + 1);
        (self.baseline, self.gain, self.probe_in) = match confirms {
            true => (Some(baseline.midpoint(seen.level)), SLOW_GAIN, interval),
            false => (Some(seen.level), FAST_GAIN, interval / 4),
        };
        false
    }
}
