//! APISIX's `limit-req`, `limit-count` and `limit-conn`.

use anyhow::{Context, Result, bail, ensure};

use super::settings::Settings;
use crate::import::draft::{Rule, quoted};

pub(super) fn limit_req(settings: &mut Settings<'_>) -> Result<Vec<Rule>> {
    let (rate, burst): (f64, u32) = (settings.need("rate")?, settings.need("burst")?);
    ensure!(
        rate > 0.0 && rate < 4e9,
        "rate is {rate}: it must be above 0, and under 4,000,000,000"
    );
    let whole = |seconds: &f64| {
        (rate * seconds - (rate * seconds).round()).abs() < 1e-9 && rate * seconds > 0.5
    };
    let seconds = [1.0, 2.0, 10.0, 60.0, 100.0, 1e3, 3_600.0, 1e4, 86_400.0]
        .into_iter()
        .find(whole)
        .unwrap_or_else(|| {
            settings.note("rate is rounded to a whole number a day");
            86_400.0
        });
    let (count, period) = (
        (rate * seconds).round().max(1.0),
        if seconds == 1.0 { "s".into() } else { format!("{seconds}s") },
    );
    // APISIX counts only the requests behind the first.
    let rule = shared(settings)?
        .with("limits", format!("[{count}/{period}]"))
        .with("burst", u64::from(burst) + 1);
    let rule = match settings.take("nodelay")? {
        Some(true) => rule.with("algorithm", "token-bucket"),
        _ => {
            let longest = (f64::from(burst) * seconds / count).ceil().max(1.0);
            rule.with("algorithm", "leaky-bucket").with("max_delay", format!("{longest}s"))
        }
    };
    Ok(vec![rule.with("headers", "none").with("key", key(settings, false)?)])
}

pub(super) fn limit_count(settings: &mut Settings<'_>) -> Result<Vec<Rule>> {
    let mut rule = shared(settings)?;
    rule = match settings.take::<String>("window_type")?.as_deref() {
        Some("sliding") => rule.with("algorithm", "sliding-counter"),
        None | Some("fixed") => {
            settings.note("windows are aligned to the clock, where APISIX opens one at a client's first request");
            rule.with("algorithm", "fixed-window")
        }
        Some(other) => bail!("window_type is {other:?}: it must be fixed or sliding"),
    };
    if settings.take("show_limit_quota_header")? == Some(false) {
        rule = rule.with("headers", "none");
    }
    // The routes of a group have become one rule.
    settings.take::<String>("group")?;
    each(rule, settings, |rule, settings| {
        let (count, window): (u32, u32) = (settings.need("count")?, settings.need("time_window")?);
        // APISIX rejects such a plugin, where a policy would refuse every request.
        ensure!(count > 0, "count is 0: it must be above 0");
        Ok(rule.with("limits", format!("[{count}/{window}s]")))
    })
}

pub(super) fn limit_conn(settings: &mut Settings<'_>) -> Result<Vec<Rule>> {
    let rule = shared(settings)?;
    settings.take::<f64>("default_conn_delay")?;
    each(rule, settings, |rule, settings| {
        let (max, burst): (u32, u32) = (settings.need("conn")?, settings.need("burst")?);
        let cap = if burst == 0 {
            format!("max: {max}")
        } else if rule.store.is_some() {
            settings.note("a cap on Redis has no queue, so the burst runs at once, without default_conn_delay");
            format!("max: {}", max.saturating_add(burst))
        } else {
            settings.note("the burst waits up to 60s for a free place, where APISIX runs it after default_conn_delay");
            format!("max: {max}, queue: {burst}, max_wait: 60s")
        };
        Ok(rule.with("concurrency", format!("{{ {cap} }}")))
    })
}

/// One rule from the plugin's own settings, or one from each of its `rules`.
fn each(
    rule: Rule,
    settings: &mut Settings<'_>,
    limit: impl Fn(Rule, &mut Settings<'_>) -> Result<Rule>,
) -> Result<Vec<Rule>> {
    let items = settings.list("rules")?;
    if items.is_empty() {
        return Ok(vec![limit(rule, settings)?.with("key", key(settings, false)?)]);
    }
    settings.note("a request with none of the rules' keys passes, where APISIX answers 500");
    let convert = |item| {
        let mut settings = settings.within(item);
        let rule = limit(rule.clone(), &mut settings)?.with("key", key(&mut settings, true)?);
        settings.name_the_rest();
        Ok(rule.with("on_missing_key", "skip"))
    };
    items.iter().map(convert).collect::<Result<_>>().context("in rules")
}

/// The settings that all three plugins have.
fn shared(settings: &mut Settings<'_>) -> Result<Rule> {
    let mut rule =
        Rule::default().with("status", settings.take::<u16>("rejected_code")?.unwrap_or(503));
    if let Some(message) = settings.take::<String>("rejected_msg")? {
        rule = rule.with("message", quoted(&message));
        settings.note("rejected_msg is sent as plain text, not inside JSON");
    }
    let fails_open = settings.take("allow_degradation")?.unwrap_or(false);
    match settings.take::<String>("policy")?.as_deref() {
        None | Some("local") => {}
        Some(policy @ ("redis" | "redis-cluster" | "redis-sentinel")) => {
            rule.store = Some(settings.store(policy, 1_000, fails_open)?);
        }
        Some(other) => {
            bail!("policy is {other:?}: it must be local, redis, redis-cluster or redis-sentinel")
        }
    }
    Ok(rule)
}

/// In `rules` a key is always a template, and has no fallback.
fn key(settings: &mut Settings<'_>, in_rules: bool) -> Result<String> {
    let key = settings.take::<String>("key")?.unwrap_or("remote_addr".into());
    let variables = match settings.take::<String>("key_type")?.as_deref() {
        Some("constant") => return Ok("global".into()),
        None | Some("var") if !in_rules => vec![key.as_str()],
        None | Some("var" | "var_combination") => {
            let names = key.split('$').skip(1).map(|it| it.trim_start_matches('{'));
            names
                .filter_map(|it| it.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next())
                .collect()
        }
        Some(other) => bail!("key_type is {other:?}: it must be var, var_combination or constant"),
    };
    ensure!(!in_rules || !variables.is_empty(), "the key {key:?} has no variable");
    let mut terms: Vec<_> = variables.iter().map(|variable| term(variable, settings)).collect();
    terms.dedup();
    let may_be_missing = terms.iter().any(|term| term.contains(':'));
    if may_be_missing && terms.len() > 1 && !in_rules {
        settings.note("a request that lacks any part of the key is counted by address");
    }
    Ok(match terms.join(" and ") {
        // A template with no variable counts as a missing key.
        key if key.is_empty() => "ip".into(),
        key if may_be_missing && !in_rules => quoted(&format!("{key} or ip")),
        key => quoted(&key),
    })
}

fn term(variable: &str, settings: &mut Settings<'_>) -> String {
    match (variable, variable.split_once('_')) {
        ("remote_addr" | "binary_remote_addr", _) => "ip".into(),
        ("server_addr", _) => "global".into(),
        ("request_method", _) => "method".into(),
        ("host", _) => {
            settings.note("the key host becomes the Host header, so a port other than 80 or 443 gets another count: register a key that normalises it");
            "header:host".into()
        }
        (_, Some(("http", name))) => format!("header:{}", name.replace('_', "-")),
        (_, Some(("arg", name))) => format!("query:{name}"),
        (_, Some(("cookie", name))) => format!("cookie:{name}"),
        _ => {
            settings.note(&format!("the key {variable} is not known here, so the client's address stands in: register a key to replace it"));
            "ip".into()
        }
    }
}
