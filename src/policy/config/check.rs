//! Validation across fields, which deserializing a single field cannot do.

use std::collections::HashSet;

use serde_saphyr::Spanned;

use super::{
    cost::Cost,
    schema::{Concurrency, File, RuleFields, StoreKind, get, locate_error},
    values::Word,
};
use crate::{
    algorithm::{self, Family, Kind},
    model::{Calendar, Limit, MAX_LIMITS, Quota},
    response::Responder,
    util::error::{ConfigError, require},
};

/// Fails with the message `fix` if `field` is present and not `allowed`.
fn allow_only_if<T>(
    field: &Option<Spanned<T>>,
    allowed: bool,
    fix: &str,
) -> Result<(), ConfigError> {
    match field {
        Some(field) if !allowed => locate_error(field, Err(ConfigError::new(fix))),
        _ => Ok(()),
    }
}

pub(crate) fn file(file: &File) -> Result<(), ConfigError> {
    require!(
        !file.rules.is_empty() || file.shedding.is_some(),
        "line 1, column 1: the policy is empty: add a rule, such as `rules: [{{ name: api, limits: [100/min] }}]`"
    );
    let client_ip = file.client_ip()?;
    if let Some(exempt) = &file.exempt {
        locate_error(exempt, client_ip.within(&*exempt.value.ips).map(drop))?;
    }
    if let Some(store) = &file.store {
        locate_error(store, store.value.check())?;
    }
    if let Some(shedding) = &file.shedding {
        locate_error(shedding, shedding.value.layer().map(drop))?;
    }
    let mut names = HashSet::new();
    for fields in &file.rules {
        locate_error(&fields.name, check_name_and_scope(fields, names.insert(fields.name())))?;
        check_rule(file, fields)?;
    }
    Ok(())
}

fn check_name_and_scope(rule: &RuleFields, is_new: bool) -> Result<(), ConfigError> {
    let name = rule.name();
    require!(
        !name.trim().is_empty() && name.len() <= 128 && !name.contains(char::is_control),
        "a rule's name must be 1 to 128 bytes of printable text: rename it"
    );
    require!(is_new, "two rules are named {name:?}: rename one, since counts are kept by name");
    require!(
        rule.limits.is_some()
            || rule.concurrency.is_some()
            || rule.breaker.is_some()
            || rule.priority.is_some(),
        "rule {name:?} limits nothing: add limits, concurrency, breaker or priority"
    );
    let lists = [
        ("paths", rule.paths.as_ref().map(|paths| paths.len())),
        ("methods", rule.methods.as_ref().map(|methods| methods.len())),
        ("hosts", rule.hosts.as_ref().map(|hosts| hosts.len())),
    ];
    for (field, len) in lists {
        require!(
            len != Some(0),
            "rule {name:?} has an empty list of {field}: fill it, or remove it to match all"
        );
    }
    Ok(())
}

fn check_rule(file: &File, rule: &RuleFields) -> Result<(), ConfigError> {
    let has_store = file.store.is_some() || get(&rule.store) == Some(&Word(StoreKind::Memory));
    allow_only_if(
        &rule.store,
        has_store,
        "there is no Redis to use: add `store: { redis: URL }` at the top",
    )?;
    allow_only_if(
        &rule.on_failure,
        file.on_redis(rule),
        "this rule does not count in Redis: remove on_failure",
    )?;
    let is_status = get(&rule.status).is_some_and(|status| (200..600).contains(status));
    allow_only_if(
        &rule.status,
        is_status,
        "this is not a status to refuse with: use 200 to 599, such as 503",
    )?;
    allow_only_if(
        &rule.priority,
        file.shedding.is_some(),
        "a priority says what to shed first: add `shedding: {}` at the top, or remove it",
    )?;
    check_rate_limit(rule)?;
    if let Some(cap) = &rule.concurrency {
        locate_error(cap, check_concurrency(&cap.value))?;
    }
    if let Some(breaker) = &rule.breaker {
        locate_error(breaker, breaker.value.builder().and_then(|builder| builder.build()))?;
    }
    let keyed = rule.limits.is_some() || rule.concurrency.is_some();
    allow_only_if(
        &rule.key,
        keyed,
        "this key governs limits and concurrency: for a breaker per key, move it inside breaker",
    )
}

