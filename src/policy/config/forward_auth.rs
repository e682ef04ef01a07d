//! Rejects the settings that cannot work under forward-auth, where the response is never seen.

use serde_saphyr::Spanned;

use super::{
    cost::Cost,
    key_expr::Term,
    schema::{File, RuleFields, get, locate_error},
};
use crate::util::error::ConfigError;

const NO_RESPONSE: &str = "needs to see the response, which a gateway does not show";
const NO_APPLICATION: &str = "needs code in the application";

/// `supports_status` returns whether the gateway can forward a rejection with a given status.
pub(crate) fn check(file: &File, supports_status: fn(u16) -> bool) -> Result<(), ConfigError> {
    forbid(&file.shedding, || {
        format!("shedding {NO_RESPONSE}: remove it, and use it in the service")
    })?;
    file.rules.iter().try_for_each(|rule| check_rule(rule, supports_status))
}

fn forbid<T>(
    field: &Option<Spanned<T>>,
    reason: impl FnOnce() -> String,
) -> Result<(), ConfigError> {
    field.as_ref().map_or(Ok(()), |field| locate_error(field, Err(ConfigError::new(reason()))))
}

fn check_rule(rule: &RuleFields, supports_status: fn(u16) -> bool) -> Result<(), ConfigError> {
    let format_error = |what: &str, reason: &str| {
        let name = rule.name();
        format!(
            "rule {name:?} cannot work through forward-auth: {what} {reason}. Remove it from this policy"
        )
    };
    forbid(&rule.concurrency, || format_error("concurrency", NO_RESPONSE))?;
    forbid(&rule.breaker, || format_error("breaker", NO_RESPONSE))?;
    forbid(&rule.count_statuses, || format_error("count_statuses", NO_RESPONSE))?;
    forbid(&rule.refund_statuses, || format_error("refund_statuses", NO_RESPONSE))?;
    forbid(&rule.estimate, || format_error("estimate", NO_APPLICATION))?;
    forbid(&rule.plans, || format_error("plans", NO_APPLICATION))?;
    if let Some(Cost::Registered(name)) = get(&rule.cost) {
        forbid(&rule.cost, || format_error(&format!("the cost {name}"), NO_APPLICATION))?;
    }
    for term in rule.key().terms() {
        match term {
            Term::Registered(name) => {
                forbid(&rule.key, || format_error(&format!("the key {name}"), NO_APPLICATION))?
            }
            Term::Route if rule.paths.is_none() => {
                forbid(&rule.key, || {
                    format_error("the key route", "needs paths, since there is no router")
                })?;
            }
            _ => {}
        }
    }
    match get(&rule.status) {
        Some(&status) if !supports_status(status) => forbid(&rule.status, || {
            format_error(&format!("status {status}"), "would not reach the client as a refusal")
        }),
        _ => Ok(()),
    }
}
