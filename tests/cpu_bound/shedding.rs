//! What the controller must reach in each scenario. For many seeds, run
//! `WEIR_SEEDS=20 scripts/test --test cpu_bound shedding::`.

use super::{
    scenarios::{self, Model, NAMES, POOL, SHARED, Twist},
    score::Score,
    world,
};

/// The mean over some seeds, on the pool and on the shared workers.
fn scores(name: &str) -> [Score; 2] {
    assert!(NAMES.contains(&name));
    // The targets are for a mean, and in these the seeds differ most.
    let usual = if ["mix80", "capdrop", "hangups", "solo2x"].contains(&name) { 3 } else { 1 };
    let seeds = std::env::var("WEIR_SEEDS").map_or(usual, |seeds| seeds.parse().unwrap());
    let is_short = ["steady50", "cold50", "steady80", "solo", "solo2x", "errors"].contains(&name);
    let scenario = scenarios::named(
        name,
        if name == "mix80" { 30.0 } else { 10.0 },
        if is_short { 20.0 } else { 60.0 },
    );
    let mean = |model| {
        Score::mean(&Vec::from_iter((0..seeds).map(|seed| world::run(model, &scenario, seed))))
    };
    [POOL, SHARED].map(mean)
}

fn sheds_at_most(percent: f64, name: &str) {
    let scores = scores(name);
    assert!(scores.iter().all(|it| it.shed <= percent), "{name}: {scores:?}");
}

fn serves_at_least(percent: [f64; 2], name: &str) -> [Score; 2] {
    let scores = scores(name);
    assert!(
        scores[0].goodput >= percent[0] && scores[1].goodput >= percent[1],
        "{name}: {scores:?}"
    );
    scores
}

#[test]
fn a_service_with_room_sheds_nothing() {
    for name in ["steady50", "cold50", "quiet", "bursts", "polls"] {
        sheds_at_most(0.0, name);
    }
}

#[test]
fn a_busy_service_sheds_next_to_nothing() {
    for name in ["steady80", "step", "solo", "mix80"] {
        sheds_at_most(0.5, name);
    }
}

#[test]
fn an_overloaded_service_stays_near_its_capacity() {
    for name in ["cold2x", "warm5x"] {
        let scores = serves_at_least([94.0, 87.0], name);
        assert!(scores.iter().all(|it| it.p99_ratio <= 2.0), "{name}: {scores:?}");
    }
}

#[test]
fn retries_quick_errors_and_a_single_address_do_not_mislead_it() {
    for name in ["retries", "errors", "solo2x"] {
        serves_at_least([94.0, 87.0], name);
    }
}

#[test]
fn it_follows_a_fall_to_a_tenth_of_the_capacity_and_its_return() {
    for name in ["capdrop", "hangups"] {
        let scores = serves_at_least([93.0, 78.0], name);
        assert!(scores[0].recovery <= 5.0 && scores[1].recovery <= 10.0, "{name}: {scores:?}");
    }
    let scores = scores("capback");
    assert!(scores.iter().all(|it| it.recovery <= 2.0), "{scores:?}");
}

#[test]
fn it_accepts_a_lasting_rise_in_latency() {
    let scores = scores("lat5x");
    assert!(scores.iter().all(|it| it.shed <= 2.0 && it.recovery <= 2.0), "{scores:?}");
}

#[test]
fn a_single_address_gets_its_seats_after_a_twentyfold_rise_in_latency() {
    let mut scenario = scenarios::named("lat5x", 10.0, 20.0);
    scenario.twist = Twist::OneClient;
    scenario.phases[1].latency = 20.0;
    scenario.phases.iter_mut().for_each(|phase| phase.workers = 40.0);
    let score = world::run(Model { mean: 0.01, workers: 16.0, sigma: 0.25, ..POOL }, &scenario, 0);
    assert!(score.goodput >= 85.0, "{score:?}");
}

#[test]
fn core_traffic_and_other_clients_are_served_beside_a_flood() {
    serves_at_least([99.5; 2], "priority");
    serves_at_least([98.5; 2], "flood");
}

#[test]
fn other_clients_are_served_beside_200_exports() {
    serves_at_least([98.0; 2], "exports");
}

#[test]
fn a_slow_service_is_not_starved_while_the_limit_is_new() {
    let model = Model { workers: 200.0, mean: 2.0, deadline: 100.0, ..POOL };
    let score = world::run(model, &scenarios::named("cold50", 0.0, 60.0), 0);
    assert!(score.shed <= 1.0, "{score:?}");
}

#[test]
fn services_of_other_sizes_do_not_collapse() {
    for seed in 100..108 {
        let model = scenarios::drawn(seed);
        let scenario = scenarios::named("warm2x", 150.0 * model.mean, 600.0 * model.mean.max(0.01));
        let score = world::run(model, &scenario, seed);
        assert!(score.goodput >= 70.0, "{model:?}: {score:?}");
    }
}
