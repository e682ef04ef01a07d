use std::{cell::RefCell, collections::HashMap, ops::RangeInclusive};

use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, IntoConnectionInfo, Pipeline, RedisFuture, Value,
    aio::ConnectionLike, cluster::ClusterClient, cluster_async::Connect, from_redis_value_ref,
};

use super::query;
use crate::backend::redis::transport::{
    credentials::Login,
    dial::{Endpoint, UNKNOWN_HOST},
};

/// Queries `nodes` for the slot map, and leaves in `nodes` its first `seeds` and the primaries.
pub(super) async fn find(
    nodes: &mut Vec<Endpoint>,
    seeds: usize,
    login: Option<&Login>,
) -> Result<Vec<(RangeInclusive<usize>, Endpoint)>, String> {
    // Starts at a random node, in case one is partitioned from the rest.
    let mut order = nodes.clone();
    order.rotate_left(crate::util::hash::random() as usize % nodes.len().max(1));
    let mut command = redis::cmd("CLUSTER");
    command.arg("SLOTS");
    let (ranges, queried_node, _) =
        query::query_any::<Vec<Vec<Value>>>(&order, login, &command).await?;
    let topology: Vec<_> =
        ranges.iter().filter_map(|range| parse_slot_range(range, queried_node)).collect();
    if topology.is_empty() {
        return Err("the cluster has assigned no slots".into());
    }
    nodes.truncate(seeds);
    for (_, primary) in &topology {
        if nodes.iter().all(|known| known.info.addr() != primary.info.addr()) {
            nodes.push(primary.clone());
        }
    }
    Ok(topology)
}

/// Parses `[first, last, [host, port, id, metadata], ..]`. The host `?` stands for a hostname that
/// the node has not announced, and its address is then the `ip` in `metadata`.
fn parse_slot_range(
    range: &[Value],
    queried_node: &Endpoint,
) -> Option<(RangeInclusive<usize>, Endpoint)> {
    let [first, last, Value::Array(primary), ..] = range else { return None };
    let [host, port, ..] = &primary[..] else { return None };
    let mut host: Option<String> = from_redis_value_ref(host).ok()?;
    if host.as_deref() == Some(UNKNOWN_HOST)
        && let Some(metadata) = primary.get(3)
        && let Ok(mut metadata) = from_redis_value_ref::<HashMap<String, String>>(metadata)
    {
        host = metadata.remove("ip");
    }
    let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
    Some((
        slots,
        queried_node.with_address(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?),
    ))
}

thread_local! {
    static RECORDED_ENDPOINTS: RefCell<Vec<Endpoint>> = const { RefCell::new(Vec::new()) };
}

/// The seed nodes and settings of `client`. It exposes them only to a connection that it opens, so
/// it is given a connection type that records them and fails.
pub(super) async fn extract_seeds(client: &ClusterClient) -> Vec<Endpoint> {
    let _ = client.get_async_generic_connection::<EndpointRecorder>().await;
    RECORDED_ENDPOINTS.take()
}

#[derive(Clone)]
enum EndpointRecorder {}

impl Connect for EndpointRecorder {
    fn connect_with_config<'a, T>(info: T, config: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        if let Ok(mut endpoint) = info.into_connection_info().map(Endpoint::new) {
            endpoint.config = config;
            RECORDED_ENDPOINTS.with_borrow_mut(|endpoints| endpoints.push(endpoint));
        }
        Box::pin(async {
            Err((ErrorKind::Client, "this connection only records its endpoint").into())
        })
    }
}

impl ConnectionLike for EndpointRecorder {
    fn req_packed_command<'a>(&'a mut self, _: &'a Cmd) -> RedisFuture<'a, Value> {
        match *self {}
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match *self {}
    }

    fn get_db(&self) -> i64 {
        match *self {}
    }
}
