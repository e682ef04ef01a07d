//! The `konghq.com/` annotations of an Ingress or an HTTPRoute.

use super::resource::Resource;
use crate::import::{
    read::{
        fields::{entries, is_among},
        kong_route,
    },
    route::Route,
};

/// Those that are read, or that have no bearing on which requests match.
const KNOWN: &str = "plugins methods host-aliases protocols regex-priority regex-prefix strip-path \
    preserve-host https-redirect-status-code request-buffering response-buffering path-handling \
    rewrite tags";

/// The items of an annotation, which commas separate.
pub(super) fn list<'a>(resource: &Resource<'a>, name: &str) -> Vec<&'a str> {
    let value = resource.annotations()[format!("konghq.com/{name}")].as_str().unwrap_or_default();
    value.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// Gives the route its `hosts` and `methods`, as the annotations change them.
pub(super) fn set_conditions(
    route: &mut Route,
    resource: &Resource<'_>,
    mut hosts: Vec<String>,
    methods: Vec<String>,
) {
    let owned = |name| list(resource, name).into_iter().map(String::from).collect::<Vec<_>>();
    hosts.extend(owned("host-aliases"));
    route.set_hosts(hosts);
    let annotated = owned("methods");
    route.set_methods(if annotated.is_empty() { methods } else { annotated });
    kong_route::set_protocols(route, &owned("protocols"));
    kong_route::set_regex_priority(route, &resource.annotations()["konghq.com/regex-priority"]);
    for (annotation, value) in entries(resource.annotations()) {
        if let Some(name) = annotation.strip_prefix("konghq.com/")
            && (!is_among(name, KNOWN) || value.is_array() || value.is_object())
        {
            route.cannot_match(&format!("annotation {annotation}"));
        }
    }
}
