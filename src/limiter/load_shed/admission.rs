//! Decides who gets a permit, who waits and who is shed. It takes the time as an argument.

use tokio::sync::oneshot;

use super::{
    controller::{Bounds, Controller},
    in_flight_counts::{Caller, ClientHash, InFlightCounts, Priority, Seating},
    lines::{Lines, SeatWaiter, WaiterId},
    stall::Stall,
    window::Sample,
};
use crate::util::clock::SECOND;

const MS: u64 = SECOND / 1_000;
/// Past this, the lowest priority's heaviest client loses a waiter for each one that comes.
const MAX_WAITERS: usize = 1_024;
/// A client with this many waiters has a backlog, and not just a page's worth of requests.
const BACKLOG: usize = 32;
const MIN_LIFETIME: u64 = 5 * SECOND;
const MIN_PACE: u64 = 10 * MS;

pub(super) struct AdmissionController {
    pub(super) controller: Controller,
    pub(super) counts: InFlightCounts,
    /// In the order that they are served: two for each priority. The second is for a client that
    /// already has an eighth of the waiters, so that its backlog shortens nobody else's wait.
    queues: [SeatQueue; 6],
    issued: WaiterId,
    last_aged: u64,
    /// When a request last finished within its permit's lifetime.
    last_timely: u64,
    stall: Stall,
}

#[derive(Default)]
struct SeatQueue {
    lines: Lines,
    /// When it was last empty, or its oldest waiter had waited under half the queue timeout.
    last_short: u64,
}

pub(super) enum AdmissionResult {
    Seated(Seating),
    Queued(InLine),
}

pub(super) struct InLine {
    pub(super) ticket: WaiterId,
    /// Gets the permit, or closes if the waiter is shed.
    pub(super) granted: oneshot::Receiver<Seating>,
    /// When to call [`AdmissionController::serve`] for it, if nothing else has.
    pub(super) check_at: u64,
    /// Whether the queue has stood so long that most who join it are shed.
    pub(super) is_hopeless: bool,
}

/// What became of a request that had a permit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RequestOutcome {
    Served,
    /// The service answered that the request was at fault.
    Declined,
    /// The service failed, or the caller gave up.
    Failed,
    /// It never reached the service.
    Unused,
}

fn micros(seconds: f64) -> u64 {
    (seconds * SECOND as f64) as u64
}

impl AdmissionController {
    pub(super) fn new(bounds: Bounds) -> Self {
        let (counts, queues, issued, last_aged, last_timely, stall) = Default::default();
        let controller = Controller::new(bounds);
        Self { controller, counts, queues, issued, last_aged, last_timely, stall }
    }

    fn waiting(&self) -> usize {
        self.queues.iter().map(|queue| queue.lines.len()).sum()
    }

    /// How long to wait in a queue that stands. A burst may wait ten times as long.
    pub(super) fn queue_timeout(&self) -> u64 {
        micros(self.controller.hold()).clamp(100 * MS, SECOND)
    }

    /// A permit that is held for between one and two of these stops counting as in flight, so that
    /// long polls and stalled uploads cannot fill the limit.
    fn lifetime(&self) -> u64 {
        self.controller.baseline().map_or(30 * SECOND, |it| micros(20.0 * it).max(MIN_LIFETIME))
    }

    pub(super) fn arrive(&mut self, caller: Caller, now: u64) -> AdmissionResult {
        if self.waiting() == 0 {
            self.age(now);
            if self.is_eased_in(caller.client, now) && self.has_room(caller) {
                return AdmissionResult::Seated(self.permit(caller, now));
            }
            self.stall.restart(now);
        }
        self.issued += 1;
        let (ticket, (grant, mut granted)) = (self.issued, oneshot::channel());
        let (held, queue_timeout) = (self.counts.client(caller.client).held, self.queue_timeout());
        let first = 2 * caller.priority as usize;
        let pair = || self.queues[first..][..2].iter().map(|queue| &queue.lines);
        let own: usize = pair().map(|lines| lines.length_of(caller.client)).sum();
        let crowds = own >= (pair().map(Lines::len).sum::<usize>() / 8).max(8);
        let (ahead, behind) = self.queues.split_at_mut(first + 1);
        let (usual, crowded) = (&mut ahead[first], &mut behind[0]);
        let (queue, other) = if crowds { (crowded, usual) } else { (usual, crowded) };
        if queue.lines.len() == 0 {
            queue.last_short = now;
        }
        // Or else a backlog that is shed and sent again would put eight in front each time.
        if crowds && own >= BACKLOG {
            other.lines.hand_over(caller.client, &mut queue.lines);
        }
        let is_hopeless = now > queue.last_short;
        let waiter = SeatWaiter { client: caller.client, since: now, grant };
        queue.lines.join(ticket, waiter, held);
        self.serve(now);
        if let Ok(grant) = granted.try_recv() {
            return AdmissionResult::Seated(grant);
        }
        if self.waiting() > MAX_WAITERS {
            self.shed_heaviest();
        }
        let delay = if self.has_room(caller) {
            queue_timeout.min((own as u64 + 1) * MIN_PACE)
        } else {
            queue_timeout
        };
        AdmissionResult::Queued(InLine { ticket, granted, check_at: now + delay, is_hopeless })
    }

    /// Takes a waiter out of its queue, unless it has already been seated or shed.
    pub(super) fn leave(&mut self, ticket: WaiterId) {
        self.queues.iter_mut().find_map(|queue| queue.lines.remove(ticket));
    }

