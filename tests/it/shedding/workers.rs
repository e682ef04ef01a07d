//! The inside of a modelled service: a pool with a line, or workers that all requests share.

use std::collections::{BTreeSet, VecDeque};

pub struct Workers {
    thrashing: Option<f64>,
    /// The work that a request would have received by now, had it run from the start.
    progress: f64,
    /// The bits of the `progress` at which each request ends, and its id.
    running: BTreeSet<(u64, u64)>,
    line: VecDeque<(u64, f64)>,
}

impl Workers {
    pub fn new(thrashing: Option<f64>) -> Self {
        Self { thrashing, progress: 0.0, running: BTreeSet::new(), line: VecDeque::new() }
    }

    pub fn add(&mut self, id: u64, work: f64) {
        self.line.push_back((id, work));
    }

    pub fn cancel(&mut self, id: u64) {
        self.line.retain(|waiting| waiting.0 != id);
        self.running.retain(|running| running.1 != id);
    }

    /// Runs `size` workers from `now` to `until`, or to the end of a request if that comes first.
    /// Returns the time then, and that request.
    pub fn run(&mut self, size: f64, now: f64, until: f64) -> (f64, Option<u64>) {
        while (self.thrashing.is_some() || (self.running.len() as f64) < size)
            && let Some((id, work)) = self.line.pop_front()
        {
            self.running.insert(((self.progress + work).to_bits(), id));
        }
        let crowding = (self.running.len() as f64 / size).max(1.0);
        let slowdown = self.thrashing.map_or(1.0, |it| crowding * (1.0 + it * (crowding - 1.0)));
        let left = |ends| (f64::from_bits(ends) - self.progress).max(0.0);
        let first = self.running.first().map(|&(ends, _)| now + left(ends) * slowdown);
        let end = first.filter(|&end| end <= until);
        self.progress += (end.unwrap_or(until) - now) / slowdown;
        (end.unwrap_or(until), end.and_then(|_| self.running.pop_first()).map(|it| it.1))
    }
}
