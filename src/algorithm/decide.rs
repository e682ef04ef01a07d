//! Turns the snapshots of a key's limits into one [`Decision`].

use std::cmp::Ordering;

use super::{
    calendar::CalendarSnapshot,
    debt::Debt,
    limit_state::{Query, Snapshot},
    stamp,
};
use crate::{
    model::{Allowance, Decision, Limit, Op, Reason},
    util::clock::FOREVER,
};

/// The decision for a request that was charged, from each limit's snapshot after the charge.
#[inline(always)]
pub(crate) fn charged<S: Snapshot>(
    snapshots: impl Iterator<Item = (Limit, S)>,
    query: &Query,
    generation: u16,
) -> Decision {
    let (mut allowance, mut wait, mut time) = (Allowance::NONE, 0, 0);
    for (limit, snapshot) in snapshots {
        allowance = tighter(allowance, snapshot.allowance(limit, query));
        wait = wait.max(snapshot.delay(limit, query));
        time = time.max(snapshot.charge_time(query));
    }
    let stamp = stamp::pack(time.saturating_add(wait), generation);
    Decision { allowance, wait, stamp, ..Decision::admit() }
}

/// The decision when nothing was charged: a rejection with the longest wait, or a successful peek.
/// `ban` is the ban's remaining duration. A limit in debt must be read with [`behind_debt`].
pub(crate) fn uncharged<S: Snapshot>(
    snapshots: impl Iterator<Item = (Limit, S, Option<Debt>)>,
    query: &Query,
    ban: u64,
) -> Decision {
    let (mut allowance, mut wait, mut too_costly) = (Allowance::NONE, 0, false);
    let (mut used, mut previous_used) = (0, 0);
    for (limit, mut snapshot, debt) in snapshots {
        (used, previous_used) = (snapshot.used(limit), snapshot.previous_used());
        if let Some(debt) = debt {
            used += debt.amount;
            snapshot = snapshot.repaid(limit, query, debt.rest(), debt.until);
            wait = wait.max(debt.until.saturating_sub(query.now).min(FOREVER));
        }
        let limit_allowance = snapshot.allowance(limit, query);
        allowance = tighter(
            allowance,
            if debt.is_some_and(|debt| debt.until > query.now) {
                Allowance { remaining: 0, ..limit_allowance }
            } else {
                limit_allowance
            },
        );
        if !can_ever_fit(limit, query.cost) {
            too_costly = true;
        } else if !snapshot.fits(limit, query) {
            wait = wait.max(snapshot.wait(limit, query).clamp(1, FOREVER));
        }
    }
    if ban > 0 {
        allowance.remaining = 0;
        allowance.next = allowance.next.max(ban);
        allowance.reset = allowance.reset.max(ban);
    }
    let (reason, wait) = if too_costly {
        (Some(Reason::TooCostly), 0)
    } else if ban > 0 {
        (Some(Reason::Banned), wait.max(ban))
    } else {
        ((wait > 0).then_some(Reason::RateLimited), wait)
    };
    if wait > 0 {
        allowance.next = wait;
    }
    Decision { reason, allowance, wait, used, previous_used, has_usage: true, ..Decision::admit() }
}

/// Merges the calendar limits' `snapshots`, taken after the charge, into the `ordinary` limits'
/// admission. `query` uses the wall clock, and `now` the key's clock.
pub(crate) fn add_charged_calendars(
    ordinary: Decision,
    snapshots: &[(Limit, CalendarSnapshot)],
    query: &Query,
    now: u64,
) -> Decision {
    let (mut allowance, (time, generation)) = (ordinary.allowance, stamp::unpack(ordinary.stamp));
    let mut time = time.max(now);
    for (limit, snapshot) in snapshots {
        allowance = tighter(allowance, snapshot.allowance(*limit, query));
        // A refund finds its period by the stamp, so a leaky bucket's delay must not move it into
        // the next period.
        time = time.min(now + snapshot.wait(*limit, query).max(1) - 1);
    }
    Decision { allowance, stamp: stamp::pack(time, generation), ..ordinary }
}

/// Merges the uncharged decisions of a key's ordinary limits and its calendar limits.
pub(crate) fn merge(ordinary: Decision, calendar: Decision) -> Decision {
    let mut allowance = tighter(ordinary.allowance, calendar.allowance);
    let reason = match (ordinary.reason, calendar.reason) {
        (Some(Reason::TooCostly), _) | (_, Some(Reason::TooCostly)) => Some(Reason::TooCostly),
        (first, second) => first.or(second),
    };
    let wait = if reason == Some(Reason::TooCostly) { 0 } else { ordinary.wait.max(calendar.wait) };
    if reason.is_some() && wait > 0 {
        allowance.next = wait;
    }
    Decision { reason, allowance, wait, ..calendar }
}

/// The stamp in the answer to an operation that charged nothing itself. Only an increase has one.
pub(crate) fn stamp_increase(op: &Op, now: u64, generation: u16) -> u64 {
    match op {
        Op::Settle { charged, actual, .. } if actual > charged => stamp::pack(now, generation),
        _ => 0,
    }
}

/// The query of a request that must wait for the rest of a debt to be charged first.
pub(super) fn behind_debt(query: &Query, debt: Debt) -> Query {
    Query { cost: query.cost.saturating_add(debt.rest()), ..*query }
}

#[inline]
pub(super) fn can_ever_fit(limit: Limit, cost: u32) -> bool {
    cost.max(1) <= limit.burst
}

/// The allowance with less remaining or, in a tie, the later reset.
#[inline]
fn tighter(a: Allowance, b: Allowance) -> Allowance {
    if a.period == Allowance::NONE.period {
        return b;
    }
    match a.remaining.cmp(&b.remaining) {
        Ordering::Less => a,
        Ordering::Greater => b,
        // One more request passes only once both have risen.
        Ordering::Equal => {
            Allowance { next: a.next.max(b.next), ..if a.reset >= b.reset { a } else { b } }
        }
    }
}
