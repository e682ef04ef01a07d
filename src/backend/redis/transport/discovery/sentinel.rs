use std::{future::pending, sync::Arc, time::Duration};

use redis::aio::MultiplexedConnection;
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    task::JoinSet,
    time::timeout,
};

use super::{
    promotion::{Promotion, PromotionWatcher},
    query,
};
use crate::backend::redis::transport::{dial::Endpoint, shared::Transport};

/// The timeout on the cached connection, after which all sentinels are queried.
const QUERY_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a promotion overrides a sentinel that names the old primary. That covers 1 s for the
/// leader to see it and 2 s to tell the others. It ends in case the failover is aborted.
const PROMOTION_LIFETIME: Duration = Duration::from_secs(5);

pub(super) type Address = (String, u16);

pub(crate) struct Sentinels {
    servers: Vec<Endpoint>,
    service: String,
    /// The connection settings of a primary, apart from its address.
    primary: Endpoint,
    connection: Option<MultiplexedConnection>,
    watchers: JoinSet<()>,
    /// `None` until the watchers start.
    promotions: Option<UnboundedReceiver<Promotion>>,
    latest_promotion: Option<Promotion>,
}

impl Sentinels {
    pub(crate) fn new(servers: Vec<Endpoint>, service: &str, primary: Endpoint) -> Box<Self> {
        Box::new(Self {
            servers,
            service: service.into(),
            primary,
            connection: None,
            watchers: JoinSet::new(),
            promotions: None,
            latest_promotion: None,
        })
    }

    pub(super) async fn find(&mut self) -> Result<Endpoint, String> {
        let reported = self.query_primary_address().await?;
        self.latest_promotion.take_if(|promotion| promotion.time.elapsed() > PROMOTION_LIFETIME);
        let (host, port) = match &self.latest_promotion {
            Some(promotion) if promotion.old_primary == reported => &promotion.new_primary,
            _ => &reported,
        };
        Ok(self.primary.with_address(host, *port))
    }

    async fn query_primary_address(&mut self) -> Result<Address, String> {
        let mut command = redis::cmd("SENTINEL");
        command.arg("get-master-addr-by-name").arg(&self.service);
        if let Some(connection) = &mut self.connection
            && let Ok(Ok(address)) = timeout(QUERY_TIMEOUT, command.query_async(connection)).await
        {
            return Ok(address);
        }
        // A sentinel that does not know the name answers nil, which counts as no answer.
        let (address, _, connection) =
            query::query_any::<Address>(&self.servers, None, &command).await.map_err(|cause| {
                format!("no sentinel gave a primary named {:?}: {cause}", self.service)
            })?;
        self.connection = Some(connection);
        Ok(address)
    }

    /// Returns once a replica has been promoted, which [`find`](Self::find) then returns.
    /// The first call starts the watchers. It is cancel safe.
    pub(super) async fn wait_for_promotion(&mut self, transport: &Arc<Transport>) {
        let promotions = self.promotions.get_or_insert_with(|| {
            let (sender, receiver) = unbounded_channel();
            for sentinel in &self.servers {
                let watcher = PromotionWatcher {
                    transport: transport.clone(),
                    sentinel: sentinel.clone(),
                    service: self.service.clone(),
                    primary: self.primary.clone(),
                    promotions: sender.clone(),
                };
                self.watchers.spawn(watcher.run());
            }
            receiver
        });
        match promotions.recv().await {
            Some(promotion) => self.latest_promotion = Some(promotion),
            None => pending().await,
        }
    }

    /// Starts the next query at another sentinel, since a partitioned one may name a dead primary.
    pub(super) fn rotate(&mut self) {
        self.connection = None;
        let first = self.servers.len().min(1);
        self.servers.rotate_left(first);
    }
}
