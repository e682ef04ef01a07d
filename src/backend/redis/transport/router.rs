//! Sends each job to the node that owns its key, and follows the topology as it changes.

use std::{collections::BTreeMap, sync::Arc};

use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::Instant,
};

use super::{
    credentials,
    dial::{Endpoint, UNKNOWN_HOST},
    discovery::{SLOTS, Topology},
    health::Health,
    job::{Job, keep_only_owed},
    node::{Node, Redirect, RouterMessage},
    shared::Transport,
};
use crate::{
    backend::redis::name::Digest,
    util::{hash::random, sync::lock},
};

/// The name in the log for a store that has not found its nodes yet.
const UNDISCOVERED: &str = "discovery";

struct NodeHandle {
    endpoint: Endpoint,
    jobs: UnboundedSender<Job>,
}

pub(super) struct Router {
    transport: Arc<Transport>,
    messages: UnboundedSender<RouterMessage>,
    is_cluster: bool,
    nodes: BTreeMap<String, Arc<NodeHandle>>,
    /// Indexed by slot, with one entry outside a cluster. Empty until the first discovery.
    owners: Vec<Arc<NodeHandle>>,
    /// The jobs that arrived before the first discovery.
    unrouted_jobs: Vec<Job>,
    /// When the store was first used.
    started: Instant,
    /// `timeout` has passed since then, so `unrouted_jobs` keeps only the jobs that are owed.
    is_overdue: bool,
    /// A reusable buffer for a key's name.
    #[cfg_attr(not(feature = "redis-cluster"), expect(dead_code))]
    name: Vec<u8>,
}

impl Router {
    pub(super) fn new(
        transport: Arc<Transport>,
        messages: UnboundedSender<RouterMessage>,
        is_cluster: bool,
    ) -> Self {
        let (nodes, owners, unrouted_jobs, name) = Default::default();
        let (started, is_overdue) = (Instant::now(), false);
        Self {
            transport,
            messages,
            is_cluster,
            nodes,
            owners,
            unrouted_jobs,
            started,
            is_overdue,
            name,
        }
    }

    pub(super) fn route(&mut self, job: Job) {
        let slot = self.compute_slot(&job.stem, job.digest);
        match self.owners.get(slot) {
            Some(owner) => drop(owner.jobs.send(job)),
            None => {
                let from = self.unrouted_jobs.len();
                self.unrouted_jobs.push(job);
                if self.is_overdue || self.transport.health.is_down() {
                    keep_only_owed(&mut self.unrouted_jobs, from);
                }
            }
        }
    }

    #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))]
    fn compute_slot(&mut self, stem: &str, digest: Digest) -> usize {
        // A key's name never has a hash tag, so the whole name is hashed.
        #[cfg(feature = "redis-cluster")]
        if self.is_cluster {
            crate::backend::redis::name::format_key_name(stem, digest, &mut self.name);
            return usize::from(crc16::State::<crc16::XMODEM>::calculate(&self.name)) % SLOTS;
        }
        0
    }

    /// Follows a cluster's MOVED or ASK.
    pub(super) fn redirect(&mut self, mut job: Job, redirect: &Redirect) {
        let Redirect { source, target, is_ask } = redirect;
        let address = target.rsplit_once(':').map(|(host, port)| (host, port.parse()));
        let Some((host, Ok(port))) = address else {
            self.transport
                .health
                .record_error(&format!("the redirect target {target:?} is not host:port"));
            return;
        };
        if host == UNKNOWN_HOST
            && let Some(node) = self.find_next_node(source, port)
        {
            // This node is a guess, so the slot map is left to discovery, and `ASKING` is kept
            // for the guesses that follow.
            job.is_asking |= is_ask;
            let _ = node.jobs.send(job);
            return;
        }
        let slot = self.compute_slot(&job.stem, job.digest);
        let node = self.get_or_spawn_node(source.with_address(host.trim_matches(['[', ']']), port));
        job.is_asking = *is_ask;
        if !is_ask {
            self.owners[slot] = node.clone();
        }
        let _ = node.jobs.send(job);
    }

