//! Kong's declarative files. Entities nest, or refer to each other by name or id.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::{
    fields::{self, entries, is_among, is_set, items, switch, text, unknown},
    kong_route::{self, Format},
    plugin,
};
use crate::import::layout::{Layout, Level, PluginId, Reach};

/// The sections that are read, or that hold no plugin and no route.
const SECTIONS: &str = "services routes plugins consumers consumer_groups upstreams targets \
    certificates ca_certificates snis vaults keys key_sets partials licenses _format_version \
    _transform _workspace _info _konnect _plugin_configs _comment _ignore";

/// A service's fields that are read, or that have no bearing on which requests reach it.
const SERVICE: &str = "name id enabled routes plugins url protocol host port path retries tags \
    connect_timeout read_timeout write_timeout client_certificate ca_certificates tls_verify \
    tls_verify_depth tls_sans created_at updated_at ws_id _comment _ignore";

/// Stands for one route or service. A reference gets one too, even if its target is not in the file.
type EntityId = usize;

/// The route and the service that a plugin is confined to. Both must match.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Target<'a> {
    workspace: Option<&'a str>,
    route: Option<EntityId>,
    service: Option<EntityId>,
}

/// A route or a plugin, with the file and the entities that it is nested in.
struct Nested<'a> {
    fields: &'a Value,
    document: &'a Value,
    within: Target<'a>,
}

#[derive(Default)]
struct Reader<'a> {
    /// By workspace, section, and name or id.
    ids: HashMap<(Option<&'a str>, &'static str, String), EntityId>,
    /// By [`EntityId`].
    names: Vec<String>,
    services: HashMap<EntityId, &'a Value>,
    routes: Vec<Nested<'a>>,
    plugins: Vec<Nested<'a>>,
    /// decK's `_plugin_configs`.
    templates: HashMap<&'a str, &'a Value>,
}

pub(super) fn read(documents: &[Value], layout: &mut Layout) {
    let mut reader = Reader::default();
    for document in documents {
        reader.collect(document, layout);
    }
    let mut attached = HashMap::<_, Vec<_>>::new();
    for nested in std::mem::take(&mut reader.plugins) {
        if let Some((target, id)) = reader.plugin(&nested, layout) {
            attached.entry(target).or_default().push(id);
        }
    }
    for nested in std::mem::take(&mut reader.routes) {
        reader.route(&nested, &attached, layout);
    }
}

impl<'a> Reader<'a> {
    fn collect(&mut self, document: &'a Value, layout: &mut Layout) {
        let top = Target { workspace: document["_workspace"].as_str(), ..Target::default() };
        self.templates.extend(entries(&document["_plugin_configs"]));
        let strange = unknown(document, SECTIONS);
        for section in &strange {
            layout.notes.add(section, "this section is not read");
        }
        // With no version, fields of another kind suggest one entity, and not a whole file.
        if strange.is_empty() || is_set(&document["_format_version"]) {
            self.collect_plugins(document, document, top);
        } else {
            let reason = "what it is attached to is not understood, so it is left out";
            plugin::leave_out(layout, "", &document["plugins"], reason);
        }
        for service in items(&document["services"]) {
            let id = self.define(top.workspace, "services", service);
            self.services.insert(id, service);
            let within = Target { service: Some(id), ..top };
            self.collect_plugins(service, document, within);
            self.collect_routes(service, document, within);
        }
        self.collect_routes(document, document, top);
        for consumer in ["consumers", "consumer_groups"].iter().flat_map(|it| items(&document[it]))
        {
            let name = fields::name(consumer);
            plugin::leave_out(layout, &name, &consumer["plugins"], plugin::FOR_A_CONSUMER);
        }
    }

    fn collect_routes(&mut self, holder: &'a Value, document: &'a Value, outer: Target<'a>) {
        for fields in items(&holder["routes"]) {
            let route = Some(self.define(outer.workspace, "routes", fields));
            self.collect_plugins(fields, document, Target { route, service: None, ..outer });
            self.routes.push(Nested { fields, document, within: Target { route, ..outer } });
        }
    }

