//! The backend that counts in this process.

#[cfg(all(test, feature = "policy"))]
mod tests;

use std::{fmt, sync::Arc};

use super::interface::{Answer, Backend};
use crate::{
    algorithm::{
        Algorithm, AlgorithmConfig, Bucket, Counter, Family, KeyState, Kind, LimitState, Log,
        QuotaFor,
    },
    model::{Decision, Limit, Op, OpContext, Quota},
    util::{
        clock::{Clock, ClockCell},
        error::ConfigError,
        key_table::{KeyTable, LockedEntry, Stats},
    },
};

const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// Counts in this process, in bounded memory, with nothing to clean up.
///
/// ```
/// use tower_weir::{ClientIp, Memory, Quota, RateLimitLayer, TokenBucket};
///
/// let memory = Memory::new(TokenBucket, Quota::per_second(5).burst(20)).max_keys(50_000);
/// let layer = RateLimitLayer::new(ClientIp::peer(), memory);
/// ```
pub struct Memory {
    config: AlgorithmConfig,
    quota: Quota,
    clock: ClockCell,
    table: Table,
}

#[derive(Clone)]
enum Table {
    Log(Arc<KeyTable<KeyState<Log>>>),
    Counter(Arc<KeyTable<KeyState<Counter>>>),
    Bucket(Arc<KeyTable<KeyState<Bucket>>>),
}

/// Evaluates `$body` with `$table` bound to the memory's table, whichever type that has.
macro_rules! with_table {
    ($memory:expr, $table:ident => $body:expr) => {
        match &$memory.table {
            Table::Log($table) => $body,
            Table::Counter($table) => $body,
            Table::Bucket($table) => $body,
        }
    };
}

impl Table {
    fn new(config: AlgorithmConfig, max_keys: usize) -> Self {
        match config.family() {
            Family::Log => Self::Log(Arc::new(KeyTable::new(max_keys))),
            Family::Counter => Self::Counter(Arc::new(KeyTable::new(max_keys))),
            Family::Bucket => Self::Bucket(Arc::new(KeyTable::new(max_keys))),
        }
    }
}

impl Memory {
    /// Runs `algorithm` under `quota`, for up to 1,000,000 keys.
    pub fn new<A: Algorithm>(algorithm: A, quota: impl QuotaFor<A>) -> Self {
        Self::with_config(algorithm.into(), quota.into().retag())
    }

    pub(crate) fn with_config(config: AlgorithmConfig, quota: Quota) -> Self {
        Self {
            config,
            quota,
            clock: ClockCell::default(),
            table: Table::new(config, DEFAULT_MAX_KEYS),
        }
    }

