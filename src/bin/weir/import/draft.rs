//! The policy that an import builds up, and its notes.

use std::collections::HashSet;

use serde_json::Value;

use super::{notes::Notes, path::Path, scope::Scope};
use crate::text;

#[derive(Clone, PartialEq)]
pub(super) struct Store {
    pub(super) url: String,
    pub(super) from_env: bool,
    pub(super) timeout_ms: u32,
    pub(super) fails_open: bool,
}

/// A rule before it has a name and a scope.
#[derive(Clone, Default)]
pub(super) struct Rule {
    /// Lines of YAML.
    pub(super) fields: Vec<String>,
    pub(super) store: Option<Store>,
    /// A path that it is narrowed to, or with `false`, that it leaves out.
    pub(super) path: Option<(Path, bool)>,
}

impl Rule {
    /// `value` is YAML, so any text from the gateway's file in it must be [`quoted`].
    pub(super) fn with(mut self, field: &str, value: impl std::fmt::Display) -> Self {
        self.fields.push(format!("{field}: {value}"));
        self
    }
}

/// As a YAML string, with nothing in it that a terminal would obey.
pub(super) fn quoted(text: &str) -> String {
    let escape =
        |c: char| if text::acts(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    Value::from(text).to_string().chars().map(escape).collect()
}

#[derive(Default)]
pub(super) struct Draft {
    store: Option<Store>,
    /// Each with its name and scope among its fields.
    rules: Vec<Rule>,
    names: HashSet<String>,
    pub(super) notes: Notes,
}

impl Draft {
    pub(super) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(super) fn add(&mut self, label: &str, scope: &Scope, rule: &Rule) {
        let Scope { mut paths, mut except, methods, hosts } = scope.clone();
        if let Some((path, is_within)) = &rule.path {
            let is_reached =
                paths.iter().any(|it| it.holds(path)) && !except.iter().any(|it| it.holds(path));
            match (is_within, is_reached) {
                (true, true) => (paths, except) = (vec![path.clone()], Vec::new()),
                (true, false) => return,
                (false, true) => except.push(path.clone()),
                (false, false) => {}
            }
        }
        if paths.iter().any(Path::is_everything) {
            paths.clear();
        } else {
            self.notes.add(
                "paths",
                "a rule also matches them in another case, and with or without a final slash",
            );
        }
        if methods.iter().any(|it| it == "GET") && !methods.iter().any(|it| it == "HEAD") {
            self.notes.add("methods", "a rule for GET also matches HEAD");
        }
        if let Some(store) = &rule.store
            && self.store.get_or_insert_with(|| store.clone()) != store
        {
            self.notes.add(
                label,
                "a policy has one store, so the first plugin's Redis settings apply here too",
            );
        }
        let name = self.unused_name(label);
        let mut placed =
            Rule { store: rule.store.clone(), ..Rule::default() }.with("name", quoted(&name));
        let (paths, except) = (patterns(&paths), patterns(&except));
        for (field, items) in
            [("paths", paths), ("except", except), ("methods", methods), ("hosts", hosts)]
        {
            if !items.is_empty() {
                let items: Vec<_> = items.iter().map(|item| quoted(item)).collect();
                placed = placed.with(field, format!("[{}]", items.join(", ")));
            }
        }
        placed.fields.extend(rule.fields.iter().cloned());
        self.rules.push(placed);
    }

    fn unused_name(&mut self, label: &str) -> String {
        let stem: String =
            label.chars().take(100).map(|c| if c.is_ascii_graphic() { c } else { '-' }).collect();
        let mut names = (1..).map(|n| if n == 1 { stem.clone() } else { format!("{stem}-{n}") });
        names.find(|name| self.names.insert(name.clone())).unwrap_or_default()
    }

    pub(super) fn yaml(&self) -> String {
        let mut yaml: String = self.notes.lines().map(|note| format!("# {note}\n")).collect();
        if let Some(Store { url, from_env, timeout_ms, fails_open }) = &self.store {
            let server = if *from_env {
                "redis_env: REDIS_URL".into()
            } else {
                format!("redis: {}", quoted(url))
            };
            let on_failure = if *fails_open { "allow" } else { "refuse" };
            yaml += &format!(
                "\nstore:\n  {server}\n  timeout: {timeout_ms}ms\n  on_failure: {on_failure}\n"
            );
        }
        yaml += "\nrules:\n";
        for rule in &self.rules {
            yaml += &format!("  - {}\n", rule.fields.join("\n    "));
            if self.store.is_some() && rule.store.is_none() {
                yaml += "    store: memory\n";
            }
        }
        yaml
    }
}

/// In order, each once.
fn patterns(paths: &[Path]) -> Vec<String> {
    let mut seen = HashSet::new();
    paths.iter().flat_map(Path::patterns).filter(|it| seen.insert(it.clone())).collect()
}
