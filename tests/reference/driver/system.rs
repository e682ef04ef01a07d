//! Builds the real layers or policy for a configuration.

use std::{
    convert::Infallible,
    future::pending,
    sync::{Arc, Mutex},
    time::{Duration, UNIX_EPOCH},
};

use http::request::Parts;
use tokio::sync::oneshot;
use tower::{Layer, Service, ServiceExt, service_fn, util::BoxCloneService};

use super::policy_file::format_policy;
use crate::{
    Backend, Calendar, Charge, Decision, Event, FixedWindow, LeakyBucket, Limiter, ManualClock,
    Memory, PolicyLayer, Quota, RateLimitLayer, SlidingCounter, SlidingLog, SlidingWindow,
    TokenBucket,
    key::{self, Key, KeyExtractor, OnMissing},
    reference::{
        LuaStore,
        case::{Config, CostSource, KeySource, Plan, Request, Rule},
        model::{Algorithm, DAY, Limit},
    },
};

pub(super) const LOOKUP_TIMEOUT: u64 = 100_000;

pub(super) type DirectLimiter = Limiter<Arc<dyn Backend>>;
type App = BoxCloneService<http::Request<()>, http::Response<()>, Infallible>;

/// A call of the inner service, which responds once `status` is sent.
pub(super) struct HandlerCall {
    pub(super) id: usize,
    pub(super) charge: Option<Charge>,
    pub(super) status: oneshot::Sender<u16>,
}

/// What the layers' callbacks read and write.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) handler_calls: Vec<HandlerCall>,
    /// From the decision hook: the rule's name, its decision, the key and the cost.
    pub(super) events: Vec<(String, Decision, Option<Key>, u32)>,
    paid_quotas: Vec<Quota<true>>,
}

pub(super) struct System {
    pub(super) app: App,
    pub(super) shared: Arc<Mutex<Shared>>,
    policy: Option<PolicyLayer>,
    limiters: Vec<DirectLimiter>,
}

pub(super) fn get_header_name(source: KeySource) -> &'static str {
    match source {
        KeySource::ApiKey => "x-api-key",
        KeySource::Authorization => "authorization",
        KeySource::Organization => "x-org",
    }
}

fn read_request(head: &Parts) -> Request {
    *head.extensions.get().expect("the driver adds the extension")
}

fn convert_limit(limit: &Limit) -> Quota {
    let Some(offset) = limit.anniversary else {
        return Quota::per(limit.count as u32, Duration::from_micros(limit.period));
    };
    let start = UNIX_EPOCH + Duration::from_micros(DAY + offset);
    let day = if offset == 0 { Calendar::day() } else { Calendar::day().starting(start).unwrap() };
    Quota::calendar(limit.count, day)
}

fn build_quota(limits: &[Limit], algorithm: Algorithm) -> Quota<true> {
    let quotas = limits.iter().map(|limit| match limit.anniversary {
        None if algorithm.is_bucket() && limit.count > 0 => {
            convert_limit(limit).burst(limit.capacity as u32)
        }
        _ => convert_limit(limit).into(),
    });
    quotas.reduce(|all, quota| all.and(quota)).unwrap()
}

impl System {
    pub(super) fn new(
        config: &Config,
        clock: &ManualClock,
        store: Option<&Arc<dyn LuaStore>>,
    ) -> Self {
        let shared = Arc::new(Mutex::new(Shared::default()));
        shared.lock().unwrap().paid_quotas = build_paid_quotas(config);
        if config.is_policy {
            let policy = build_policy(config, clock, store, &shared);
            let app = build_app(&policy, &shared);
            return Self { app, shared, policy: Some(policy), limiters: Vec::new() };
        }
        let mut layers = Vec::new();
        for (index, rule) in config.rules.iter().enumerate() {
            let backend = build_backend(index, rule, clock, store, config.answers_later);
            layers.push(build_layer(index, rule, backend, &shared));
        }
        let limiters = layers.iter().map(RateLimitLayer::limiter).collect();
        let mut layers = layers.into_iter();
        let first = layers.next().unwrap();
        let app = match layers.next() {
            None => build_app(&first, &shared),
            Some(second) => {
                build_app(&layers.fold(first.and(second), |all, it| all.and(it)), &shared)
            }
        };
        Self { app, shared, policy: None, limiters }
    }

    pub(super) fn get_limiter(&self, rule: usize, plan: Plan) -> DirectLimiter {
        match (&self.policy, plan) {
            (Some(policy), Plan::Paid) => policy.plan_limiter(&format!("r{rule}"), "paid").unwrap(),
            (Some(policy), _) => policy.limiter(&format!("r{rule}")).unwrap(),
            (None, Plan::Paid) => {
                let quota = self.shared.lock().unwrap().paid_quotas[rule];
                self.limiters[rule].with_quota(quota).unwrap()
            }
            (None, _) => self.limiters[rule].clone(),
        }
    }

    /// Applies the limits of `config`, which differs from the running one in nothing else.
    pub(super) fn update_limits(&self, config: &Config) {
        if let Some(policy) = &self.policy {
            return policy.reload(format_policy(config).parse().unwrap()).unwrap();
        }
        self.shared.lock().unwrap().paid_quotas = build_paid_quotas(config);
        for (limiter, rule) in self.limiters.iter().zip(&config.rules) {
            limiter.set_quota(build_quota(&rule.plans[0], rule.algorithm)).unwrap();
        }
    }
}

