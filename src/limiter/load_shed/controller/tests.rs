//! The controller against a service with no randomness: so many workers, and a line inside.

use super::*;

struct Bench {
    controller: Controller,
    now: f64,
}

/// What a stretch of time saw.
#[derive(Debug, Default)]
struct Seen {
    /// Each new limit, in order.
    limits: Vec<usize>,
    /// In percent of what the service could have done.
    throughput: f64,
}

impl Bench {
    fn new(initial: u32) -> Self {
        Self { controller: Controller::new(Bounds { initial, ..Bounds::default() }), now: 1.0 }
    }

    /// `demand` requests are there at all times, and each is `millis` of work for one worker.
    fn run(&mut self, seconds: f64, demand: usize, workers: usize, millis: f64) -> Seen {
        let (end, work, mut seen) = (self.now + seconds, millis / 1e3, Seen::default());
        while self.now < end {
            let (limit, started) = (self.controller.limit(), (self.now * 1e6) as u64);
            let in_flight = demand.min(limit);
            let rate = in_flight.min(workers) as f64 / work;
            self.now += 1.0 / rate;
            if demand > limit {
                self.controller.record_shed();
            }
            let (latency, has_waiters) = (in_flight as f64 / rate, demand > limit);
            let sample = Sample { started, latency, is_good: true, in_flight, has_waiters };
            self.controller.record(sample, (self.now * 1e6) as u64);
            seen.throughput += 100.0 * work / demand.min(workers) as f64 / seconds;
            seen.limits.extend(Some(self.controller.limit()).filter(|&new| new != limit));
        }
        seen
    }

    /// After ten seconds at half load on 40 workers of 20 ms.
    fn warm() -> Self {
        let mut bench = Self::new(40);
        bench.run(10.0, 20, 40, 20.0);
        bench
    }

    fn baseline_millis(&self) -> f64 {
        self.controller.baseline().unwrap() * 1e3
    }
}

impl Seen {
    fn cuts(&self) -> usize {
        self.limits.array_windows().filter(|[old, new]| *new <= old.div_ceil(2)).count()
    }
}

#[test]
fn an_unused_limit_stays_at_twice_the_load_and_never_falls() {
    let mut bench = Bench::new(20);
    assert_eq!(bench.run(5.0, 15, 40, 20.0).limits, [30]);
    assert!((20.0..21.0).contains(&bench.baseline_millis()));
    assert!((bench.controller.hold() - 0.02).abs() < 1e-6);
    assert!(bench.run(5.0, 2, 40, 20.0).limits.is_empty());
    // Latency above the target says that the load is no measure of the capacity.
    assert!(bench.run(5.0, 25, 40, 40.0).limits.is_empty());
}

#[test]
fn in_an_overload_the_limit_is_half_again_the_workers() {
    for (initial, workers) in [(20, 40), (20, 200), (400, 40), (20, 4)] {
        let mut bench = Bench::new(initial);
        bench.run(20.0, 1_000, workers, 20.0);
        let seen = bench.run(20.0, 1_000, workers, 20.0);
        let most = *seen.limits.iter().max().unwrap() as f64 / workers as f64;
        assert!(seen.throughput >= 96.0 && (1.4..=2.0).contains(&most), "{workers}: {seen:?}");
        assert!((19.0..25.0).contains(&bench.baseline_millis()), "{}", bench.baseline_millis());
    }
}

#[test]
fn the_limit_at_most_doubles_in_a_window() {
    assert_eq!(Bench::new(20).run(1.0, 1_000, 1_000, 20.0).limits[..4], [40, 80, 160, 320]);
}

#[test]
fn fewer_workers_are_followed_by_cuts_that_keep_the_baseline() {
    let mut bench = Bench::warm();
    assert_eq!(bench.run(2.5, 1_000, 4, 20.0).limits[..2], [10, 5]);
    assert!((20.0..23.0).contains(&bench.baseline_millis()), "{}", bench.baseline_millis());
}

#[test]
fn slower_work_for_good_becomes_the_baseline_after_one_cut() {
    let mut bench = Bench::warm();
    // A step down, a cut, and growth from where the throughput says that the cut began.
    assert_eq!(bench.run(5.0, 200, 1_000, 100.0).limits[..4], [27, 9, 25, 50]);
    assert!((99.0..102.0).contains(&bench.baseline_millis()), "{}", bench.baseline_millis());
}

#[test]
fn quicker_work_lowers_the_baseline_with_no_probe() {
    let mut bench = Bench::warm();
    assert!(bench.run(1.0, 20, 40, 5.0).limits.is_empty());
    assert!((5.0..5.2).contains(&bench.baseline_millis()), "{}", bench.baseline_millis());
}

