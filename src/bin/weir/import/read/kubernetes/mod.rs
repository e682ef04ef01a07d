//! Kubernetes resources, for Kong's and APISIX's ingress controllers.

mod apisix_route;
mod http_route;
mod ingress;
mod kong_annotations;
mod resource;

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    fields::{items, text, unknown},
    plugin,
};
use crate::import::{
    layout::{Layout, Level, PluginId, Reach},
    route::Route,
};
use resource::{Key, Resource};

/// All the resources of a file, for routes to look things up in.
#[derive(Default)]
struct Cluster<'a> {
    resources: HashMap<Key<'a>, Resource<'a>>,
    /// The converted plugins of each resource that a route can take plugins from.
    plugins: HashMap<Key<'a>, Vec<PluginId>>,
    /// The routes to which an `HTTPRoutePolicy` adds conditions.
    under_policy: HashSet<Key<'a>>,
}

pub(super) fn read(documents: &[&Value], layout: &mut Layout) {
    let mut resources = Vec::new();
    for document in documents {
        match Resource::of(document) {
            Some(resource) => resources.push(resource),
            None => layout.notes.add(&text(&document["kind"]), "this kind of resource is not read"),
        }
    }
    let mut cluster = Cluster::default();
    cluster.resources.extend(resources.iter().map(|it| (it.key(), *it)));
    // Kong gives a plugin that a consumer names to that consumer alone, even on the routes that
    // name it too.
    let mut for_consumers = HashSet::new();
    for it in resources.iter().filter(|it| it.kind.starts_with("KongConsumer")) {
        let names = kong_annotations::list(it, "plugins");
        for_consumers.extend(names.iter().filter_map(|name| cluster.kong_plugin(it, name)));
    }
    for resource in &resources {
        cluster.add_plugins(resource, for_consumers.contains(&resource.key()), layout);
    }
    for resource in &resources {
        let routes = match resource.kind {
            "Ingress" => ingress::routes(resource, &cluster),
            "HTTPRoute" => http_route::routes(resource, &cluster),
            "ApisixRoute" => apisix_route::routes(resource, &cluster, layout),
            _ => continue,
        };
        for mut route in routes {
            if cluster.under_policy.contains(&resource.key()) {
                route.cannot_match("HTTPRoutePolicy");
            }
            layout.add_route(route);
        }
    }
}

impl<'a> Cluster<'a> {
    fn add_plugins(&mut self, it: &Resource<'a>, is_for_consumers: bool, layout: &mut Layout) {
        let (label, spec) = (it.label(), &it.value["spec"]);
        let mut ids = Vec::new();
        match it.kind {
            "KongPlugin" | "KongClusterPlugin" => {
                let is_global = text(&it.value["metadata"]["labels"]["global"]) == "true";
                if is_global && it.kind == "KongClusterPlugin" {
                    ids.extend(plugin::listed(layout, "", it.value, Reach::Fallback));
                } else if is_for_consumers {
                    plugin::leave_out(layout, &label, it.value, plugin::FOR_A_CONSUMER);
                } else {
                    if is_global {
                        let note =
                            "only a KongClusterPlugin can be global, so its label is ignored";
                        layout.notes.add(&label, note);
                    }
                    ids.extend(plugin::listed(layout, &label, it.value, Reach::EachRoute));
                }
            }
            "ApisixPluginConfig" | "PluginConfig" | "ApisixGlobalRule" => {
                let is_global = it.kind == "ApisixGlobalRule";
                let reach = if is_global { Reach::Always } else { Reach::EachRoute };
                if let Some(field) = unknown(spec, "plugins ingressClassName").first() {
                    let reason = format!("its {field} is not understood, so it is left out");
                    plugin::leave_out(layout, &label, &spec["plugins"], &reason);
                } else {
                    for entry in items(&spec["plugins"]) {
                        ids.extend(plugin::listed(layout, &label, entry, reach));
                    }
                }
            }
            "ApisixConsumer" | "Consumer" => {
                plugin::leave_out(layout, &label, &spec["plugins"], plugin::FOR_A_CONSUMER);
            }
            "HTTPRoutePolicy" => {
                let targets = items(&spec["targetRefs"]).iter();
                self.under_policy.extend(targets.map(|target| it.reference(target, "HTTPRoute")));
            }
            _ => {}
        }
        self.plugins.insert(it.key(), ids);
    }

    /// What `name` means in an annotation of `from`: a `KongPlugin` in its namespace, or else a
    /// `KongClusterPlugin`.
    fn kong_plugin(&self, from: &Resource<'a>, name: &'a str) -> Option<Key<'a>> {
        let (namespace, name) = name.split_once(':').unwrap_or((from.namespace, name));
        let keys = [("KongPlugin", namespace, name), ("KongClusterPlugin", "", name)];
        keys.into_iter().find(|key| self.resources.contains_key(key))
    }

    fn attach(&self, route: &mut Route, level: Level, key: Key<'a>) {
        let (kind, namespace, name) = key;
        match self.plugins.get(&key) {
            Some(ids) => route.attach(level, ids.iter().copied()),
            None => route.remarks.push(format!(
                "the {kind} {name} of namespace {namespace} is not in this file, so any limit in it is left out"
            )),
        }
    }

    /// Attaches the plugins that an annotation of `from` names.
    fn attach_annotated(&self, route: &mut Route, level: Level, from: &Resource<'a>) {
        for name in kong_annotations::list(from, "plugins") {
            let missing = ("KongPlugin", from.namespace, name);
            self.attach(route, level, self.kong_plugin(from, name).unwrap_or(missing));
        }
    }

    /// Attaches the plugins of the Service that the route leads to.
    fn attach_backend(&self, route: &mut Route, service: Key<'a>) {
        if let Some(service) = self.resources.get(&service) {
            self.attach_annotated(route, Level::Service, service);
        }
    }
}
