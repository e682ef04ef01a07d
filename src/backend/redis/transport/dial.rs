//! Opens one connection.

use std::time::Duration;

use redis::{AsyncConnectionConfig, ConnectionInfo, RedisResult, aio::MultiplexedConnection};
use tokio::task::JoinSet;

use super::{credentials::Login, health::describe_error};
use crate::util::sync::BoxFuture;

/// Long enough for a slow handshake. No request waits this long.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The host that a cluster reports for a node that has no endpoint of the preferred type.
pub(super) const UNKNOWN_HOST: &str = "?";

/// One server, and how to connect to it.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) info: ConnectionInfo,
    pub(crate) config: AsyncConnectionConfig,
    /// The URL's host, for a server that was found by its address and has the URL's certificate.
    url_host: Option<String>,
}

impl Endpoint {
    pub(crate) fn new(info: ConnectionInfo) -> Self {
        // Some proxies drop the connection at CLIENT SETINFO.
        let login = info.redis_settings().clone().set_skip_set_lib_name();
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let info = info.set_redis_settings(login).set_tcp_settings(tcp);
        Self { info, config: AsyncConnectionConfig::new(), url_host: None }
    }

    /// The same settings for another server. An empty or unknown `host` keeps this endpoint's host.
    pub(super) fn with_address(&self, host: &str, port: u16) -> Self {
        let (mut address, mut url_host) = (self.info.addr().clone(), self.url_host.clone());
        if let redis::ConnectionAddr::Tcp(old_host, old_port)
        | redis::ConnectionAddr::TcpTls { host: old_host, port: old_port, .. } = &mut address
        {
            url_host.get_or_insert_with(|| old_host.clone());
            if !matches!(host, "" | UNKNOWN_HOST) {
                *old_host = host.into();
            }
            *old_port = port;
        }
        Self { info: self.info.clone().set_addr(address), config: self.config.clone(), url_host }
    }

    pub(super) fn address(&self) -> String {
        self.info.addr().to_string()
    }

    /// A `login` replaces the URL's. It runs as a task, so that a panic in TLS is only a failure.
    pub(super) fn dial(
        &self,
        login: Option<&Login>,
    ) -> BoxFuture<Result<MultiplexedConnection, String>> {
        let (mut this, mut task) = (self.clone(), JoinSet::new());
        if let Some((user, password)) = login {
            let mut settings = this.info.redis_settings().clone().set_password(password);
            if !user.is_empty() {
                settings = settings.set_username(user);
            }
            this.info = this.info.set_redis_settings(settings);
        }
        task.spawn(tokio::time::timeout(CONNECT_TIMEOUT, async move {
            this.connect().await.map_err(|error| describe_error(&error))
        }));
        Box::pin(async move {
            match task.join_next().await.expect("one task was spawned") {
                Ok(Ok(connection)) => connection,
                Ok(Err(_)) => {
                    Err(format!("no reply to a new connection within {CONNECT_TIMEOUT:?}"))
                }
                Err(panic) => Err(format!("cannot connect: {panic}")),
            }
        })
    }

    async fn connect(self) -> RedisResult<MultiplexedConnection> {
        // The node's task enforces the timeouts, and the backlog bounds the queue.
        let config = self.config.set_connection_timeout(None).set_response_timeout(None);
        let config = config.set_pipeline_buffer_size(1 << 24);
        match self.info.addr() {
            #[cfg(feature = "redis-tls")]
            redis::ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None } => {
                let stream = super::tls::connect(host, *port, self.url_host.as_deref()).await?;
                let login = self.info.redis_settings();
                let (connection, driver) =
                    MultiplexedConnection::new_with_config(login, stream, config).await?;
                tokio::spawn(driver);
                Ok(connection)
            }
            _ => {
                let client = redis::Client::open(self.info)?;
                client.get_multiplexed_async_connection_with_config(&config).await
            }
        }
    }
}