    /// Frees the permit of a request that was let through at `started`.
    pub(super) fn release(
        &mut self,
        caller: Caller,
        grant: Seating,
        outcome: RequestOutcome,
        started: u64,
        now: u64,
    ) {
        let (in_flight, has_waiters) = (self.counts.in_flight(), self.waiting() > 0);
        let latency = now.saturating_sub(started);
        // Against the baseline, a lone client would earn nothing once the service was slow for good.
        let earns = self.controller.recent().is_none_or(|recent| latency <= micros(4.0 * recent));
        let held = self.counts.release(caller, grant, earns);
        let (baseline, lifetime) = (self.controller.baseline().map(micros), self.lifetime());
        let is_sample = match outcome {
            RequestOutcome::Unused => false,
            // A quick error did none of the usual work, so it would make the service look fast.
            RequestOutcome::Declined | RequestOutcome::Failed
                if latency < baseline.map_or(MS, |it| it / 2) =>
            {
                false
            }
            // A long poll says nothing of the service, unless all requests now take that long.
            RequestOutcome::Served if latency >= lifetime => now >= self.last_timely + lifetime,
            _ => true,
        };
        if is_sample {
            if latency < lifetime {
                self.last_timely = now;
            }
            let is_good = outcome != RequestOutcome::Failed;
            self.stall.record(is_good && baseline.is_some_and(|it| latency <= 4 * it));
            let latency = latency.clamp(1, 2 * lifetime) as f64 / SECOND as f64;
            self.controller
                .record(Sample { started, latency, is_good, in_flight, has_waiters }, now);
        }
        if has_waiters {
            self.queues.iter_mut().for_each(|queue| queue.lines.set_held(caller.client, held));
            self.serve(now);
        }
    }

    /// Sheds those who have waited too long, and permits those who fit.
    pub(super) fn serve(&mut self, now: u64) {
        self.age(now);
        let (limit, baseline) = (self.controller.limit(), self.controller.baseline().map(micros));
        if self.counts.in_flight() >= limit && self.stall.is_harmless(limit, baseline, now) {
            self.controller.double();
        }
        for at in 0..self.queues.len() {
            let priority = Priority::ALL[at / 2];
            if self.queues[at].lines.len() == 0 {
                continue;
            }
            // Once a queue stands, its oldest are the likeliest to have been given up on.
            let newest_first = self.shed_late(at, now);
            while let Some((ticket, client)) =
                self.queues[at].lines.next(newest_first, |client| self.is_eased_in(client, now))
                && self.has_room(Caller { client, priority })
                && let Some(waiter) = self.queues[at].lines.remove(ticket)
            {
                // A waiter leaves its queue before it drops its receiver, so this arrives.
                let _ = waiter.grant.send(self.permit(Caller { client, priority }, now));
            }
        }
    }

    fn permit(&mut self, caller: Caller, now: u64) -> Seating {
        let (grant, held) = self.counts.take(caller, now);
        self.queues.iter_mut().for_each(|queue| queue.lines.set_held(caller.client, held));
        grant
    }

    /// A request does not wait for permits that are held by those it outranks: lower priorities, or
    /// a client that hogs them. So up to twice the limit can be in flight.
    fn has_room(&self, caller: Caller) -> bool {
        let (in_flight, limit) = (self.counts.in_flight(), self.controller.limit());
        if in_flight < limit {
            return true;
        }
        let (most, own) = (self.counts.most_held(), self.counts.client(caller.client).held);
        let hogged = if 4 * most > limit && most > 2 * own + 1 { most - own } else { 0 };
        let owed = self.counts.below(caller.priority).max(hogged);
        // A probe is not run at their expense either.
        in_flight < limit + owed.min(limit)
            || owed > 0 && in_flight < self.controller.limit_before_cut()
    }

    /// Beyond an eighth of the limit, a client gains permits gradually. If its requests are slow,
    /// the others then start to wait, and so outrank it, before it has taken every worker.
    fn is_eased_in(&self, id: ClientHash, now: u64) -> bool {
        let (client, limit) = (self.counts.client(id), self.controller.limit());
        // With one permit alone, it would hold none between two requests, and forget what it earned.
        if client.held < limit.div_ceil(8).max(2) + client.earned {
            return true;
        }
        // A burst that fits under the limit must be in before its waiters are shed.
        let waiting: usize = self.queues.iter().map(|queue| queue.lines.length_of(id)).sum();
        let baseline = self.controller.baseline().filter(|_| client.held + waiting > limit);
        let pace = baseline.map_or(0, |it| micros(3.0 * it)).clamp(MIN_PACE, self.queue_timeout());
        now >= client.last_seated + pace
    }

    /// Returns whether the queue stands.
    fn shed_late(&mut self, at: usize, now: u64) -> bool {
        let queue_timeout = self.queue_timeout();
        let queue = &mut self.queues[at];
        let is_lasting = now > queue.last_short + 10 * queue_timeout;
        let max_wait = if is_lasting { queue_timeout } else { 10 * queue_timeout };
        while let Some((ticket, since)) = queue.lines.oldest()
            && now >= since + max_wait
        {
            queue.lines.remove(ticket);
            self.controller.record_shed();
        }
        if queue.lines.oldest().is_none_or(|(_, since)| now <= since + queue_timeout / 2) {
            queue.last_short = now;
        }
        now > queue.last_short
    }

    fn shed_heaviest(&mut self) {
        for queue in self.queues.iter_mut().rev() {
            if let Some(ticket) = queue.lines.heaviest() {
                queue.lines.remove(ticket);
                return self.controller.record_shed();
            }
        }
    }

    fn age(&mut self, now: u64) {
        let elapsed = now.saturating_sub(self.last_aged);
        if elapsed >= MIN_LIFETIME {
            for _ in 0..(elapsed / self.lifetime()).min(2) {
                self.counts.age();
                self.last_aged = now;
            }
        }
    }
}