    /// The node on `port` that follows `source` in cyclic address order, so that repeated
    /// redirects to an unknown host try each candidate once.
    fn find_next_node(&self, source: &Endpoint, port: u16) -> Option<&NodeHandle> {
        let (source, suffix) = (source.address(), format!(":{port}"));
        let candidates = self.nodes.iter().filter(|(address, _)| address.ends_with(&suffix));
        let next = candidates.min_by_key(|(address, _)| **address <= source);
        next.map(|(_, node)| &**node)
    }

    /// The handle of the task for `endpoint`, which is spawned if there is none.
    fn get_or_spawn_node(&mut self, endpoint: Endpoint) -> Arc<NodeHandle> {
        let route = self.nodes.entry(endpoint.address()).or_insert_with_key(|address| {
            let ((jobs, inbox), transport) = (unbounded_channel(), self.transport.clone());
            transport.health.set(address, Some(Health::Unknown));
            let node = Node::new(
                transport,
                endpoint.clone(),
                self.is_cluster,
                inbox,
                self.messages.clone(),
            );
            // The time that requests have waited for the first discovery counts too.
            let waiting_since = if self.owners.is_empty() { self.started } else { Instant::now() };
            tokio::spawn(node.run(waiting_since));
            Arc::new(NodeHandle { endpoint, jobs })
        });
        route.clone()
    }

    pub(super) fn apply_topology(&mut self, topology: Topology) {
        let mut owners = Vec::new();
        for (slots, endpoint) in topology {
            let node = self.get_or_spawn_node(endpoint);
            // A slot with no owner is routed to the first node, whose error gives the cause.
            owners.resize(if self.is_cluster { SLOTS } else { 1 }, node.clone());
            owners
                .iter_mut()
                .take(slots.end() + 1)
                .skip(*slots.start())
                .for_each(|owner| *owner = node.clone());
        }
        self.owners = owners;
        // Dropping a node's sender ends its task.
        self.nodes.retain(|address, route| {
            let owns_slots = Arc::strong_count(route) > 1;
            if !owns_slots {
                self.transport.health.set(address, None);
            }
            owns_slots
        });
        self.transport.health.set(UNDISCOVERED, None);
        self.choose_probe_keys();
        for job in std::mem::take(&mut self.unrouted_jobs) {
            self.route(job);
        }
    }

    fn choose_probe_keys(&mut self) {
        let (mut keys, stem) = (BTreeMap::new(), self.transport.probe_stem.clone());
        let mut digest = Digest::from(random());
        while keys.len() < self.nodes.len() {
            digest += 1;
            let slot = self.compute_slot(&stem, digest);
            keys.entry(self.owners[slot].endpoint.address()).or_insert(digest);
        }
        *lock(&self.transport.probe_keys) = keys;
    }

    /// Discovery failed, or is taking too long. That is an outage only if no node is known.
    pub(super) fn handle_discovery_failure(&mut self, cause: String) {
        self.transport.health.record_error(&cause);
        if self.owners.is_empty() {
            self.transport.health.set(UNDISCOVERED, Some(Health::Down { cause }));
            keep_only_owed(&mut self.unrouted_jobs, 0);
        }
    }

    /// Whether requests wait for a first discovery that a slow `credentials` callback may delay.
    pub(super) fn may_await_credentials(&self) -> bool {
        self.transport.credentials.is_some() && self.owners.is_empty() && !self.is_overdue
    }

    /// Lets requests follow the failure mode until the nodes are found, without an outage.
    pub(super) fn stop_waiting(&mut self) {
        self.is_overdue = true;
        if !self.transport.health.is_down() {
            self.transport
                .health
                .record_error(&credentials::describe_timeout(self.transport.timeout));
        }
        keep_only_owed(&mut self.unrouted_jobs, 0);
    }
}
