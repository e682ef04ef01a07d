//! The latencies of a run of requests, summed. Latency is judged by its logarithm, so that a heavy
//! tail does not pass for a queue.

use crate::util::clock::SECOND;

/// One request that has given up its permit.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) started: u64,
    /// How long it held the permit, in seconds.
    pub(super) latency: f64,
    /// False if it failed, or its caller gave up.
    pub(super) is_good: bool,
    /// The permits that were taken, its own included.
    pub(super) in_flight: usize,
    /// Whether anyone was waiting for a permit.
    pub(super) has_waiters: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct SampleWindow {
    opened: u64,
    pub(super) count: f64,
    good: f64,
    /// The samples that found the limit reached and someone waiting.
    full: f64,
    in_flight: f64,
    logs: f64,
    log_squares: f64,
    pub(super) hold: Hold,
    pub(super) has_shed: bool,
}

/// How long the permits that are taken at any moment are held: sum(r²) / sum(r) over latencies r.
/// Slow requests weigh more than in a mean, as they do in the permits.
#[derive(Clone, Copy, Default)]
pub(super) struct Hold {
    sum: f64,
    squares: f64,
}

impl Hold {
    pub(super) fn seconds(self) -> f64 {
        if self.sum > 0.0 { self.squares / self.sum } else { 0.0 }
    }

    /// Adds a later window's sums, after weighting the earlier ones by 0.75.
    pub(super) fn blend(&mut self, later: Self) {
        self.sum = 0.75 * self.sum + later.sum;
        self.squares = 0.75 * self.squares + later.squares;
    }
}

/// What a window measured.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    /// The mean of ln(latency), and its standard error.
    pub(super) level: f64,
    pub(super) noise: f64,
    /// Releases a second: all of them, and the good ones.
    pub(super) rate: f64,
    pub(super) goodput: f64,
    pub(super) in_flight: f64,
    /// Whether the limit was what held the load back, for most of the window.
    pub(super) is_full: bool,
}

impl SampleWindow {
    pub(super) fn new(now: u64) -> Self {
        Self { opened: now, ..Self::default() }
    }

    pub(super) fn add(&mut self, sample: Sample, is_full: bool) {
        let log = sample.latency.ln();
        self.count += 1.0;
        self.good += f64::from(sample.is_good);
        self.full += f64::from(is_full);
        self.in_flight += sample.in_flight as f64;
        self.logs += log;
        self.log_squares += log * log;
        self.hold.sum += sample.latency;
        self.hold.squares += sample.latency * sample.latency;
    }

    /// In seconds.
    pub(super) fn age(&self, now: u64) -> f64 {
        now.saturating_sub(self.opened) as f64 / SECOND as f64
    }

    /// It must hold a sample, and be older than zero.
    pub(super) fn summary(&self, now: u64) -> Summary {
        let (level, age) = (self.logs / self.count, self.age(now));
        // The 1 keeps a few equal samples from passing for certainty.
        let spread = (self.log_squares - self.count * level * level).max(0.0) + 1.0;
        Summary {
            level,
            noise: spread.sqrt() / self.count,
            rate: self.count / age,
            goodput: self.good / age,
            in_flight: self.in_flight / self.count,
            is_full: self.full > self.count / 2.0,
        }
    }
}
