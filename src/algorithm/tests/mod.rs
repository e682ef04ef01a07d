//! Random histories of one key, for the property tests here and those of the Lua.

mod debt;
mod models;
mod properties;
mod tables;

use std::time::Duration;

use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use super::{AlgorithmConfig, Bucket, Counter, Family, KeyState, Kind, Log};
use crate::{
    model::{Decision, Limit, Op, OpContext},
    util::{clock::SECOND, key_table::Evictable},
};

pub(crate) const START: u64 = 1_800_000_000 * SECOND;
pub(crate) const KINDS: [Kind; 6] = [
    Kind::SlidingWindow,
    Kind::SlidingLog,
    Kind::SlidingCounter,
    Kind::FixedWindow,
    Kind::TokenBucket,
    Kind::LeakyBucket,
];

/// The same cases on every run. `PROPTEST_CASES` asks for more.
pub(crate) fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// One key under any algorithm.
pub(crate) enum Subject {
    Log(KeyState<Log>),
    Counter(KeyState<Counter>),
    Bucket(KeyState<Bucket>),
}

macro_rules! on_state {
    ($subject:expr, $state:ident => $body:expr) => {
        match $subject {
            Subject::Log($state) => $body,
            Subject::Counter($state) => $body,
            Subject::Bucket($state) => $body,
        }
    };
}

impl Subject {
    pub(crate) fn new(config: AlgorithmConfig, limits: &[Limit]) -> Self {
        match config.family() {
            Family::Log => Self::Log(KeyState::new(limits)),
            Family::Counter => Self::Counter(KeyState::new(limits)),
            Family::Bucket => Self::Bucket(KeyState::new(limits)),
        }
    }

    pub(crate) fn apply(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        op: Op,
        now: u64,
    ) -> Decision {
        self.apply_with(config, limits, op, OpContext::default(), now)
    }

    pub(crate) fn apply_with(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        op: Op,
        context: OpContext,
        now: u64,
    ) -> Decision {
        on_state!(self, it => it.try_admit(&config, limits, &op, &context, now).unwrap_or_else(|| it.apply(config, limits, &op, &context, now, || now)))
    }

    pub(crate) fn expires(&self, config: AlgorithmConfig) -> u64 {
        on_state!(self, it => it.expires(config))
    }

    fn weight(&self, config: AlgorithmConfig, now: u64) -> u64 {
        on_state!(self, it => it.eviction_priority((config, now)))
    }
}

pub(crate) fn acquire(cost: u32) -> Op {
    Op::Acquire { cost, max_delay: Duration::MAX, ban: Duration::ZERO }
}

pub(crate) fn config_of(kind: Kind) -> AlgorithmConfig {
    let slots = if kind == Kind::SlidingWindow { 128 } else { u32::MAX };
    AlgorithmConfig {
        reservation_lifetime: u16::MAX,
        kind,
        slots,
        max_delay: if kind == Kind::LeakyBucket { 10 * SECOND } else { 0 },
    }
}

pub(crate) fn configs() -> impl Strategy<Value = AlgorithmConfig> {
    let delays = select(vec![0, 1_500, SECOND, 10 * SECOND, 1 << 47]);
    (select(KINDS.to_vec()), select(vec![1, 3, 8, 128]), delays).prop_map(
        |(kind, slots, max_delay)| match kind {
            Kind::SlidingWindow => AlgorithmConfig { slots, ..config_of(kind) },
            Kind::LeakyBucket => AlgorithmConfig { max_delay, ..config_of(kind) },
            _ => config_of(kind),
        },
    )
}

/// One to three limits, from tiny ones to those whose products pass 2^53 and 2^64.
pub(crate) fn quotas(config: AlgorithmConfig) -> impl Strategy<Value = Vec<Limit>> {
    let day = 86_400 * SECOND;
    let periods = vec![1_000, 7_001, SECOND, 10 * SECOND, 60 * SECOND, day, 1_000 * day];
    let count = || prop_oneof![8 => 1..12_u32, 3 => 12..400_u32, 2 => 1..=u32::MAX];
    let limit = (select(periods), count(), prop::option::of(count()));
    prop::collection::vec(limit, 1..4).prop_map(move |drawn| {
        let mut limits = Vec::<Limit>::new();
        for (period, count, burst) in drawn {
            // A burst far above its count would take centuries to refill.
            let burst = burst.filter(|_| config.family() == Family::Bucket);
            let burst = burst.map_or(count, |burst| burst.min(count.saturating_mul(5)));
            if limits.iter().all(|limit| limit.period != period) {
                limits.push(Limit { period, count, burst });
            }
        }
        limits
    })
}

/// A step of a history, in terms of whichever limits it meets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    gap: (u8, u64),
    cost: (u8, u32),
    /// Picks the limit to scale by, and the charge to settle.
    pub(crate) pick: usize,
    /// From 0 to 99, to choose the operation by.
    pub(crate) die: u8,
}

pub(crate) fn moves(most: usize) -> impl Strategy<Value = Vec<Move>> {
    let step = ((0..16_u8, any::<u64>()), (0..12_u8, any::<u32>()), 0..1_000_usize, 0..100_u8);
    let step = step.prop_map(|(gap, cost, pick, die)| Move { gap, cost, pick, die });
    prop::collection::vec(step, 1..most)
}

impl Move {
    /// Often none, and often right on an edge.
    pub(crate) fn gap(&self, limits: &[Limit], now: u64) -> u64 {
        let Limit { period, count, .. } = limits[self.pick % limits.len()];
        let period = period.min(90 * 86_400 * SECOND);
        let interval = period / u64::from(count.max(1));
        match self.gap {
            (0..5, _) => 0,
            (5, _) => 1,
            (6, random) => period - random % 2,
            (7, random) => period - now % period - random % 2,
            (8 | 9, random) => interval + random % 2,
            (10..13, random) => random % (2 * interval + 2),
            (13 | 14, random) => random % (period / 4),
            (_, random) => random % (2 * period),
        }
    }

    pub(crate) fn cost(&self, limits: &[Limit]) -> u32 {
        let most = limits.iter().map(|limit| limit.burst).min().unwrap();
        match self.cost {
            (0..6, _) => 1,
            (6, random) => random % 4,
            (7, random) => most.saturating_add(random % 2),
            (8 | 9, random) => 1 + random % (most / 4 + 1),
            (_, random) => 1 + random % most.max(1),
        }
    }
}
