//! What an import assumed or left out.

use std::collections::HashSet;

use crate::text;

/// Lines that are safe to show, in order, each once.
#[derive(Default)]
pub(super) struct Notes {
    lines: Vec<String>,
    seen: HashSet<String>,
}

impl Notes {
    pub(super) fn add(&mut self, about: &str, note: &str) {
        self.push(text::line(&format!("{about}: {note}.")));
    }

    pub(super) fn extend(&mut self, other: &Self) {
        other.lines().for_each(|line| self.push(line.clone()));
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = &String> {
        self.lines.iter()
    }

    fn push(&mut self, line: String) {
        if self.seen.insert(line.clone()) {
            self.lines.push(line);
        }
    }
}
