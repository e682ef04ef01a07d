//! Builds each rule's limiters, carrying state over from the previous policy.

use std::{collections::HashMap, sync::Arc};

use http::{HeaderValue, StatusCode, request::Parts};
use serde_saphyr::Spanned;

use super::{
    config::{
        Policy,
        cost::Cost,
        forward_auth,
        key_expr::{Extractor, KeyExpr},
        schema::{RuleFields, Shedding, get, locate_error},
    },
    hooks::{CostFn, Hooks, Selector},
    keys::KeyBuilder,
    layers::{AnyRateLimit, Layers},
    matcher::{Matched, Matcher},
    reload::retired::Retired,
    stage::Stages,
    store::PolicyStore,
};
use crate::{
    backend::Memory,
    key::ClientIp,
    limiter::{load_shed::Priority, rate::Limiter},
    middleware::{
        breaker::CircuitBreakerLayer,
        concurrency::InFlightLimitLayer,
        load_shed::ShedLayer,
        rate::RateLimitLayer,
        rules::{Rules, Selection},
    },
    model::Quota,
    response::Responder,
    util::error::ConfigError,
};

/// Changes state that the old policy shares. It runs once the whole new one has been built.
type Commit = Box<dyn FnOnce()>;

pub(super) struct Assembly {
    pub(super) policy: Policy,
    pub(super) rules: Arc<Rules>,
    pub(super) fleet: Option<PolicyStore>,
    /// Whether this policy or an earlier one has an `estimate`, so that handlers expect a `Charge`.
    pub(super) inserts_charge: bool,
    /// Whether the layer should be put around authentication.
    pub(super) has_before_auth: bool,
    pub(super) shedding: Option<ShedLayer>,
    matcher: Matcher,
    /// One for each of the file's rules.
    layers: Vec<Layers>,
}

/// Applies the options that the three layers share.
macro_rules! with_options {
    ($layer:expr, $builder:expr) => {{
        let (rule, hook) = ($builder.rule, $builder.hooks.on_decision.clone());
        let layer =
            $layer.name(rule.name()).dry_run(rule.dry_run).on_missing_key(rule.on_missing_key.0);
        let layer = layer.responder($builder.responder()?).client_ip($builder.client_ip);
        match hook {
            Some(hook) => layer.on_decision(move |event| hook(event)),
            None => layer,
        }
    }};
}

impl Assembly {
    /// Changes nothing in `old` unless it succeeds.
    pub(super) fn new(
        policy: Policy,
        hooks: &Hooks,
        old: Option<&Self>,
        retired: &Retired,
    ) -> Result<Self, ConfigError> {
        let file = &*policy.0;
        if let Some(supports_status) = hooks.forward_auth {
            forward_auth::check(file, supports_status)?;
        }
        let fleet = match (&file.store, old) {
            (Some(store), Some(old)) if get(&old.policy.0.store) == Some(&store.value) => {
                old.fleet.clone()
            }
            (Some(store), _) => Some(locate_error(store, PolicyStore::new(&store.value))?),
            (None, _) => None,
        };
        let old_rules: HashMap<_, _> = old.iter().flat_map(|old| old.by_name()).collect();
        let (client_ip, matcher) = (Arc::new(file.client_ip()?), Matcher::new(file)?);
        let (mut rates, mut caps, mut breakers) = (Vec::new(), Vec::new(), Vec::new());
        let (mut layers, mut commits) = (Vec::new(), Vec::new());
        for rule in &file.rules {
            let mut builder = RuleBuilder {
                rule,
                hooks,
                client_ip: &client_ip,
                matcher: &matcher,
                fleet: fleet.as_ref().filter(|_| file.on_redis(rule)),
                old: old_rules
                    .get(rule.name())
                    .copied()
                    .into_iter()
                    .chain(retired.named(rule.name()))
                    .collect(),
                commits: &mut commits,
            };
            let (rate, memory) = builder.rate_limit()?.unzip();
            layers.push(Layers {
                rate: rate.map(|layer| (push(&mut rates, layer.rule()), layer)),
                cap: builder.cap()?.map(|layer| (push(&mut caps, layer.rule()), layer)),
                breaker: builder.breaker()?.map(|layer| (push(&mut breakers, layer.rule()), layer)),
                memory,
                on_redis: builder.fleet.is_some(),
            });
        }
        let keys = KeyBuilder { hooks, client_ip: &client_ip, matcher: &matcher, paths: &[] };
        let old_shedding = old.and_then(|old| old.shedding.as_ref());
        let shedding = get(&file.shedding)
            .map(|fields| shedding(fields, &keys, old_shedding, &mut commits))
            .transpose()?;
        commits.into_iter().for_each(|commit| commit());
        let inserts_charge = file.rules.iter().any(|rule| rule.estimate.is_some())
            || old.is_some_and(|old| old.inserts_charge);
        let has_before_auth =
            hooks.forward_auth.is_none() && file.rules.iter().any(|rule| rule.before_auth);
        let rules =
            Rules::new(rates, caps, breakers, shedding.as_ref().map(|layer| layer.rule().clone()));
        Ok(Self {
            rules,
            policy,
            fleet,
            inserts_charge,
            has_before_auth,
            shedding,
            matcher,
            layers,
        })
    }

