//! The active policy, which every layer of one `PolicyLayer` shares.

pub(super) mod retired;
pub(super) mod watch;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Once, atomic::AtomicBool},
};

use arc_swap::ArcSwap;

use super::{assemble::Assembly, config::Policy, hooks::Hooks, reload::retired::Retired};
use crate::util::{error::ConfigError, sync::lock};

pub(super) struct Engine {
    pub(super) assembly: ArcSwap<Assembly>,
    /// Whether `PolicyLayer::around` was called, so that a request may meet several layers.
    pub(super) is_split: AtomicBool,
    pub(super) unsplit_warning: Once,
    hooks: Hooks,
    /// Locked during a reload, since concurrent reloads would both inherit the same old state.
    retired: Mutex<Retired>,
}

impl Engine {
    pub(super) fn new(policy: Policy, hooks: Hooks) -> Result<Arc<Self>, ConfigError> {
        let assembly =
            ArcSwap::from_pointee(Assembly::new(policy, &hooks, None, &Retired::default())?);
        Ok(Arc::new(Self {
            assembly,
            is_split: AtomicBool::new(false),
            unsplit_warning: Once::new(),
            hooks,
            retired: Mutex::default(),
        }))
    }

    pub(super) fn reload(&self, policy: Policy) -> Result<(), ConfigError> {
        self.remove_expired_rules();
        let mut retired = lock(&self.retired);
        let old = self.assembly.load_full();
        let next = Assembly::new(policy, &self.hooks, Some(&old), &retired)?;
        let kept: HashMap<_, _> = next.by_name().collect();
        for (name, layers) in old.by_name() {
            if layers.has_state_dropped_by(kept.get(name).unwrap_or(&&Default::default())) {
                retired.add(name, layers, self.hooks.clock.now());
            }
        }
        self.assembly.store(Arc::new(next));
        Ok(())
    }

    /// Frees the state of removed rules whose grace period has expired.
    pub(super) fn remove_expired_rules(&self) {
        lock(&self.retired).remove_expired(self.hooks.clock.now());
    }
}
