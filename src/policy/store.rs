//! The `store` section, and the backends that it gives.

use std::sync::Arc;

use super::config::schema::Store;
use crate::{
    algorithm::AlgorithmConfig,
    backend::{Backend, Memory, failure::OnFailure},
    middleware::concurrency::InFlightLimitLayer,
    util::error::{ConfigError, require},
};

impl Store {
    /// Reads no environment variable, so that a policy can be checked away from where it runs.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        require!(
            self.redis.is_some() != self.redis_env.is_some(),
            "the store needs one of redis (a URL) and redis_env (a variable that holds one); for memory, remove the section"
        );
        let is_url = |url: &String| {
            let schemes = ["redis", "valkey", "unix"];
            url.split_once("://").is_some_and(|url| {
                schemes.iter().any(|scheme| url.0.starts_with(scheme)) && !url.1.is_empty()
            })
        };
        require!(
            self.redis.as_ref().is_none_or(is_url),
            "redis is not a Redis URL: write redis://host:6379"
        );
        let is_name = |name: &&String| !name.is_empty() && !name.contains([':', '=', '$', '\0']);
        require!(
            self.redis_env.iter().chain(&self.secret_env).all(|name| is_name(&name)),
            "redis_env and secret_env take the bare name of a variable, such as REDIS_URL"
        );
        require!(
            self.instances != Some(0),
            "instances is 0: give the size of the fleet, 1 or more"
        );
        #[cfg(feature = "redis")]
        self.builder(self.redis.as_deref().unwrap_or("redis://localhost")).build()?;
        Ok(())
    }
}

#[cfg(feature = "redis")]
mod enabled {
    use std::{
        collections::HashMap,
        sync::{Mutex, Weak},
    };

    use super::*;
    use crate::{
        backend::redis::{Builder, Redis, RedisStore, SharedState},
        util::sync::lock,
    };

    /// A policy's store. A reload that does not change the `store` section reuses it.
    #[derive(Clone)]
    pub(in crate::policy) struct PolicyStore(pub(in crate::policy) RedisStore, Arc<StateByRule>);

    /// Each rule's key cache, by the names of the rule and its algorithm. The backends own it, so
    /// it is freed with the last backend of a removed rule.
    #[derive(Default)]
    struct StateByRule(Mutex<HashMap<(String, &'static str), Weak<SharedState>>>);

    impl StateByRule {
        /// Never replaces a cache that is in use, since the calling reload may still fail.
        fn get_or_create(&self, name: &str, algorithm: AlgorithmConfig) -> Arc<SharedState> {
            let (mut rules, rule) = (lock(&self.0), (name.to_owned(), algorithm.kind.name()));
            if let Some(state) = rules.get(&rule).and_then(Weak::upgrade) {
                return state;
            }
            rules.retain(|_, state| state.strong_count() > 0);
            let state = Arc::default();
            rules.insert(rule, Arc::downgrade(&state));
            state
        }
    }

    fn variable(name: &str) -> Result<String, ConfigError> {
        let value = std::env::var(name).ok().filter(|value| !value.is_empty());
        value.ok_or_else(|| {
            ConfigError::new(format!("the environment variable {name:?} is not set: set it"))
        })
    }

    impl Store {
        pub(super) fn builder(&self, url: &str) -> Builder {
            let mut builder = RedisStore::builder(url).on_failure(self.on_failure.0);
            builder = self.prefix.as_deref().into_iter().fold(builder, Builder::prefix);
            builder = self.instances.into_iter().fold(builder, Builder::instances);
            builder = self.prefetch.into_iter().fold(builder, Builder::prefetch);
            builder = self.timeout.iter().map(|span| span.0).fold(builder, Builder::timeout);
            self.lease.iter().map(|span| span.0).fold(builder, Builder::lease)
        }
    }

    impl PolicyStore {
        pub(in crate::policy) fn new(store: &Store) -> Result<Self, ConfigError> {
            let url = store.redis_env.as_deref().map(variable).transpose()?.or(store.redis.clone());
            let secret = store.secret_env.as_deref().map(variable).transpose()?;
            store
                .builder(&url.unwrap_or_default())
                .secret(secret.unwrap_or_default())
                .build()
                .map(|store| Self(store, Arc::default()))
        }

        pub(in crate::policy) fn backend(
            &self,
            name: &str,
            rule: AlgorithmConfig,
            memory: Memory,
            on_failure: Option<OnFailure>,
        ) -> Arc<dyn Backend> {
            let state = self.1.get_or_create(name, rule);
            let backend = Redis::with_state(&self.0, name, rule, memory, state);
            Arc::new(on_failure.into_iter().fold(backend, Redis::on_failure))
        }

        pub(in crate::policy) fn cap(
            &self,
            name: &str,
            cap: InFlightLimitLayer,
            on_failure: Option<OnFailure>,
        ) -> Result<InFlightLimitLayer, ConfigError> {
            on_failure.into_iter().fold(cap, InFlightLimitLayer::on_failure).redis(&self.0, name)
        }
    }
}

#[cfg(feature = "redis")]
pub(super) use enabled::PolicyStore;

/// Uninhabited without feature `redis`.
#[cfg(not(feature = "redis"))]
#[derive(Clone)]
pub(super) enum PolicyStore {}

#[cfg(not(feature = "redis"))]
impl PolicyStore {
    pub(super) fn new(_: &Store) -> Result<Self, ConfigError> {
        Err(ConfigError::new(
            "this build has no Redis: turn on tower-weir's feature `redis`, or remove the store",
        ))
    }

    pub(super) fn backend(
        &self,
        _: &str,
        _: AlgorithmConfig,
        _: Memory,
        _: Option<OnFailure>,
    ) -> Arc<dyn Backend> {
        match *self {}
    }

    pub(super) fn cap(
        &self,
        _: &str,
        _: InFlightLimitLayer,
        _: Option<OnFailure>,
    ) -> Result<InFlightLimitLayer, ConfigError> {
        match *self {}
    }
}
