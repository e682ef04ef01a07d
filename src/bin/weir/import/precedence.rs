//! Which of two routes a gateway gives a request that matches both.

use std::cmp::Ordering;

use super::{
    path::Path,
    route::{Fit, Route, Router, hosts_meet},
};

/// A route, with the one of its paths that the request matches.
pub(super) type Candidate<'a> = (&'a Route, &'a Path);

pub(super) struct Precedence {
    /// APISIX's default router tries hosts first. The one that reads `:name` ranks by path alone.
    apisix_ranks_hosts: bool,
}

impl Precedence {
    pub(super) fn among(routes: &[Route]) -> Self {
        let mut paths = routes.iter().flat_map(|route| &route.paths);
        Self { apisix_ranks_hosts: !paths.any(Path::has_parameter) }
    }

    /// Whether `a` gets the request. `None` if the file does not settle it.
    pub(super) fn prefers(&self, a: Candidate<'_>, b: Candidate<'_>) -> Option<bool> {
        if a.0.router != b.0.router
            || a.0.served_by != b.0.served_by
            || a.0.fit.max(b.0.fit) == Fit::Unknown
        {
            return None;
        }
        match a.0.router {
            Router::Kong => kong(a, b),
            Router::Apisix => self.apisix(a, b),
            Router::Either => kong(a, b).filter(|&wins| self.apisix(a, b) == Some(wins)),
        }
    }

    /// A plain host, then the longer wildcard, then no host. Within one host an exact path, then
    /// the longer prefix, then `priority`.
    fn apisix(&self, a: Candidate<'_>, b: Candidate<'_>) -> Option<bool> {
        let path_rank = |(route, path): Candidate<'_>| {
            let is_exact = !path.is_prefix && !path.has_parameter();
            path.is_understood.then_some((is_exact, path.fixed_len(), route.priority))
        };
        let by_path = path_rank(a).zip(path_rank(b)).and_then(|(a, b)| is_greater(a.cmp(&b)));
        if !self.apisix_ranks_hosts {
            return by_path;
        }
        let host_rank = |host: Option<&str>| host.map(|it| (!it.starts_with('*'), it.len()));
        let mut outcomes = Vec::new();
        for x in each_host(a.0) {
            for y in each_host(b.0).filter(|y| x.zip(*y).is_none_or(|(x, y)| hosts_meet(x, y))) {
                outcomes.push(is_greater(host_rank(x).cmp(&host_rank(y))).or(by_path));
            }
        }
        outcomes.dedup();
        if let [outcome] = outcomes[..] { outcome } else { None }
    }
}

/// More kinds of condition, then only plain hosts, then a regular expression, by `regex_priority`,
/// then the longer prefix.
fn kong(a: Candidate<'_>, b: Candidate<'_>) -> Option<bool> {
    let host_rank = |route: &Route| {
        let has = [!route.hosts.is_empty(), !route.methods.is_empty(), !route.paths.is_empty()];
        let is_plain = has[0] && !route.hosts.iter().any(|host| host.starts_with('*'));
        (has.into_iter().filter(|&it| it).count(), is_plain)
    };
    let path_rank = |(route, path): Candidate<'_>| {
        if path.is_regex {
            Some((true, route.priority))
        } else if route.paths.is_empty() {
            Some((false, 0))
        } else {
            path.is_understood.then_some((false, path.fixed_len() as i64))
        }
    };
    if let Some(wins) = is_greater(host_rank(a.0).cmp(&host_rank(b.0))) {
        return Some(wins);
    }
    // Kong's router flavours disagree on a wildcard host against another kind of condition.
    if a.0.hosts.is_empty() != b.0.hosts.is_empty() {
        return None;
    }
    is_greater(path_rank(a)?.cmp(&path_rank(b)?))
}

/// `None` stands for any host.
fn each_host(route: &Route) -> impl Iterator<Item = Option<&str>> {
    let any = route.hosts.is_empty().then_some(None);
    route.hosts.iter().map(|host| Some(host.as_str())).chain(any)
}

fn is_greater(order: Ordering) -> Option<bool> {
    order.is_ne().then_some(order.is_gt())
}
