//! The state of rules that a reload has removed, kept for `GRACE` in case they return. A partly
//! written file can be valid and lack its last rules.

use std::collections::HashMap;

use crate::{policy::layers::Layers, util::clock::SECOND};

const GRACE: u64 = 60 * SECOND;

/// By name, newest first, each with its expiry time.
#[derive(Default)]
pub(in crate::policy) struct Retired(HashMap<String, Vec<(u64, Layers)>>);

impl Retired {
    pub(in crate::policy) fn add(&mut self, name: &str, layers: &Layers, now: u64) {
        self.0.entry(name.into()).or_default().insert(0, (now + GRACE, layers.clone()));
    }

    pub(in crate::policy) fn named(&self, name: &str) -> impl Iterator<Item = &Layers> + use<'_> {
        self.0.get(name).into_iter().flatten().map(|(_, layers)| layers)
    }

    pub(in crate::policy) fn remove_expired(&mut self, now: u64) {
        self.0.retain(|_, versions| {
            versions.retain(|(until, _)| *until > now);
            !versions.is_empty()
        });
    }
}
