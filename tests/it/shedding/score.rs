//! How well the scored clients were served.

/// The seconds in one bin.
const BIN: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// Answers within the deadline, in percent of the smaller of the load and the capacity.
    pub goodput: f64,
    /// In percent of the requests.
    pub shed: f64,
    /// The p99 of answered requests, waiting included, over the p99 with no load.
    pub p99_ratio: f64,
    /// The seconds until goodput is 80% over 1 s and 85% over 5 s.
    pub recovery: f64,
}

impl Score {
    /// For the recovery it is the median, since that may be infinite.
    pub fn mean(scores: &[Self]) -> Self {
        let mut recoveries = Vec::from_iter(scores.iter().map(|it| it.recovery));
        recoveries.sort_by(f64::total_cmp);
        let mean =
            |figure: fn(&Self) -> f64| scores.iter().map(figure).sum::<f64>() / scores.len() as f64;
        Self {
            goodput: mean(|it| it.goodput),
            shed: mean(|it| it.shed),
            p99_ratio: mean(|it| it.p99_ratio),
            recovery: recoveries[scores.len() / 2],
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Bin {
    offered: f64,
    /// Those whose work fits in the deadline.
    feasible: f64,
    capacity: f64,
    good: f64,
}

pub struct Scorer {
    span: std::ops::Range<f64>,
    deadline: f64,
    bins: Vec<Bin>,
    works: Vec<f64>,
    latencies: Vec<f64>,
    shed: f64,
}

fn p99(values: &mut [f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values.get(values.len() * 99 / 100).copied().unwrap_or(f64::INFINITY)
}

impl Scorer {
    pub fn new(from: f64, to: f64, deadline: f64) -> Self {
        let bins = vec![Bin::default(); ((to - from) / BIN).ceil() as usize];
        Self { span: from..to, deadline, bins, works: Vec::new(), latencies: Vec::new(), shed: 0.0 }
    }

    fn bin(&mut self, time: f64) -> Option<&mut Bin> {
        self.span.contains(&time).then(|| &mut self.bins[((time - self.span.start) / BIN) as usize])
    }

    pub fn offer(&mut self, now: f64, work: f64, capacity: f64) {
        let is_feasible = work < self.deadline;
        let Some(bin) = self.bin(now) else { return };
        bin.offered += 1.0;
        bin.feasible += f64::from(is_feasible);
        bin.capacity = capacity * BIN;
        self.works.push(work);
    }

    pub fn shed(&mut self, born: f64) {
        self.shed += f64::from(self.span.contains(&born));
    }

    pub fn answer(&mut self, born: f64, now: f64) {
        if self.span.contains(&born) {
            self.latencies.push(now - born);
        }
        let is_good = now - born <= self.deadline;
        if let Some(bin) = self.bin(now) {
            bin.good += f64::from(is_good);
        }
    }

    pub fn score(mut self) -> Score {
        // An ideal service would also serve what it can carry over for half a deadline.
        let mut carried = 0.0;
        let ideal = self.bins.iter().map(|bin| {
            let served = (bin.offered + carried).min(bin.capacity);
            carried =
                (bin.offered + carried - served).min(bin.capacity * self.deadline / BIN / 2.0);
            (bin.good, served * bin.feasible / bin.offered.max(1.0))
        });
        let bins: Vec<(f64, f64)> = ideal.collect();
        let share = |from: usize, count: usize| {
            let some = || bins[from..].iter().take(count);
            some().map(|it| it.0).sum::<f64>() / some().map(|it| it.1).sum::<f64>()
        };
        let recovered = (0..bins.len()).find(|&at| share(at, 2) >= 0.8 && share(at, 10) >= 0.85);
        Score {
            goodput: 100.0 * share(0, bins.len()),
            shed: 100.0 * self.shed / self.works.len() as f64,
            p99_ratio: p99(&mut self.latencies) / p99(&mut self.works),
            recovery: recovered.map_or(f64::INFINITY, |at| at as f64 * BIN),
        }
    }
}