    /// Holds at most this many keys, and at least one. Memory is allocated as keys arrive.
    ///
    /// When it is full, a new key replaces an expired one, or else the one that has used the
    /// smallest share of its allowance, out of a sample. Limited and banned keys go last.
    #[must_use]
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { table: Table::new(self.config, max_keys.max(1)), ..self }
    }

    /// Takes the time from `clock`: a [`Clock`], or a reference to a
    /// [`ManualClock`](crate::ManualClock).
    #[must_use]
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: ClockCell::new(clock.into()), ..self }
    }

    /// Like [`clock`](Self::clock), for a backend that is already shared.
    pub(crate) fn set_clock(&self, clock: Clock) {
        self.clock.set(clock);
    }

    /// The time that keys are kept by. A fixed window must end when the wall clock says so, and the
    /// other algorithms must be safe from a clock that is set forward.
    #[inline]
    fn read_clock(&self) -> u64 {
        let clock = self.clock.get();
        if self.config.kind == Kind::FixedWindow { clock.wall() } else { clock.now() }
    }

    /// What [`Backend::apply_with`] answers, which in memory is always known at once.
    #[inline]
    pub(crate) fn decide(
        &self,
        key: &[u8],
        limits: &[Limit],
        op: &Op,
        context: &OpContext,
    ) -> Decision {
        let mut decision = Decision::admit();
        if !limits.is_empty() {
            with_table!(self, table => self.decide_in(table, key, limits, op, context, &mut decision));
        }
        decision
    }

    /// It writes `decision` before it unlocks, so that copying it waits for no pending stores.
    fn decide_in<S: LimitState>(
        &self,
        table: &KeyTable<KeyState<S>>,
        key: &[u8],
        limits: &[Limit],
        op: &Op,
        context: &OpContext,
        decision: &mut Decision,
    ) {
        let mut entry = table.lock_entry(table.hasher.digest(key));
        // Read under the lock, so that a key's operations happen in the order of their times.
        let now = self.read_clock();
        if let Some(state) = entry.get_mut() {
            let admission = state.try_admit(&self.config, limits, op, context, now);
            match admission {
                Some(admission) => *decision = admission,
                None => {
                    *decision = state
                        .apply(self.config, limits, op, context, now, || self.clock.get().wall())
                }
            }
            drop(entry);
        } else {
            *decision = self.decide_for_new_key(entry, limits, op, context, now);
        }
        table.sweep_if_due(now, (self.config, now));
    }

    #[cold]
    fn decide_for_new_key<S: LimitState>(
        &self,
        entry: LockedEntry<'_, KeyState<S>>,
        limits: &[Limit],
        op: &Op,
        context: &OpContext,
        now: u64,
    ) -> Decision {
        let mut state = KeyState::new(limits);
        let decision =
            state.apply(self.config, limits, op, context, now, || self.clock.get().wall());
        if state.expires(self.config) > now {
            entry.insert(state, (self.config, now));
        }
        decision
    }

    /// Drops the expired keys of the next shards, for a table that gets no requests.
    #[cfg(feature = "redis")]
    pub(crate) fn sweep(&self) {
        with_table!(self, table => table.sweep_next_shards((self.config, self.read_clock())))
    }
}

#[cfg(feature = "policy")]
impl Memory {
    /// A second handle on the same counts, which takes the time from `clock`.
    pub(crate) fn with_clock(&self, clock: Clock) -> Self {
        Self {
            config: self.config,
            quota: self.quota,
            clock: ClockCell::new(clock),
            table: self.table.clone(),
        }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.config.kind
    }

    /// Shares the counts of `old`, which runs the same algorithm.
    pub(crate) fn continuing(self, old: &Self) -> Self {
        Self { table: old.table.clone(), ..self }
    }

    /// Changes the cap of a table in use, for every handle on it. `None` is the default.
    pub(crate) fn set_max_keys(&self, max_keys: Option<usize>) {
        let max_keys = max_keys.unwrap_or(DEFAULT_MAX_KEYS).max(1);
        with_table!(self, table => table.set_max_len(max_keys, (self.config, self.read_clock())))
    }
}

impl Backend for Memory {
    #[inline]
    fn limits(&self) -> &[Limit] {
        self.quota.limits()
    }

    #[inline]
    fn apply(&self, key: &[u8], limits: &[Limit], op: Op) -> Answer {
        Answer::Now(self.decide(key, limits, &op, &OpContext::NONE))
    }

    fn apply_with(&self, key: &[u8], limits: &[Limit], op: Op, context: OpContext) -> Answer {
        Answer::Now(self.decide(key, limits, &op, &context))
    }

    fn check(&self, limits: &[Limit]) -> Result<(), ConfigError> {
        self.config.check(limits)
    }

    fn delays(&self) -> bool {
        self.config.kind == Kind::LeakyBucket
    }

    fn clock(&self) -> Clock {
        self.clock.get().clone()
    }

    fn stats(&self) -> Stats {
        with_table!(self, table => table.stats())
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory")
            .field("algorithm", &self.config.kind)
            .field("quota", &self.quota)
            .field("stats", &self.stats())
            .finish()
    }
}
