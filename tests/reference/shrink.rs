//! Reduces a failing case by delta debugging, and then by simplifying each setting and operation.

use super::case::{Case, CostSource, Credential, KeySource, Operation, Plan, Rule};
use super::model::Algorithm;

/// Returns a case for which `fails` is still true, and from which no single step can remove more.
pub(super) fn shrink_case(mut case: Case, mut fails: impl FnMut(&Case) -> bool) -> Case {
    loop {
        let before = case.clone();
        let mut chunk_length = case.operations.len().div_ceil(2);
        while chunk_length > 0 {
            let mut end = case.operations.len();
            while end > 0 {
                let (mut candidate, start) = (case.clone(), end.saturating_sub(chunk_length));
                candidate.operations.drain(start..end);
                if fails(&candidate) {
                    case = candidate;
                }
                end = start;
            }
            chunk_length /= 2;
        }
        let mut index = 0;
        while let Some(candidate) = list_simplifications(&case).into_iter().nth(index) {
            if fails(&candidate) {
                case = candidate;
            } else {
                index += 1;
            }
        }
        if case == before {
            return case;
        }
    }
}

const RULE_EDITS: [fn(&mut Rule); 12] = [
    |rule| rule.plans.truncate(1),
    |rule| drop(rule.plans.drain(..rule.plans.len() - 1)),
    |rule| rule.plans.iter_mut().for_each(|plan| plan.truncate(1)),
    |rule| rule.plans.iter_mut().for_each(|plan| drop(plan.drain(..plan.len() - 1))),
    |rule| {
        rule.algorithm = Algorithm::SlidingLog;
        rule.plans.iter_mut().flatten().for_each(|limit| limit.capacity = limit.count);
    },
    |rule| rule.key = KeySource::ApiKey,
    |rule| rule.cost = CostSource::One,
    |rule| {
        if rule.cost == CostSource::Estimate {
            rule.cost = CostSource::Cost;
        }
    },
    |rule| rule.has_count_if = false,
    |rule| rule.ban = None,
    |rule| rule.is_dry_run = false,
    |rule| rule.shares_missing_key = false,
];

/// Every case that differs from `case` by one simplification.
fn list_simplifications(case: &Case) -> Vec<Case> {
    let mut candidates = Vec::new();
    let mut propose = |edit: &dyn Fn(&mut Case)| {
        let mut candidate = case.clone();
        edit(&mut candidate);
        if candidate != *case {
            candidates.push(candidate);
        }
    };
    propose(&|case| case.config.cap = None);
    propose(&|case| case.config.is_policy &= case.config.cap.is_some());
    propose(&|case| case.config.answers_later = false);
    for index in 0..case.config.rules.len() {
        if case.config.rules.len() > 1 {
            propose(&|case| drop(case.config.rules.remove(index)));
        }
        for edit in RULE_EDITS {
            propose(&|case| edit(&mut case.config.rules[index]));
        }
    }
    for (index, operation) in case.operations.iter().enumerate() {
        for simpler in simplify_operation(operation) {
            propose(&|case| case.operations[index] = simpler.clone());
        }
    }
    candidates
}

fn simplify_operation(operation: &Operation) -> Vec<Operation> {
    use super::case::Request;
    match *operation {
        Operation::Request(request) => Vec::from(
            [
                Request { retries: false, ..request },
                Request { credential: Credential::Usual, ..request },
                Request { plan: Plan::Free, ..request },
                Request { client: 0, ..request },
                Request { cost: request.cost.min(1), ..request },
            ]
            .map(Operation::Request),
        ),
        Operation::Respond { index, counts, streams } => vec![
            Operation::Respond { index, counts, streams: false },
            Operation::Respond { index: 0, counts, streams },
        ],
        Operation::Add { amount, .. } => vec![Operation::Add { index: 0, amount }],
        Operation::Settle { actual, .. } => vec![Operation::Settle { index: 0, actual }],
        _ => Vec::new(),
    }
}
