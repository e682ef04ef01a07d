//! The executable specification: random cases, run through the crate and checked against a model.
//!
//! ```sh
//! cargo test --all-features --lib reference::
//! ```
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `WEIR_OPERATIONS` | 20,000 in memory, 4,000 on the Lua | How many operations to draw |
//! | `WEIR_SEED` | 0 | The first case's seed. Each later case adds 1 |
//! | `WEIR_SURVEY` | unset | Continues after a failure, and groups failures by check and features |
//! | `WEIR_WITHOUT` | unset | Leaves out cases with these features, such as `estimate,missing key`, whose failures hide others |
//!
//! To specify a feature, add its setting or operation to [`case`], draw it in [`generate`], apply
//! it in [`driver`], and state its rules in [`model`].
#![cfg(all(feature = "policy", feature = "redis"))]

mod case;
mod driver;
mod generate;
pub(crate) mod model;
mod report;
mod shrink;

use std::{collections::BTreeMap, env, sync::Arc};

use crate::{Backend, ManualClock, Memory, algorithm::AlgorithmConfig};

/// Runs the Lua on a real server. The adapter beside the scripts' tests provides `start`.
pub(crate) trait LuaStore: Send + Sync {
    fn delete_all_keys(&self);

    /// A backend for the rule `name`. `settings` supplies its limits, and stores nothing.
    fn create_backend(
        &self,
        name: &str,
        algorithm: AlgorithmConfig,
        settings: Memory,
        clock: &ManualClock,
        answers_later: bool,
    ) -> Arc<dyn Backend>;
}

fn read_number(variable: &str) -> Option<u64> {
    let value = env::var(variable).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{variable} must be an integer, not {value:?}")))
}

fn check_cases(store: Option<&Arc<dyn LuaStore>>, default_operation_count: u64) {
    let operation_count = read_number("WEIR_OPERATIONS").unwrap_or(default_operation_count);
    let excluded = env::var("WEIR_WITHOUT").unwrap_or_default();
    let is_survey = env::var_os("WEIR_SURVEY").is_some();
    let (mut seed, mut drawn_count) = (read_number("WEIR_SEED").unwrap_or(0), 0);
    // For each check and set of features: the failure count, and the shortest case's report.
    let mut groups = BTreeMap::new();
    while drawn_count < operation_count.max(1) {
        let case = generate::generate_case(seed);
        let features = report::list_features(&case);
        if excluded.split(',').any(|name| features.contains(name)) {
            seed = seed.wrapping_add(1);
            continue;
        }
        drawn_count += case.operations.len() as u64;
        if let Err(mut violation) = driver::check_case(&case, store) {
            let case = shrink::shrink_case(case, |case| match driver::check_case(case, store) {
                Err(found) if found.check == violation.check => {
                    violation = found;
                    true
                }
                _ => false,
            });
            let text = report::describe_failure(seed, &case, &violation);
            assert!(is_survey, "{text}");
            let group = (violation.invariant, violation.check, report::list_features(&case));
            let example = (case.operations.len(), text);
            let (count, shortest) = groups.entry(group).or_insert((0, example.clone()));
            *count += 1;
            *shortest = example.min(shortest.clone());
        }
        seed = seed.wrapping_add(1);
    }
    for (count, (_, text)) in groups.values() {
        println!("{count} x {text}");
    }
    assert!(groups.is_empty(), "{} groups of failures in {drawn_count} operations", groups.len());
}

#[test]
fn memory_follows_the_model() {
    check_cases(None, 20_000);
}

#[test]
fn lua_follows_the_model() {
    check_cases(Some(&<dyn LuaStore>::start()), 4_000);
}
