//! One route: the requests that it matches, and how well a policy can say so.

use std::sync::LazyLock;

use tower_weir::Policy;

use super::{
    draft::quoted,
    layout::{Level, PluginId},
    path::Path,
};

/// Whose order decides between routes that match one request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Router {
    Kong,
    Apisix,
    /// A Gateway API route, which either of them may serve.
    Either,
}

/// How a rule's `paths`, `hosts` and `methods` compare with the route's conditions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    Exact,
    /// The rule also matches other ports or schemes. It is written, but is never an `except`.
    Wider,
    /// The route has a condition that a policy lacks. It is neither a rule nor an `except`.
    Unknown,
}

pub(super) struct Route {
    pub(super) name: String,
    pub(super) router: Router,
    /// In Kubernetes, the class or the Gateways that serve it.
    pub(super) served_by: String,
    pub(super) paths: Vec<Path>,
    /// Empty for any, as is `methods`.
    pub(super) hosts: Vec<String>,
    pub(super) methods: Vec<String>,
    /// Kong's `regex_priority`, or APISIX's `priority`.
    pub(super) priority: i64,
    pub(super) fit: Fit,
    pub(super) plugins: Vec<(Level, PluginId)>,
    pub(super) remarks: Vec<String>,
}

/// Stands for the paths of a route that has none.
static EVERY_PATH: LazyLock<[Path; 1]> = LazyLock::new(|| [Path::everything()]);

impl Route {
    pub(super) fn new(name: &str, router: Router) -> Self {
        Self {
            name: name.into(),
            router,
            served_by: String::new(),
            paths: Vec::new(),
            hosts: Vec::new(),
            methods: Vec::new(),
            priority: 0,
            fit: Fit::Exact,
            plugins: Vec::new(),
            remarks: Vec::new(),
        }
    }

    /// Its paths, or `/` as a prefix if it has none.
    pub(super) fn matched_paths(&self) -> &[Path] {
        if self.paths.is_empty() { &*EVERY_PATH } else { &self.paths }
    }

    /// Records a condition, or a field that may be one, that a policy cannot express.
    pub(super) fn cannot_match(&mut self, condition: &str) {
        self.fit = Fit::Unknown;
        self.remarks.push(format!(
            "its {condition} cannot be expressed in a policy, so no rule is written for it"
        ));
    }

    pub(super) fn widen(&mut self, remark: String) {
        self.fit = self.fit.max(Fit::Wider);
        self.remarks.push(remark);
    }

    /// `given` is the path as the file has it.
    pub(super) fn add_paths(&mut self, given: &str, paths: impl IntoIterator<Item = Path>) {
        for path in paths {
            if !path.is_understood {
                self.remarks.push(format!(
                    "the path {given} is a regular expression or is not plain, and is left out: add it to paths by hand"
                ));
            }
            self.paths.push(path);
        }
    }

    pub(super) fn set_hosts(&mut self, hosts: Vec<String>) {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        for host in hosts {
            let (name, port) = match host.split_once(':') {
                Some((name, port)) if port.parse::<u16>().is_ok() => (name, Some(port)),
                _ => (host.as_str(), None),
            };
            let name = name.trim_end_matches('.').to_ascii_lowercase();
            let domain = name.strip_prefix("*.").unwrap_or(&name);
            if domain.is_empty() || !domain.chars().all(is_plain) {
                self.hosts.clear();
                return self.cannot_match(&format!("host {host}"));
            }
            if let Some(port) = port {
                self.widen(format!("a policy matches {name} on any port, not only {port}"));
            }
            self.hosts.push(name);
        }
        self.hosts.sort();
        self.hosts.dedup();
    }

    pub(super) fn set_methods(&mut self, methods: Vec<String>) {
        self.methods = methods.iter().map(|method| method.to_ascii_uppercase()).collect();
        self.methods.sort();
        self.methods.dedup();
        if self.methods.is_empty() {
            return;
        }
        // The policy's parser has the list of methods that it knows.
        let list = self.methods.iter().map(|it| quoted(it)).collect::<Vec<_>>().join(", ");
        if format!("rules: [{{name: a, limits: 1/s, methods: [{list}]}}]")
            .parse::<Policy>()
            .is_err()
        {
            self.methods.clear();
            self.cannot_match(&format!("methods {list}"));
        }
    }

    pub(super) fn attach(&mut self, level: Level, plugins: impl IntoIterator<Item = PluginId>) {
        self.plugins.extend(plugins.into_iter().map(|plugin| (level, plugin)));
    }

    /// Whether some host and method match both routes.
    pub(super) fn meets(&self, other: &Self) -> bool {
        let any_pair = |mine: &[String], theirs: &[String], meet: fn(&str, &str) -> bool| {
            mine.is_empty()
                || theirs.is_empty()
                || mine.iter().any(|a| theirs.iter().any(|b| meet(a, b)))
        };
        any_pair(&self.hosts, &other.hosts, hosts_meet)
            && any_pair(&self.methods, &other.methods, |a, b| a == b)
    }

    /// Whether it surely matches all of these hosts and methods. An empty list means any.
    pub(super) fn covers(&self, hosts: &[String], methods: &[String]) -> bool {
        let holds_all = |mine: &[String], theirs: &[String], holds: fn(&str, &str) -> bool| {
            mine.is_empty()
                || !theirs.is_empty() && theirs.iter().all(|b| mine.iter().any(|a| holds(a, b)))
        };
        self.fit == Fit::Exact
            && holds_all(&self.hosts, hosts, host_holds)
            && holds_all(&self.methods, methods, |a, b| a == b)
    }
}

/// Whether `outer`, which may be a wildcard, matches every host that `inner` does.
pub(super) fn host_holds(outer: &str, inner: &str) -> bool {
    outer == inner || outer.strip_prefix('*').is_some_and(|suffix| inner.ends_with(suffix))
}

pub(super) fn hosts_meet(a: &str, b: &str) -> bool {
    host_holds(a, b) || host_holds(b, a)
}
