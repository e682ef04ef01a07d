//! Detects a replica's promotion before the sentinels report it.
//!
//! In a planned failover the old primary keeps accepting writes, which are lost. A sentinel names
//! the new primary only after its next `INFO` poll, about 1 s after the promotion. But it publishes
//! an event as it sends `REPLICAOF NO ONE`, and a write then shows whether that took effect.

use std::{sync::Arc, time::Duration};

use redis::{ProtocolVersion, PushInfo, PushKind, from_redis_value_ref};
use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::{Instant, sleep, timeout},
};

use super::sentinel::Address;
use crate::backend::redis::transport::{
    credentials,
    dial::{CONNECT_TIMEOUT, Endpoint},
    proxy::generate_probe_key,
    shared::Transport,
};

const CHANNEL: &str = "+failover-state-wait-promotion";
/// The delay before reconnecting to a sentinel, and the interval between keepalives.
const RESUBSCRIBE_INTERVAL: Duration = Duration::from_secs(5);
const WRITE_RETRY_DELAY: Duration = Duration::from_millis(10);
/// After this long, the sentinel's own report of the promotion is due.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Promotion {
    pub(super) old_primary: Address,
    pub(super) new_primary: Address,
    pub(super) time: Instant,
}

/// Watches one sentinel. Only the sentinel that leads a failover publishes the event.
pub(super) struct PromotionWatcher {
    pub(super) transport: Arc<Transport>,
    pub(super) sentinel: Endpoint,
    pub(super) service: String,
    /// The connection settings of a primary, apart from its address.
    pub(super) primary: Endpoint,
    pub(super) promotions: UnboundedSender<Promotion>,
}

impl PromotionWatcher {
    /// Ends only if the sentinel's ACL denies the subscription.
    pub(super) async fn run(self) {
        while self.watch_connection().await {
            sleep(RESUBSCRIBE_INTERVAL).await;
        }
        let node = self.sentinel.address();
        tracing::info!(
            node,
            "the sentinel's ACL lacks `+subscribe &{CHANNEL}`, so failovers are detected later"
        );
    }

    /// Handles events until the connection fails. Returns whether to reconnect.
    async fn watch_connection(&self) -> bool {
        let ((sender, mut events), mut sentinel) = (unbounded_channel(), self.sentinel.clone());
        let settings = sentinel.info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        sentinel.info = sentinel.info.set_redis_settings(settings);
        sentinel.config = sentinel.config.set_push_sender(sender);
        let Ok(mut connection) = sentinel.dial(None).await else { return true };
        loop {
            // Subscribing is idempotent, so it is also the keepalive.
            match timeout(CONNECT_TIMEOUT, connection.subscribe(CHANNEL)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => return error.code() != Some("NOPERM"),
                Err(_) => return true,
            }
            while let Ok(Some(event)) = timeout(RESUBSCRIBE_INTERVAL, events.recv()).await {
                if event.kind == PushKind::Disconnection {
                    return true;
                }
                if let Some(promotion) = self.parse_event(&event)
                    && let confirmation = self.wait_until_writable(&promotion.new_primary)
                    && let Ok(Ok(())) = timeout(CONFIRMATION_TIMEOUT, confirmation).await
                {
                    let _ = self.promotions.send(promotion);
                }
            }
        }
    }

    /// Parses `slave NAME HOST PORT @ SERVICE HOST PORT`. `None` for another service's event.
    fn parse_event(&self, event: &PushInfo) -> Option<Promotion> {
        let message: String = from_redis_value_ref(event.data.get(1)?).ok()?;
        let fields: Vec<_> = message.split(' ').collect();
        let ["slave", _, new_host, new_port, "@", service, old_host, old_port] = fields[..] else {
            return None;
        };
        (service == self.service).then_some(Promotion {
            old_primary: (old_host.into(), old_port.parse().ok()?),
            new_primary: (new_host.into(), new_port.parse().ok()?),
            time: Instant::now(),
        })
    }

    /// Each attempt has a new connection, because the promotion closes the replica's connections.
    async fn wait_until_writable(&self, (host, port): &Address) -> Result<(), String> {
        let login = credentials::fetch(self.transport.credentials.as_ref()).await?;
        let (replica, mut write) = (self.primary.with_address(host, *port), redis::cmd("SET"));
        write.arg(generate_probe_key(&self.transport.probe_stem)).arg(1).arg("PX").arg(1);
        loop {
            if let Ok(mut connection) = replica.dial(login.as_ref()).await
                && write.exec_async(&mut connection).await.is_ok()
            {
                return Ok(());
            }
            sleep(WRITE_RETRY_DELAY).await;
        }
    }
}
