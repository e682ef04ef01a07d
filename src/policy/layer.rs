use std::{
    fmt,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use http::request::Parts;
use tower_layer::Layer;

use super::{
    config::{Policy, cost::Cost, in_file, key_expr::Term},
    hooks::Hooks,
    layers::Layers,
    reload::{Engine, watch},
    stage::{Around, StageGate, Stages},
};
use crate::{
    backend::Backend,
    key::KeyExtractor,
    limiter::{breaker::CircuitBreaker, load_shed::Shedder, rate::Limiter},
    middleware::{LimitService, rules::RuleSource},
    response::Responder,
    telemetry::{Event, Settlement},
    util::{
        clock::Clock,
        error::{ConfigError, require},
    },
};

/// Applies a [`Policy`] to a service. Every clone is also a handle to reload it. Needs feature
/// `policy`.
///
/// ```
/// use axum::Router;
/// use tower_weir::{PolicyLayer, key};
///
/// #[derive(Clone)]
/// struct User { id: u64 }
///
/// let policy = "rules: [{ name: api, key: user or ip, limits: [100/min] }]".parse()?;
/// let layer = PolicyLayer::builder().key("user", key::extension(|user: &User| user.id)).build(policy)?;
/// let app: Router = Router::new().layer(layer.clone());
///
/// layer.reload("rules: [{ name: api, key: user or ip, limits: [200/min] }]".parse()?)?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct PolicyLayer {
    gate: Arc<StageGate>,
}

/// The service of a [`PolicyLayer`]. Needs feature `policy`.
pub type PolicyService<S> = LimitService<S, PolicyLayer>;

impl<S> Layer<S> for PolicyLayer {
    type Service = PolicyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LimitService::new(inner, RuleSource::Selected(self.gate.clone()))
    }
}

impl PolicyLayer {
    /// Starts with no registered keys, costs or plans.
    pub fn builder() -> Builder {
        Builder::default()
    }

    fn new(engine: Arc<Engine>, stages: Stages) -> Self {
        Self { gate: Arc::new(StageGate { engine, stages }) }
    }

    /// One layer that runs the rules with `before_auth: true`, then `auth`, then the other rules.
    /// A request meets each rule once, all from the same version of the policy.
    ///
    /// ```
    /// use axum::{Router, extract::Request, middleware::{Next, from_fn}, response::Response};
    /// use tower_weir::{PolicyLayer, key};
    /// # #[derive(Clone)] struct User { id: u64 }
    /// # async fn authenticate(request: Request, next: Next) -> Response { next.run(request).await }
    ///
    /// let file = "rules:
    ///   - { name: flood, before_auth: true, limits: [100/s] }
    ///   - { name: api, key: user, limits: [1000/h] }";
    /// let user = key::extension(|user: &User| user.id);
    /// let policy = PolicyLayer::builder().key("user", user).build(file.parse()?)?;
    /// let app: Router = Router::new().layer(policy.around(from_fn(authenticate)));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn around<L>(&self, auth: L) -> Around<L> {
        let engine = &self.gate.engine;
        engine.is_split.store(true, Relaxed);
        let stage = |stages| Self::new(engine.clone(), stages);
        Around { before: stage(Stages::BEFORE), auth, after: stage(Stages::AFTER) }
    }

    /// Switches to `policy` atomically. Rules keep their counts, permits and breaker state by
    /// name. If it fails, the old policy stays.
    pub fn reload(&self, policy: Policy) -> Result<(), ConfigError> {
        self.gate.engine.reload(policy)
    }

    /// The direct limiter of a rule as it is now, to peek at a key or reset it. It applies the
    /// rule's `limits`: for a client with a plan, use [`plan_limiter`](Self::plan_limiter).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let policy = "rules: [{ name: api, key: ip, limits: [100/min] }]".parse()?;
    /// let layer = tower_weir::PolicyLayer::builder().build(policy)?;
    /// let decision = layer.limiter("api").unwrap().peek("192.0.2.7").await;
    /// assert_eq!(decision.allowance().unwrap().remaining(), 100);
    /// # Ok(()) }
    /// ```
    pub fn limiter(&self, rule: &str) -> Option<Limiter<Arc<dyn Backend>>> {
        self.find(rule, |layers| Some(layers.rate.as_ref()?.1.limiter()))
    }

    /// Like [`limiter`](Self::limiter), with the quota that the rule gives a request of `plan`:
    /// the rule's `limits`, if it does not list that plan.
    pub fn plan_limiter(&self, rule: &str, plan: &str) -> Option<Limiter<Arc<dyn Backend>>> {
        let assembly = self.gate.engine.assembly.load();
        let mut rules = assembly.by_name().zip(&assembly.policy.0.rules);
        let ((_, layers), fields) = rules.find(|((name, _), _)| *name == rule)?;
        let limiter = layers.rate.as_ref()?.1.limiter();
        match fields.plans().find(|(name, _)| *name == plan) {
            Some((_, quota)) => limiter.with_quota(quota).ok(),
            None => Some(limiter),
        }
    }

    /// The circuit breaker of a rule, to read or force it.
    pub fn breaker(&self, rule: &str) -> Option<CircuitBreaker> {
        self.find(rule, |layers| Some(layers.breaker.as_ref()?.1.rule().breaker.clone()))
    }

    /// The policy's Redis store, if it has one, for its `health`, `ping` and `flush`.
    ///
    /// Needs feature `redis`.
    #[cfg(feature = "redis")]
    pub fn store(&self) -> Option<crate::backend::redis::RedisStore> {
        self.gate.engine.assembly.load().fleet.clone().map(|fleet| fleet.0)
    }

    /// The policy's shedder, if it has `shedding`.
    pub fn shedder(&self) -> Option<Shedder> {
        self.gate.engine.assembly.load().shedding.as_ref().map(|layer| layer.shedder())
    }

    fn find<T>(&self, rule: &str, part: impl FnOnce(&Layers) -> Option<T>) -> Option<T> {
        let assembly = self.gate.engine.assembly.load();
        part(assembly.by_name().find(|(name, _)| *name == rule)?.1)
    }
}

