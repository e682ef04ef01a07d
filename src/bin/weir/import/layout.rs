//! A gateway's routes and limiting plugins, whatever form its configuration had.

use super::{draft::Rule, notes::Notes, route::Route};

#[derive(Default)]
pub(super) struct Layout {
    pub(super) routes: Vec<Route>,
    pub(super) plugins: Vec<Plugin>,
    pub(super) notes: Notes,
}

/// A place in [`Layout::plugins`].
pub(super) type PluginId = usize;

pub(super) struct Plugin {
    /// Such as `limit-count`.
    pub(super) name: String,
    /// Names it in notes, and its rules.
    pub(super) label: String,
    pub(super) reach: Reach,
    /// Empty for a disabled APISIX plugin, which still replaces those at later levels.
    pub(super) rules: Vec<Rule>,
    /// APISIX's plugins of one group share a count.
    pub(super) group: Option<String>,
    /// About its settings. They are shown only if its rules are.
    pub(super) notes: Notes,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// The routes that it is attached to, with one count for them all.
    Routes,
    /// The same, but the gateway may keep a count for each route.
    EachRoute,
    /// Every request, unless its route has a plugin of the same name: Kong's global plugins.
    Fallback,
    /// Every request: APISIX's global rules.
    Always,
}

/// How a plugin is attached to a route. Of two with one name, the earlier level replaces the later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    RouteAndService,
    Route,
    PluginConfig,
    Service,
    Workspace,
}

impl Layout {
    pub(super) fn add_route(&mut self, route: Route) {
        for remark in &route.remarks {
            self.notes.add(&format!("route {}", route.name), remark);
        }
        self.routes.push(route);
    }
}
