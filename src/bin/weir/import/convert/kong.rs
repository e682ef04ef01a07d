//! Kong's `rate-limiting`.

use anyhow::{Result, bail, ensure};

use super::settings::Settings;
use crate::import::{
    draft::{Rule, quoted},
    path::Path,
};

/// The most that a calendar limit can count.
const MAX_CALENDAR_COUNT: u64 = (1 << 47) - 1;

/// Kong's periods follow the calendar in UTC. Up to a day, so does a fixed window.
const PERIODS: [(&str, &str); 6] = [
    ("second", "s"),
    ("minute", "min"),
    ("hour", "h"),
    ("day", "day"),
    ("month", "calendar month"),
    ("year", "calendar year"),
];

pub(super) fn rate_limiting(settings: &mut Settings<'_>) -> Result<Vec<Rule>> {
    let mut rule =
        Rule::default().with("limits", limits(settings)?).with("algorithm", "fixed-window");
    if settings.take("hide_client_headers")? == Some(true) {
        rule = rule.with("headers", "none");
        settings.note("Retry-After is sent even though the other headers are hidden");
    } else {
        settings.note("the headers are X-RateLimit-Limit, -Remaining and -Reset, with no period in their names");
    }
    if let Some(status) = settings.take::<u16>("error_code")?.filter(|&status| status != 429) {
        rule = rule.with("status", status);
    }
    match settings.take::<String>("error_message")? {
        Some(message) => {
            rule = rule.with("message", quoted(&message));
            settings.note("error_message is sent as plain text, not inside JSON");
        }
        None => settings.note("a refusal's body is problem+json, not Kong's message"),
    }
    if settings.take::<f64>("sync_rate")?.is_some_and(|rate| rate > 0.0) {
        settings.note("sync_rate is left out: every decision is made in Redis");
    }
    let fails_open = settings.take("fault_tolerant")?.unwrap_or(true);
    match settings.take::<String>("policy")?.as_deref() {
        None | Some("local") => {}
        Some("redis") => rule.store = Some(settings.store("redis", 2_000, fails_open)?),
        Some("cluster") => settings.note("policy cluster counts in Kong's database: this counts on each instance until you add a store"),
        Some(other) => bail!("policy is {other:?}: it must be local, cluster or redis"),
    }
    keyed(rule, settings)
}

fn limits(settings: &mut Settings<'_>) -> Result<String> {
    let mut limits = Vec::new();
    for (field, period) in PERIODS {
        let Some(count) = settings.take::<f64>(field)? else { continue };
        let most =
            if period.starts_with("calendar") { MAX_CALENDAR_COUNT } else { u32::MAX.into() };
        ensure!(
            count > 0.0 && count <= most as f64,
            "{field} is {count}: it must be above 0, and at most {most}"
        );
        if count.fract() > 0.0 {
            settings.note(&format!("{field} is {count}, and is rounded up"));
        }
        limits.push(format!("{}/{period}", count.ceil()));
    }
    ensure!(!limits.is_empty(), "it sets no limit: give second, minute, hour, day, month or year");
    Ok(format!("[{}]", limits.join(", ")))
}

fn keyed(rule: Rule, settings: &mut Settings<'_>) -> Result<Vec<Rule>> {
    let key = match settings.take::<String>("limit_by")?.as_deref().unwrap_or("consumer") {
        "ip" => "ip".into(),
        by @ ("consumer" | "credential" | "consumer-group") => {
            settings.note(&format!(
                "limit_by {by} needs Kong's authentication, so all clients are counted by address, as \
                 anonymous ones are in Kong: to count users, register a key and write `key: user or ip`"
            ));
            "ip".into()
        }
        "service" => {
            settings
                .note("limit_by service becomes one count for everything that the rule matches");
            "global".into()
        }
        "header" => quoted(&format!("header:{} or ip", settings.need::<String>("header_name")?)),
        "path" => {
            let path: String = settings.need("path")?;
            let exact = Path::literal(&path, false);
            ensure!(exact.is_understood, "its path {path} is not plain");
            let part = |key, within| {
                Rule { path: Some((exact.clone(), within)), ..rule.clone() }.with("key", key)
            };
            return Ok(vec![part("global", true), part("ip", false)]);
        }
        other => bail!(
            "limit_by is {other:?}: it must be consumer, credential, ip, service, header or path"
        ),
    };
    Ok(vec![rule.with("key", key)])
}
