//! A circuit per key, in bounded memory.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::{circuit::Circuit, machine::IsolatingMachine};
use crate::{
    key::{Key, Shape},
    util::{
        hash::random,
        key_table::{Evictable, KeyTable, PROTECTED},
        sync::lock,
    },
};

pub(super) struct Circuits {
    pub(super) table: KeyTable<Arc<Circuit>>,
    /// The shape of the keys of the layer that last called `per_key`.
    pub(super) key_shape: ArcSwapOption<Shape>,
}

impl Evictable for Arc<Circuit> {
    type Context = ();

    fn is_expired(&self, (): ()) -> bool {
        false
    }

    /// Idle closed circuits are evicted first, then those with a call in flight or a handle, then
    /// open ones.
    fn eviction_priority(&self, (): ()) -> u64 {
        (2 * u64::from(!self.is_closed()) + u64::from(Arc::strong_count(self) > 1)) * PROTECTED
    }
}

impl Circuits {
    pub(super) fn new(max_keys: usize) -> Arc<Self> {
        Arc::new(Self { table: KeyTable::new(max_keys), key_shape: ArcSwapOption::empty() })
    }

    /// A new circuit takes its settings from `root`, and is forced if that is.
    pub(super) fn get_or_create(&self, key: &Key, root: &Circuit) -> Arc<Circuit> {
        let create = || {
            let template = lock(&root.machine);
            let mut machine = IsolatingMachine::new(template.settings(), random());
            machine.force(template.forced());
            Circuit::new(machine, root.config.clone(), Some(key.clone()))
        };
        self.table
            .upsert(self.table.hasher.digest(key.bytes()), (), create, |circuit| circuit.clone())
    }

    pub(super) fn list(&self) -> Vec<Arc<Circuit>> {
        let mut circuits = Vec::new();
        self.table.for_each(|_, circuit| circuits.push(circuit.clone()));
        circuits
    }
}
