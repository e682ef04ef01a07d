//! Turns one plugin's settings into rules that have no scope yet.

mod apisix;
mod kong;
mod settings;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};
use tower_weir::Policy;

use super::{draft::Rule, notes::Notes};
use settings::Settings;

pub(super) fn is_converted(plugin: &str) -> bool {
    matches!(plugin, "rate-limiting" | "limit-req" | "limit-count" | "limit-conn")
}

/// `plugin` is one that [`is_converted`], and `label` names it in `notes`.
pub(super) fn rules(
    plugin: &str,
    label: &str,
    given: &Map<String, Value>,
    notes: &mut Notes,
) -> Result<Vec<Rule>> {
    let mut settings = Settings::new(label, given, notes);
    let rules = match plugin {
        "rate-limiting" if settings.has("rate") => {
            settings
                .note("rate-limiting has no rate in Kong, so these are read as APISIX's limit-req");
            apisix::limit_req(&mut settings)
        }
        "rate-limiting" => kong::rate_limiting(&mut settings),
        "limit-req" => apisix::limit_req(&mut settings),
        "limit-count" => apisix::limit_count(&mut settings),
        _ => apisix::limit_conn(&mut settings),
    }?;
    settings.name_the_rest();
    rules.iter().try_for_each(check)?;
    Ok(rules)
}

/// Tries the rule alone, so that one that a policy refuses does not cost the others.
fn check(rule: &Rule) -> Result<()> {
    let policy = format!("rules:\n- name: imported\n  {}", rule.fields.join("\n  "));
    policy.parse::<Policy>().map(drop).map_err(|error| {
        // The line and column are of no file that the user has.
        let error = error.to_string();
        anyhow!("{}", error.split_once(": ").map_or(&*error, |it| it.1))
    })
}
