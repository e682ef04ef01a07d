//! An ApisixRoute. Each item of its `http` is a route.

use serde_json::json;

use super::{Cluster, resource::Resource};
use crate::import::{
    layout::{Layout, Level, Reach},
    read::{
        apisix,
        fields::{self, items, unknown},
        plugin,
    },
    route::Route,
};

/// The fields that are read, or that have no bearing on which requests match.
const KNOWN: &str = "name match priority plugins plugin_config_name plugin_config_namespace \
    backend backends upstreams websocket timeout authentication";

pub(super) fn routes<'a>(
    resource: &Resource<'a>,
    cluster: &Cluster<'a>,
    layout: &mut Layout,
) -> Vec<Route> {
    let spec = &resource.value["spec"];
    for it in items(&spec["stream"]) {
        plugin::leave_out(layout, &fields::name(it), &it["plugins"], plugin::FOR_A_STREAM);
    }
    let mut routes = Vec::new();
    for it in items(&spec["http"]) {
        let (name, matches) = (fields::name(it), &it["match"]);
        let conditions = json!({
            "uris": matches["paths"],
            "hosts": matches["hosts"],
            "methods": matches["methods"],
            "priority": it["priority"],
        });
        let mut route = apisix::conditions(&name, &conditions);
        route.served_by = resource.class().into();
        let strange = [
            unknown(spec, "http stream ingressClassName"),
            unknown(it, KNOWN),
            unknown(matches, "paths hosts methods"),
        ];
        strange.concat().into_iter().for_each(|field| route.cannot_match(field));
        for entry in items(&it["plugins"]) {
            route.attach(Level::Route, plugin::listed(layout, &name, entry, Reach::Routes));
        }
        if let Some(config) = it["plugin_config_name"].as_str().filter(|it| !it.is_empty()) {
            let namespace = it["plugin_config_namespace"].as_str().unwrap_or(resource.namespace);
            let key = ("ApisixPluginConfig", namespace, config);
            cluster.attach(&mut route, Level::PluginConfig, key);
        }
        routes.push(route);
    }
    routes
}
