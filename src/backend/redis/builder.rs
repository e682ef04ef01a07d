use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use super::{
    name::Names,
    server::Server,
    store::{RedisStore, StoreState},
    transport::{Credentials, Transport},
};
use crate::{
    backend::failure::OnFailure,
    util::error::{ConfigError, require},
};

impl RedisStore {
    /// A store with the default settings, from a URL or a client: see [`Server`].
    pub fn new(server: impl Into<Server>) -> Result<Self, ConfigError> {
        Self::builder(server).build()
    }

    /// Starts from the default settings.
    pub fn builder(server: impl Into<Server>) -> Builder {
        Builder {
            server: server.into(),
            prefix: "weir".into(),
            secret: Vec::new(),
            timeout: Duration::from_millis(250),
            lease: Duration::from_secs(10),
            on_failure: OnFailure::default(),
            instances: 1,
            prefetches: true,
            credentials: None,
        }
    }
}

/// The settings of a [`RedisStore`].
///
/// Needs feature `redis`.
#[must_use]
pub struct Builder {
    server: Server,
    prefix: String,
    secret: Vec<u8>,
    timeout: Duration,
    lease: Duration,
    on_failure: OnFailure,
    instances: u32,
    prefetches: bool,
    credentials: Option<Credentials>,
}

impl Builder {
    /// The start of every key name, and the `store` label of metrics. Default `weir`.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The HMAC key with which client keys are hashed into Redis key names. Without one, whoever
    /// reads Redis can find a client's address by hashing them all. Every instance needs the same.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: secret.as_ref().into(), ..self }
    }

    /// Asks `fetch` for the user and the password at each new connection, in place of the URL's.
    /// It is for tokens that rotate, and runs on the store's own thread.
    ///
    /// It is also called about once a minute for each open connection, and more often at first. A
    /// changed login is sent as `AUTH`, with no request interrupted. So `fetch` should cache its
    /// token, and replace it some minutes before it expires. A failed renewal is logged and
    /// retried.
    ///
    /// For a new connection, a slow fetch is not an outage, though requests wait for it no longer
    /// than [`timeout`](Self::timeout). One that fails or takes over 10 s is an outage, and is
    /// retried.
    ///
    /// ```
    /// let store = tower_weir::RedisStore::builder("redis://127.0.0.1:6379")
    ///     .credentials(|| async {
    ///         let token = tokio::fs::read_to_string("/run/secrets/redis").await?;
    ///         Ok::<_, std::io::Error>((String::from("app"), token))
    ///     })
    ///     .build()?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn credentials<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: fmt::Display,
    {
        let credentials: Credentials = Arc::new(move || {
            let fetched = fetch();
            Box::pin(async { fetched.await.map_err(|error| format!("no credentials: {error}")) })
        });
        Self { credentials: Some(credentials), ..self }
    }

    /// How long Redis may be silent before the requests that wait for it follow the failure mode.
    /// Default 250 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What to do while Redis fails. By default, limit locally.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure, ..self }
    }

    /// The size of the fleet. While limiting locally, each instance allows the quota divided by
    /// this, rounded up: at 100 a minute on 3 instances, 34 each. Default 1.
    pub fn instances(self, instances: u32) -> Self {
        Self { instances, ..self }
    }

    /// Whether an instance takes quota for a busy key ahead of time, and spends it without waiting
    /// for Redis. The limit holds either way. Default true.
    pub fn prefetch(self, prefetches: bool) -> Self {
        Self { prefetches, ..self }
    }

    /// How long an in-flight permit outlives an instance that dies. Default 10 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Fails if the URL cannot be read, or a setting is out of range.
    pub fn build(self) -> Result<RedisStore, ConfigError> {
        let Self {
            server,
            prefix,
            secret,
            timeout,
            lease,
            on_failure,
            instances,
            prefetches,
            credentials,
        } = self;
        let (discovery, hour) = (server.0?, Duration::from_hours(1));
        require!(instances > 0, "instances is 0: give the size of the fleet, 1 or more");
        require!(
            (Duration::from_millis(1)..=hour).contains(&timeout),
            "a Redis timeout of {timeout:?} is out of range: use 1 ms to 1 h"
        );
        require!(
            (Duration::from_millis(100)..=hour).contains(&lease),
            "a lease of {lease:?} is out of range: use 100 ms to 1 h"
        );
        let names = Names::new(&prefix, &secret);
        Ok(RedisStore(Arc::new(StoreState {
            transport: Transport::new(&prefix, &names.stem, timeout, lease, credentials),
            names,
            on_failure,
            instances,
            prefetches,
            late_charges: Mutex::default(),
            discovery: Mutex::new(Some(discovery)),
            driver: OnceLock::new(),
        })))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