    fn collect_plugins(&mut self, holder: &'a Value, document: &'a Value, within: Target<'a>) {
        let plugins = items(&holder["plugins"]).iter();
        self.plugins.extend(plugins.map(|fields| Nested { fields, document, within }));
    }

    fn define(
        &mut self,
        workspace: Option<&'a str>,
        section: &'static str,
        it: &Value,
    ) -> EntityId {
        let id = self.names.len();
        self.names.push(fields::name(it));
        self.ids.extend(fields::names(it).into_iter().map(|name| ((workspace, section, name), id)));
        id
    }

    /// A reference is a name or an id, bare or as `{ id: .. }`.
    fn find(
        &mut self,
        workspace: Option<&'a str>,
        section: &'static str,
        reference: &Value,
    ) -> Option<EntityId> {
        if reference.is_null() {
            return None;
        }
        let name = fields::names(reference).pop().unwrap_or_else(|| text(reference));
        Some(*self.ids.entry((workspace, section, name.clone())).or_insert_with(|| {
            self.names.push(name);
            self.names.len() - 1
        }))
    }

    fn plugin(&mut self, it: &Nested<'a>, layout: &mut Layout) -> Option<(Target<'a>, PluginId)> {
        let Target { workspace, route, service } = it.within;
        let route = route.or_else(|| self.find(workspace, "routes", &it.fields["route"]));
        let service = service.or_else(|| self.find(workspace, "services", &it.fields["service"]));
        let owner = route.or(service).map(|id| self.names[id].as_str()).or(workspace);
        let reach = if owner.is_some() { Reach::Routes } else { Reach::Fallback };
        let owner = owner.unwrap_or_default();

        let mut entry = it.fields.clone();
        if is_set(&entry["_config"]) {
            let Some(template) = self.templates.get(text(&entry["_config"]).as_str()) else {
                let reason = "its _config is not in this file, so it is left out";
                plugin::leave_out(layout, owner, it.fields, reason);
                return None;
            };
            entry["config"] = merged(template, &entry["config"]);
        }
        let id = plugin::listed(layout, owner, &entry, reach)?;
        if reach == Reach::Fallback && it.document["_format_version"].is_null() {
            layout.notes.add(&layout.plugins[id].label, plugin::UNATTACHED);
        }
        Some((Target { workspace, route, service }, id))
    }

    fn route(
        &mut self,
        it: &Nested<'a>,
        attached: &HashMap<Target<'a>, Vec<PluginId>>,
        layout: &mut Layout,
    ) {
        let Target { workspace, route: id, service } = it.within;
        let service = service.or_else(|| self.find(workspace, "services", &it.fields["service"]));
        let parent = service.and_then(|id| self.services.get(&id).copied()).unwrap_or(&Value::Null);
        let fields = merged(&it.document["_info"]["defaults"]["route"], it.fields);
        let name = fields::name(&fields);
        let is_enabled = switch(&parent["enabled"], true);
        if is_enabled == Some(false) {
            let note = "its service is disabled, so it is left out";
            return layout.notes.add(&format!("route {name}"), note);
        }
        if kong_route::is_stream(&fields) {
            return layout.notes.add(&format!("route {name}"), "it is not HTTP, and is left out");
        }
        let mut route = kong_route::route(&name, &fields, Format::of(it.document));
        for (field, _) in entries(parent) {
            if !is_among(field, SERVICE) || field == "enabled" && is_enabled.is_none() {
                route.cannot_match(&format!("service's {field}"));
            }
        }
        let mut levels = vec![(Level::Route, id, None)];
        if service.is_some() {
            levels.extend([(Level::RouteAndService, id, service), (Level::Service, None, service)]);
        }
        if workspace.is_some() {
            levels.push((Level::Workspace, None, None));
        }
        for (level, id, service) in levels {
            let plugins = attached.get(&Target { workspace, route: id, service });
            route.attach(level, plugins.into_iter().flatten().copied());
        }
        layout.add_route(route);
    }
}

/// The fields of `own`, and those of `defaults` that it does not set.
fn merged(defaults: &Value, own: &Value) -> Value {
    let fields = entries(defaults).chain(entries(own));
    Value::Object(fields.map(|(name, value)| (name.into(), value.clone())).collect::<Map<_, _>>())
}
