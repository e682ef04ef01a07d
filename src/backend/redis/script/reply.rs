//! Reads a script's reply.
//!
//! The reply is little-endian doubles. First is the time. Then come two numbers for each step,
//! which start its snapshot if fast_path.lua admitted it; if not, the first is negative. Last is a
//! [`LimitReply`] for each limit of those other steps.

use bytes::Buf;

use super::arguments::Step;
use crate::{
    algorithm::{
        BucketSnapshot, CalendarSnapshot, CounterSnapshot, Debt, Family, LogSnapshot, Query,
        Snapshot, decide,
    },
    model::{Allowance, Decision, Limit, MAX_LIMITS, Op, split_calendars},
};

const DOUBLE: usize = size_of::<f64>();
/// The values of a step's status, other than 0.
const RESERVED: u64 = 1;
const BLOCKED_BY_RESERVATIONS: u64 = 2;
const HELD_BACK: u64 = 3;

/// Redis's reply to one operation.
#[derive(Clone, Copy)]
pub(crate) struct ServerReply {
    pub(crate) decision: Decision,
    /// Redis's time when it ran the operation.
    pub(crate) time: u64,
    /// The remaining duration of the key's ban, or 0. The decision's wait may be longer.
    pub(crate) ban: u64,
    /// Each limit's own allowance, whatever a ban or another limit leaves, in any order and padded
    /// with `Allowance::NONE`.
    pub(crate) allowances: [Allowance; MAX_LIMITS],
}

impl From<Decision> for ServerReply {
    fn from(decision: Decision) -> Self {
        Self { decision, time: 0, ban: 0, allowances: [Allowance::NONE; MAX_LIMITS] }
    }
}

/// What the script found for one limit of one step.
#[derive(Clone, Copy)]
struct LimitReply {
    limit: Limit,
    /// How many of the step's requests had room.
    fit: u64,
    status: u64,
    banned_until: u64,
    generation: u16,
    debt: Option<Debt>,
    /// The uncommitted batches in its current and its previous period.
    prefetched: [u64; 2],
    snapshot: [u64; 4],
}

trait FromLua: Snapshot {
    /// From what the algorithm's Lua `snapshot` returns, less `later`: the cost that was charged
    /// after this request in the same step.
    fn from_lua(fields: [u64; 4], limit: Limit, later: u64) -> Self;
}

impl FromLua for LogSnapshot {
    fn from_lua([used, oldest, newest, blocker]: [u64; 4], _: Limit, later: u64) -> Self {
        Self { used: used.saturating_sub(later), oldest, newest, blocker, start: 0 }
    }
}

impl FromLua for CounterSnapshot {
    fn from_lua([current, previous, time, _]: [u64; 4], _: Limit, later: u64) -> Self {
        Self { time, previous, current: current.saturating_sub(later) }
    }
}

impl FromLua for CalendarSnapshot {
    fn from_lua([used, end, previous_used, start]: [u64; 4], _: Limit, later: u64) -> Self {
        Self { used: used.saturating_sub(later), end, previous_used, start }
    }
}

impl FromLua for BucketSnapshot {
    fn from_lua([tokens, part, since, rate]: [u64; 4], limit: Limit, later: u64) -> Self {
        let tokens = u128::from(tokens.saturating_sub(later));
        Self {
            debt: tokens * u128::from(limit.period) + u128::from(part),
            since,
            rate: rate as u32,
        }
    }
}

