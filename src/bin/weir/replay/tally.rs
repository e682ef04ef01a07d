//! What one rule did over a whole replay.

use std::{
    cmp::Reverse,
    collections::HashMap,
    time::{Duration, UNIX_EPOCH},
};

use smallvec::SmallVec;
use tower_weir::{
    Limit,
    key::Key,
    policy::{Replayed, RuleInfo, Ruling},
};

use crate::peak::Peak;

pub(super) struct Tally {
    pub(super) rule: RuleInfo,
    pub(super) matched: u64,
    pub(super) keyless: u64,
    /// Requests that an earlier rule refused before this one was asked.
    pub(super) preempted: u64,
    pub(super) delayed: u64,
    pub(super) refused: u64,
    /// For each calendar limit, the end of the latest period.
    period_ends: Vec<u64>,
    clients: HashMap<Key, Client, ahash::RandomState>,
}

pub(super) struct Client {
    /// Its place in order of first appearance.
    pub(super) number: usize,
    pub(super) requests: u64,
    pub(super) refused: u64,
    /// One for each of the rule's limits.
    peaks: SmallVec<Peak, 1>,
}

impl Tally {
    pub(super) fn new(rule: RuleInfo) -> Self {
        Self {
            period_ends: vec![0; rule.limits.len()],
            rule,
            matched: 0,
            keyless: 0,
            preempted: 0,
            delayed: 0,
            refused: 0,
            clients: HashMap::with_hasher(ahash::RandomState::new()),
        }
    }

    pub(super) fn add(&mut self, time: u64, ruling: &Ruling, request: &Replayed<'_>) {
        self.matched += 1;
        self.keyless += u64::from(ruling.keyless);
        let Some((key, decision)) = &ruling.counted else {
            self.preempted += u64::from(request.refused && !ruling.keyless);
            return;
        };
        let (number, limits) = (self.clients.len() + 1, &self.rule.limits);
        let client = self.clients.entry(key.clone()).or_insert_with(|| Client {
            number,
            requests: 0,
            refused: 0,
            peaks: limits.iter().map(|_| Peak::default()).collect(),
        });
        client.requests += 1;
        if !decision.is_admitted() {
            client.refused += 1;
            self.refused += 1;
        } else if !request.refused {
            let delay = decision.delay().as_micros() as u64;
            self.delayed += u64::from(delay > 0);
            for (at, (peak, limit)) in client.peaks.iter_mut().zip(limits).enumerate() {
                if limit.calendar().is_none() {
                    peak.add(time + delay, limit.period().as_micros() as u64);
                    continue;
                }
                // A calendar limit counts a request when it comes, whatever its delay.
                if self.period_ends[at] <= time {
                    let end = self.rule.period_end(at, UNIX_EPOCH + Duration::from_micros(time));
                    let end = end.and_then(|end| end.duration_since(UNIX_EPOCH).ok());
                    self.period_ends[at] = end.map_or(u64::MAX, |end| end.as_micros() as u64);
                }
                peak.add_in_period(self.period_ends[at]);
            }
        }
    }

    pub(super) fn clients(&self) -> u64 {
        self.clients.len() as u64
    }

    /// The clients that were refused, those refused most first.
    pub(super) fn hit(&self) -> Vec<(&Key, &Client)> {
        let mut hit: Vec<_> = self.clients.iter().filter(|it| it.1.refused > 0).collect();
        hit.sort_by_key(|(_, client)| (Reverse(client.refused), client.number));
        hit
    }

    /// For each limit, the most that any client got through in one of its periods.
    pub(super) fn most_through(&self) -> impl Iterator<Item = (&Limit, u64)> {
        let most = |at: usize| self.clients.values().map(|it| it.peaks[at].most).max().unwrap_or(0);
        self.rule.limits.iter().zip((0..).map(most))
    }
}
