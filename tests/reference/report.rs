//! Describes a failing case.

use std::{collections::BTreeSet, fmt::Write};

use super::{
    case::{Case, CostSource, Credential, KeySource, Operation, Plan},
    driver::format_limits,
    model::{Algorithm, Violation},
};

/// The features that a shrunk case still needs.
pub(super) fn list_features(case: &Case) -> BTreeSet<&'static str> {
    let config = &case.config;
    let mut features = vec![
        ("policy", config.is_policy),
        ("cap", config.cap.is_some()),
        ("combined", config.rules.len() > 1),
    ];
    for rule in &config.rules {
        let is_counter =
            matches!(rule.algorithm, Algorithm::FixedWindow | Algorithm::SlidingCounter);
        features.extend([
            ("sliding window", rule.algorithm == Algorithm::SlidingWindow),
            ("counter", is_counter),
            ("token bucket", rule.algorithm == Algorithm::TokenBucket),
            ("leaky bucket", rule.algorithm == Algorithm::LeakyBucket),
            ("calendar", rule.plans[0].iter().any(|limit| limit.anniversary.is_some())),
            ("plans", rule.plans.len() > 1),
            ("estimate", rule.cost == CostSource::Estimate),
            ("count_if", rule.has_count_if),
            ("ban", rule.ban.is_some()),
            ("dry run", rule.is_dry_run),
            ("authorization", rule.key == KeySource::Authorization),
        ]);
    }
    for operation in &case.operations {
        match operation {
            Operation::Request(request) => features.extend([
                ("missing key", request.credential == Credential::Missing),
                ("failed lookup", !matches!(request.plan, Plan::Free | Plan::Paid)),
            ]),
            Operation::HangUp { .. } => features.push(("hang-up", true)),
            Operation::Add { .. } => features.push(("add", true)),
            Operation::Reset(_) => features.push(("reset", true)),
            Operation::SetLimit { .. } => features.push(("set limit", true)),
            _ => {}
        }
    }
    features.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name).collect()
}

pub(super) fn describe_failure(seed: u64, case: &Case, violation: &Violation) -> String {
    let (Violation { invariant, check, detail }, config) = (violation, &case.config);
    let (features, length) = (list_features(case), case.operations.len());
    let mut text = format!("{invariant:?}: {check} {features:?}\n  {detail}\n");
    let (cap, later) = (config.cap, config.answers_later);
    writeln!(text, "  WEIR_SEED={seed}, {length} operations, cap {cap:?}, answers_later {later}")
        .unwrap();
    for (index, rule) in config.rules.iter().enumerate() {
        write!(text, "  rule {index}: {:?}, {:?}, {:?}", rule.algorithm, rule.key, rule.cost)
            .unwrap();
        for plan in &rule.plans {
            write!(text, ", {}", format_limits(plan, rule.algorithm)).unwrap();
            if let Some(offset @ 1..) = plan.iter().find_map(|limit| limit.anniversary) {
                write!(text, " from {:02}:00", offset / super::model::HOUR).unwrap();
            }
        }
        let ban = rule.ban.map(|ban| format!(", ban {ban} us")).unwrap_or_default();
        let count_if = if rule.has_count_if { ", count_if" } else { "" };
        let dry_run = if rule.is_dry_run { ", dry run" } else { "" };
        let share = if rule.shares_missing_key { ", share" } else { "" };
        writeln!(text, "{ban}{count_if}{dry_run}{share}").unwrap();
    }
    for operation in &case.operations {
        writeln!(text, "    {operation:?}").unwrap();
    }
    text
}
