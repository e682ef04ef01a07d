//! Recognises each document of a file, and hands it to the reader for its form.

mod apisix;
mod fields;
mod kong;
mod kong_route;
mod kubernetes;
mod plugin;

use serde_json::{Value, json};

use super::{
    convert::is_converted,
    layout::{Layout, Reach},
};
use fields::{entries, has_any, is_set, items, unknown};

/// The documents by form. A lone entity is wrapped to look like a declarative file.
#[derive(Default)]
struct Documents<'a> {
    kong: Vec<Value>,
    apisix: Vec<Value>,
    kubernetes: Vec<&'a Value>,
}

pub(super) fn layout(documents: &[Value]) -> Layout {
    let (mut sorted, mut layout) = (Documents::default(), Layout::default());
    for document in documents {
        sorted.add(document, &mut layout);
    }
    kong::read(&sorted.kong, &mut layout);
    apisix::read(&sorted.apisix, &mut layout);
    kubernetes::read(&sorted.kubernetes, &mut layout);
    layout
}

impl<'a> Documents<'a> {
    fn add(&mut self, document: &'a Value, layout: &mut Layout) {
        if !is_set(document) {
            return;
        }
        if let Some(inner) = contents(document) {
            if is_set(&document["next"]) {
                layout.notes.add("the dump", "it is one page of several, so routes may be missing");
            }
            return items(inner).iter().for_each(|item| self.add(item, layout));
        }
        if document["kind"].is_string() {
            self.kubernetes.push(document);
        } else if let Some(section) = apisix_section(document) {
            self.apisix.push(json!({ section: [document["value"]] }));
        } else if has_any(document, "uri uris") {
            self.apisix.push(json!({ "routes": [document] }));
        } else if let Some(section) = kong_section(document) {
            self.kong.push(json!({ section: [document] }));
        } else if let Some(plugins) = bare_apisix_plugins(document) {
            for id in plugin::keyed(layout, "", plugins, Reach::Always) {
                layout.notes.add(&layout.plugins[id].label, plugin::UNATTACHED);
            }
        } else if is_apisix_file(document) {
            self.apisix.push(document.clone());
        } else if has_any(document, "_format_version _plugin_configs services routes plugins") {
            self.kong.push(document.clone());
        } else {
            let fields = unknown(document, "").join(", ");
            let about = format!("a document with the fields [{fields}]");
            layout.notes.add(&about, "its form is not known, so it is left out");
        }
    }
}

/// What a list holds: a bare one, Kubernetes', or one from either Admin API.
fn contents(document: &Value) -> Option<&Value> {
    if document.is_array() {
        return Some(document);
    }
    if let Some(kind) = document["kind"].as_str() {
        return document.get("items").filter(|_| kind.ends_with("List"));
    }
    let envelope = "data next offset list total node nodes action count dir key header \
        createdIndex modifiedIndex";
    let inner = ["data", "list", "node", "nodes"].iter().find_map(|field| document.get(field));
    inner.filter(|_| unknown(document, envelope).is_empty())
}

/// APISIX's Admin API gives `{ key: /apisix/routes/1, value }`.
fn apisix_section(document: &Value) -> Option<&str> {
    document["key"].as_str().filter(|_| document["value"].is_object())?.rsplit('/').nth(1)
}

/// Where a lone entity of Kong's belongs.
fn kong_section(entity: &Value) -> Option<&'static str> {
    if entity.get("config").is_some() && has_any(entity, "name plugin") {
        Some("plugins")
    } else if entity["plugins"].is_object() {
        None
    } else if has_any(entity, "username custom_id") {
        Some("consumers")
    } else if has_any(entity, "url host") {
        Some("services")
    } else {
        has_any(entity, kong_route::CONDITIONS).then_some("routes")
    }
}

/// `{ limit-count: .. }`, with nothing around it but perhaps `plugins`.
fn bare_apisix_plugins(document: &Value) -> Option<&Value> {
    let is_wrapped = unknown(document, "plugins").is_empty();
    let plugins = if is_wrapped { &document["plugins"] } else { document };
    let is_bare = entries(plugins).any(|(name, _)| is_converted(name))
        && entries(plugins).all(|(name, it)| it.is_object() && (is_wrapped || is_converted(name)));
    is_bare.then_some(plugins)
}

fn is_apisix_file(document: &Value) -> bool {
    let is_apisix = |entity: &Value| {
        has_any(entity, "uri uris upstream upstream_id stream_routes")
            || is_set(&entity["plugins"]) && entity["plugins"].is_object()
    };
    let entities = ["routes", "services", "consumers"].iter().flat_map(|it| items(&document[it]));
    let nested = items(&document["services"]).iter().flat_map(|it| items(&it["routes"]));
    document["_format_version"].is_null()
        && (has_any(document, "global_rules plugin_configs plugin_metadata stream_routes")
            || entities.chain(nested).any(is_apisix))
}
