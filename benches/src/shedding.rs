//! The shedding tests' scenarios on virtual time, at full length and on many seeds.

#[path = "../../tests/it/shedding/scenarios.rs"]
mod scenarios;
#[path = "../../tests/it/shedding/score.rs"]
mod score;
#[path = "../../tests/it/shedding/workers.rs"]
mod workers;
#[path = "../../tests/it/shedding/world.rs"]
mod world;

use std::{ops::Range, thread};

use crate::timing::{table, wanted};
use scenarios::{NAMES, POOL, SHARED};
use score::Score;

/// The controller was not tuned on any of these.
const SEEDS: Range<u64> = 1_000..1_010;
const SERVICES: Range<u64> = 3_000..3_040;

fn percentile(scores: &[Score], figure: fn(&Score) -> f64, share: f64) -> f64 {
    let mut values = Vec::from_iter(scores.iter().map(figure));
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

pub fn run() {
    table(&[
        "pool / shared",
        "goodput %",
        "shed %",
        "p99 ratio",
        "recovery, s",
        "40 other services: goodput %, median / 10th percentile / worst",
    ]);
    for name in NAMES.into_iter().filter(|name| wanted(name)) {
        let scenario = &scenarios::named(name, 30.0, 60.0);
        let seeded = |model| Vec::from_iter(SEEDS.map(|seed| world::run(model, scenario, seed)));
        let (models, others) = thread::scope(|scope| {
            let models = scope.spawn(|| [POOL, SHARED].map(seeded));
            let others = SERVICES.map(|seed| world::run(scenarios::drawn(seed), scenario, seed));
            let others = Vec::from_iter(others);
            (models.join().unwrap(), others)
        });
        let figures: [fn(&Score) -> f64; 4] =
            [|it| it.goodput, |it| it.shed, |it| it.p99_ratio, |it| it.recovery];
        let cells = figures.map(|figure| {
            let [pool, shared] = models.each_ref().map(|it| Score::mean(it)).map(|it| figure(&it));
            format!("{pool:.1} / {shared:.1}")
        });
        let spread =
            [0.5, 0.1, 0.0].map(|share| format!("{:.0}", percentile(&others, figures[0], share)));
        println!("| {name} | {} | {} |", cells.join(" | "), spread.join(" / "));
    }
}
