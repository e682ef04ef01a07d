//! An Ingress, as Kong's controller reads it. Each path is a route.

use serde_json::Value;

use super::{Cluster, kong_annotations, resource::Resource};
use crate::import::{
    layout::Level,
    path::Path,
    read::{
        fields::{entries, is_set, items, text, texts, unknown},
        kong_route::Format,
    },
    route::{Route, Router},
};

pub(super) fn routes<'a>(ingress: &Resource<'a>, cluster: &Cluster<'a>) -> Vec<Route> {
    let spec = &ingress.value["spec"];
    let new_route = |hosts, backend: &'a Value| {
        let mut route = Route::new(&ingress.label(), Router::Kong);
        route.served_by = ingress.class().into();
        kong_annotations::set_conditions(&mut route, ingress, hosts, Vec::new());
        cluster.attach_annotated(&mut route, Level::Route, ingress);
        if let Some(name) = backend["service"]["name"].as_str().or(backend["serviceName"].as_str())
        {
            cluster.attach_backend(&mut route, ("Service", ingress.namespace, name));
        }
        name_other_controllers(&mut route, ingress);
        route
    };
    let mut routes = Vec::new();
    for rule in items(&spec["rules"]) {
        for entry in items(&rule["http"]["paths"]) {
            let mut hosts = texts(&rule["host"]);
            hosts.retain(|host| !host.is_empty());
            let mut route = new_route(hosts, &entry["backend"]);
            add_path(&mut route, entry, ingress);
            let strange = [
                unknown(spec, "rules tls ingressClassName defaultBackend backend"),
                unknown(rule, "host http"),
                unknown(&rule["http"], "paths"),
                unknown(entry, "path pathType backend"),
            ];
            strange.concat().into_iter().for_each(|field| route.cannot_match(field));
            routes.push(route);
        }
    }
    // It takes what no Ingress in the whole cluster does, and so is no other route's rival.
    for backend in [&spec["defaultBackend"], &spec["backend"]].into_iter().filter(|it| is_set(it)) {
        let mut route = new_route(Vec::new(), backend);
        if !route.plugins.is_empty() {
            route.cannot_match("default backend");
            routes.push(route);
        }
    }
    routes
}

/// Names the signs that a controller other than Kong's serves the Ingress.
fn name_other_controllers(route: &mut Route, ingress: &Resource<'_>) {
    let class = ingress.class();
    if !route.plugins.is_empty() && !class.is_empty() && !class.contains("kong") {
        route.remarks.push(format!("its class {class} is assumed to be Kong's"));
    }
    for (annotation, _) in entries(ingress.annotations()) {
        if annotation.starts_with("k8s.apisix.apache.org/") {
            route.cannot_match(&format!("annotation {annotation}"));
        }
    }
}

fn add_path(route: &mut Route, entry: &Value, ingress: &Resource<'_>) {
    let given = if is_set(&entry["path"]) { text(&entry["path"]) } else { String::new() };
    let path = if given.is_empty() { "/" } else { &given };
    let regex_prefix = ingress.annotations()["konghq.com/regex-prefix"].as_str().unwrap_or("/~");
    let paths = match (entry["pathType"].as_str(), path.strip_prefix(regex_prefix)) {
        (None | Some("ImplementationSpecific"), Some(regex)) => vec![Path::regex(regex)],
        (None | Some("ImplementationSpecific"), None) => vec![Format::Unstated.path(path)],
        (Some("Prefix"), None) => Path::segment_prefix(path),
        (Some("Exact"), None) => vec![Path::exact(path)],
        (Some("Prefix" | "Exact"), Some(_)) => vec![Path::somewhere_under("/")],
        (Some(other), _) => return route.cannot_match(&format!("pathType {other}")),
    };
    route.add_paths(path, paths);
}