fn build_paid_quotas(config: &Config) -> Vec<Quota<true>> {
    config.rules.iter().map(|it| build_quota(it.select_limits(Plan::Paid), it.algorithm)).collect()
}

fn build_backend(
    index: usize,
    rule: &Rule,
    clock: &ManualClock,
    store: Option<&Arc<dyn LuaStore>>,
    answers_later: bool,
) -> Arc<dyn Backend> {
    let window = rule.plans[0].iter().map(convert_limit).reduce(|all, it| all.and(it)).unwrap();
    let bucket = build_quota(&rule.plans[0], rule.algorithm);
    macro_rules! pair {
        ($algorithm:expr, $quota:expr) => {
            ($algorithm.into(), Memory::new($algorithm, $quota).clock(clock))
        };
    }
    let (algorithm, memory) = match rule.algorithm {
        Algorithm::SlidingWindow => pair!(SlidingWindow::default(), window),
        Algorithm::SlidingLog => pair!(SlidingLog, window),
        Algorithm::FixedWindow => pair!(FixedWindow, window),
        Algorithm::SlidingCounter => pair!(SlidingCounter, window),
        Algorithm::TokenBucket => pair!(TokenBucket, bucket),
        Algorithm::LeakyBucket => pair!(LeakyBucket::default(), bucket),
    };
    match store {
        Some(store) => {
            store.create_backend(&format!("r{index}"), algorithm, memory, clock, answers_later)
        }
        None => Arc::new(memory),
    }
}

fn build_hook(shared: &Arc<Mutex<Shared>>) -> impl Fn(&Event<'_>) + Send + Sync + use<> {
    let shared = shared.clone();
    move |event| {
        let event = (event.name.to_owned(), event.decision, event.key.cloned(), event.cost);
        shared.lock().unwrap().events.push(event);
    }
}

fn build_layer(
    index: usize,
    rule: &Rule,
    backend: Arc<dyn Backend>,
    shared: &Arc<Mutex<Shared>>,
) -> RateLimitLayer<impl KeyExtractor + use<>, Arc<dyn Backend>> {
    let layer = RateLimitLayer::new(key::header(get_header_name(rule.key)).unwrap(), backend)
        .name(&format!("r{index}"))
        .dry_run(rule.is_dry_run)
        .on_decision(build_hook(shared));
    let mut layer = match rule.cost {
        CostSource::One => layer,
        CostSource::Cost => layer.cost(|head| read_request(head).cost),
        CostSource::Estimate => layer.estimate(|head| read_request(head).cost),
    };
    if rule.has_count_if {
        layer = layer.count_if(|response| response.status == 401);
    }
    if let Some(ban) = rule.ban {
        layer = layer.ban(Duration::from_micros(ban));
    }
    if rule.shares_missing_key {
        layer = layer.on_missing_key(OnMissing::Share);
    }
    if rule.plans.len() == 1 {
        return layer;
    }
    let shared = shared.clone();
    layer.plan_lookup(Duration::from_micros(LOOKUP_TIMEOUT), move |head| {
        let (plan, quota) = (read_request(head).plan, shared.lock().unwrap().paid_quotas[index]);
        async move {
            match plan {
                Plan::Free => Ok(None),
                Plan::Paid => Ok(Some(quota)),
                Plan::LookupFails => Err("the lookup failed"),
                Plan::LookupTimesOut | Plan::LookupCancelled => pending().await,
            }
        }
    })
}

fn build_policy(
    config: &Config,
    clock: &ManualClock,
    store: Option<&Arc<dyn LuaStore>>,
    shared: &Arc<Mutex<Shared>>,
) -> PolicyLayer {
    PolicyLayer::set_backend_factory(store.cloned().map(|store| {
        let (clock, answers_later) = (clock.clone(), config.answers_later);
        Box::new(move |name: &str, algorithm, memory| {
            store.create_backend(name, algorithm, memory, &clock, answers_later)
        }) as _
    }));
    PolicyLayer::builder()
        .clock(clock)
        .cost("drawn", |head| read_request(head).cost)
        .plan(|head| (read_request(head).plan == Plan::Paid).then_some("paid"))
        .on_decision(build_hook(shared))
        .build(format_policy(config).parse().unwrap())
        .unwrap()
}

type Handler = BoxCloneService<http::Request<()>, http::Response<String>, Infallible>;

fn build_app<L, Body: 'static>(layer: &L, shared: &Arc<Mutex<Shared>>) -> App
where
    L: Layer<Handler, Service: Clone + Send + 'static>,
    L::Service: Service<
            http::Request<()>,
            Response = http::Response<Body>,
            Error = Infallible,
            Future: Send,
        >,
{
    let shared = shared.clone();
    let handler = service_fn(move |mut request: http::Request<()>| {
        let (status, receiver) = oneshot::channel();
        let id = *request.extensions().get().expect("the driver adds the extension");
        let charge = request.extensions_mut().remove();
        shared.lock().unwrap().handler_calls.push(HandlerCall { id, charge, status });
        async move {
            let status = receiver.await.expect("the driver responds or drops the future");
            Ok(http::Response::builder().status(status).body(String::new()).unwrap())
        }
    });
    let service = layer.layer(BoxCloneService::new(handler));
    BoxCloneService::new(service.map_response(|response| response.map(drop)))
}