    pub(super) fn by_name(&self) -> impl Iterator<Item = (&str, &Layers)> {
        self.policy.0.rules.iter().map(RuleFields::name).zip(&self.layers)
    }

    /// Finds the rules of `stages` that match a request, and selects their limiters.
    #[inline]
    pub(super) fn select(
        &self,
        head: &Parts,
        stages: Stages,
        matched: &mut Matched,
        selection: &mut Selection,
    ) {
        let is_counted = self.matcher.find(head, matched);
        // Shedding runs once, after authentication, where its key may come from.
        if is_counted && self.shedding.is_some() && stages != Stages::BEFORE {
            let priority = |&id: &u32| get(&self.policy.0.rules[id as usize].priority);
            selection.priority = Some(
                matched.iter().find_map(priority).map_or_else(Priority::default, |word| word.0),
            );
        }
        if stages != Stages::BOTH {
            matched.retain(|id| stages.include(&self.policy.0.rules[*id as usize]));
        }
        for &id in &*matched {
            let Layers { rate, cap, breaker, .. } = &self.layers[id as usize];
            rate.iter().for_each(|(index, _)| selection.rates.push(*index));
            cap.iter().for_each(|(index, _)| selection.caps.push(*index));
            breaker.iter().for_each(|(index, _)| selection.breakers.push(*index));
        }
    }
}

fn shedding(
    fields: &Shedding,
    keys: &KeyBuilder<'_>,
    old: Option<&ShedLayer>,
    commits: &mut Vec<Commit>,
) -> Result<ShedLayer, ConfigError> {
    let Hooks { clock, responder, on_decision, .. } = keys.hooks;
    let layer = fields.layer()?.key(keys.build(&fields.key)?).client_ip(keys.client_ip);
    Ok(layer.clock(clock.clone()).responder(responder.clone()).with(|rule| {
        Arc::make_mut(&mut rule.shedder.reporter).hook = on_decision.clone();
        if let Some(old) = old {
            commits.push(Box::new(rule.shedder.take_over(&old.rule().shedder)));
        }
    }))
}

/// Appends `rule` to `list`, and returns its index.
fn push<T>(list: &mut Vec<Arc<T>>, rule: &Arc<T>) -> u32 {
    list.push(rule.clone());
    list.len() as u32 - 1
}

/// Builds the layers of one rule.
struct RuleBuilder<'a> {
    rule: &'a RuleFields,
    hooks: &'a Hooks,
    client_ip: &'a Arc<ClientIp>,
    matcher: &'a Matcher,
    fleet: Option<&'a PolicyStore>,
    /// The rules of the same name in earlier policies, newest first.
    old: Vec<&'a Layers>,
    commits: &'a mut Vec<Commit>,
}

