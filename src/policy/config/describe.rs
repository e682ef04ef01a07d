//! Describes a policy in prose, for its `Display`.

use std::{
    fmt::{self, Display, Formatter},
    time::Duration,
};

use super::{
    cost::Cost,
    key_expr::Term,
    schema::{File, RuleFields, get},
    values::Span,
};
use crate::{algorithm::Kind, backend::failure::OnFailure, key::OnMissing, model::Limit};

fn join_list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The most that one key can get through in any one period of an ordinary limit. `cost` is what
/// every request costs, or `None` if that varies.
fn max_admitted_per_period(kind: Kind, limit: &Limit, cost: Option<u32>) -> u64 {
    let count = limit.count_u64();
    match kind {
        Kind::SlidingWindow | Kind::SlidingLog => count,
        // A request leaves at the start of its slot, so the last of a period counts in full even
        // if the rest of its slot lies in the next. No cost is above the burst.
        Kind::LeakyBucket => match cost {
            Some(cost) => count.next_multiple_of(cost.max(1).into()),
            None => (count + u64::from(limit.burst())).saturating_sub(1),
        },
        Kind::FixedWindow | Kind::SlidingCounter => 2 * count,
        Kind::TokenBucket => (count + u64::from(limit.burst())).saturating_sub(1),
    }
}

pub(super) fn file(file: &File, f: &mut Formatter<'_>) -> fmt::Result {
    match get(&file.store).map(|store| (store.on_failure.0, store.instances.unwrap_or(1))) {
        None => writeln!(f, "Counts are kept in memory, on each instance."),
        Some((OnFailure::Local, 1)) => writeln!(
            f,
            "Counts are kept in Redis. If it fails, each instance allows the whole quota."
        ),
        Some((OnFailure::Local, n)) => writeln!(
            f,
            "Counts are kept in Redis. If it fails, each instance allows 1/{n} of the quota."
        ),
        Some((OnFailure::Allow, _)) => {
            writeln!(f, "Counts are kept in Redis. If it fails, nothing is limited.")
        }
        Some((OnFailure::Refuse, _)) => {
            writeln!(f, "Counts are kept in Redis. If it fails, limited requests get 503.")
        }
    }?;
    let header = get(&file.client_ip)
        .and_then(|fields| fields.header.as_deref())
        .unwrap_or("x-forwarded-for");
    match get(&file.client_ip).map(|fields| (&*fields.trusted_proxies, fields.hops)) {
        Some((_, Some(hops))) => {
            writeln!(f, "The client's address comes from {header}, {hops} from the right.")
        }
        Some((proxies @ [_, ..], _)) => {
            writeln!(
                f,
                "The client's address comes from {header}, if sent by {}.",
                join_list(proxies)
            )
        }
        _ => writeln!(f, "The client's address is the socket's peer."),
    }?;
    if let Some(exempt) = get(&file.exempt) {
        writeln!(
            f,
            "Exempt: {}.",
            join_list(exempt.paths.iter().map(|pattern| &pattern.text).chain(&*exempt.ips))
        )?;
    }
    if let Some(shedding) = get(&file.shedding) {
        let key = get(&shedding.key).cloned().unwrap_or_default();
        write!(f, "Each instance finds its capacity, and sheds the excess fairly by {key}")?;
        if let Some(min) = shedding.min {
            write!(f, ", with at least {min} in flight")?;
        }
        if let Some(max) = shedding.max {
            write!(f, ", with a limit of at most {max}")?;
        }
        writeln!(f, "{}.", if shedding.dry_run { " (dry run: nothing is shed)" } else { "" })?;
    }
    file.rules.iter().try_for_each(|rule| describe_rule(file, rule, f))
}

