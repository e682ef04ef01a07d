//! APISIX's standalone files, and ADC's, which nest routes in services.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    fields::{self, entries, has_any, integer, is_set, items, text, texts, unknown},
    plugin,
};
use crate::import::{
    convert::is_converted,
    layout::{Layout, Level, PluginId, Reach},
    path::Path,
    route::{Route, Router},
};

/// The sections that are read, or that hold no plugin and no route.
const SECTIONS: &str = "routes services plugin_configs global_rules consumers consumer_groups \
    stream_routes plugin_metadata upstreams ssls secrets protos";

/// Fields of any entity that are read, or that have no bearing on which requests match.
const COMMON: &str = "id name desc description labels create_time update_time plugins";
const ROUTE: &str = "uri uris host hosts methods priority status service_id plugin_config_id \
    upstream upstream_id timeout enable_websocket";
const SERVICE: &str = "hosts routes stream_routes upstream upstreams upstream_id enable_websocket \
    strip_path_prefix";

/// A service or a plugin config.
struct Parent<'a> {
    fields: &'a Value,
    plugins: Vec<PluginId>,
}

pub(super) fn read(documents: &[Value], layout: &mut Layout) {
    let all = |section: &'static str| documents.iter().flat_map(move |it| items(&it[section]));
    for document in documents {
        global_rules(&document["global_rules"], layout);
        name_the_rest(document, layout);
    }
    let services: Vec<_> = all("services").map(|it| parent(it, layout)).collect();
    let configs: Vec<_> = all("plugin_configs").map(|it| parent(it, layout)).collect();
    let (services_by_id, configs_by_id) = (by_id(&services), by_id(&configs));

    let nested = services.iter().flat_map(|service| {
        items(&service.fields["routes"]).iter().map(move |route| (route, Some(service)))
    });
    for (fields, outer) in all("routes").map(|route| (route, None)).chain(nested) {
        let name = fields::name(fields);
        if text(&fields["status"]) == "0" {
            layout.notes.add(&format!("route {name}"), "it is disabled, and left out");
            continue;
        }
        let mut route = conditions(&name, fields);
        let service = outer.or_else(|| find(&services_by_id, "service_id", fields, &mut route));
        let config = find(&configs_by_id, "plugin_config_id", fields, &mut route);
        route.attach(Level::Route, plugin::keyed(layout, &name, &fields["plugins"], Reach::Routes));
        if let Some(config) = config {
            route.attach(Level::PluginConfig, config.plugins.iter().copied());
            for field in strange(config.fields, "") {
                route.cannot_match(&format!("plugin config's {field}"));
            }
        }
        if let Some(service) = service {
            route.attach(Level::Service, service.plugins.iter().copied());
            if !has_any(fields, "host hosts") {
                route.set_hosts(texts(&service.fields["hosts"]));
            }
            for field in strange(service.fields, SERVICE) {
                route.cannot_match(&format!("service's {field}"));
            }
        }
        layout.add_route(route);
    }
}

/// A route with its own conditions, and no plugins yet.
pub(super) fn conditions(name: &str, fields: &Value) -> Route {
    let either = |many: &str, one: &str| {
        texts(if is_set(&fields[many]) { &fields[many] } else { &fields[one] })
    };
    let mut route = Route::new(name, Router::Apisix);
    for uri in either("uris", "uri") {
        route.add_paths(&uri, [Path::uri(&uri)]);
    }
    if route.paths.is_empty() {
        route.cannot_match("lack of a uri");
    }
    if route.paths.iter().any(Path::has_parameter) {
        let remark = "its path has a parameter, so radixtree_uri_with_parameter is assumed";
        route.remarks.push(remark.into());
    }
    route.set_hosts(either("hosts", "host"));
    route.set_methods(texts(&fields["methods"]));
    match integer(&fields["priority"]) {
        Some(priority) => route.priority = priority,
        None => route.cannot_match("priority"),
    }
    if is_set(&fields["status"]) && text(&fields["status"]) != "1" {
        route.cannot_match("status");
    }
    for field in strange(fields, ROUTE) {
        route.cannot_match(field);
    }
    route
}

fn strange<'a>(entity: &'a Value, known: &str) -> Vec<&'a str> {
    unknown(entity, &format!("{COMMON} {known}"))
}

fn parent<'a>(fields: &'a Value, layout: &mut Layout) -> Parent<'a> {
    let name = fields::name(fields);
    Parent { fields, plugins: plugin::keyed(layout, &name, &fields["plugins"], Reach::EachRoute) }
}

fn by_id<'a>(parents: &'a [Parent<'a>]) -> HashMap<String, &'a Parent<'a>> {
    let with_id = parents.iter().filter(|parent| is_set(&parent.fields["id"]));
    with_id.map(|parent| (text(&parent.fields["id"]), parent)).collect()
}

/// The parent that the route's `field` refers to.
fn find<'a>(
    parents: &HashMap<String, &'a Parent<'a>>,
    field: &str,
    fields: &Value,
    route: &mut Route,
) -> Option<&'a Parent<'a>> {
    let id = text(fields.get(field).filter(|it| is_set(it))?);
    let parent = parents.get(&id).copied();
    if parent.is_none() {
        let remark = format!("its {field} {id} is not in this file, so nothing is inherited");
        // The missing service may confine it to some hosts.
        if field == "service_id" && !has_any(fields, "host hosts") {
            route.widen(format!("{remark}, and any host is assumed"));
        } else {
            route.remarks.push(remark);
        }
    }
    parent
}

fn global_rules(rules: &Value, layout: &mut Layout) {
    // ADC gives the plugins themselves.
    if rules.is_object() && rules["plugins"].is_null() {
        plugin::keyed(layout, "", rules, Reach::Always);
        return;
    }
    for rule in items(rules) {
        if let Some(field) = strange(rule, "").first() {
            let reason = format!("its global rule's {field} is not understood, so it is left out");
            plugin::leave_out(layout, "", &rule["plugins"], &reason);
        } else {
            plugin::keyed(layout, "", &rule["plugins"], Reach::Always);
        }
    }
}

/// Names whatever in a document becomes no rule.
fn name_the_rest(document: &Value, layout: &mut Layout) {
    for section in unknown(document, SECTIONS) {
        layout.notes.add(section, "this section is not read");
    }
    let groups = items(&document["consumer_groups"]);
    let members = groups.iter().flat_map(|group| items(&group["consumers"]));
    for it in items(&document["consumers"]).iter().chain(groups).chain(members) {
        plugin::leave_out(layout, &fields::name(it), &it["plugins"], plugin::FOR_A_CONSUMER);
    }
    let holders = items(&document["services"]).iter().chain([document]);
    for it in holders.flat_map(|holder| items(&holder["stream_routes"])) {
        plugin::leave_out(layout, &fields::name(it), &it["plugins"], plugin::FOR_A_STREAM);
    }
    let metadata = &document["plugin_metadata"];
    let keyed = entries(metadata).map(|(name, it)| (name.to_owned(), it));
    for (name, it) in keyed.chain(items(metadata).iter().map(|it| (fields::name(it), it))) {
        if is_converted(&name) {
            let note = format!("its plugin_metadata is left out: {}", strange(it, "").join(", "));
            layout.notes.add(&name, &note);
        }
    }
}
