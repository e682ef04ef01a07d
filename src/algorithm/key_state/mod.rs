//! Everything known about one key: its usage and debt for each period, its reservations, its ban
//! and its last reset.

mod batches;
mod calendar;
mod decide;
mod reserve;
mod settle;

use std::iter;

use smallvec::SmallVec;

use super::{
    choice::{AlgorithmConfig, Kind},
    debt::Debt,
    limit_state::{LimitState, Query, Snapshot},
    reservations::Reservations,
    stamp,
};
use crate::{
    model::Limit,
    util::{
        clock::FOREVER,
        key_table::{Evictable, PROTECTED},
    },
};
use decide::Operation;

/// Fills the place of the first limit, in a key that has only calendar limits.
const UNUSED: Limit = Limit { period: 1, count: 0, burst: 0 };

pub(crate) struct KeyState<S> {
    first: S,
    /// Boxed, so that a key with one limit and nothing else pays eight bytes for it.
    overflow: Option<Box<Overflow<S>>>,
}

struct Overflow<S> {
    /// The second limit is inline, so it is one pointer away from the first.
    others: SmallVec<S, 1>,
    extra: Option<Box<Extra>>,
}

/// What most keys never have.
#[derive(Default)]
struct Extra {
    debts: Vec<Debt>,
    calendars: Vec<calendar::CalendarCount>,
    reservations: Reservations,
    banned_until: u64,
    /// The reset [generation](stamp). It returns to 0 once `reset_until` has passed and the key has
    /// no usage, since no refund can then find a charge from before the reset.
    generation: u16,
    reset_until: u64,
}

impl Extra {
    fn is_empty(&self, now: u64) -> bool {
        self.debts.is_empty()
            && self.calendars.is_empty()
            && self.reservations.is_empty()
            && self.banned_until <= now
            && self.generation == 0
    }
}

impl<S: LimitState> Evictable for KeyState<S> {
    type Context = (AlgorithmConfig, u64);

    fn is_expired(&self, (config, now): Self::Context) -> bool {
        self.expires(config) <= now
    }

    /// The largest share of a limit that the key has used, out of [`PROTECTED`], or more than that
    /// if it is banned or in debt.
    fn eviction_priority(&self, (config, now): Self::Context) -> u64 {
        if self.ban_left(now) > 0 || self.debts().iter().any(|debt| debt.expires() > now) {
            return PROTECTED + 1;
        }
        let query = Query { config, now, cost: 0, is_guess: false };
        let share = |state: &S| {
            let limit = state.limit();
            let used = limit.burst - state.read(limit, &query).allowance(limit, &query).remaining();
            u64::from(used) * PROTECTED / u64::from(limit.burst.max(1))
        };
        let calendars = self.calendars().iter().filter(|count| count.ends > now).map(|count| {
            let share = u128::from(count.total.used) * u128::from(PROTECTED);
            share.div_ceil(count.limit.count_u64().max(1).into()).min(PROTECTED.into()) as u64
        });
        self.states().map(share).chain(calendars).max().unwrap_or(0)
    }
}

impl<S: LimitState> KeyState<S> {
    pub(crate) fn new(limits: &[Limit]) -> Self {
        let first = limits.iter().find(|limit| !limit.is_calendar());
        Self { first: S::new(first.copied().unwrap_or(UNUSED)), overflow: None }
    }

    /// From this time on the key can be forgotten.
    pub(crate) fn expires(&self, config: AlgorithmConfig) -> u64 {
        let Some(extra) = self.extra() else { return self.reset_expires(config) };
        let held_until = extra.banned_until.max(extra.reservations.needed_until());
        let calendars = extra.calendars.iter().map(calendar::CalendarCount::expires);
        calendars.fold(self.reset_expires(config).max(held_until), u64::max)
    }

    /// Forgets the usage and the ban, and starts a new generation if a refund could still come.
    /// The totals of calendar periods that have ended stay, since they may not be invoiced yet.
    fn reset(&mut self, limits: &[Limit], &Query { config, now, .. }: &Query) {
        let mut until = self.reset_expires(config).min(now + FOREVER);
        // A token bucket honours a refund even after the charge has drained.
        if config.kind == Kind::TokenBucket {
            until = limits.iter().map(|limit| now + limit.period).fold(until, u64::max);
        }
        // A leaky bucket honours one until its slot, however fast a later count has drained it.
        if config.kind == Kind::LeakyBucket {
            until = until.max(now + config.max_delay);
        }
        let generation = self.generation() % stamp::MAX_GENERATION + 1;
        let mut ended =
            Vec::from_iter(self.calendars().iter().copied().filter(|count| count.ends <= now));
        // Otherwise a known calendar could move a guessed total into its running period.
        ended.iter_mut().for_each(|count| count.total.guessed_since = 0);
        let mut batches = std::mem::take(&mut self.extra_mut().reservations.batches);
        batches.retain(|batch| ended.iter().any(|count| batch.time < count.ends));
        *self = Self::new(limits);
        if !ended.is_empty() {
            let extra = self.extra_mut();
            (extra.calendars, extra.reservations.batches) = (ended, batches);
        }
        if until > now {
            let extra = self.extra_mut();
            (extra.generation, extra.reset_until) = (generation, until);
        }
    }

