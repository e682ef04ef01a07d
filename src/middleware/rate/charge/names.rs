//! Tells a misspelled name in `Charge::of` from that of a limit which did not count the request.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
};

use crate::{telemetry::Reporter, util::sync::lock};

/// The most distinct unknown names that are logged.
const MAX_LOGGED_NAMES: usize = 64;

/// The limits in this process that have an estimate.
static ESTIMATES: Mutex<Vec<Weak<Reporter>>> = Mutex::new(Vec::new());
static LOGGED_NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub(crate) fn register_estimate(reporter: &Arc<Reporter>) {
    let mut estimates = lock(&ESTIMATES);
    if estimates.len() == estimates.capacity() {
        estimates.retain(|reporter| reporter.strong_count() > 0);
    }
    estimates.push(Arc::downgrade(reporter));
}

pub(super) fn log_if_unknown(name: &str) {
    let reporters = Vec::from_iter(lock(&ESTIMATES).iter().filter_map(Weak::upgrade));
    if reporters.iter().any(|reporter| reporter.name == name) {
        return;
    }
    let mut logged_names = lock(&LOGGED_NAMES);
    if logged_names.len() < MAX_LOGGED_NAMES && logged_names.insert(name.into()) {
        drop(logged_names);
        let known_names = BTreeSet::from_iter(reporters.iter().map(|reporter| reporter.name));
        tracing::error!(
            "`Charge::of({name:?})` settles nothing, because no limit of that name has an \
             estimate. The limits that have one are {known_names:?}"
        );
    }
}
