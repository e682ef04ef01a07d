//! The fields of a policy file, and their conversion to settings.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use super::{
    cost::Cost,
    key_expr::KeyExpr,
    rate::Rate,
    values::{Host, List, Span, Status, Verb, Word},
};
use crate::{
    algorithm::{
        self, FixedWindow, Kind, LeakyBucket, SlidingCounter, SlidingLog, SlidingWindow,
        TokenBucket,
    },
    backend::failure::OnFailure,
    key::{ClientIp, OnMissing},
    limiter::{
        breaker::{self, CircuitBreaker},
        load_shed::Priority,
    },
    middleware::load_shed::ShedLayer,
    model::{Limit, Quota},
    policy::matcher::path::Pattern,
    response::Headers,
    util::error::{ConfigError, require},
};

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a policy, with `rules:` at its top level")]
pub(crate) struct File {
    #[serde(deserialize_with = "deserialize_present")]
    pub(crate) store: Option<Spanned<Store>>,
    pub(crate) client_ip: Option<Spanned<ClientIpFields>>,
    pub(crate) exempt: Option<Spanned<Exempt>>,
    #[serde(deserialize_with = "deserialize_present")]
    pub(crate) shedding: Option<Spanned<Shedding>>,
    pub(crate) rules: Vec<RuleFields>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    default,
    expecting = "{} for the defaults, or settings such as { max: 500 }"
)]
pub(crate) struct Shedding {
    #[serde(deserialize_with = "deserialize_present")]
    pub(crate) key: Option<Spanned<KeyExpr>>,
    pub(crate) initial: Option<u32>,
    pub(crate) min: Option<u32>,
    pub(crate) max: Option<u32>,
    pub(crate) dry_run: bool,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Store {
    pub(crate) redis: Option<String>,
    pub(crate) redis_env: Option<String>,
    pub(crate) secret_env: Option<String>,
    pub(crate) prefix: Option<String>,
    pub(crate) timeout: Option<Span>,
    pub(crate) lease: Option<Span>,
    pub(crate) on_failure: Word<OnFailure>,
    pub(crate) instances: Option<u32>,
    pub(crate) prefetch: Option<bool>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct ClientIpFields {
    pub(crate) trusted_proxies: List<String>,
    pub(crate) hops: Option<usize>,
    pub(crate) header: Option<String>,
    pub(crate) ipv6_prefix: Option<u8>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Exempt {
    pub(crate) paths: List<Pattern>,
    pub(crate) ips: List<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RuleFields {
    pub(crate) name: Spanned<String>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) paths: Option<List<Pattern>>,
    #[serde(default)]
    pub(crate) except: List<Pattern>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) methods: Option<List<Verb>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) hosts: Option<List<Host>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) key: Option<Spanned<KeyExpr>>,
    #[serde(default)]
    pub(crate) on_missing_key: Word<OnMissing>,
    pub(crate) store: Option<Spanned<Word<StoreKind>>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) on_failure: Option<Spanned<Word<OnFailure>>>,
    #[serde(default)]
    pub(crate) before_auth: bool,
    #[serde(default)]
    pub(crate) dry_run: bool,
    pub(crate) status: Option<Spanned<u16>>,
    pub(crate) message: Option<String>,

    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) limits: Option<Spanned<List<Rate>>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) plans: Option<Spanned<BTreeMap<String, List<Rate>>>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) time_zone: Option<Spanned<String>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) algorithm: Option<Spanned<Kind>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) burst: Option<Spanned<u32>>,
    pub(crate) slots: Option<Spanned<u32>>,
    pub(crate) max_delay: Option<Spanned<Span>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) cost: Option<Spanned<Cost>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) estimate: Option<Spanned<Cost>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) count_statuses: Option<Spanned<List<Status>>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) refund_statuses: Option<Spanned<List<Status>>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) ban: Option<Spanned<Span>>,
    pub(crate) max_keys: Option<Spanned<usize>>,
    #[serde(default)]
    pub(crate) headers: Word<Headers>,
    #[serde(default)]
    pub(crate) headers_on_refusals_only: bool,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) header_suffix: Option<Spanned<String>>,

    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) concurrency: Option<Spanned<Concurrency>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) breaker: Option<Spanned<BreakerFields>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    pub(crate) priority: Option<Spanned<Word<Priority>>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum StoreKind {
    Memory,
    Redis,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "settings such as { max: 4 }")]
