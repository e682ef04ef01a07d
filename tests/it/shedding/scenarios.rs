//! The loads that shedding is judged on, and the services that bear them.

/// A service whose requests take a log-normal time. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub workers: f64,
    pub mean: f64,
    pub sigma: f64,
    /// After how long an answer is of no use.
    pub deadline: f64,
    /// `None` is a pool, whose excess waits in line. Otherwise all requests share the workers, and
    /// an excess of 100% divides the throughput by 1 plus this.
    pub thrashing: Option<f64>,
}

pub const POOL: Model =
    Model { workers: 32.0, mean: 0.02, sigma: 1.0, deadline: 1.0, thrashing: None };
pub const SHARED: Model = Model { thrashing: Some(0.25), ..POOL };

/// Holds until `until`. Each figure is a multiple of the model's.
#[derive(Clone, Copy)]
pub struct Phase {
    pub until: f64,
    pub load: f64,
    pub workers: f64,
    pub latency: f64,
    /// If above 0, requests take a quarter of the mean, and this share take 25 times the mean.
    pub slow_share: f64,
}

/// What happens beside the 49 clients that are scored.
#[derive(Clone, Copy, PartialEq)]
pub enum Twist {
    None,
    /// The scored clients send this load, and the rest has low priority.
    Edge(f64),
    /// They send this load, and one other client sends the rest.
    Flood(f64),
    /// One client keeps 200 requests going, each 50 times as slow as usual.
    Exports,
    /// Twice as many requests as there are workers come at once, every 10 s.
    Bursts,
    /// A request that is shed is sent again at once, up to twice.
    Retries,
    /// A caller hangs up at the deadline, and its work is cancelled.
    HangUps,
    /// A third of the requests fail at once.
    QuickErrors,
    /// One request in 500 is a long poll of 30 s, which takes no worker.
    LongPolls,
    /// Every request comes from one address.
    OneClient,
}

pub struct Scenario {
    pub phases: Vec<Phase>,
    /// Scoring runs from here to the end of the last phase.
    pub from: f64,
    pub twist: Twist,
}

#[rustfmt::skip]
pub const NAMES: [&str; 25] = [
    "steady50", "steady80", "cold50", "quiet", "bursts", "step", "mix80", "cold2x", "cold5x", "warm2x",
    "warm5x", "mix2x", "capdrop", "capback", "lat5x", "slow10x", "priority", "flood", "exports", "retries",
    "hangups", "errors", "polls", "solo", "solo2x",
];

/// A scenario with `warm` seconds of warm-up and `span` seconds of scoring.
pub fn named(name: &str, warm: f64, span: f64) -> Scenario {
    let at = |until, load| Phase { until, load, workers: 1.0, latency: 1.0, slow_share: 0.0 };
    let mixed = |until, load: f64, slow_share: f64| Phase {
        slow_share,
        ..at(until, load / (0.25 + 24.75 * slow_share))
    };
    let (half, end) = (warm + span / 2.0, warm + span);
    let dropped = vec![at(warm, 0.6), Phase { workers: 0.1, ..at(half, 0.6) }];
    let roomy = |phase| Phase { workers: 10.0, ..phase };
    let (phases, from, twist) = match name {
        "steady50" => (vec![at(end, 0.5)], warm, Twist::None),
        "steady80" => (vec![at(end, 0.8)], warm, Twist::None),
        "cold50" => (vec![at(span, 0.5)], 0.0, Twist::None),
        "quiet" => (vec![at(20.0 * span, 0.0003)], 0.0, Twist::None),
        "bursts" => (vec![at(10.0 * span, 0.0003)], 0.0, Twist::Bursts),
        "step" => (vec![at(warm, 0.1), at(half, 0.8)], warm, Twist::None),
        "mix80" => (
            vec![mixed(warm, 0.8, 0.05), mixed(half, 0.8, 0.5), mixed(end, 0.8, 0.05)],
            warm,
            Twist::None,
        ),
        "mix2x" => (
            vec![mixed(warm, 0.5, 0.05), mixed(half, 2.0, 0.5), mixed(end, 2.0, 0.05)],
            warm,
            Twist::None,
        ),
        "cold2x" => (vec![at(span, 2.0)], 0.0, Twist::None),
        "cold5x" => (vec![at(span, 5.0)], 0.0, Twist::None),
        "warm2x" => (vec![at(warm, 0.5), at(end, 2.0)], warm, Twist::None),
        "warm5x" => (vec![at(warm, 0.5), at(end, 5.0)], warm, Twist::None),
        "capdrop" => (dropped, warm, Twist::None),
        "capback" => ([dropped, vec![at(end, 0.6)]].concat(), half, Twist::None),
        "lat5x" => (
            vec![roomy(at(warm, 0.8)), roomy(Phase { latency: 5.0, ..at(end, 0.8) })],
            warm,
            Twist::None,
        ),
        "slow10x" => (
            vec![at(warm, 0.3), Phase { latency: 10.0, ..at(warm + span / 4.0, 0.3) }],
            warm,
            Twist::None,
        ),
        "priority" => (vec![at(warm, 0.7), at(end, 3.0)], warm, Twist::Edge(0.6)),
        "flood" => (vec![at(warm, 0.6), at(end, 3.0)], warm, Twist::Flood(0.6)),
        "exports" => (vec![at(end, 0.5)], warm, Twist::Exports),
        "retries" => (vec![at(warm, 0.5), at(end, 2.0)], warm, Twist::Retries),
        "hangups" => (dropped, warm, Twist::HangUps),
        "errors" => (vec![at(warm, 0.5), at(end, 2.0)], warm, Twist::QuickErrors),
        "polls" => (vec![at(end, 0.5)], warm, Twist::LongPolls),
        "solo" => (vec![at(warm, 0.1), at(half, 0.8)], warm, Twist::OneClient),
        "solo2x" => (vec![at(warm, 0.5), at(end, 2.0)], warm, Twist::OneClient),
        _ => panic!("there is no scenario {name}"),
    };
    Scenario { phases, from, twist }
}

/// A service drawn from a wide range: 4 to 400 workers, and 2 to 300 ms a request.
pub fn drawn(seed: u64) -> Model {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut between = |low: f64, high: f64| low * (high / low).powf(random.f64());
    let (workers, mean) = (between(4.0, 400.0).round(), between(0.002, 0.3));
    Model {
        // At most 4,000 requests a second, so that a run is quick.
        workers: workers.min((4_000.0 * mean).round()),
        mean,
        sigma: between(0.25, 1.5),
        deadline: mean * between(20.0, 100.0),
        thrashing: (seed % 2 == 1).then(|| between(0.05, 0.5)),
    }
}
