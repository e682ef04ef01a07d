//! Finds the primaries: the one that a URL names, the one that the sentinels name, or a cluster's.

#[cfg(feature = "redis-cluster")]
mod cluster;
#[cfg(feature = "redis-sentinel")]
mod promotion;
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
mod query;
#[cfg(feature = "redis-sentinel")]
pub(crate) mod sentinel;

use std::{future::pending, ops::RangeInclusive, sync::Arc, time::Duration};

use super::{credentials::Login, dial::Endpoint, shared::Transport};

pub(super) const SLOTS: usize = 16_384;

/// Each primary, with a range of the slots that it owns.
pub(super) type Topology = Vec<(RangeInclusive<usize>, Endpoint)>;

pub(crate) enum Discovery {
    Fixed(Box<Endpoint>),
    /// The nodes to ask: the URL's, and then those that were found.
    #[cfg(feature = "redis-cluster")]
    Cluster {
        nodes: Vec<Endpoint>,
        seeds: usize,
    },
    #[cfg(feature = "redis-cluster")]
    ClusterClient(Box<redis::cluster::ClusterClient>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel(Box<sentinel::Sentinels>),
    #[cfg(feature = "redis-sentinel")]
    SentinelClient(Box<redis::sentinel::SentinelClient>),
}

impl Discovery {
    /// Records that the latest topology led to a node that is down or has lost a slot.
    pub(super) fn mark_stale(&mut self) {
        #[cfg(feature = "redis-sentinel")]
        if let Self::Sentinel(sentinels) = self {
            sentinels.rotate();
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        match self {
            #[cfg(feature = "redis-cluster")]
            Self::Cluster { .. } | Self::ClusterClient(_) => true,
            _ => false,
        }
    }

    /// How long a topology is used if no node reports it stale. Sentinels are polled, since an old
    /// primary keeps answering after a planned failover.
    pub(super) fn poll_interval(&self) -> Duration {
        match self {
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(_) => Duration::from_millis(250),
            // Each of its polls opens new connections.
            #[cfg(feature = "redis-sentinel")]
            Self::SentinelClient(_) => Duration::from_millis(700),
            _ => Duration::MAX,
        }
    }

    /// Returns when a sentinel has promoted a replica, and never without sentinels.
    #[cfg_attr(not(feature = "redis-sentinel"), expect(unused_variables))]
    pub(super) async fn wait_for_promotion(&mut self, transport: &Arc<Transport>) {
        #[cfg(feature = "redis-sentinel")]
        if let Self::Sentinel(sentinels) = self {
            return sentinels.wait_for_promotion(transport).await;
        }
        pending().await
    }

    /// `login` is for a cluster's nodes.
    #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))]
    pub(super) async fn find(&mut self, login: Option<&Login>) -> Result<Topology, String> {
        let with_all_slots = |endpoint| vec![(0..=SLOTS - 1, endpoint)];
        match self {
            Self::Fixed(endpoint) => Ok(with_all_slots(Endpoint::clone(endpoint))),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster { nodes, seeds } => cluster::find(nodes, *seeds, login).await,
            #[cfg(feature = "redis-cluster")]
            Self::ClusterClient(client) => {
                let mut nodes = cluster::extract_seeds(client).await;
                let seeds = nodes.len();
                let topology = cluster::find(&mut nodes, seeds, login).await;
                *self = Self::Cluster { nodes, seeds };
                topology
            }
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinels) => sentinels.find().await.map(with_all_slots),
            #[cfg(feature = "redis-sentinel")]
            Self::SentinelClient(client) => {
                let primary = client.async_get_client().await.map_err(|error| error.to_string())?;
                Ok(with_all_slots(Endpoint::new(primary.get_connection_info().clone())))
            }
        }
    }
}