/// The reply to each request of `steps`, in order, or `None` if the reply does not fit them.
pub(crate) fn parse_reply(steps: &[Step<'_>], mut reply: &[u8]) -> Option<Vec<ServerReply>> {
    let now = reply.try_get_f64_le().ok()? as u64;
    let mut fast_path = reply.split_off(..2 * DOUBLE * steps.len())?;
    let (mut replies, mut found) = (Vec::with_capacity(steps.len()), Vec::new());
    for step in steps {
        let [first, second] = [(); 2].map(|()| fast_path.get_f64_le());
        found.clear();
        let [calendars, ordinary] = split_calendars(step.limits);
        for &limit in ordinary.iter().chain(&calendars) {
            found.push(if first >= 0.0 {
                // After the fast path a snapshot's time is now, and a bucket's rate is its count.
                let snapshot = [first as u64, second as u64, now, limit.count.into()];
                LimitReply {
                    limit,
                    fit: step.times.into(),
                    status: 0,
                    banned_until: 0,
                    generation: 0,
                    debt: None,
                    prefetched: [0; 2],
                    snapshot,
                }
            } else {
                let mut record = reply.split_off(..13 * DOUBLE)?;
                let [fit, status, banned_until, generation, amount, until, count, rest @ ..] =
                    [(); 13].map(|()| record.get_f64_le() as u64);
                let [prefetched, previous_prefetched, snapshot @ ..] = rest;
                let debt = (amount > 0).then_some(Debt {
                    period: limit.period,
                    count: count as u32,
                    amount,
                    until,
                });
                LimitReply {
                    limit,
                    fit,
                    status,
                    banned_until,
                    generation: generation as u16,
                    debt,
                    prefetched: [prefetched, previous_prefetched],
                    snapshot,
                }
            });
        }
        let decide = match step.config.family() {
            Family::Log => build_decision::<LogSnapshot>,
            Family::Counter => build_decision::<CounterSnapshot>,
            Family::Bucket => build_decision::<BucketSnapshot>,
        };
        let (head, (ordinary, calendars)) = (found.first()?, found.split_at(ordinary.len()));
        let query = Query::new(step.config, &step.op, &step.context, now);
        for index in 0..u64::from(step.times) {
            // The cost that the step charged after this request, if it charged this one.
            let later = (index < head.fit && matches!(step.op, Op::Acquire { .. }))
                .then(|| (head.fit - 1 - index) * u64::from(query.cost));
            let mut answer = decide(&query, head, ordinary, later);
            match later {
                _ if calendars.is_empty() => {}
                Some(later) => {
                    let snapshots =
                        Vec::from_iter(calendars.iter().map(|reply| reply.snapshot(later)));
                    answer = decide::add_charged_calendars(answer, &snapshots, &query, now);
                }
                None => {
                    answer = decide::merge(
                        answer,
                        build_decision::<CalendarSnapshot>(&query, head, calendars, None),
                    );
                }
            }
            if later.is_none() {
                answer.stamp = decide::stamp_increase(&step.op, now, head.generation);
                let [current, previous] = found.last()?.prefetched;
                answer.subtract_usage(current, previous);
            }
            let mut allowances = [Allowance::NONE; MAX_LIMITS];
            for (allowance, reply) in allowances.iter_mut().zip(&found) {
                let decide = if reply.limit.is_calendar() {
                    build_decision::<CalendarSnapshot>
                } else {
                    decide
                };
                *allowance = if found.len() == 1 && later.is_some() {
                    answer.allowance
                } else {
                    let unbanned = LimitReply { banned_until: 0, ..*head };
                    decide(&query, &unbanned, &[*reply], later).allowance
                };
            }
            match (head.status, later) {
                (RESERVED, Some(_)) => {
                    answer.reservation_lifetime = step.config.reservation_lifetime
                }
                (BLOCKED_BY_RESERVATIONS, None) => answer = answer.blocked_by_reservations(),
                (HELD_BACK, None) => answer = answer.held_back(),
                _ => {}
            }
            // A ban that this step started does not apply to the requests that it admitted.
            let ban = if later.is_some() { 0 } else { head.banned_until.saturating_sub(now) };
            replies.push(ServerReply { decision: answer, time: now, ban, allowances });
        }
    }
    reply.is_empty().then_some(replies)
}

impl LimitReply {
    fn snapshot<S: FromLua>(&self, later: u64) -> (Limit, S) {
        (self.limit, S::from_lua(self.snapshot, self.limit, later))
    }
}

/// What the limits in `found` say of one request, which was charged unless `later` is `None`.
/// `head` is any of the step's replies, for what they all share.
fn build_decision<S: FromLua>(
    query: &Query,
    head: &LimitReply,
    found: &[LimitReply],
    later: Option<u64>,
) -> Decision {
    if let Some(later) = later {
        let snapshots = found.iter().map(|reply| reply.snapshot::<S>(later));
        return decide::charged(snapshots, query, head.generation);
    }
    let snapshots = found.iter().map(|reply| (reply.limit, reply.snapshot::<S>(0).1, reply.debt));
    decide::uncharged(snapshots, query, head.banned_until.saturating_sub(query.now))
}
