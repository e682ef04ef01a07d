//! Draws a case from a seed.

use fastrand::Rng;

use super::{
    case::{
        Cap, Case, Config, CostSource, Credential, KeySource, Operation, Plan, Request, Rule,
        Target,
    },
    model::{Algorithm, DAY, HOUR, Limit, SECOND, find_capacity},
};

/// Small counts fill quickly. The others are on both sides of the crate's thresholds.
const COUNTS: [u64; 14] = [1, 2, 2, 3, 3, 5, 5, 10, 127, 128, 129, 600, 4_095, 4_097];
const MINUTE: u64 = 60 * SECOND;
/// `DAY` is a calendar day.
const PERIODS: [&[u64]; 7] = [
    &[MINUTE],
    &[MINUTE],
    &[10 * SECOND],
    &[SECOND],
    &[SECOND, MINUTE],
    &[DAY],
    &[10 * SECOND, DAY],
];
const ANNIVERSARIES: [u64; 3] = [0, 6 * HOUR, 15 * HOUR];

fn choose<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

fn is_drawn(rng: &mut Rng, percent: u32) -> bool {
    rng.u32(..100) < percent
}

pub(super) fn generate_case(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let config = generate_config(rng);
    // Each case leaves out some kinds of operation, so that the others meet more often.
    let mut weights = [30, 16, 3, 6, 6, 6, 5, 4, 3, 5, 1, 2, 4, 14];
    for weight in &mut weights[1..] {
        *weight *= choose(rng, &[0, 0, 1, 1, 2, 4]);
    }
    let keyless_percent = choose(rng, &[0, 0, 0, 0, 60]);
    let lookup_failure_percent = choose(rng, &[0, 0, 30]);
    let mut generator = Generator {
        rng,
        config: &config,
        keyless_percent,
        lookup_failure_percent,
        max_cost: u32::MAX,
    };
    if generator.rng.bool() {
        let estimates = config.rules.iter().filter(|rule| rule.cost == CostSource::Estimate);
        let capacities = estimates.flat_map(|rule| &rule.plans).map(|plan| find_capacity(plan));
        generator.max_cost = capacities.min().map_or(u32::MAX, |capacity| capacity as u32);
    }
    let operation_count = generator.rng.usize(10..50);
    let operations = (0..operation_count).map(|_| generator.draw_operation(&weights)).collect();
    Case { config, operations }
}

fn generate_config(rng: &mut Rng) -> Config {
    let is_policy = is_drawn(rng, 40);
    let cap = (is_policy && is_drawn(rng, 60)).then(|| Cap {
        max: rng.usize(1..3),
        queue: choose(rng, &[0, 2, 10]),
        max_wait: choose(rng, &[2, 30]) * SECOND,
    });
    let rules = (0..choose(rng, &[1, 1, 1, 2, 2, 3])).map(|_| generate_rule(rng, is_policy));
    Config { is_policy, cap, rules: rules.collect(), answers_later: rng.bool() }
}

fn generate_rule(rng: &mut Rng, is_policy: bool) -> Rule {
    use {Algorithm::*, CostSource::*, KeySource::*};
    let algorithm = choose(
        rng,
        &[
            SlidingWindow,
            SlidingWindow,
            SlidingLog,
            FixedWindow,
            SlidingCounter,
            TokenBucket,
            LeakyBucket,
        ],
    );
    let periods = choose(rng, &PERIODS);
    let mut plans = Vec::new();
    for _ in 0..rng.usize(1..3) {
        let mut limits = Vec::new();
        for &period in periods {
            let count = choose(rng, &COUNTS);
            // A policy's calendar days start at midnight.
            let anniversary = if is_policy { 0 } else { choose(rng, &ANNIVERSARIES) };
            let anniversary = (period == DAY).then_some(anniversary);
            let has_burst = algorithm.is_bucket() && anniversary.is_none() && rng.bool();
            let capacity = if has_burst { choose(rng, &[1, 3, 2 * count]) } else { count };
            limits.push(Limit { period, count, capacity, anniversary });
        }
        plans.push(limits);
    }
    Rule {
        algorithm,
        plans,
        key: choose(rng, &[ApiKey, ApiKey, ApiKey, ApiKey, Organization, Authorization]),
        cost: choose(rng, &[One, Cost, Cost, Estimate, Estimate]),
        has_count_if: is_drawn(rng, 35),
        ban: is_drawn(rng, 35).then(|| choose(rng, &[5, 300]) * SECOND),
        is_dry_run: is_drawn(rng, 8),
        shares_missing_key: is_drawn(rng, 30),
    }
}