    /// The later of `reset_until` and the expiry of all usage.
    fn reset_expires(&self, config: AlgorithmConfig) -> u64 {
        let until = self.extra().map_or(0, |extra| extra.reset_until);
        let debts = self.debts().iter().map(Debt::expires);
        let until = self.calendars().iter().map(|count| count.ends).fold(until, u64::max);
        self.states().map(|state| state.expires(config)).chain(debts).fold(until, u64::max)
    }

    /// Drops the reset marker and the reservations once they describe no usage.
    fn drop_expired(&mut self, config: AlgorithmConfig, now: u64) {
        if self.generation() > 0 && self.reset_expires(config) <= now {
            self.extra_mut().generation = 0;
        }
        if self.expires(config) <= now {
            self.extra_mut().reservations = Reservations::default();
        }
        self.extra_mut().reservations.batches.retain(|batch| batch.expires > now);
        // Without it the key is decided on the short path again.
        if let Some(overflow) = &mut self.overflow {
            overflow.extra.take_if(|extra| extra.is_empty(now));
            self.overflow
                .take_if(|overflow| overflow.extra.is_none() && overflow.others.is_empty());
        }
    }

    /// Whether a charge of this generation was made before the latest reset.
    fn predates_reset(&self, generation: u16) -> bool {
        self.generation() > 0 && generation != self.generation()
    }

    fn generation(&self) -> u16 {
        self.extra().map_or(0, |extra| extra.generation)
    }

    fn ban_left(&self, now: u64) -> u64 {
        self.extra().map_or(0, |extra| extra.banned_until.saturating_sub(now))
    }

    #[inline]
    fn extra(&self) -> Option<&Extra> {
        self.overflow.as_ref()?.extra.as_deref()
    }

    fn extra_mut(&mut self) -> &mut Extra {
        self.overflow_mut().extra.get_or_insert_default()
    }

    fn overflow_mut(&mut self) -> &mut Overflow<S> {
        self.overflow
            .get_or_insert_with(|| Box::new(Overflow { others: SmallVec::new(), extra: None }))
    }

    #[inline]
    fn others(&self) -> &[S] {
        self.overflow.as_ref().map_or(&[], |overflow| &overflow.others)
    }

    fn states(&self) -> impl Iterator<Item = &S> {
        iter::once(&self.first).chain(self.others())
    }

    #[inline(always)]
    fn read(&self, limit: Limit, query: &Query) -> S::Snapshot {
        let is_its = |state: &&S| state.limit().period == limit.period;
        match Some(&self.first).filter(is_its).or_else(|| self.others().iter().find(is_its)) {
            Some(state) => state.read(limit, query),
            None => Self::read_new(limit, query),
        }
    }

    #[cold]
    fn read_new(limit: Limit, query: &Query) -> S::Snapshot {
        S::new(limit).read(limit, query)
    }

    /// Usage belongs to a period, so it carries over when only the count changes.
    #[inline(always)]
    fn state_mut(&mut self, limit: Limit, config: AlgorithmConfig) -> &mut S {
        if self.first.limit().period == limit.period {
            return &mut self.first;
        }
        self.other_mut(limit, config)
    }

    fn other_mut(&mut self, limit: Limit, config: AlgorithmConfig) -> &mut S {
        match self.others().iter().position(|state| state.limit().period == limit.period) {
            Some(at) => &mut self.overflow_mut().others[at],
            None if self.first.expires(config) == 0 => {
                self.first = S::new(limit);
                &mut self.first
            }
            None => {
                let others = &mut self.overflow_mut().others;
                let at = others.len();
                others.reserve_exact(1);
                others.push(S::new(limit));
                &mut others[at]
            }
        }
    }

    /// Drops the usage of each period that has expired.
    fn prune(&mut self, query: &Query) {
        let is_live = |state: &S| state.expires(query.config) > query.now;
        if !is_live(&self.first) {
            self.first = S::new(self.first.limit());
        }
        if let Some(overflow) = &mut self.overflow {
            overflow.others.retain(|state| is_live(state));
        }
    }
}
