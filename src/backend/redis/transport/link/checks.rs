//! The commands that a connection sends besides jobs: checks of the server, and login renewals.
//! If the connection has closed they are dropped, and the next call or keepalive detects that.

use std::sync::Arc;

use redis::Value;
use tokio::time::Instant;

use super::{BatchKind, BatchResult, Link};
use crate::{
    backend::redis::{
        name::format_key_name,
        transport::{capabilities, credentials::Login, eviction, job::Job, proxy},
    },
    util::{hash::random, sync::lock},
};

pub(super) enum Check {
    Capabilities,
    Placement,
    Shards,
    Eviction,
    Auth(Login),
}

impl Link {
    pub(super) fn send_initial_checks(&mut self) {
        let pipeline = capabilities::build_check(&self.choose_probe_key());
        self.send_batch(pipeline, BatchKind::Check(Check::Capabilities));
        if !self.is_in_cluster {
            let pipeline = proxy::build_placement_check(&self.transport.probe_stem);
            self.send_batch(pipeline, BatchKind::Check(Check::Placement));
        }
    }

    /// Sends what is due ahead of `jobs`. A probe among them makes the eviction check due, so that
    /// the log and the metrics are current when `RedisStore::ping` returns.
    pub(super) fn send_periodic_checks(&mut self, jobs: &[Job]) {
        let now = Instant::now();
        if let Some(renewal) = &mut self.login_renewal
            && let Some(login) = renewal.poll_new_login(&self.transport, now)
        {
            let pipeline = renewal.build_auth(&login);
            self.send_batch(pipeline, BatchKind::Check(Check::Auth(login)));
        }
        let is_probe = |job: &Job| Arc::ptr_eq(&job.stem, &self.transport.probe_stem);
        if self.next_eviction_check.is_some_and(|due| now >= due || jobs.iter().any(is_probe)) {
            self.next_eviction_check = Some(now + eviction::CHECK_INTERVAL);
            let pipeline = eviction::build_check(&self.choose_probe_key());
            self.send_batch(pipeline, BatchKind::Check(Check::Eviction));
        }
    }

    /// Samples the shards behind a proxy. The result arrives as [`BatchResult::Shards`].
    pub(crate) fn check_shards(&mut self) {
        let pipeline = proxy::build_shard_check(&self.transport.probe_stem);
        self.send_batch(pipeline, BatchKind::Check(Check::Shards));
    }

    /// On a cluster, a key that this node owns. Elsewhere a random key, so that successive checks
    /// reach every shard behind a proxy.
    fn choose_probe_key(&self) -> Vec<u8> {
        let owned = lock(&self.transport.probe_keys).get(&self.address).copied();
        let digest = owned.filter(|_| self.is_in_cluster).unwrap_or_else(|| random().into());
        let mut name = Vec::new();
        format_key_name(&self.transport.probe_stem, digest, &mut name);
        name
    }

    pub(super) fn record_check(&mut self, check: Check, mut replies: Vec<Value>) -> BatchResult {
        let health = &self.transport.health;
        match check {
            Check::Placement => self.proxy_detector.record_placement(&replies),
            Check::Shards => return BatchResult::Shards(proxy::parse_shard_check(replies)),
            Check::Capabilities => {
                let reply = replies.pop().unwrap_or_default();
                if let Err(cause) = capabilities::verify_reply(reply, health) {
                    return BatchResult::Unsupported(cause);
                }
            }
            Check::Eviction => {
                if !health.eviction.record_reply(&self.address, replies.pop().unwrap_or_default()) {
                    self.next_eviction_check = None;
                }
            }
            Check::Auth(login) => {
                if let Some(renewal) = &mut self.login_renewal {
                    let reply = replies.pop().unwrap_or_default();
                    renewal.record_auth_reply(&self.transport, login, reply);
                }
            }
        }
        BatchResult::Other
    }
}
