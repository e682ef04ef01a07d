//! Reads one plugin: whether it is on, and whether all that decides when it runs is understood.

use serde_json::{Map, Value};

use super::fields::{entries, has_any, is_set, items, switch, text, texts, unknown};
use crate::import::{
    convert::{self, is_converted},
    layout::{Layout, Plugin, PluginId, Reach},
    notes::Notes,
};

pub(super) const UNATTACHED: &str = "it is attached to nothing, so it applies to every request";
pub(super) const FOR_A_CONSUMER: &str =
    "a limit for one consumer or group is left out: write it as a plan";
pub(super) const FOR_A_STREAM: &str =
    "it limits TCP or UDP, and no HTTP request, so it is left out";

/// The fields of a listed plugin that are read, or that have no bearing on its scope.
const LISTED: &str = "name plugin config _config enabled enable disabled protocols route service \
    id instance_name tags created_at updated_at ws_id _comment _ignore apiVersion kind metadata \
    status ordering partials configPatches secretRef";

/// `owner` is empty for a global plugin.
fn label(owner: &str, name: &str) -> String {
    format!("{owner} {name}").trim().into()
}

/// The name of a plugin in the form `{ name, config }`.
fn listed_name(entry: &Value) -> &str {
    entry["plugin"].as_str().or(entry["name"].as_str()).unwrap_or("a plugin with no name")
}

/// Names each of `plugins`, listed or keyed, as left out for `reason`.
pub(super) fn leave_out(layout: &mut Layout, owner: &str, plugins: &Value, reason: &str) {
    let names: Vec<_> = if plugins.is_object() && !has_any(plugins, "name plugin") {
        entries(plugins).map(|(name, _)| name).collect()
    } else {
        items(plugins).iter().map(listed_name).collect()
    };
    for name in names {
        if is_wanted(layout, name) {
            layout.notes.add(&label(owner, name), reason);
        }
    }
}

/// A plugin in the form `{ name, config }`. One that is disabled or left out replaces no other.
pub(super) fn listed(
    layout: &mut Layout,
    owner: &str,
    entry: &Value,
    reach: Reach,
) -> Option<PluginId> {
    let name = listed_name(entry);
    if !is_wanted(layout, name) {
        return None;
    }
    let label = label(owner, name);
    let mut note = |text: &str| layout.notes.add(&label, text);
    if let Some(reason) = reason_to_leave_out(entry) {
        note(&reason);
        return None;
    }
    let protocols = texts(&entry["protocols"]);
    let runs_on = |protocol: &str| protocols.iter().any(|it| it == protocol);
    if runs_on("http") != runs_on("https") {
        note("its protocols are not converted: it applies to both HTTP and HTTPS");
    }
    for field in ["partials", "configPatches", "secretRef"] {
        if is_set(&entry[field]) {
            note(&format!("the settings that its {field} would add or change are not read"));
        }
    }
    if is_set(&entry["ordering"]) {
        note("its ordering is not converted: see before_auth");
    }
    add(layout, name, label, &entry["config"], reach)
}

fn reason_to_leave_out(entry: &Value) -> Option<String> {
    for (field, on) in [("enabled", true), ("enable", true), ("disabled", false)] {
        match switch(&entry[field], on) {
            Some(value) if value == on => {}
            Some(_) => return Some("it is disabled, and left out".into()),
            None => return Some(format!("{field} is neither true nor false, so it is left out")),
        }
    }
    let protocols = texts(&entry["protocols"]);
    if has_any(entry, "consumer consumer_group consumerRef") {
        Some(FOR_A_CONSUMER.into())
    } else if is_set(&entry["configFrom"]) {
        Some("its settings are in a Secret, so it is left out: put them under config".into())
    } else if !protocols.is_empty() && !protocols.iter().any(|it| it == "http" || it == "https") {
        Some("its protocols have neither http nor https, so it is left out".into())
    } else {
        unknown(entry, LISTED).first().map(|field| may_narrow(field))
    }
}

/// APISIX's plugins in the form `{ name: config }`.
pub(super) fn keyed(
    layout: &mut Layout,
    owner: &str,
    plugins: &Value,
    reach: Reach,
) -> Vec<PluginId> {
    let Some(plugins) = plugins.as_object() else {
        leave_out(layout, owner, plugins, "APISIX's plugins are not a list, so it is left out");
        return Vec::new();
    };
    let mut ids = Vec::new();
    for (name, config) in plugins {
        if is_wanted(layout, name) {
            ids.extend(add(layout, name, label(owner, name), config, reach));
        }
    }
    ids
}

fn is_wanted(layout: &mut Layout, name: &str) -> bool {
    if !is_converted(name) {
        layout.notes.add(name, "this plugin is not converted");
    }
    is_converted(name)
}

fn may_narrow(field: &str) -> String {
    format!("its {field} may decide when it runs, and cannot be converted, so it is left out")
}

fn add(
    layout: &mut Layout,
    name: &str,
    label: String,
    config: &Value,
    reach: Reach,
) -> Option<PluginId> {
    let mut plugin = Plugin {
        name: name.into(),
        label,
        reach,
        rules: Vec::new(),
        group: None,
        notes: Notes::default(),
    };
    // APISIX 2 has `disable` among the settings, and APISIX 3 under `_meta`.
    let disable = config["_meta"].get("disable").unwrap_or(&config["disable"]);
    if switch(disable, false) == Some(true) {
        layout.notes.add(&plugin.label, "it is disabled, and left out");
    } else if let Err(reason) = fill(&mut plugin, config, disable) {
        layout.notes.add(&plugin.label, &reason);
        return None;
    }
    layout.plugins.push(plugin);
    Some(layout.plugins.len() - 1)
}

/// Gives the plugin its rules, or returns why it is left out.
fn fill(plugin: &mut Plugin, config: &Value, disable: &Value) -> Result<(), String> {
    if switch(disable, false).is_none() {
        return Err("disable is neither true nor false, so it is left out".into());
    }
    if let Some(field) = unknown(&config["_meta"], "disable priority error_response").first() {
        return Err(may_narrow(&format!("_meta.{field}")));
    }
    let mut settings = config.as_object().cloned().unwrap_or_else(Map::new);
    settings.remove("disable");
    if let Some(meta) = settings.get_mut("_meta").and_then(Value::as_object_mut) {
        meta.remove("disable");
    }
    plugin.rules = convert::rules(&plugin.name, &plugin.label, &settings, &mut plugin.notes)
        .map_err(|error| format!("it is left out, because {error:#}"))?;
    if plugin.name == "limit-count" && is_set(&config["group"]) {
        plugin.group = Some(text(&config["group"]));
    }
    Ok(())
}
