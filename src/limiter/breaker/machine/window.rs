//! Counts of recent calls, in ten steps that expire one at a time.

use super::{
    Settings,
    vote::{ClientId, Vote},
};

const STEPS: usize = 10;

#[derive(Clone, Copy, Default)]
struct CallCounts {
    calls: u64,
    failed: u64,
    slow: u64,
}

#[derive(Default)]
pub(super) struct Window {
    total: CallCounts,
    step_ends: u64,
    /// Newest first.
    steps: [CallCounts; STEPS],
    /// The majority vote over each step's failed and slow calls.
    votes: [Vote; STEPS],
}

impl Window {
    /// Counts a call, and says whether too many are now failing or slow.
    #[inline]
    pub(super) fn add(
        &mut self,
        client: Option<ClientId>,
        failed: bool,
        slow: bool,
        now: u64,
        settings: &Settings,
    ) -> bool {
        if now >= self.step_ends {
            self.expire_steps(now, settings.window.div_ceil(STEPS as u64));
        }
        for counts in [&mut self.total, &mut self.steps[0]] {
            counts.calls += 1;
            counts.failed += u64::from(failed);
            counts.slow += u64::from(slow);
        }
        if failed || slow {
            self.votes[0].add(client);
        }
        let CallCounts { calls, failed, slow } = self.total;
        let reaches = |count: u64, rate: f64| count > 0 && count as f64 / calls as f64 >= rate;
        calls >= settings.min_calls.into()
            && (reaches(failed, settings.failure_rate) || reaches(slow, settings.slow_rate))
    }

    /// The client that made most of the failed and slow calls, if one did.
    pub(super) fn dominant_client(&self) -> Option<ClientId> {
        self.votes.into_iter().reduce(Vote::merge)?.dominant_client()
    }

    /// Ends the present step no later than one that began now under `settings` would.
    #[cfg(feature = "policy")]
    pub(super) fn shorten_step(&mut self, now: u64, settings: &Settings) {
        self.step_ends = self.step_ends.min(now + settings.window.div_ceil(STEPS as u64));
    }

    fn expire_steps(&mut self, now: u64, step: u64) {
        let elapsed_steps = (now - self.step_ends) / step + 1;
        self.step_ends += elapsed_steps * step;
        for _ in 0..elapsed_steps.min(STEPS as u64) {
            self.votes.rotate_right(1);
            self.votes[0] = Vote::default();
            self.steps.rotate_right(1);
            let old = std::mem::take(&mut self.steps[0]);
            self.total.calls -= old.calls;
            self.total.failed -= old.failed;
            self.total.slow -= old.slow;
        }
    }
}