struct Generator<'a> {
    rng: &'a mut Rng,
    config: &'a Config,
    keyless_percent: u32,
    lookup_failure_percent: u32,
    /// In half of the cases, it keeps estimates within the initial limits.
    max_cost: u32,
}

impl Generator<'_> {
    fn draw_operation(&mut self, weights: &[u32]) -> Operation {
        let (mut roll, mut kind) = (self.rng.u32(..weights.iter().sum::<u32>()), 0);
        while roll >= weights[kind] {
            roll -= weights[kind];
            kind += 1;
        }
        let (index, target) = (self.rng.usize(..4), self.draw_target());
        match kind {
            0 => Operation::Request(self.draw_request(target)),
            1 => Operation::Respond {
                index,
                counts: is_drawn(self.rng, 60),
                streams: is_drawn(self.rng, 25),
            },
            2 => Operation::EndStream { index },
            3 => Operation::HangUp { index },
            4 => Operation::Add { index, amount: self.draw_amount(target, 25) },
            5 => Operation::Settle { index, actual: self.draw_amount(target, 25) },
            6 => Operation::Acquire { target, cost: self.draw_amount(target, 3) },
            7 if self.rng.bool() => Operation::SettleReceipt { index, actual: 0 },
            7 => Operation::SettleReceipt { index, actual: self.draw_amount(target, 25) },
            8 => Operation::Peek(target),
            9 => Operation::Usage(target),
            10 => Operation::Block { target, duration: choose(self.rng, &[2, 90]) * SECOND },
            11 => Operation::Reset(target),
            12 => Operation::SetLimit {
                target,
                index,
                count: if is_drawn(self.rng, 8) { 0 } else { choose(self.rng, &COUNTS) },
                anniversary: choose(self.rng, &ANNIVERSARIES),
            },
            _ => Operation::Advance(self.draw_duration(target)),
        }
    }

    fn draw_target(&mut self) -> Target {
        Target {
            rule: self.rng.usize(..self.config.rules.len()),
            client: u8::from(is_drawn(self.rng, 20)),
            plan: choose(self.rng, &[Plan::Free, Plan::Paid]),
        }
    }

    fn draw_request(&mut self, target: Target) -> Request {
        use Plan::*;
        let mut plan = target.plan;
        if is_drawn(self.rng, self.lookup_failure_percent) {
            plan = choose(self.rng, &[LookupFails, LookupFails, LookupTimesOut, LookupCancelled]);
        }
        let credential = match self.rng.u32(..100) {
            roll if roll < self.keyless_percent => Credential::Missing,
            90.. => Credential::LowercaseScheme,
            _ => Credential::Usual,
        };
        let (cost, retries) =
            (self.draw_amount(target, 3).min(self.max_cost), is_drawn(self.rng, 15));
        Request { client: target.client, credential, plan, cost, retries }
    }

    /// An amount on the scale of the target's capacity, and above it in `excess_percent` of draws.
    fn draw_amount(&mut self, target: Target, excess_percent: u32) -> u32 {
        let limits = self.config.rules[target.rule].select_limits(target.plan);
        let capacity = find_capacity(limits) as u32;
        if is_drawn(self.rng, excess_percent) {
            return choose(self.rng, &[capacity + 1, 2 * capacity, 5 * capacity]);
        }
        let any = self.rng.u32(..=capacity);
        choose(self.rng, &[1, 1, 1, any, any, capacity.div_ceil(3), capacity.div_ceil(2), capacity])
    }

    fn draw_duration(&mut self, target: Target) -> u64 {
        let period = choose(self.rng, &self.config.rules[target.rule].plans[0]).period;
        let any = self.rng.u64(1..period);
        let durations =
            [1_000, period / 200, SECOND, 3 * SECOND, any, any, period / 2, period - 1, period];
        choose(self.rng, &durations)
    }
}
