//! Which requests each plugin reaches. A gateway picks one route for a request, and a policy
//! applies every rule that matches, so a rule must leave out the routes that would win over its own.
//! It does so only where that is certain. Otherwise the limit stays, with a note.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    layout::{Layout, Plugin, PluginId, Reach},
    notes::Notes,
    path::Path,
    precedence::{Candidate, Precedence},
    route::{Fit, Route},
};

/// The most routes that one note lists.
const MAX_NAMED: usize = 10;

/// The matching fields of one rule. Empty `hosts` or `methods` match everything.
#[derive(Clone, Default)]
pub(super) struct Scope {
    pub(super) paths: Vec<Path>,
    pub(super) except: Vec<Path>,
    pub(super) methods: Vec<String>,
    pub(super) hosts: Vec<String>,
}

impl Scope {
    fn everything() -> Self {
        Self { paths: vec![Path::everything()], ..Self::default() }
    }
}

/// Each plugin that reaches anything, with one scope for each set of hosts and methods.
pub(super) fn resolve<'a>(layout: &'a Layout, notes: &mut Notes) -> Vec<(&'a Plugin, Vec<Scope>)> {
    let leaders = leaders(&layout.plugins);
    let mut in_force = Vec::new();
    for route in &layout.routes {
        let plugins = plugins_in_force(route, &layout.plugins, notes);
        in_force.push(plugins.into_iter().map(|id| leaders[id]).collect::<Vec<_>>());
    }
    let precedence = Precedence::among(&layout.routes);
    let mut resolved = Vec::new();
    for (id, plugin) in layout.plugins.iter().enumerate() {
        if leaders[id] != id || plugin.rules.is_empty() {
            continue;
        }
        let (mut own, mut rivals) = (Vec::new(), Vec::new());
        for (route, ids) in layout.routes.iter().zip(&in_force) {
            let is_own = match plugin.reach {
                Reach::Fallback => {
                    ids.iter().all(|&it| it == id || layout.plugins[it].name != plugin.name)
                }
                _ => ids.contains(&id),
            };
            if is_own { own.push(route) } else { rivals.push(route) }
        }
        let mut contest = Contest { precedence: &precedence, rivals, unsettled: BTreeSet::new() };
        let mut note = |text: &str| notes.add(&plugin.label, text);
        let mut scopes = match plugin.reach {
            Reach::Always => vec![Scope::everything()],
            Reach::Fallback => {
                let own = own.iter().flat_map(|route| candidates(route)).collect::<Vec<_>>();
                vec![contest.narrow(Scope::everything(), &own, true)]
            }
            Reach::Routes | Reach::EachRoute => contest.scopes(&own),
        };
        scopes.retain(|scope| !scope.paths.is_empty());
        if scopes.is_empty() {
            note(if own.is_empty() {
                "it is in force on no route in this file, so it is left out"
            } else {
                "its routes cannot be converted, or others take all their requests, so it is left out"
            });
            continue;
        }
        if scopes.len() > 1 {
            note("its routes differ in hosts or methods, so each set has a count of its own");
        }
        if plugin.reach == Reach::EachRoute && plugin.group.is_none() && own.len() > scopes.len() {
            note("its routes share a count, where the gateway may keep one for each");
        }
        if let Some(routes) = contest.unsettled_routes() {
            note(&format!(
                "it is kept for requests that the gateway may give to {routes}, which a policy cannot set apart"
            ));
        }
        resolved.push((plugin, scopes));
    }
    resolved
}

/// For each plugin, the first of its group, which stands for all.
fn leaders(plugins: &[Plugin]) -> Vec<PluginId> {
    let mut firsts = HashMap::new();
    let leader = |(id, plugin): (PluginId, &Plugin)| match plugin.group.clone() {
        Some(group) if plugin.reach != Reach::Always => *firsts.entry(group).or_insert(id),
        _ => id,
    };
    plugins.iter().enumerate().map(leader).collect()
}

/// Those of the route's plugins that no other replaces.
fn plugins_in_force(route: &Route, plugins: &[Plugin], notes: &mut Notes) -> Vec<PluginId> {
    let mut by_name = BTreeMap::<_, BTreeSet<_>>::new();
    for &(level, id) in &route.plugins {
        by_name.entry(&plugins[id].name).or_default().insert((level, id));
    }
    let mut in_force = Vec::new();
    for (name, attached) in by_name {
        let nearest = attached.first().map(|it| it.0);
        let ids: Vec<_> = attached.iter().filter(|it| Some(it.0) == nearest).collect();
        if ids.len() > 1 {
            let note = format!("it has more than one {name}, and all are kept");
            notes.add(&format!("route {}", route.name), &note);
        }
        in_force.extend(ids.iter().map(|it| it.1));
    }
    in_force
}

fn candidates(route: &Route) -> impl Iterator<Item = Candidate<'_>> {
    route.matched_paths().iter().map(move |path| (route, path))
}

/// One plugin's routes against the routes that it does not reach.
struct Contest<'a> {
    precedence: &'a Precedence,
    rivals: Vec<&'a Route>,
    /// The rivals whose requests its rules may still match.
    unsettled: BTreeSet<&'a str>,
}

impl Contest<'_> {
    fn scopes(&mut self, own: &[&Route]) -> Vec<Scope> {
        let mut sets = BTreeMap::<_, Vec<_>>::new();
        for route in own.iter().filter(|route| route.fit != Fit::Unknown) {
            let understood = candidates(route).filter(|(_, path)| path.is_understood);
            sets.entry((&route.hosts, &route.methods)).or_default().extend(understood);
        }
        let mut scopes = Vec::new();
        for ((hosts, methods), set) in sets {
            let paths = set.iter().map(|&(_, path)| path.clone()).collect();
            let scope =
                Scope { paths, except: Vec::new(), methods: methods.clone(), hosts: hosts.clone() };
            scopes.push(self.narrow(scope, &set, false));
        }
        scopes
    }

    /// Takes out of `scope` each rival path that wins over all of `own` that it meets. A global
    /// plugin's scope holds every rival, even one that meets none of `own`.
    fn narrow(&mut self, mut scope: Scope, own: &[Candidate<'_>], is_global: bool) -> Scope {
        for (rival, path) in self.rivals.iter().flat_map(|route| candidates(route)) {
            let (mut wins_all, mut may_win) = (true, is_global);
            for &(route, mine) in own {
                if !mine.meets_loosely(path) || !route.meets(rival) {
                    continue;
                }
                // To the gateway, a path that differs in case is the rival's alone.
                let wins = if mine.meets(path) {
                    self.precedence.prefers((rival, path), (route, mine))
                } else {
                    Some(true)
                };
                wins_all &= wins == Some(true);
                may_win |= wins != Some(false);
            }
            if !may_win {
                continue;
            }
            if wins_all && path.can_be_excepted() && rival.covers(&scope.hosts, &scope.methods) {
                scope.except.push(path.clone());
            } else {
                self.unsettled.insert(&rival.name);
            }
        }
        scope.paths.retain(|mine| !scope.except.iter().any(|path| path.holds(mine)));
        scope.except.retain(|path| scope.paths.iter().any(|mine| mine.meets_loosely(path)));
        scope
    }

    fn unsettled_routes(&self) -> Option<String> {
        let names: Vec<_> = self.unsettled.iter().take(MAX_NAMED).copied().collect();
        let names = names.join(", ");
        match self.unsettled.len() {
            0 => None,
            1 => Some(format!("route {names}")),
            2..=MAX_NAMED => Some(format!("routes {names}")),
            count => Some(format!("routes {names} and {} more", count - MAX_NAMED)),
        }
    }
}