pub(crate) struct Concurrency {
    pub(crate) max: Option<u32>,
    #[serde(default)]
    pub(crate) plans: BTreeMap<String, u32>,
    pub(crate) total: Option<u32>,
    #[serde(default)]
    pub(crate) queue: u32,
    pub(crate) max_wait: Option<Span>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "settings such as { failure_rate: 0.5 }")]
pub(crate) struct BreakerFields {
    pub(crate) key: Option<Spanned<KeyExpr>>,
    failure_rate: Option<f64>,
    slow_call_after: Option<Span>,
    slow_call_rate: Option<f64>,
    window: Option<Span>,
    min_calls: Option<u32>,
    consecutive_failures: Option<u32>,
    open_for: Option<Span>,
    max_open_for: Option<Span>,
    probes: Option<u32>,
    probe_timeout: Option<Span>,
    timeout: Option<Span>,
    max_keys: Option<usize>,
}

/// Deserializes a present field as `Some`, so that an empty value is not mistaken for an omitted
/// field.
fn deserialize_present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

/// The value of an optional field.
pub(crate) fn get<T>(field: &Option<Spanned<T>>) -> Option<&T> {
    field.as_ref().map(|field| &field.value)
}

/// Prefixes an error with the line and column of `field`, if the format provides them.
pub(crate) fn locate_error<T, U>(
    field: &Spanned<T>,
    result: Result<U, ConfigError>,
) -> Result<U, ConfigError> {
    result.map_err(|error| match (field.referenced.line(), field.referenced.column()) {
        (0, _) => error,
        (line, column) => ConfigError::new(format!("line {line}, column {column}: {error}")),
    })
}

impl File {
    pub(crate) fn client_ip(&self) -> Result<ClientIp, ConfigError> {
        self.client_ip
            .as_ref()
            .map_or(Ok(ClientIp::peer()), |fields| locate_error(fields, fields.value.build()))
    }

    pub(crate) fn on_redis(&self, rule: &RuleFields) -> bool {
        self.store.is_some() && get(&rule.store) != Some(&Word(StoreKind::Memory))
    }
}

impl ClientIpFields {
    fn build(&self) -> Result<ClientIp, ConfigError> {
        let by_range = !self.trusted_proxies.is_empty();
        require!(
            !(by_range && self.hops.is_some()),
            "trusted_proxies and hops are two ways to say one thing: keep one"
        );
        require!(
            by_range || self.hops.is_some() || self.header.is_none(),
            "the header is read only from trusted proxies: add trusted_proxies or hops"
        );
        let mut ip = self.hops.map_or_else(
            || ClientIp::behind(&*self.trusted_proxies),
            |n| Ok(ClientIp::behind_hops(n)),
        )?;
        if let Some(header) = &self.header {
            ip = ip.header(header)?;
        }
        ip.ipv6_prefix(self.ipv6_prefix.unwrap_or(64))
    }
}

impl RuleFields {
    pub(crate) fn name(&self) -> &str {
        &self.name.value
    }

    pub(crate) fn on_failure(&self) -> Option<OnFailure> {
        get(&self.on_failure).map(|mode| mode.0)
    }

    pub(crate) fn key(&self) -> KeyExpr {
        get(&self.key).cloned().unwrap_or_default()
    }

    /// What a request is charged on admission: its `cost` or its `estimate`.
    pub(crate) fn charge(&self) -> Option<&Spanned<Cost>> {
        self.cost.as_ref().or(self.estimate.as_ref())
    }

    pub(crate) fn kind(&self) -> Kind {
        get(&self.algorithm).copied().unwrap_or(Kind::SlidingWindow)
    }

