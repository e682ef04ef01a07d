//! Each algorithm as the manual words it, with no thought for speed or size.

use crate::{
    algorithm::{AlgorithmConfig, Family, Kind},
    model::Limit,
};

#[derive(Clone, Copy)]
pub(super) struct ModelCharge {
    pub(super) time: u64,
    pub(super) amount: u64,
}

/// One limit of one key.
pub(super) struct Model {
    config: AlgorithmConfig,
    limit: Limit,
    pub(super) charges: Vec<ModelCharge>,
    /// What settlements have added.
    extras: Vec<ModelCharge>,
    /// A bucket's tokens, times the period, and when they were counted.
    tokens: (i128, u64),
}

impl Model {
    pub(super) fn new(config: AlgorithmConfig, limit: Limit) -> Self {
        let mut model =
            Self { config, limit, charges: Vec::new(), extras: Vec::new(), tokens: (0, 0) };
        model.tokens.0 = model.weigh(limit.burst.into());
        model
    }

    fn weigh(&self, tokens: u64) -> i128 {
        i128::from(tokens) * i128::from(self.limit.period)
    }

    fn refill(&self, span: u64) -> i128 {
        i128::from(span) * i128::from(self.limit.count)
    }

    fn tokens(&self, now: u64) -> i128 {
        (self.tokens.0 + self.refill(now - self.tokens.1)).min(self.weigh(self.limit.burst.into()))
    }

    pub(super) fn sum(&self, counts: impl Fn(u64) -> bool) -> u64 {
        self.charges
            .iter()
            .chain(&self.extras)
            .filter(|charge| counts(charge.time))
            .map(|charge| charge.amount)
            .sum()
    }

    /// How long everything ahead takes to leak out.
    pub(super) fn delay(&self, now: u64) -> u64 {
        let ahead = (self.weigh(self.limit.burst.into()) - self.tokens(now)) as u128;
        let leaky = self.config.kind == Kind::LeakyBucket;
        if leaky { ahead.div_ceil(self.limit.count.into()) as u64 } else { 0 }
    }

    pub(super) fn fits(&self, cost: u32, now: u64) -> bool {
        let (period, cost) = (self.limit.period, u64::from(cost));
        let in_window = |back: u64| self.sum(|time| time / period + back == now / period);
        let used = match self.config.kind {
            Kind::SlidingWindow | Kind::SlidingLog => self.sum(|time| now - time < period),
            Kind::FixedWindow => in_window(0),
            Kind::SlidingCounter => {
                let share = u128::from(period - now % period);
                (u128::from(in_window(1)) * share / u128::from(period)) as u64 + in_window(0)
            }
            Kind::TokenBucket | Kind::LeakyBucket => {
                return self.tokens(now) >= self.weigh(cost)
                    && self.delay(now) <= self.config.max_delay;
            }
        };
        used + cost <= self.limit.count.into()
    }

    pub(super) fn charge(&mut self, cost: u32, now: u64) {
        self.charges.push(ModelCharge { time: now, amount: cost.into() });
        self.tokens = (self.tokens(now) - self.weigh(cost.into()), now);
    }

    pub(super) fn settle(&mut self, which: usize, actual: u32, now: u64) {
        let ModelCharge { time, amount } = self.charges[which];
        if let Some(extra @ 1..) = actual.checked_sub(amount as u32) {
            self.tokens = (self.tokens(now) - self.weigh(extra.into()), now);
            return self.extras.push(ModelCharge { time: now, amount: extra.into() });
        }
        if self.config.family() == Family::Log && now - time >= self.limit.period {
            return;
        }
        self.charges[which].amount = actual.into();
        let back = self.weigh(amount) - self.weigh(actual.into());
        self.tokens = (self.tokens(now) + back, now);
    }
}
