use proptest::prelude::*;

use super::{models::Model, *};
use crate::{
    model::{Allowance, Reason},
    util::clock::FOREVER,
    util::key_table::PROTECTED,
};

fn cases(most: usize) -> impl Strategy<Value = (AlgorithmConfig, Vec<Limit>, Vec<Move>)> {
    configs().prop_flat_map(move |config| (Just(config), quotas(config), moves(most)))
}

/// A history of one key, run on the real algorithm and on a model of each limit.
struct Run<'a> {
    config: AlgorithmConfig,
    limits: &'a [Limit],
    subject: Subject,
    models: Vec<Model>,
    history: Vec<(Op, u64)>,
    /// The number, stamp and amount of each charge that has not been settled.
    open: Vec<(usize, u64, u32)>,
    now: u64,
    /// Whether a settlement may overfill a window. The models know nothing of that.
    makes_debt: bool,
}

impl<'a> Run<'a> {
    fn new(config: AlgorithmConfig, limits: &'a [Limit]) -> Self {
        let models = limits.iter().map(|&limit| Model::new(config, limit)).collect();
        let subject = Subject::new(config, limits);
        Self {
            config,
            limits,
            subject,
            models,
            history: Vec::new(),
            open: Vec::new(),
            now: START,
            makes_debt: false,
        }
    }

    fn apply(&mut self, op: Op) -> Decision {
        self.history.push((op, self.now));
        self.subject.apply(self.config, self.limits, op, self.now)
    }

    /// Moves the time on, and perhaps settles a charge.
    fn idle(&mut self, step: &Move) {
        self.now += step.gap(self.limits, self.now);
        // What a leaky bucket gives back is in the tables.
        if step.die < 20 && !self.open.is_empty() && self.config.kind != Kind::LeakyBucket {
            let (which, stamp, charged) = self.open.remove(step.pick % self.open.len());
            let mut actual = if step.die < 10 { 0 } else { step.cost(self.limits) };
            if self.makes_debt {
                actual = actual.saturating_mul(1 + step.pick as u32 % 4);
            } else if self.config.kind != Kind::TokenBucket {
                actual =
                    actual.min(charged.saturating_add(self.apply(Op::Peek).allowance.remaining()));
            }
            let _ = self.apply(Op::Settle { stamp, charged, actual, ban: Duration::ZERO });
            self.models.iter_mut().for_each(|model| model.settle(which, actual, self.now));
        }
    }

    fn acquire(&mut self, cost: u32) -> Decision {
        let decision = self.apply(acquire(cost));
        if decision.is_admitted() {
            self.open.push((self.models[0].charges.len(), decision.stamp, cost));
            self.models.iter_mut().for_each(|model| model.charge(cost, self.now));
        }
        decision
    }

    /// A copy of the key, to try things on.
    fn fork(&self) -> impl FnMut(Op, u64) -> Decision {
        let mut subject = Subject::new(self.config, self.limits);
        let mut apply = move |op, time| subject.apply(self.config, self.limits, op, time);
        self.history.iter().for_each(|&(op, time)| _ = apply(op, time));
        apply
    }
}

