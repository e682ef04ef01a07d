//! Finds the rules that apply to a request, in time that does not grow with those that do not.

mod normalization;
pub(super) mod path;

use std::{collections::BTreeMap, sync::Arc};

use hashbrown::HashMap;
use http::{header::HOST, request::Parts};
use smallvec::SmallVec;

use super::{
    config::{
        schema::{File, get},
        values::Verb,
    },
    matcher::{
        normalization::EVERY_READING,
        path::{Hit, Pattern, Tree},
    },
};
use crate::util::{error::ConfigError, hash::SeededState};

/// No host name is longer.
const MAX_HOST: usize = 255;

/// Places in the policy's list of rules, in order.
pub(super) type Matched = SmallVec<u32, 4>;

type Condition = Arc<dyn Fn(&Parts) -> bool + Send + Sync>;

#[derive(Default)]
pub(super) struct Matcher {
    /// Each distinct pattern of the policy, once. The rest of the matcher knows them by number.
    tree: Arc<Tree>,
    numbers: HashMap<String, u32, SeededState>,
    exempt_paths: PatternSet,
    exempt_ips: Option<Condition>,
    any_host: Index,
    /// An index for each distinct list of hosts.
    host_lists: Vec<Index>,
    /// The lists that name a host. A wildcard is listed from its dot: `.example.com`.
    by_host: HashMap<Vec<u8>, Vec<usize>, SeededState>,
    filters: Vec<Filter>,
}

/// Rules by their paths.
#[derive(Default)]
struct Index {
    /// A pattern's number and a rule's, sorted.
    by_pattern: Vec<(u32, u32)>,
    any_path: Vec<u32>,
}

struct Filter {
    methods: Option<Vec<Verb>>,
    except: PatternSet,
}

/// The numbers of some patterns, sorted.
#[derive(Default)]
struct PatternSet(Vec<u32>);

impl PatternSet {
    /// Whether every reading of the path matches one of them.
    fn covers(&self, hits: &[Hit]) -> bool {
        let ours = hits.iter().filter(|(number, _)| self.0.binary_search(number).is_ok());
        ours.fold(0, |all, (_, readings)| all | readings) == EVERY_READING
    }
}

impl Index {
    fn find(&self, hits: &[Hit], matched: &mut Matched) {
        self.any_path.iter().for_each(|&rule| matched.push(rule));
        for &(number, _) in hits {
            let first = self.by_pattern.partition_point(|&(other, _)| other < number);
            let rules = self.by_pattern[first..].iter().take_while(|(other, _)| *other == number);
            rules.for_each(|&(_, rule)| matched.push(rule));
        }
    }
}

impl Matcher {
    pub(super) fn new(file: &File) -> Result<Self, ConfigError> {
        let (mut this, mut tree, mut lists) = (Self::default(), Tree::default(), BTreeMap::new());
        let mut number = |patterns: &[Pattern]| {
            let mut set = PatternSet::default();
            for pattern in patterns {
                let next = this.numbers.len() as u32;
                set.0.push(*this.numbers.entry_ref(&pattern.text).or_insert_with(|| {
                    tree.insert(pattern, next);
                    next
                }));
            }
            set.0.sort_unstable();
            set.0.dedup();
            set
        };
        if let Some(exempt) = get(&file.exempt) {
            this.exempt_paths = number(&exempt.paths);
            if !exempt.ips.is_empty() {
                this.exempt_ips = Some(Arc::new(file.client_ip()?.within(exempt.ips.0.clone())?));
            }
        }
        for (rule, id) in file.rules.iter().zip(0..) {
            let index: &mut Index = match &rule.hosts {
                None => &mut this.any_host,
                Some(hosts) => {
                    lists.entry(Vec::from_iter(hosts.iter().map(|it| &*it.0))).or_default()
                }
            };
            match &rule.paths {
                None => index.any_path.push(id),
                Some(paths) => index.by_pattern.extend(number(paths).0.iter().map(|&it| (it, id))),
            }
            let methods = rule.methods.as_ref().map(|methods| methods.0.clone());
            this.filters.push(Filter { methods, except: number(&rule.except) });
        }
        for (place, (hosts, index)) in lists.into_iter().enumerate() {
            for host in hosts {
                this.by_host.entry(host.trim_start_matches('*').into()).or_default().push(place);
            }
            this.host_lists.push(index);
        }
        for index in this.host_lists.iter_mut().chain([&mut this.any_host]) {
            index.by_pattern.sort_unstable();
        }
        Ok(Self { tree: Arc::new(tree), ..this })
    }

    /// Finds the first of `paths`, which are one rule's, that a request matches.
    pub(super) fn first_of(&self, paths: &[Pattern]) -> impl Fn(&Parts) -> Option<usize> + use<> {
        let numbered = paths.iter().enumerate().rev().map(|(at, it)| (self.numbers[&it.text], at));
        let (tree, places) = (self.tree.clone(), BTreeMap::from_iter(numbered));
        move |head| {
            let mut first = None;
            tree.search(head, &mut |(number, _)| {
                first = places.get(&number).copied().into_iter().chain(first).min();
            });
            first
        }
    }

    /// Returns false if the request is exempt.
    pub(super) fn find(&self, head: &Parts, matched: &mut Matched) -> bool {
        let mut hits = SmallVec::<Hit, 4>::new();
        if !self.numbers.is_empty() {
            self.tree.search(head, &mut |hit| hits.push(hit));
        }
        if self.exempt_paths.covers(&hits) || self.exempt_ips.as_ref().is_some_and(|it| it(head)) {
            return false;
        }
        self.any_host.find(&hits, matched);
        if !self.by_host.is_empty() {
            // The application may go by any host that the request names.
            let headers = head.headers.get_all(HOST).iter().map(|host| host.as_bytes());
            for host in head.uri.host().map(str::as_bytes).into_iter().chain(headers) {
                self.find_by_host(host, &hits, matched);
            }
        }
        if matched.len() > 1 {
            matched.sort_unstable();
            matched.dedup();
        }
        matched.retain(|id| {
            let Filter { methods, except } = &self.filters[*id as usize];
            methods.as_ref().is_none_or(|verbs| verbs.iter().any(|verb| verb.covers(&head.method)))
                && !except.covers(&hits)
        });
        true
    }

    fn find_by_host(&self, host: &[u8], hits: &[Hit], matched: &mut Matched) {
        let port = host.iter().rposition(|&byte| byte == b':').filter(|_| !host.ends_with(b"]"));
        let host = &host[..port.unwrap_or(host.len())];
        let host = host.rsplit(|&byte| byte == b'@').next().unwrap_or(host);
        let host = host.strip_suffix(b".").unwrap_or(host);
        let mut host = SmallVec::<u8, 64>::from(&host[host.len().saturating_sub(MAX_HOST)..]);
        host.make_ascii_lowercase();
        for start in (0..host.len()).filter(|&at| at == 0 || host[at] == b'.') {
            for &list in self.by_host.get(&host[start..]).into_iter().flatten() {
                self.host_lists[list].find(hits, matched);
            }
        }
    }
}