/// What the application gives a [`PolicyLayer`], for every policy that it loads.
///
/// Needs feature `policy`.
#[derive(Default)]
#[must_use]
pub struct Builder(Hooks);

impl Builder {
    /// Lets rules name this extractor in `key`.
    pub fn key(mut self, name: &str, extractor: impl KeyExtractor) -> Self {
        self.0.keys.insert(name.into(), (Arc::new(extractor), Default::default()));
        self
    }

    /// Lets rules name this function in `cost` or `estimate`.
    ///
    /// ```
    /// let policy = "rules: [{ name: search, limits: [100/min], cost: terms }]".parse()?;
    /// let layer = tower_weir::PolicyLayer::builder()
    ///     .cost("terms", |request| request.uri.query().unwrap_or("").split('&').count() as u32)
    ///     .build(policy)?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn cost(
        mut self,
        name: &str,
        cost: impl Fn(&Parts) -> u32 + Send + Sync + 'static,
    ) -> Self {
        self.0.costs.insert(name.into(), Arc::new(cost));
        self
    }

    /// Names each request's plan. A rule that does not list that plan applies its `limits`.
    ///
    /// ```
    /// #[derive(Clone)]
    /// struct User { plan: String }
    ///
    /// let policy = "rules: [{ name: api, limits: [20/min], plans: { pro: [1000/min] } }]".parse()?;
    /// let layer = tower_weir::PolicyLayer::builder()
    ///     .plan(|request| Some(request.extensions.get::<User>()?.plan.as_str()))
    ///     .build(policy)?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn plan(self, select: impl Fn(&Parts) -> Option<&str> + Send + Sync + 'static) -> Self {
        Self(Hooks { plan: Some(Arc::new(select)), ..self.0 })
    }

    /// Calls `hook` with each decision of each rule.
    pub fn on_decision(self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        Self(Hooks { on_decision: Some(Arc::new(hook)), ..self.0 })
    }

    /// Calls `hook` with each [`Settlement`] or refund under any rule.
    pub fn on_settlement(self, hook: impl Fn(&Settlement<'_>) + Send + Sync + 'static) -> Self {
        Self(Hooks { on_settlement: Some(Arc::new(hook)), ..self.0 })
    }

    /// The status and body of rejections, where a rule sets none. Rules choose their own headers.
    pub fn responder(self, responder: Responder) -> Self {
        Self(Hooks { responder, ..self.0 })
    }

    /// The clock of the rules that count in memory, and of queues and breakers.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self(Hooks { clock: clock.into(), ..self.0 })
    }

    /// For `weir serve`: rejects any policy that cannot work through a gateway's forward-auth.
    #[cfg(feature = "cli")]
    #[doc(hidden)]
    pub fn forward_auth(self, supports_status: fn(u16) -> bool) -> Self {
        Self(Hooks { forward_auth: Some(supports_status), ..self.0 })
    }

    /// Fails if the policy needs a key, a cost, a plan selector or a store that is not there.
    pub fn build(self, policy: Policy) -> Result<PolicyLayer, ConfigError> {
        for name in self.0.keys.keys() {
            require!(
                matches!(Term::parse(name), Ok(Term::Registered(_))),
                "a policy could not name the key {name:?}: use letters, digits, - and _, and no built-in name"
            );
        }
        for name in self.0.costs.keys() {
            require!(
                Cost::is_name(name),
                "a policy could not name the cost {name:?}: start with a letter, and use letters, digits, - and _"
            );
        }
        Ok(PolicyLayer::new(Engine::new(policy, self.0)?, Stages::BOTH))
    }

    /// Builds from a YAML file, and reloads it each time it has changed and then stayed unchanged
    /// for 500 ms. An invalid file is logged, and the old policy stays.
    ///
    /// ```no_run
    /// let layer = tower_weir::PolicyLayer::builder().watch("/etc/shop/policy.yaml")?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn watch(self, path: impl AsRef<Path>) -> Result<PolicyLayer, ConfigError> {
        let path = path.as_ref();
        let engine = watch::start(path, |policy| Ok(self.build(policy)?.gate.engine.clone()));
        Ok(PolicyLayer::new(engine.map_err(|error| in_file(path, &error))?, Stages::BOTH))
    }
}

impl fmt::Debug for PolicyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PolicyLayer").field(&self.gate.engine.assembly.load().policy).finish()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("keys", &self.0.keys.keys())
            .field("costs", &self.0.costs.keys())
            .finish_non_exhaustive()
    }
}
