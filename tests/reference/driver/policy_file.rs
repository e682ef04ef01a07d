//! Writes a configuration as a policy file.

use super::system::get_header_name;
use crate::reference::{
    case::{Cap, Config, CostSource, Rule},
    model::{Algorithm, Limit, SECOND},
};

pub(in crate::reference) fn format_limits(limits: &[Limit], algorithm: Algorithm) -> String {
    let format_limit = |limit: &Limit| {
        let (count, seconds) = (limit.count, limit.period / SECOND);
        match limit.anniversary {
            Some(_) => format!("{count}/calendar day"),
            None if algorithm.is_bucket() && count > 0 => {
                format!("{count}/{seconds}s burst {}", limit.capacity)
            }
            None => format!("{count}/{seconds}s"),
        }
    };
    format!("[{}]", Vec::from_iter(limits.iter().map(format_limit)).join(", "))
}

fn format_rule(index: usize, rule: &Rule) -> String {
    let algorithm = match rule.algorithm {
        Algorithm::SlidingWindow => "sliding-window",
        Algorithm::SlidingLog => "sliding-log",
        Algorithm::FixedWindow => "fixed-window",
        Algorithm::SlidingCounter => "sliding-counter",
        Algorithm::TokenBucket => "token-bucket",
        Algorithm::LeakyBucket => "leaky-bucket",
    };
    let mut fields = vec![
        format!("name: r{index}"),
        format!("key: \"header:{}\"", get_header_name(rule.key)),
        format!("algorithm: {algorithm}"),
        format!("limits: {}", format_limits(&rule.plans[0], rule.algorithm)),
        format!("dry_run: {}", rule.is_dry_run),
    ];
    if let Some(paid) = rule.plans.get(1) {
        fields.push(format!("plans: {{ paid: {} }}", format_limits(paid, rule.algorithm)));
    }
    match rule.cost {
        CostSource::One => {}
        CostSource::Cost => fields.push("cost: drawn".into()),
        CostSource::Estimate => fields.push("estimate: drawn".into()),
    }
    fields.extend(rule.has_count_if.then(|| "count_statuses: [401]".into()));
    fields.extend(rule.ban.map(|ban| format!("ban: {}s", ban / SECOND)));
    fields.extend(rule.shares_missing_key.then(|| "on_missing_key: share".into()));
    format!("  - {{ {} }}\n", fields.join(", "))
}

pub(super) fn format_policy(config: &Config) -> String {
    let mut text = String::from("rules:\n");
    text.extend(config.rules.iter().enumerate().map(|(index, rule)| format_rule(index, rule)));
    if let Some(Cap { max, queue, max_wait }) = config.cap {
        let queue = match queue {
            0 => String::new(),
            _ => format!(", queue: {queue}, max_wait: {}s", max_wait / SECOND),
        };
        text +=
            &format!("  - {{ name: cap, key: global, concurrency: {{ max: {max}{queue} }} }}\n");
    }
    text
}