#[test]
fn a_lasting_overload_is_probed_every_24_to_40_windows() {
    let mut bench = Bench::warm();
    bench.run(10.0, 1_000, 40, 20.0);
    // A window takes 50 ms here, and a probe and its recovery about five.
    let cuts = bench.run(60.0, 1_000, 40, 20.0).cuts();
    assert!((24..=42).contains(&cuts), "{cuts}");
}

#[test]
fn the_limit_keeps_within_its_bounds() {
    let controller = Controller::new(Bounds { initial: 20, min: 15, max: 30 });
    let mut bench = Bench { controller, now: 1.0 };
    let limits =
        [bench.run(5.0, 1_000, 100, 20.0).limits, bench.run(20.0, 1_000, 2, 20.0).limits].concat();
    assert_eq!((limits.iter().min(), limits.iter().max()), (Some(&15), Some(&30)));
}

impl Bench {
    /// Gives a sample each millisecond, taking turns among `millis`, until a window closes. Returns
    /// how many that took. With `in_flight` at the limit or above, someone is waiting.
    fn samples_to_close(&mut self, millis: &[f64], in_flight: usize) -> usize {
        let (last_closed, has_waiters) =
            (self.controller.last_closed, in_flight >= self.controller.limit());
        let closes = |&millis: &f64| {
            self.now += 0.001;
            let (now, latency) = ((self.now * 1e6).round() as u64, millis / 1e3);
            let started = now.saturating_sub((millis * 1e3) as u64);
            self.controller
                .record(Sample { started, latency, is_good: true, in_flight, has_waiters }, now);
            self.controller.last_closed != last_closed
        };
        1 + millis.iter().cycle().take(10_000).position(closes).unwrap()
    }

    /// With a baseline of about 20 ms and a limit of 40, at the start of a window.
    fn settled() -> Self {
        let mut bench = Self::warm();
        bench.samples_to_close(&[20.0], 20);
        bench
    }
}

#[test]
fn a_noisy_window_lasts_longer_unless_it_is_far_from_the_target() {
    for (millis, samples) in [
        (&[30.0][..], 50..=51),
        (&[10.0, 90.0], 245..=255),
        (&[1.0, 900.0], 500..=501),
        (&[100.0, 900.0], 50..=51),
        (&[20.0, 180.0], 35..=70),
    ] {
        let count = Bench::settled().samples_to_close(millis, 10);
        assert!(samples.contains(&count), "{millis:?}: {count}");
    }
}

#[test]
fn a_window_starts_again_when_a_queue_forms_after_a_calm() {
    assert_eq!(Bench::settled().samples_to_close(&[30.0], 40), 5 + 50);
}

#[test]
fn after_a_cut_it_waits_for_the_requests_from_before_to_leave() {
    // The samples that are passed over, and then a window.
    for (in_flight, millis, samples) in
        [(10, 300.0, 10 + 50), (11, 300.0, 10 + 50), (12, 300.0, 299 + 10 + 50)]
    {
        let mut bench = Bench::settled();
        bench.samples_to_close(&[300.0], 40);
        assert_eq!((bench.controller.limit(), bench.controller.limit_before_cut()), (10, 40));
        bench.controller.double();
        assert_eq!(bench.samples_to_close(&[millis], in_flight), samples);
    }
}

#[test]
fn far_too_much_latency_starts_a_probe_even_when_few_requests_finish() {
    for (millis, limit_before_cut) in [(140.0, 0), (170.0, 4_000)] {
        let mut bench = Bench::settled();
        bench.controller.limit = 4_000.0;
        bench.samples_to_close(&[millis], 4_000);
        assert_eq!(bench.controller.limit_before_cut(), limit_before_cut);
    }
}

#[test]
fn the_first_baseline_is_trusted_only_if_seats_were_to_spare() {
    for (in_flight, is_measured) in [(14, true), (15, false)] {
        let mut bench = Bench::new(20);
        assert_eq!(bench.samples_to_close(&[20.0], in_flight), 20 + 50);
        bench.samples_to_close(&[20.0], 1);
        assert_eq!(bench.controller.is_measured, is_measured);
    }
}

#[test]
fn it_can_be_told_to_double_unless_latency_is_over_the_target() {
    for (millis, limit) in [(20.0, 80), (28.0, 80), (33.0, 40)] {
        let mut bench = Bench::warm();
        bench.run(1.0, 10, 40, millis);
        bench.controller.double();
        assert_eq!(bench.controller.limit(), limit, "{millis} ms");
    }
}

#[cfg(feature = "policy")]
#[test]
fn a_new_initial_limit_applies_only_until_there_is_a_baseline() {
    let with = |initial| Bounds { initial, ..Bounds::default() };
    for (mut bench, bounds, limit) in
        [(Bench::new(20), with(7), 7), (Bench::new(20), with(20), 40), (Bench::warm(), with(7), 80)]
    {
        bench.controller.double();
        bench.controller.set_bounds(bounds);
        assert_eq!(bench.controller.limit(), limit);
    }
}
