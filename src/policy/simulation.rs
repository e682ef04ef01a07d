//! Runs recorded requests through a policy's real rate limits, on their own clock.

use std::{fmt, sync::Arc, time::SystemTime};

use http::{HeaderName, Response, StatusCode, request::Parts, response};

use super::{
    assemble::Assembly,
    config::{
        Policy,
        cost::Cost,
        key_expr::Term,
        schema::{RuleFields, get},
    },
    hooks::Hooks,
    matcher::Matched,
    stage::Stages,
};
use crate::{
    key::{self, Key, OnMissing},
    middleware::{evaluation::Evaluation, rate::Claims, rules::Selection},
    model::{Decision, Limit},
    util::{clock::ManualClock, error::ConfigError},
};

/// A policy's rate limits, in memory and on a clock that the caller sets. Nothing waits, and
/// Redis is never touched. Caps, shedding and breakers are left out, since they depend on how long
/// requests take.
///
/// ```
/// use std::time::SystemTime;
/// use http::{Request, StatusCode};
/// use tower_weir::policy::Simulation;
///
/// let policy = "rules: [{ name: all, key: global, limits: [1/min] }]".parse()?;
/// let mut simulation = Simulation::new(&policy)?;
/// let (mut head, ()) = Request::new(()).into_parts();
/// assert!(!simulation.request(SystemTime::UNIX_EPOCH, &mut head, StatusCode::OK).refused);
/// assert!(simulation.request(SystemTime::UNIX_EPOCH, &mut head, StatusCode::OK).refused);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
pub struct Simulation {
    assembly: Assembly,
    rules: Vec<RuleInfo>,
    headers: Vec<HeaderName>,
    clock: ManualClock,
    response: response::Parts,
    rulings: Vec<Ruling>,
}

/// A [`Simulation`]'s description of one rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleInfo {
    /// The rule's name.
    pub name: String,
    /// Its rate limits, if it has any.
    pub limits: Vec<Limit>,
    /// Whether its rejections go unenforced.
    pub dry_run: bool,
    /// Whether it matches only certain hosts.
    pub by_host: bool,
    /// Its key, as the policy spells it.
    pub key: String,
    /// Whether the key may be a credential: it reads a header, a cookie or the query.
    pub key_is_secret: bool,
    /// The request headers that its key reads, those that give the client's address included.
    pub headers: Vec<HeaderName>,
    /// The parts of it that recorded requests cannot exercise, in words.
    pub left_out: Vec<String>,
}

impl RuleInfo {
    /// The end of the calendar period that `time` is in, for the limit at `index` of
    /// [`limits`](Self::limits). `None` unless that is a calendar limit.
    pub fn period_end(&self, index: usize, time: SystemTime) -> Option<SystemTime> {
        Some(self.limits.get(index)?.calendar()?.period_at(time).end)
    }
}

/// One matching rule's decision on a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ruling {
    /// The rule's index in [`Simulation::rules`].
    pub rule: usize,
    /// The key, and what was decided. `None` if the rule has no rate limit, the record lacks its
    /// key, or an earlier rule had rejected the request.
    pub counted: Option<(Key, Decision)>,
    /// Whether the record lacks its key.
    pub keyless: bool,
}

/// The result of one request.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replayed<'a> {
    /// Whether a rule that is not a dry run rejected it.
    pub refused: bool,
    /// One for each rule that matched.
    pub rulings: &'a [Ruling],
}

impl Simulation {
    /// Starts with nothing counted.
    pub fn new(policy: &Policy) -> Result<Self, ConfigError> {
        let (file, clock) = (&*policy.0, ManualClock::new());
        let mut hooks =
            Hooks { plan: Some(Arc::new(|_| None)), clock: (&clock).into(), ..Hooks::default() };
        let proxy_fields = get(&file.client_ip)
            .filter(|fields| fields.hops.is_some() || !fields.trusted_proxies.is_empty());
        let forwarding =
            proxy_fields.map(|fields| fields.header.as_deref().unwrap_or("x-forwarded-for"));
        let rules: Vec<_> = file.rules.iter().map(|rule| info(rule, forwarding)).collect();
        let mut headers: Vec<_> = rules.iter().flat_map(|rule| rule.headers.clone()).collect();
        headers.extend(forwarding.and_then(|name| name.parse().ok()));
        headers.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        headers.dedup();
        let mut offline = file.clone();
        (offline.store, offline.shedding) = (None, None);
        for rule in &mut offline.rules {
            (rule.concurrency, rule.breaker) = (None, None);
            if let Some(Cost::Registered(name)) = rule.charge().map(|field| &field.value) {
                hooks.costs.insert(name.clone(), Arc::new(|_| 1));
            }
            for term in rule.key().terms() {
                match term {
                    Term::Registered(name) => {
                        hooks.keys.insert(
                            name.clone(),
                            (Arc::new(key::from_fn(|_| None::<u8>)), Default::default()),
                        );
                    }
                    Term::Header(_) | Term::Cookie(_) => {}
                    Term::Route if rule.paths.is_none() => {}
                    _ => continue,
                }
                // It may be the record that lacks the key, and not the request.
                rule.on_missing_key.0 = OnMissing::Skip;
            }
        }
        let assembly = Assembly::new(Policy(Arc::new(offline)), &hooks, None, &Default::default())?;
        let response = Response::new(()).into_parts().0;
        Ok(Self { assembly, rules, headers, clock, response, rulings: Vec::new() })
    }