fn describe_rule(file: &File, rule: &RuleFields, f: &mut Formatter<'_>) -> fmt::Result {
    let methods = rule
        .methods
        .as_ref()
        .map_or("all".into(), |methods| join_list(methods.iter().map(|method| &method.0)));
    write!(f, "\n{}: {methods} requests", rule.name())?;
    if let Some(paths) = &rule.paths {
        write!(f, " to {}", join_list(paths.iter().map(|pattern| &pattern.text)))?;
    }
    if let Some(hosts) = &rule.hosts {
        write!(f, " on {}", join_list(hosts.iter().map(|host| &host.0)))?;
    }
    if !rule.except.is_empty() {
        write!(f, " except {}", join_list(rule.except.iter().map(|pattern| &pattern.text)))?;
    }
    if rule.before_auth {
        write!(f, ", before authentication")?;
    }
    writeln!(f, "{}", if rule.dry_run { " (dry run: nothing is refused)" } else { "" })?;

    let key = rule.key();
    let mut scope =
        if key.is_global() { "for everyone together".into() } else { format!("for each {key}") };
    if file.store.is_some() && !file.on_redis(rule) {
        scope += ", on each instance";
    }
    if let Some(priority) = get(&rule.priority) {
        writeln!(f, "  Its priority in an overload is {}.", priority.0.label())?;
    }
    describe_rate_limit(rule, &scope, f)?;
    if let Some(mode) = get(&rule.on_failure) {
        let outcome = match mode.0 {
            OnFailure::Local => "each instance limits by itself",
            OnFailure::Allow => "it limits nothing",
            OnFailure::Refuse => "its requests get 503",
        };
        writeln!(f, "  If Redis fails, {outcome}.")?;
    }
    if let Some(cap) = get(&rule.concurrency) {
        let caps = cap
            .max
            .map(|max| format!("{max} {scope}"))
            .into_iter()
            .chain(cap.total.map(|total| format!("{total} in all")));
        write!(f, "  In flight at once: {}.", join_list(caps))?;
        match cap.queue {
            0 => writeln!(f),
            queue => writeln!(f, " {queue} more may wait, for up to {}.", cap.max_wait()),
        }?;
        for (plan, max) in &cap.plans {
            writeln!(f, "  Plan {plan}: {max} in flight {scope}.")?;
        }
    }
    if key.can_be_missing() && (rule.limits.is_some() || rule.concurrency.is_some()) {
        let outcome = match rule.on_missing_key.0 {
            OnMissing::ClientIp if rule.ban.is_some() => "are counted by address, and start no ban",
            OnMissing::ClientIp => "are counted by address",
            OnMissing::Share => "share one allowance",
            OnMissing::Refuse => "get 400",
            OnMissing::Skip => "are not counted",
        };
        writeln!(f, "  Requests that lack the key {outcome}.")?;
    }
    let breaker_key = get(&rule.breaker).and_then(|breaker| get(&breaker.key));
    if let Some(Ok(builder)) = get(&rule.breaker).map(|breaker| breaker.builder()) {
        let each = breaker_key.map_or(String::new(), |key| format!(" for each {key}"));
        writeln!(f, "  A circuit breaker{each} {}.", builder.describe())?;
    }
    for term in key.terms().chain(breaker_key.into_iter().flat_map(|key| key.terms())) {
        match term {
            Term::Registered(name) => {
                writeln!(f, "  The application must register the key {name:?}.")?
            }
            Term::Header(_) | Term::Query(_) | Term::Cookie(_) => {
                writeln!(
                    f,
                    "  Unless something in front verifies {term}, a client can invent a new one for each request."
                )?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn describe_charge(rule: &RuleFields, f: &mut Formatter<'_>) -> fmt::Result {
    let Some(field) = rule.charge() else { return Ok(()) };
    let amount = match &field.value {
        Cost::Fixed(cost) => cost.to_string(),
        Cost::Registered(name) => format!("what {name:?} returns"),
    };
    if rule.estimate.is_some() {
        writeln!(
            f,
            "  Each request is charged {amount} as an estimate, for its handler to settle."
        )?;
        writeln!(f, "  Usage above the estimate is counted in full, even past the limit.")?;
    } else {
        writeln!(f, "  Each request costs {amount}.")?;
    }
    if let Cost::Registered(name) = &field.value {
        writeln!(f, "  The application must register the cost {name:?}.")?;
    }
    Ok(())
}

fn describe_rate_limit(rule: &RuleFields, scope: &str, f: &mut Formatter<'_>) -> fmt::Result {
    let Some(quota) = rule.quota() else { return Ok(()) };
    let kind = rule.kind();
    let cost = match (get(&rule.cost), &rule.estimate) {
        (None, None) => Some(1),
        (Some(&Cost::Fixed(cost)), _) => Some(cost),
        _ => None,
    };
    for (plan, quota) in [(String::new(), quota)]
        .into_iter()
        .chain(rule.plans().map(|plan| (format!("Plan {}: ", plan.0), plan.1)))
    {
        if quota.limits().is_empty() {
            writeln!(f, "  {plan}unlimited.")?;
        }
        for limit in quota.limits() {
            if let Some(calendar) = limit.calendar() {
                let start = match calendar.unit_name() {
                    "week" => " on Monday",
                    "month" => " on the 1st",
                    "year" => " on 1 January",
                    _ => "",
                };
                writeln!(
                    f,
                    "  {plan}{limit} {scope}: at most {} in each {}, from midnight{start} in {}.",
                    limit.count_u64(),
                    calendar.unit_name(),
                    rule.time_zone()
                )?;
                continue;
            }
            let (max_admitted, period) =
                (max_admitted_per_period(kind, limit, cost), Span(limit.period()));
            writeln!(
                f,
                "  {plan}{limit:?} {scope}, by {}: at most {max_admitted} in any {period}.",
                kind.name()
            )?;
        }
    }
    if let (Kind::LeakyBucket, Ok(algorithm)) = (kind, rule.algorithm())
        && rule.all_limits().any(|limit| !limit.is_calendar())
    {
        writeln!(
            f,
            "  Requests are spaced evenly, and wait up to {}.",
            Span(Duration::from_micros(algorithm.max_delay))
        )?;
    }
    describe_charge(rule, f)?;
    if let Some(statuses) = get(&rule.count_statuses) {
        writeln!(f, "  Only responses with status {} count.", join_list(&**statuses))?;
    }
    if let Some(statuses) = get(&rule.refund_statuses) {
        writeln!(f, "  Responses with status {} do not count.", join_list(&**statuses))?;
    }
    get(&rule.ban).map_or(Ok(()), |ban| writeln!(f, "  Reaching the limit brings a ban of {ban}."))
}
