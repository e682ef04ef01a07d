//! Where Redis is: from a URL, or from a client that the application built.

use std::fmt;

use redis::IntoConnectionInfo;

use super::transport::{Discovery, Endpoint};
use crate::util::error::{ConfigError, require};

/// A URL or a `redis` client, as [`RedisStore::new`](crate::RedisStore::new) takes them.
///
/// | URL | Feature |
/// |---|---|
/// | `redis://[user:password@]host[:port][/db]`, `redis+unix:///path` | `redis` |
/// | `redis+cluster://[user:password@]host:port,host:port` | `redis-cluster` |
/// | `redis+sentinel://[user:password@]host:port,host:port/name[/db][?sentinel_password=..]` | `redis-sentinel` |
/// | `rediss://`, `rediss+cluster://`, `rediss+sentinel://` | also `redis-tls` |
///
/// A `redis::Client`, `ClusterClient` or `SentinelClient` is for what a URL cannot say, such as
/// your own certificates. Those need rustls to have a crypto provider, as the `redis` crate says.
///
/// Needs feature `redis`.
pub struct Server(pub(super) Result<Discovery, ConfigError>);

/// The URL is left out of every error, since it may hold a password.
fn invalid(cause: impl fmt::Display) -> ConfigError {
    ConfigError::new(format!(
        "the Redis URL is not valid ({cause}): write redis://[user:password@]host[:port][/db], \
         with any of : / ? # @ , in the password percent-encoded"
    ))
}

fn endpoint(url: &str) -> Result<Endpoint, ConfigError> {
    url.into_connection_info().map(Endpoint::new).map_err(|error| invalid(error.category()))
}

fn parse(url: &str) -> Result<Discovery, ConfigError> {
    let (scheme, rest) = url.trim().split_once("://").ok_or_else(|| invalid("it has no scheme"))?;
    let (transport, topology) = scheme.split_once('+').unwrap_or((scheme, ""));
    require!(
        transport != "rediss" || cfg!(feature = "redis-tls"),
        "a rediss:// URL needs TLS: turn on tower-weir's feature `redis-tls`"
    );
    if !matches!(topology, "cluster" | "sentinel") {
        return Ok(Discovery::Fixed(endpoint(url.trim())?.into()));
    }
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let nodes = |login: &str, path: &str| -> Result<Vec<_>, _> {
        hosts
            .split(',')
            .map(|host| endpoint(&format!("{transport}://{login}{}{path}", host.trim())))
            .collect()
    };
    match topology {
        #[cfg(feature = "redis-cluster")]
        "cluster" => {
            nodes(login, path).map(|nodes| Discovery::Cluster { seeds: nodes.len(), nodes })
        }
        #[cfg(feature = "redis-sentinel")]
        "sentinel" => {
            let (path, query) = path.split_once('?').unwrap_or((path, ""));
            let path = path.trim_start_matches('/');
            let (name, db) = path.split_at(path.find('/').unwrap_or(path.len()));
            sentinel(nodes("", "")?, name, query, nodes(login, db)?.remove(0))
        }
        _ => {
            nodes(login, path)?;
            Err(ConfigError::new(format!(
                "this URL needs tower-weir's feature `redis-{topology}`: turn it on"
            )))
        }
    }
}

#[cfg(feature = "redis-sentinel")]
fn sentinel(
    sentinels: Vec<Endpoint>,
    name: &str,
    query: &str,
    primary: Endpoint,
) -> Result<Discovery, ConfigError> {
    require!(
        !name.is_empty(),
        "the Sentinel URL names no primary: end it with /NAME, such as /mymaster"
    );
    let mut login = redis::RedisConnectionInfo::default();
    for (option, value) in form_urlencoded::parse(query.as_bytes()) {
        login = match &*option {
            "sentinel_username" => login.set_username(value),
            "sentinel_password" => login.set_password(value),
            _ => {
                return Err(invalid(
                    "its only options are sentinel_username and sentinel_password",
                ));
            }
        };
    }
    let log_in = |it: Endpoint| Endpoint::new(it.info.set_redis_settings(login.clone()));
    let sentinels = sentinels.into_iter().map(log_in).collect();
    Ok(Discovery::Sentinel(super::transport::Sentinels::new(sentinels, name, primary)))
}

impl From<&str> for Server {
    fn from(url: &str) -> Self {
        Self(parse(url))
    }
}

impl From<&String> for Server {
    fn from(url: &String) -> Self {
        url.as_str().into()
    }
}

impl From<String> for Server {
    fn from(url: String) -> Self {
        url.as_str().into()
    }
}

/// `TCP_NODELAY` is turned on.
impl From<redis::Client> for Server {
    fn from(client: redis::Client) -> Self {
        Self(Ok(Discovery::Fixed(Endpoint::new(client.get_connection_info().clone()).into())))
    }
}

/// Needs feature `redis-cluster`.
#[cfg(feature = "redis-cluster")]
impl From<redis::cluster::ClusterClient> for Server {
    fn from(client: redis::cluster::ClusterClient) -> Self {
        Self(Ok(Discovery::ClusterClient(client.into())))
    }
}

/// Needs feature `redis-sentinel`.
#[cfg(feature = "redis-sentinel")]
impl From<redis::sentinel::SentinelClient> for Server {
    fn from(client: redis::sentinel::SentinelClient) -> Self {
        Self(Ok(Discovery::SentinelClient(client.into())))
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}
