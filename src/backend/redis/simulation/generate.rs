//! Draws a configuration, and then phases of traffic with a fault in each.

use std::time::Duration;

use super::{
    fleet::{Counts, Fleet, KEY_COUNT},
    network::FaultKind,
    *,
};
use crate::{
    algorithm::{AlgorithmConfig, FixedWindow, SlidingLog, SlidingWindow},
    model::{Calendar, Op, Quota},
};

struct Scenario {
    fleet: Fleet,
    instance_count: usize,
    /// The full quota, and the one that a reload may lower it to.
    quotas: [Quota; 2],
    count: u32,
}

impl Scenario {
    fn draw(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(!seed);
        let configs: [AlgorithmConfig; 4] = [
            SlidingWindow::default().into(),
            SlidingWindow::default().into(),
            FixedWindow.into(),
            SlidingLog.into(),
        ];
        let config = configs[random.usize(..4)];
        let count = [100, 4_095, 100, 5_000, 9_000][random.usize(..5)];
        let (shape, instance_count) = (random.u8(..4), [1, 2, 5, 20, 50][random.usize(..5)]);
        let build_quota = |count: u32| match shape {
            0 => Quota::per_minute(count),
            1 => Quota::per(count, Duration::from_secs(10)).and(Quota::per_minute(2 * count)),
            2 => Quota::per_minute(count)
                .and(Quota::calendar(u64::from(count) * 20, Calendar::day())),
            _ => Quota::calendar(u64::from(count) * 3, Calendar::day()),
        };
        let quotas = [count, count - count / 8].map(build_quota);
        Self {
            fleet: Fleet::new(config, quotas[0], instance_count, seed),
            instance_count,
            quotas,
            count,
        }
    }

    fn inject_fault(&mut self) {
        let fleet = &mut self.fleet;
        let (instance, key) =
            (fleet.random.usize(..self.instance_count), fleet.random.usize(..KEY_COUNT));
        let nodes = if fleet.random.bool() { key..key + 1 } else { 0..KEY_COUNT };
        let (kind, durations) = match fleet.random.u8(..12) {
            0..3 => (FaultKind::Pause, 10 * MILLI..SECOND),
            3 => (FaultKind::Pause, SECOND..5 * SECOND),
            4 | 5 => (FaultKind::Outage, 100 * MILLI..2 * MINUTE),
            6..9 => return fleet.crash(instance),
            9 | 10 => {
                fleet.apply(instance, key, Op::Block { duration: Duration::from_secs(20) });
                fleet.advance(50 * MILLI);
                (FaultKind::Outage, 100 * MILLI..MINUTE)
            }
            _ => return fleet.lost_reply_rate = 5,
        };
        let duration = fleet.random.u64(durations);
        nodes.for_each(|node| fleet.schedule_fault(node, kind, duration));
        // A burst of parallel requests to one instance, which may be more than its share.
        let delay = fleet.random.u64(..duration.min(SECOND));
        fleet.advance(delay);
        (0..fleet.random.u32(..=self.count / 16 + 20))
            .for_each(|_| fleet.acquire(instance, key, 1, false));
    }

    fn run_phase(&mut self) {
        let random = &mut self.fleet.random;
        let max_cost = if random.u8(..3) == 0 { 3 } else { 1 };
        let max_load = self.count * [1, 1, 1, 4][random.usize(..4)];
        let request_count = random.u32(self.count / 4..max_load) / max_cost;
        let duration = [SECOND, 10 * SECOND, 90 * SECOND][random.usize(..3)];
        let (max_gap, busy_count) =
            (2 * duration / u64::from(request_count), random.usize(1..=self.instance_count));
        let (fault_indexes, refund_rate) =
            ([(); 2].map(|()| random.u32(..request_count)), random.u8(..3) * 10);
        (self.fleet.latency, self.fleet.lost_reply_rate) =
            ([100, MILLI, 10 * MILLI][random.usize(..3)], 0);
        for index in 0..request_count {
            let fleet = &mut self.fleet;
            let (instance, key) =
                (fleet.random.usize(..busy_count), usize::from(fleet.random.u8(..8) == 0));
            match fleet.random.u32(..2_000) {
                0 => fleet.reload(instance, self.quotas[usize::from(index % 3 == 0)]),
                1 => fleet.flush(instance),
                2 => fleet.apply(instance, key, Op::Peek),
                3 => fleet.sweep(),
                _ => {}
            }
            let (cost, is_refunded) =
                (fleet.random.u32(1..=max_cost), fleet.random.u8(..100) < refund_rate);
            fleet.acquire(instance, key, cost, is_refunded);
            let gap = fleet.random.u64(..max_gap);
            fleet.advance(gap);
            if index == fault_indexes[0] {
                self.inject_fault();
            } else if index == fault_indexes[1] && index % 4 == 0 {
                fleet.crash(instance);
            }
        }
        self.fleet.drain();
    }
}

fn read_variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("it must be a number"))
}

#[test]
fn a_fleet_keeps_its_invariants_under_faults() {
    let (first_seed, hours) =
        (read_variable("WEIR_SEED").unwrap_or(0), read_variable("WEIR_SIMULATED_HOURS"));
    let mut totals = Counts::default();
    for seed in (first_seed..).take(if hours.is_some() { 4 } else { 32 }) {
        println!("WEIR_SEED={seed}");
        let mut scenario = Scenario::draw(seed);
        let (end, mut phase_count) = (scenario.fleet.now + hours.unwrap_or(0) * 60 * MINUTE, 0);
        while phase_count < 5 || scenario.fleet.now < end {
            scenario.run_phase();
            let fleet = &mut scenario.fleet;
            if fleet.random.u8(..16) == 0 {
                fleet.fail_over(0);
            }
            let max_gap = [0, 0, MINUTE, 120 * MINUTE][fleet.random.usize(..4)];
            let gap = 3 * SECOND + fleet.random.u64(..=max_gap);
            fleet.advance(gap);
            phase_count += 1;
        }
        let counts = scenario.fleet.finish();
        totals.admitted += counts.admitted;
        totals.rejected += counts.rejected;
        totals.from_batches += counts.from_batches;
        totals.from_fallback += counts.from_fallback;
        totals.operations += counts.operations;
    }
    println!("{totals:?}");
    assert!(totals.rejected > 0 && totals.from_batches > 0 && totals.from_fallback > 0);
}