fn check_rate_limit(rule: &RuleFields) -> Result<(), ConfigError> {
    let Some(limits) = &rule.limits else {
        macro_rules! need_limits {
            ($($field:ident),*) => {$(
                allow_only_if(&rule.$field, false, concat!(stringify!($field), " belongs to a rate limit: add limits, or remove it"))?;
            )*};
        }
        need_limits!(
            plans,
            time_zone,
            algorithm,
            burst,
            slots,
            max_delay,
            cost,
            estimate,
            count_statuses,
            refund_statuses,
            ban,
            max_keys,
            header_suffix
        );
        return Ok(());
    };
    let (kind, algorithm) = (rule.kind(), rule.algorithm()?);
    allow_only_if(
        &rule.slots,
        kind == Kind::SlidingWindow,
        "slots belongs to algorithm sliding-window: remove it",
    )?;
    allow_only_if(
        &rule.max_delay,
        kind == Kind::LeakyBucket,
        "only a leaky-bucket delays: add `algorithm: leaky-bucket`, or remove max_delay",
    )?;
    if let Some(zone) = &rule.time_zone {
        locate_error(zone, Calendar::day().in_zone(rule.time_zone()))?;
    }
    let quotas = locate_error(limits, rule.quotas(&limits.value))?;
    allow_only_if(
        &rule.burst,
        !matches!(&*quotas, [only] if only.limits().iter().any(Limit::is_calendar)),
        "a calendar limit has no burst: remove it, or add a shorter limit such as `10/s burst 20`",
    )?;
    let is_bucket = algorithm.family() == Family::Bucket;
    allow_only_if(
        &rule.burst,
        is_bucket,
        "a window has no burst: add `algorithm: token-bucket`, or remove burst",
    )?;
    let one_limit = limits.value.len() == 1;
    allow_only_if(
        &rule.burst,
        one_limit,
        "a burst belongs to one limit: write it there, as in `limits: [10/s burst 20, 1000/h]`",
    )?;
    allow_only_if(
        &rule.burst,
        get(&rule.burst) != Some(&0),
        "a burst of 0 would refuse everything: use 1 or more",
    )?;
    allow_only_if(&rule.max_keys, get(&rule.max_keys) != Some(&0), "max_keys is 0: use 1 or more")?;
    allow_only_if(
        &rule.refund_statuses,
        rule.count_statuses.is_none(),
        "count_statuses already refunds all others: keep one of the two",
    )?;
    let has_statuses = get(&rule.count_statuses).is_some_and(|statuses| !statuses.is_empty());
    allow_only_if(
        &rule.count_statuses,
        has_statuses,
        "no response would count: list some statuses, or remove count_statuses",
    )?;

    if let Some(suffix) = &rule.header_suffix {
        locate_error(suffix, Responder::new().header_suffix(&suffix.value).map(drop))?;
    }
    locate_error(limits, check_rates(&quotas, algorithm))?;
    if let Some(plans) = &rule.plans {
        for plan in plans.value.values() {
            locate_error(
                plans,
                rule.quotas(plan).and_then(|quotas| check_rates(&quotas, algorithm)),
            )?;
        }
    }
    allow_only_if(
        &rule.time_zone,
        rule.all_limits().any(|limit| limit.is_calendar()),
        "only a calendar limit has a time zone: write one such as `1000/calendar day`, or remove time_zone",
    )?;
    let quota = rule.quota().unwrap_or(Quota::unlimited());
    let limits_something = !quota.limits().is_empty() || rule.plans.is_some();
    allow_only_if(
        &rule.limits,
        limits_something,
        "this limits nothing: give a limit such as 100/min",
    )?;
    let can_pass = |cost: &Cost| match *cost {
        Cost::Fixed(cost) => cost > 0 && quota.limits().iter().all(|limit| cost <= limit.burst()),
        Cost::Registered(_) => true,
    };
    allow_only_if(
        &rule.cost,
        get(&rule.cost).is_some_and(can_pass),
        "the cost must be from 1 to the smallest count or burst",
    )?;
    allow_only_if(
        &rule.estimate,
        rule.cost.is_none(),
        "an estimate is a cost that the handler corrects: keep one of cost and estimate",
    )?;
    allow_only_if(
        &rule.estimate,
        get(&rule.estimate).is_some_and(can_pass),
        "the estimate must be from 1 to the smallest count or burst",
    )
}

fn check_rates(rates: &[Quota], algorithm: algorithm::AlgorithmConfig) -> Result<(), ConfigError> {
    require!(
        (1..=MAX_LIMITS).contains(&rates.len()),
        "give one to six limits, such as [10/s, 1000/h]"
    );
    let mut periods = HashSet::new();
    for limit in rates.iter().flat_map(|rate| rate.limits()) {
        require!(
            periods.insert(limit.slot()),
            "{limit} has the same period as another limit: keep one"
        );
        algorithm.check(&[*limit])?;
    }
    require!(
        rates.len() == 1 || periods.len() == rates.len(),
        "unlimited must stand alone: remove it, or the others"
    );
    Ok(())
}

fn check_concurrency(cap: &Concurrency) -> Result<(), ConfigError> {
    require!(
        cap.max.or(cap.total).is_some(),
        "concurrency has no cap: add max (for each key) or total"
    );
    require!(
        cap.queue > 0 || cap.max_wait.is_none(),
        "nothing waits without a queue: add queue, or remove max_wait"
    );
    require!(
        cap.plans.is_empty() || cap.max.is_some(),
        "a plan stands in for max: add max, for requests with no plan"
    );
    Ok(())
}