    pub(crate) fn algorithm(&self) -> Result<algorithm::AlgorithmConfig, ConfigError> {
        Ok(match (self.kind(), &self.slots, get(&self.max_delay)) {
            (Kind::SlidingWindow, Some(slots), _) => {
                locate_error(slots, SlidingWindow::with_slots(slots.value))?.into()
            }
            (Kind::SlidingWindow, ..) => SlidingWindow::default().into(),
            (Kind::SlidingLog, ..) => SlidingLog.into(),
            (Kind::SlidingCounter, ..) => SlidingCounter.into(),
            (Kind::FixedWindow, ..) => FixedWindow.into(),
            (Kind::TokenBucket, ..) => TokenBucket.into(),
            (Kind::LeakyBucket, _, Some(max)) => LeakyBucket::with_max_delay(max.0).into(),
            (Kind::LeakyBucket, ..) => LeakyBucket::default().into(),
        })
    }

    /// `None` if the rule has no rate limit.
    pub(crate) fn quota(&self) -> Option<Quota> {
        let quota = self.combined(get(&self.limits)?);
        Some(get(&self.burst).map_or(quota, |&burst| quota.burst(burst).retag()))
    }

    pub(crate) fn plans(&self) -> impl Iterator<Item = (&String, Quota)> {
        get(&self.plans).into_iter().flatten().map(|(name, rates)| (name, self.combined(rates)))
    }

    pub(crate) fn time_zone(&self) -> &str {
        get(&self.time_zone).map_or("UTC", |name| name.trim())
    }

    /// What each of `rates` means in this rule.
    pub(crate) fn quotas(&self, rates: &[Rate]) -> Result<Vec<Quota>, ConfigError> {
        rates.iter().map(|rate| rate.quota(self.kind(), self.time_zone())).collect()
    }

    /// The limits of the rule and of all its plans.
    pub(crate) fn all_limits(&self) -> impl Iterator<Item = Limit> {
        let quotas = self.quota().into_iter().chain(self.plans().map(|(_, quota)| quota));
        quotas.flat_map(|quota| quota.limits().to_vec())
    }

    fn combined(&self, rates: &[Rate]) -> Quota {
        let quotas = self.quotas(rates).expect("the rates have passed the checks");
        quotas.into_iter().fold(Quota::unlimited(), |all, quota| all.and(quota))
    }
}

impl Shedding {
    pub(crate) fn layer(&self) -> Result<ShedLayer, ConfigError> {
        let (min, max) = (self.min.unwrap_or(1), self.max.unwrap_or(u32::MAX));
        let layer = ShedLayer::new().name("shedding").dry_run(self.dry_run).bounds(min..=max)?;
        let Some(initial) = self.initial else { return Ok(layer) };
        require!(
            (min..=max).contains(&initial),
            "initial is {initial}, which is not between min and max: change it, or remove it"
        );
        Ok(layer.initial(initial))
    }
}

impl Concurrency {
    pub(crate) fn max_wait(&self) -> Span {
        self.max_wait.unwrap_or(Span(Duration::from_secs(10)))
    }
}

impl BreakerFields {
    pub(crate) fn builder(&self) -> Result<breaker::Builder, ConfigError> {
        require!(
            self.slow_call_after.is_some() || self.slow_call_rate.is_none(),
            "slow_call_rate needs to know what is slow: add slow_call_after, such as 2s"
        );
        let mut builder = CircuitBreaker::builder();
        macro_rules! set {
            ($($field:ident $(.$inner:tt)?),*) => {$(
                if let Some(value) = self.$field {
                    builder = builder.$field(value$(.$inner)?);
                }
            )*};
        }
        set!(failure_rate, min_calls, consecutive_failures, probes, max_keys);
        set!(window.0, open_for.0, max_open_for.0, probe_timeout.0, timeout.0);
        if let Some(after) = self.slow_call_after {
            builder = builder.slow_calls(after.0, self.slow_call_rate.unwrap_or(0.5));
        }
        Ok(builder)
    }
}