impl RuleBuilder<'_> {
    fn rate_limit(&mut self) -> Result<Option<(AnyRateLimit, Arc<Memory>)>, ConfigError> {
        let (rule, algorithm) = (self.rule, self.rule.algorithm()?);
        let Some(quota) = rule.quota() else { return Ok(None) };
        let (clock, max_keys) = (&self.hooks.clock, get(&rule.max_keys).copied());
        let mut memory = Memory::with_config(algorithm, quota);
        if let Some(max_keys) = max_keys {
            memory = memory.max_keys(max_keys);
        }
        let old = self.old.iter().find(|old| old.kind() == Some(algorithm.kind));
        if let Some(old) = old.and_then(|old| old.memory.as_ref()) {
            memory = memory.continuing(old);
        }
        let backend = match self.fleet {
            Some(fleet) => fleet.backend(
                rule.name(),
                algorithm,
                memory.with_clock(clock.clone()),
                rule.on_failure(),
            ),
            None => Arc::new(memory.with_clock(clock.clone())),
        };
        #[cfg(all(test, feature = "redis"))]
        let backend = super::hooks::backend_factory::create_backend(
            rule.name(),
            algorithm,
            memory.with_clock(clock.clone()),
        )
        .unwrap_or(backend);
        let memory = Arc::new(memory.clock(clock.clone()));
        let resized = memory.clone();
        self.commits.push(Box::new(move || resized.set_max_keys(max_keys)));
        let in_same_store = old.filter(|old| old.on_redis == self.fleet.is_some());
        let old_limiter = in_same_store.and_then(|old| Some(old.rate.as_ref()?.1.limiter()));
        let limiter = Limiter::succeeding(old_limiter.as_ref(), backend);
        let mut layer = with_options!(RateLimitLayer::on(self.key(&rule.key)?, limiter), self);
        if let Some(hook) = self.hooks.on_settlement.clone() {
            layer = layer.on_settlement(move |settlement| hook(settlement));
        }
        if let Some(field) = rule.charge() {
            let cost = locate_error(field, self.cost(&field.value))?;
            let cost = move |head: &Parts| cost(head);
            layer = if rule.estimate.is_some() { layer.estimate(cost) } else { layer.cost(cost) };
        }
        if let Some(ban) = get(&rule.ban) {
            layer = layer.ban(ban.0);
        }
        if let Some(listed) = get(&rule.count_statuses).or(get(&rule.refund_statuses)).cloned() {
            let counted = rule.count_statuses.is_some();
            layer = layer.count_if(move |head| {
                listed.iter().any(|status| status.covers(head.status)) == counted
            });
        }
        if let Some(field) = &rule.plans {
            let select = locate_error(field, self.selector())?;
            let plans: HashMap<String, Quota> =
                rule.plans().map(|(name, quota)| (name.clone(), quota)).collect();
            layer = layer.plan(move |head| plans.get(select(head)?).copied());
        }
        Ok(Some((layer, memory)))
    }

    fn cap(&mut self) -> Result<Option<InFlightLimitLayer>, ConfigError> {
        let Some(field) = &self.rule.concurrency else { return Ok(None) };
        let cap = &field.value;
        let layer = match cap.max {
            Some(max) if !self.rule.key().is_global() || !cap.plans.is_empty() => {
                let layer = InFlightLimitLayer::per_key(self.key(&self.rule.key)?, max);
                cap.total.into_iter().fold(layer, InFlightLimitLayer::total)
            }
            _ => InFlightLimitLayer::new(cap.max.into_iter().chain(cap.total).min().unwrap_or(0)),
        };
        let layer = layer.queue(cap.queue, cap.max_wait().0).clock(self.hooks.clock.clone());
        let mut layer = with_options!(layer, self);
        if !cap.plans.is_empty() {
            let (select, plans) = (locate_error(field, self.selector())?, cap.plans.clone());
            layer = layer.plan(move |head| plans.get(select(head)?).copied());
        }
        if let Some((_, old)) = self.old.iter().find_map(|old| old.cap.as_ref()) {
            layer = layer.with_limiter(|mut limiter| {
                self.commits.push(Box::new(limiter.take_over(&old.rule().limiter)));
                limiter
            });
        }
        Ok(Some(match self.fleet {
            Some(fleet) => fleet.cap(self.rule.name(), layer, self.rule.on_failure())?,
            None => layer,
        }))
    }

    fn breaker(&mut self) -> Result<Option<CircuitBreakerLayer>, ConfigError> {
        let Some(fields) = get(&self.rule.breaker) else { return Ok(None) };
        let mut breaker =
            fields.builder()?.name(self.rule.name()).clock(self.hooks.clock.clone()).build()?;
        if let Some((_, old)) = self.old.iter().find_map(|old| old.breaker.as_ref()) {
            let commit;
            (breaker, commit) = breaker.continuing(&old.rule().breaker);
            self.commits.push(Box::new(commit));
        }
        let key = fields.key.is_some().then(|| self.key(&fields.key)).transpose()?;
        let (handle, shape) = (breaker.clone(), key.as_ref().map(|key| key.shape()));
        self.commits.push(Box::new(move || handle.set_key_shape(shape)));
        let layer = with_options!(CircuitBreakerLayer::new(breaker), self)
            .clients(ClientIp::clone(self.client_ip));
        Ok(Some(layer.with_extractor(key)))
    }

    fn cost(&self, cost: &Cost) -> Result<CostFn, ConfigError> {
        match cost {
            &Cost::Fixed(cost) => Ok(Arc::new(move |_| cost)),
            Cost::Registered(name) => self.hooks.costs.get(name).cloned().ok_or_else(|| {
                ConfigError::new(format!(
                    "no cost is registered as {name:?}: add `PolicyLayer::builder().cost({name:?}, ..)`, or \
                     write a number"
                ))
            }),
        }
    }

    fn selector(&self) -> Result<Selector, ConfigError> {
        self.hooks.plan.clone().ok_or_else(|| {
            ConfigError::new(
                "nothing chooses a plan: register a selector with `PolicyLayer::builder().plan(..)`",
            )
        })
    }

    fn responder(&self) -> Result<Responder, ConfigError> {
        let rule = self.rule;
        let mut responder = self.hooks.responder.clone().headers(rule.headers.0);
        if let Some(suffix) = get(&rule.header_suffix) {
            responder = responder.header_suffix(suffix)?;
        }
        if rule.headers_on_refusals_only {
            responder = responder.headers_on_refusals_only();
        }
        if let Some(Ok(status)) = get(&rule.status).map(|&status| StatusCode::from_u16(status)) {
            responder = responder.status(status);
        }
        if let Some(message) = rule.message.clone().map(bytes::Bytes::from) {
            responder = responder
                .body(HeaderValue::from_static("text/plain; charset=utf-8"), move |_| {
                    message.clone()
                });
        }
        Ok(responder)
    }

    fn key(&self, field: &Option<Spanned<KeyExpr>>) -> Result<Extractor, ConfigError> {
        let Self { hooks, client_ip, matcher, .. } = *self;
        let paths = self.rule.paths.as_deref().unwrap_or_default();
        KeyBuilder { hooks, client_ip, matcher, paths }.build(field)
    }
}