    /// The policy's rules, in order.
    pub fn rules(&self) -> &[RuleInfo] {
        &self.rules
    }

    /// The request headers that the policy reads, other than `Host`.
    pub fn headers(&self) -> &[HeaderName] {
        &self.headers
    }

    /// Decides a request that came at `time` and, if let through, was answered with `status`.
    /// Give requests in order of time, each with a [`Peer`](crate::key::Peer) in its extensions.
    pub fn request(
        &mut self,
        time: SystemTime,
        head: &mut Parts,
        status: StatusCode,
    ) -> Replayed<'_> {
        let (mut matched, mut selection) = (Matched::new(), Selection::default());
        let rules = &*self.assembly.rules;
        self.clock.set(time);
        self.assembly.select(head, Stages::BOTH, &mut matched, &mut selection);
        let mut evaluation =
            Evaluation::new(Claims::read_request(&rules.rates, &selection.rates, head));
        // In memory the only wait is a leaky bucket's delay, which is skipped.
        while evaluation.advance(rules, &selection, head).is_some() {}

        let mut claims = evaluation.claims.iter();
        let mut is_rejected = false;
        self.rulings.clear();
        for rule in matched.into_iter().map(|id| id as usize) {
            let has_limits = self.assembly.policy.0.rules[rule].limits.is_some();
            let claim =
                has_limits.then(|| claims.next()).flatten().filter(|claim| !claim.is_skipped());
            let rejects = claim.is_some_and(|claim| claim.rejects(&rules.rates[claim.rule_index]));
            let evaluated = claim.filter(|_| rejects || !is_rejected);
            is_rejected |= rejects;
            let counted = evaluated.map(|claim| (claim.record.key.clone(), claim.record.decision));
            self.rulings.push(Ruling { rule, counted, keyless: has_limits && claim.is_none() });
        }
        self.response.status = status;
        let outcome = evaluation.finish(rules, head);
        let refused =
            outcome.map(|mut admission| admission.record_response(&self.response)).is_err();
        Replayed { refused, rulings: &self.rulings }
    }
}

fn info(rule: &RuleFields, forwarding: Option<&str>) -> RuleInfo {
    let key = rule.key();
    let header = |term: &Term| match term {
        Term::Header(name) => name.parse().ok(),
        Term::Cookie(_) => Some(http::header::COOKIE),
        Term::Ip => forwarding?.parse().ok(),
        _ => None,
    };
    let parts = [
        (rule.concurrency.is_some(), "its concurrency cap, which depends on how requests overlap"),
        (rule.breaker.is_some(), "its circuit breaker, which depends on the live service"),
        (rule.priority.is_some(), "its priority, since shedding depends on the live service"),
        (rule.plans.is_some(), "its plans, which only the application knows: its own limits apply"),
        (
            rule.estimate.is_some(),
            "its settlements, which only the handler knows: the estimate stands",
        ),
        (
            rule.before_auth,
            "its place before authentication: it is decided together with the other rules",
        ),
    ];
    let cost = match rule.charge().map(|field| &field.value) {
        Some(Cost::Registered(name)) => {
            Some(format!("the cost {name}, which only the application knows: each request costs 1"))
        }
        _ => None,
    };
    let registered =
        key.terms().filter(|term| matches!(term, Term::Registered(_)) && rule.limits.is_some());
    let registered = registered.map(|term| {
        format!("the key {term}, which only the application knows: no request has one")
    });
    RuleInfo {
        name: rule.name().into(),
        limits: rule.quota().map_or(Vec::new(), |quota| quota.limits().into()),
        dry_run: rule.dry_run,
        by_host: rule.hosts.is_some(),
        key: key.to_string(),
        key_is_secret: key
            .terms()
            .any(|term| matches!(term, Term::Header(_) | Term::Cookie(_) | Term::Query(_))),
        headers: key.terms().filter(|_| rule.limits.is_some()).filter_map(header).collect(),
        left_out: parts
            .iter()
            .filter(|part| part.0)
            .map(|part| part.1.into())
            .chain(registered)
            .chain(cost)
            .collect(),
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("rules", &self.rules).finish_non_exhaustive()
    }
}
