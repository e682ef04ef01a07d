//! Notices when the permits are all taken and hardly turn over. The controller learns only from
//! requests that finish, so it would not move for a long time.
//!
//! The cause may be long polls, or a service that is slow by nature and has just started. It may
//! also be a service that hangs. The requests that do finish tell these apart.

use crate::util::clock::SECOND;

#[derive(Default)]
pub(super) struct Stall {
    /// When the present span began, and the requests that have finished in it.
    since: u64,
    finished: usize,
    /// From -3 to 1. A slow request sets it to -3 and a prompt one adds 1, so it is above 0 only
    /// after four prompt requests since the last slow one.
    health: i8,
}

impl Stall {
    pub(super) fn restart(&mut self, now: u64) {
        (self.since, self.finished) = (now, 0);
    }

    pub(super) fn record(&mut self, is_prompt: bool) {
        self.finished += 1;
        self.health = if is_prompt { (self.health + 1).min(1) } else { -3 };
    }

    /// Whether a span has just ended in which under half of `limit` finished, with no sign that the
    /// service is to blame. Each such answer needs fresh evidence, once there is a `baseline`.
    /// A span lasts `max(10 * baseline, 500 ms)`.
    pub(super) fn is_harmless(&mut self, limit: usize, baseline: Option<u64>, now: u64) -> bool {
        if now < self.since + baseline.map_or(0, |it| 10 * it).max(SECOND / 2) {
            return false;
        }
        let is_harmless = self.finished < limit / 2 && (baseline.is_none() || self.health > 0);
        if is_harmless {
            self.health = 0;
        }
        self.restart(now);
        is_harmless
    }
}
