//! tower_governor with the kinds of key that the `layer` suite uses.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use axum::{body::Body, extract::ConnectInfo, http::Request};
use governor::middleware::{NoOpMiddleware, StateInformationMiddleware};
use ipnet::IpNet;
use tower_governor::{
    GovernorError, GovernorLayer, governor::GovernorConfigBuilder, key_extractor::KeyExtractor,
};

use crate::traffic::{API_KEY, FORWARDED_FOR, PROXIES};

/// `count` a minute for each key, with `use_headers()`.
pub fn per_minute<K: KeyExtractor>(
    key: K,
    count: u32,
) -> GovernorLayer<K, StateInformationMiddleware, Body> {
    with_headers(key, count, Duration::from_mins(1))
}

/// `count` in each `period` for each key, with `use_headers()`.
pub fn with_headers<K: KeyExtractor>(
    key: K,
    count: u32,
    period: Duration,
) -> GovernorLayer<K, StateInformationMiddleware, Body> {
    let mut config = GovernorConfigBuilder::default().key_extractor(key).use_headers();
    config.period(period / count).burst_size(count);
    GovernorLayer::new(config.finish().unwrap())
}

/// `count` in each `period` for each key.
pub fn without_headers<K: KeyExtractor>(
    key: K,
    count: u32,
    period: Duration,
) -> GovernorLayer<K, NoOpMiddleware, Body> {
    let mut config = GovernorConfigBuilder::default().key_extractor(key);
    config.period(period / count).burst_size(count);
    GovernorLayer::new(config.finish().unwrap())
}

fn peer<T>(request: &Request<T>) -> Result<IpAddr, GovernorError> {
    let info = request.extensions().get::<ConnectInfo<SocketAddr>>();
    info.map(|info| info.ip()).ok_or(GovernorError::UnableToExtractKey)
}

fn api_key<T>(request: &Request<T>) -> Option<String> {
    Some(request.headers().get(API_KEY)?.to_str().ok()?.to_owned())
}

/// The first address from the right that is not a trusted proxy. `SmartIpKeyExtractor` would take
/// the leftmost, which the client writes.
#[derive(Clone)]
pub struct BehindProxy(IpNet);

impl Default for BehindProxy {
    fn default() -> Self {
        Self(PROXIES.parse().unwrap())
    }
}

impl KeyExtractor for BehindProxy {
    type Key = IpAddr;

    fn extract<T>(&self, request: &Request<T>) -> Result<IpAddr, GovernorError> {
        let peer = peer(request)?;
        if !self.0.contains(&peer) {
            return Ok(peer);
        }
        let line = request.headers().get(FORWARDED_FOR).and_then(|line| line.to_str().ok());
        let mut entries = line.unwrap_or("").rsplit(',').map_while(|it| it.trim().parse().ok());
        Ok(entries.find(|ip: &IpAddr| !self.0.contains(ip)).unwrap_or(peer))
    }
}

#[derive(Clone)]
pub struct ApiKey;

impl KeyExtractor for ApiKey {
    type Key = String;

    fn extract<T>(&self, request: &Request<T>) -> Result<String, GovernorError> {
        api_key(request).ok_or(GovernorError::UnableToExtractKey)
    }
}

#[derive(Clone)]
pub struct ApiKeyOrPeer;

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub enum Caller {
    Key(String),
    Address(IpAddr),
}

impl KeyExtractor for ApiKeyOrPeer {
    type Key = Caller;

    fn extract<T>(&self, request: &Request<T>) -> Result<Caller, GovernorError> {
        match api_key(request) {
            Some(key) => Ok(Caller::Key(key)),
            None => peer(request).map(Caller::Address),
        }
    }
}