proptest! {
    #![proptest_config(seeded(1_500))]

    #[test]
    fn decides_as_its_model_does((config, limits, steps) in cases(80)) {
        let merges = limits.iter().any(|limit| limit.count > config.slots);
        let config = if merges { AlgorithmConfig { slots: u32::MAX, ..config } } else { config };
        let mut run = Run::new(config, &limits);
        for step in steps {
            run.idle(&step);
            let (cost, now) = (step.cost(&limits), run.now);
            let fits = run.models.iter().all(|model| model.fits(cost, now));
            let delay = run.models.iter().map(|model| model.delay(now)).max().unwrap();
            let decision = run.acquire(cost);
            let reason = match limits.iter().all(|limit| cost <= limit.burst) {
                true => (!fits).then_some(Reason::RateLimited),
                false => Some(Reason::TooCostly),
            };
            prop_assert_eq!(decision.reason, reason);
            if fits && cost > 0 {
                prop_assert_eq!(decision.wait, delay);
            }
        }
    }

    #[test]
    fn a_window_never_admits_too_many_and_refuses_at_most_a_slot_early(
        slots in 1..10_u32,
        limits in quotas(config_of(Kind::SlidingWindow)),
        steps in moves(120),
    ) {
        let mut run = Run::new(AlgorithmConfig { slots, ..config_of(Kind::SlidingWindow) }, &limits);
        for step in steps {
            run.idle(&step);
            let (cost, now) = (step.cost(&limits), run.now);
            let fits = |stretch: u64| limits.iter().zip(&run.models).all(|(limit, model)| {
                let span = limit.period + stretch * limit.period.div_ceil(slots.into());
                model.sum(|time| now - time < span) + u64::from(cost) <= limit.count.into()
            });
            let (may, must) = (fits(0), fits(1));
            let admitted = run.acquire(cost).is_admitted();
            prop_assert!(if admitted { may } else { !must }, "admitted: {admitted}");
        }
    }

    #[test]
    fn what_a_decision_says_comes_true((config, limits, steps) in cases(40)) {
        let mut run = Run::new(config, &limits);
        for step in steps {
            run.idle(&step);
            let (cost, now) = (step.cost(&limits), run.now);
            let decision = run.acquire(cost);
            if decision.retry_after().is_some() {
                prop_assert!(run.fork()(acquire(cost), now + decision.wait).is_admitted());
                prop_assert!(!run.fork()(acquire(cost), now + decision.wait - 1).is_admitted());
            }
            let (allowance, mut fork) = (decision.allowance, run.fork());
            let passes = (0..500).take_while(|_| fork(acquire(1), now).is_admitted()).count();
            prop_assert_eq!(passes as u64, allowance.remaining.min(500));

            let whole = |time| run.fork()(Op::Peek, time).allowance.remaining == allowance.limit;
            if limits.len() == 1 && config.kind != Kind::LeakyBucket {
                prop_assert!(whole(now + allowance.reset));
                prop_assert!(allowance.reset == 0 || !whole(now + allowance.reset - 1));
                let used = allowance.limit - allowance.remaining;
                prop_assert_eq!(run.subject.weight(config, now), used * PROTECTED / allowance.limit);
            }
            let expiry = run.subject.expires(config).max(now);
            let new = Subject::new(config, &limits).apply(config, &limits, acquire(cost), expiry);
            prop_assert_eq!(run.fork()(acquire(cost), expiry), new);
        }
    }

    #[test]
    fn a_key_in_debt_passes_after_its_wait((config, limits, steps) in cases(40)) {
        let mut run = Run { makes_debt: true, ..Run::new(config, &limits) };
        for step in steps {
            run.idle(&step);
            let (cost, now) = (step.cost(&limits), run.now);
            let decision = run.acquire(cost);
            if decision.retry_after().is_some() && decision.wait < FOREVER {
                prop_assert!(run.fork()(acquire(cost), now + decision.wait).is_admitted());
                // A sliding counter may find room for a small debt before its window ends.
                let is_early = run.fork()(acquire(cost), now + decision.wait - 1).is_admitted();
                prop_assert!(!is_early || config.kind == Kind::SlidingCounter);
            }
        }
    }

    #[test]
    fn remaining_rises_exactly_at_next((config, limits, steps) in cases(40)) {
        let mut run = Run::new(config, &limits);
        for step in steps {
            run.idle(&step);
            let (cost, now) = (step.cost(&limits), run.now);
            let decision = match step.die % 4 {
                0 => run.apply(Op::Peek),
                1 => run.apply(Op::Quote { cost }),
                _ => run.acquire(cost),
            };
            if !decision.is_admitted() {
                continue;
            }
            let Allowance { remaining, next, .. } = decision.allowance;
            let left = |after| run.fork()(Op::Peek, now + after).allowance.remaining;
            if left(FOREVER) > remaining {
                prop_assert!(next > 0 && left(next) > remaining);
                prop_assert_eq!(left(next - 1), remaining);
            } else if limits.len() == 1 {
                prop_assert_eq!(next, 0);
            }
        }
    }

    #[test]
    fn a_quote_refuses_as_acquire_does_and_changes_nothing((config, limits, steps) in cases(40)) {
        let mut run = Run::new(config, &limits);
        for step in steps {
            run.idle(&step);
            let cost = step.cost(&limits).max(1);
            let (peek, quote) = (run.apply(Op::Peek), run.apply(Op::Quote { cost }));
            prop_assert_eq!(run.apply(Op::Peek), peek);
            let acquired = run.acquire(cost);
            prop_assert_eq!(quote, if acquired.is_admitted() { peek } else { acquired });
        }
    }

    /// In any span, cost admitted - cost refunded <= burst + count * span / period.
    #[test]
    fn a_token_bucket_exceeds_its_bound_by_no_more_than_it_refunds(
        limits in quotas(config_of(Kind::TokenBucket)),
        steps in moves(100),
    ) {
        let (mut run, mut events) = (Run::new(config_of(Kind::TokenBucket), &limits), Vec::new());
        for step in steps {
            run.now += step.gap(&limits, run.now);
            let cost = step.cost(&limits);
            if step.die < 35 && !run.open.is_empty() {
                let (_, stamp, charged) = run.open.remove(step.pick % run.open.len());
                let _ = run.apply(Op::Settle { stamp, charged, actual: 0, ban: Duration::ZERO });
                events.push((run.now, -i128::from(charged)));
            } else if run.acquire(cost).is_admitted() {
                events.push((run.now, cost.into()));
            }
        }
        for (first, &(from, _)) in events.iter().enumerate() {
            let mut net = 0;
            for &(to, amount) in &events[first..] {
                net += amount;
                for limit in &limits {
                    let refill = i128::from(to - from) * i128::from(limit.count) / i128::from(limit.period);
                    prop_assert!(net <= i128::from(limit.burst) + refill);
                }
            }
        }
    }
}
