//! The Gateway API's HTTPRoute. Each match of each rule is a route.

use serde_json::Value;

use super::{Cluster, kong_annotations, resource::Resource};
use crate::import::{
    layout::Level,
    path::Path,
    read::fields::{is_set, items, text, texts, unknown},
    route::{Route, Router, host_holds},
};

const RULE: &str = "name matches filters backendRefs timeouts retry sessionPersistence";

pub(super) fn routes<'a>(resource: &Resource<'a>, cluster: &Cluster<'a>) -> Vec<Route> {
    let spec = &resource.value["spec"];
    let mut routes = Vec::new();
    for rule in items(&spec["rules"]) {
        // A rule with no matches has one for the prefix `/`.
        let matches = items(&rule["matches"]);
        for it in matches.iter().chain(matches.is_empty().then_some(&Value::Null)) {
            let mut route = Route::new(&resource.label(), Router::Either);
            add_path(&mut route, &it["path"]);
            let hosts = hosts(&mut route, resource, cluster);
            kong_annotations::set_conditions(&mut route, resource, hosts, texts(&it["method"]));
            let strange = [
                unknown(spec, "parentRefs hostnames rules"),
                unknown(rule, RULE),
                unknown(it, "path method"),
                unknown(&it["path"], "type value"),
            ];
            strange.concat().into_iter().for_each(|field| route.cannot_match(field));
            if is_set(it) && !it.is_object() {
                route.cannot_match("matches");
            }
            attach_plugins(&mut route, rule, resource, cluster);
            routes.push(route);
        }
    }
    routes
}

fn add_path(route: &mut Route, path: &Value) {
    if is_set(path) && !path.is_object() {
        return route.cannot_match("path");
    }
    let value = if is_set(&path["value"]) { text(&path["value"]) } else { "/".into() };
    let paths = match path["type"].as_str() {
        None | Some("PathPrefix") => Path::segment_prefix(&value),
        Some("Exact") => vec![Path::exact(&value)],
        // Each gateway has its own dialect of regular expression.
        Some(_) => vec![Path::somewhere_under("/")],
    };
    route.add_paths(&value, paths);
}

/// The hosts that both the route and a listener of its Gateways accept. Also sets `served_by`.
fn hosts<'a>(route: &mut Route, resource: &Resource<'a>, cluster: &Cluster<'a>) -> Vec<String> {
    let own = texts(&resource.value["spec"]["hostnames"]);
    let parents = items(&resource.value["spec"]["parentRefs"]);
    let (mut accepted, mut accepts_any) = (Vec::new(), parents.is_empty());
    for parent in parents {
        let key @ (kind, namespace, name) = resource.reference(parent, "Gateway");
        let (section, port) = (&parent["sectionName"], &parent["port"]);
        route.served_by += &format!("{namespace}/{name}/{section}/{port} ");
        if kind != "Gateway" {
            route.cannot_match(&format!("parent {kind}"));
        }
        let Some(gateway) = cluster.resources.get(&key) else {
            if own.is_empty() {
                let remark = format!("Gateway {name} is not in this file, so any host is assumed");
                route.remarks.push(remark);
            }
            accepts_any = true;
            continue;
        };
        for listener in items(&gateway.value["spec"]["listeners"]) {
            if (section.is_null() || *section == listener["name"])
                && (port.is_null() || *port == listener["port"])
                && matches!(listener["protocol"].as_str(), None | Some("HTTP" | "HTTPS"))
            {
                accepts_any |= listener["hostname"].is_null();
                accepted.extend(texts(&listener["hostname"]));
            }
        }
    }
    if accepts_any {
        return own;
    }
    let within = |hosts: &[String], host: &str| hosts.iter().any(|it| host_holds(it, host));
    let mut both: Vec<_> = own.iter().filter(|host| within(&accepted, host)).cloned().collect();
    both.extend(accepted.into_iter().filter(|host| own.is_empty() || within(&own, host)));
    if both.is_empty() {
        route.cannot_match("lack of a listener");
    }
    both
}

fn attach_plugins<'a>(
    route: &mut Route,
    rule: &'a Value,
    resource: &Resource<'a>,
    cluster: &Cluster<'a>,
) {
    cluster.attach_annotated(route, Level::Route, resource);
    for filter in items(&rule["filters"]).iter().filter(|it| it["type"] == "ExtensionRef") {
        cluster.attach(route, Level::Route, resource.reference(&filter["extensionRef"], ""));
    }
    for backend in items(&rule["backendRefs"]) {
        cluster.attach_backend(route, resource.reference(backend, "Service"));
        if items(&backend["filters"]).iter().any(|it| it["type"] == "ExtensionRef") {
            route.remarks.push("the filters of its backendRefs are left out".into());
        }
    }
}
