//! The metrics of one limiter. Every label comes from its configuration.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwapOption;
use metrics::{
    Counter, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};

use crate::{
    model::{Decision, Reason},
    util::{
        clock::{Clock, SECOND},
        key_table::Stats,
        sync::lock,
    },
};

/// How long a counter's handle is reused. An exporter with an idle timeout forgets a quiet series,
/// and what is added to the old handle is then lost.
const HANDLE_LIFETIME: u64 = SECOND / 100;
const ADMITTED: usize = Reason::Shed as usize + 1;
const DELAYED: usize = ADMITTED + 1;

pub(super) struct Meters {
    name: &'static str,
    default_reason: Reason,
    dry_run: bool,
    /// Each outcome's counter, and when to look it up again. Rejections are indexed by `Reason`.
    outcomes: [ArcSwapOption<(Counter, u64)>; DELAYED + 1],
    clock: Clock,
    next_refresh: AtomicU64,
}

impl Meters {
    pub(super) fn new(name: &'static str, default_reason: Reason, dry_run: bool) -> Self {
        let (outcomes, clock, next_refresh) = Default::default();
        Self { name, default_reason, dry_run, outcomes, clock, next_refresh }
    }

    pub(super) fn record(&self, decision: &Decision, stats: impl FnOnce() -> Option<Stats>) {
        let now = self.clock.now();
        let (index, outcome) = match decision.reason {
            Some(reason) => (reason as usize, reason.label()),
            None if decision.wait == 0 => (ADMITTED, "admitted"),
            None => {
                histogram!("weir_delay_seconds", "limiter" => self.name).record(decision.delay());
                (DELAYED, "delayed")
            }
        };
        match self.outcomes[index].load().as_deref() {
            Some((counter, expires)) if now < *expires => counter.increment(1),
            _ => {
                let counter = self.decisions(outcome);
                counter.increment(1);
                self.outcomes[index].store(Some(Arc::new((counter, now + HANDLE_LIFETIME))));
            }
        }
        if now >= self.next_refresh.load(Relaxed) {
            self.next_refresh.store(now + SECOND, Relaxed);
            self.refresh(stats());
        }
    }

    fn decisions(&self, outcome: &'static str) -> Counter {
        let layer = match self.default_reason {
            Reason::RateLimited => "rate_limit",
            Reason::CircuitOpen => "breaker",
            Reason::Shed => "shedding",
            _ => "in_flight",
        };
        counter!(
            "weir_decisions_total",
            "limiter" => self.name,
            "layer" => layer,
            "outcome" => outcome,
            "dry_run" => if self.dry_run { "true" } else { "false" },
        )
    }

    /// Publishes what does not change with each decision.
    fn refresh(&self, stats: Option<Stats>) {
        describe();
        // A series that starts at zero lets a rate show the first rejections.
        self.decisions(self.default_reason.label()).increment(0);
        if self.default_reason == Reason::CircuitOpen {
            add_open_circuits(self.name, 0);
        }
        if let Some(stats) = stats {
            let limiter = [("limiter", self.name)];
            gauge!("weir_tracked_keys", &limiter).set(stats.keys as f64);
            counter!("weir_evictions_total", &limiter).absolute(stats.evicted);
            counter!("weir_forgiven_total", &limiter).absolute(stats.forgiven);
        }
    }
}

/// The sums are kept here and not in the gauge, which an exporter may forget while it is idle.
pub(crate) fn add_open_circuits(name: &'static str, change: i64) {
    static OPEN: Mutex<BTreeMap<&'static str, i64>> = Mutex::new(BTreeMap::new());
    let gauge = gauge!("weir_open_circuits", "limiter" => name);
    let mut open = lock(&OPEN);
    let count = open.entry(name).or_default();
    *count += change;
    gauge.set(*count as f64);
}

/// The gauges of one shedder's limit and requests in flight.
#[derive(Default)]
pub(crate) struct ShedGauges {
    next_refresh: AtomicU64,
    shows_idle: AtomicBool,
}

impl ShedGauges {
    /// Sets the gauges at most ten times a second, and when the last permit is released.
    pub(crate) fn publish(&self, name: &'static str, limit: usize, in_flight: usize, now: u64) {
        if now >= self.next_refresh.load(Relaxed)
            || in_flight == 0 && !self.shows_idle.load(Relaxed)
        {
            self.next_refresh.store(now + SECOND / 10, Relaxed);
            self.shows_idle.store(in_flight == 0, Relaxed);
            gauge!("weir_shed_limit", "limiter" => name).set(limit as f64);
            gauge!("weir_shed_in_flight", "limiter" => name).set(in_flight as f64);
        }
    }
}

pub(crate) fn count_shed(name: &'static str, priority: &'static str, dry_run: bool) {
    let dry_run = if dry_run { "true" } else { "false" };
    counter!("weir_shed_total", "limiter" => name, "priority" => priority, "dry_run" => dry_run)
        .increment(1);
}

/// Gives the recorder each metric's HELP text.
fn describe() {
    describe_counter!("weir_decisions_total", "Requests that a limiter decided, by outcome.");
    describe_histogram!("weir_delay_seconds", "Waits in a leaky bucket or a queue.");
    describe_gauge!("weir_tracked_keys", "Keys held in memory.");
    describe_counter!("weir_evictions_total", "Keys dropped at max_keys while they had usage.");
    describe_counter!("weir_forgiven_total", "Evicted keys that were limited or banned.");
    describe_counter!("weir_plan_lookup_failures_total", "Requests whose plan lookup failed.");
    describe_gauge!("weir_open_circuits", "Circuits that are not closed.");
    describe_gauge!("weir_shed_limit", "The requests that shedding now lets run at once.");
    describe_gauge!("weir_shed_in_flight", "The requests that count against that limit.");
    describe_counter!("weir_shed_total", "Requests that were shed, by priority.");
    describe_histogram!("weir_redis_latency_seconds", "The round trip of a group of script calls.");
    describe_counter!("weir_redis_decisions_total", "Requests, by whether they waited for Redis.");
    describe_counter!("weir_redis_errors_total", "Calls and probes that failed.");
    describe_counter!("weir_redis_fallbacks_total", "Decisions made without Redis.");
    describe_counter!("weir_redis_lost_total", "Settlements that may not have reached Redis.");
    describe_gauge!("weir_redis_eviction_enabled", "1 while Redis's policy lets it evict keys.");
    describe_counter!("weir_redis_evicted_keys_total", "Keys that Redis evicted, of any client.");
    describe_gauge!("weir_redis_down", "1 while the failure mode applies to any key.");
}
