//! The store's thread: it runs the router, the discovery and the periodic work.

use std::{io, pin::pin, sync::Arc, thread, time::Duration};

use tokio::{
    runtime::{self, Handle},
    sync::{
        Notify,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    },
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};

use super::{
    backlog::Ticket,
    credentials,
    discovery::{Discovery, Topology},
    job::{Job, Work},
    node::RouterMessage,
    router::Router,
    shared::Transport,
};
use crate::util::sync::lock;

const SECOND: Duration = Duration::from_secs(1);
/// How long a flush, or a dropped store, waits for pending settlements to reach Redis.
pub(crate) const FLUSH_TIME: Duration = Duration::from_secs(10);
/// The minimum delay before a stale topology is discovered again.
const MIN_DISCOVERY_INTERVAL: Duration = Duration::from_millis(200);
const DISCOVERY_RETRY_DELAY: Duration = Duration::from_millis(700);

/// The handle of the thread, which ends once this is dropped and no settlement is pending.
pub(crate) struct Driver {
    jobs: UnboundedSender<Job>,
    pub(crate) runtime: Handle,
}

impl Driver {
    pub(crate) fn start(transport: Arc<Transport>, discovery: Discovery) -> io::Result<Self> {
        let ((jobs, inbox), (started, handle)) = (unbounded_channel(), std::sync::mpsc::channel());
        thread::Builder::new().name("weir-redis".into()).spawn(move || {
            match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    runtime.block_on(async {
                        tokio::spawn(run(transport, discovery, inbox)).await.ok()
                    });
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        Ok(Self { jobs, runtime: handle.recv().map_err(io::Error::other)?? })
    }

    pub(crate) fn send(&self, job: Job) {
        let _ = self.jobs.send(job);
    }
}

async fn run(transport: Arc<Transport>, discovery: Discovery, mut inbox: UnboundedReceiver<Job>) {
    let ((message_sender, mut messages), (topology_sender, mut topologies)) =
        (unbounded_channel(), unbounded_channel());
    let (mut router, stale) = (
        Router::new(transport.clone(), message_sender, discovery.is_cluster()),
        Arc::new(Notify::new()),
    );
    tokio::spawn(discover(transport.clone(), discovery, stale.clone(), topology_sender));
    let (mut renewals, mut maintenance) = (interval(transport.lease / 3), interval(SECOND));
    renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
    maintenance.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut credentials_timeout = pin!(sleep(transport.timeout));
    let (mut jobs, mut reported_lost, mut dropped_at) = (Vec::new(), 0, None);
    loop {
        tokio::select! {
            count = inbox.recv_many(&mut jobs, 4_096), if dropped_at.is_none() => {
                dropped_at = (count == 0).then(Instant::now);
                jobs.drain(..).for_each(|job| router.route(job));
            }
            Some(message) = messages.recv() => match message {
                RouterMessage::Reroute(job) => router.route(job),
                RouterMessage::Redirect(job, redirect) => {
                    if !redirect.is_ask {
                        stale.notify_one();
                    }
                    router.redirect(job, &redirect);
                }
                RouterMessage::Rediscover => stale.notify_one(),
            },
            Some(topology) = topologies.recv() => match topology {
                Ok(topology) => router.apply_topology(topology),
                Err(cause) => router.handle_discovery_failure(cause),
            },
            () = &mut credentials_timeout, if router.may_await_credentials() => {
                router.stop_waiting();
            }
            _ = renewals.tick() => {
                for (stem, digest, op) in lock(&transport.leases).values() {
                    router.route(Job::new(stem, *digest, Work::Lease(*op), Ticket::free()));
                }
            }
            _ = maintenance.tick() => run_maintenance(&transport, &mut reported_lost),
        }
        if dropped_at.is_some_and(|at| transport.backlog.owed() == 0 || at.elapsed() > FLUSH_TIME) {
            return;
        }
    }
}

/// Discovers the topology at the start, when `stale` is notified, and at each poll or promotion.
async fn discover(
    transport: Arc<Transport>,
    mut discovery: Discovery,
    stale: Arc<Notify>,
    topology_sender: UnboundedSender<Result<Topology, String>>,
) {
    // Sentinels keep the URL's login.
    let callback = transport.credentials.as_ref().filter(|_| discovery.is_cluster());
    let mut is_first = true;
    loop {
        let topology = async {
            let login = credentials::fetch(callback).await?;
            let mut search = pin!(discovery.find(login.as_ref()));
            // Requests wait for the first result, so a timeout is reported while it continues.
            if std::mem::take(&mut is_first) {
                if let Ok(topology) = timeout(transport.timeout, &mut search).await {
                    return topology;
                }
                let _ =
                    topology_sender.send(Err(format!("no reply within {:?}", transport.timeout)));
            }
            search.await
        };
        let topology = topology.await;
        let interval =
            if topology.is_ok() { discovery.poll_interval() } else { DISCOVERY_RETRY_DELAY };
        let _ = topology_sender.send(topology);
        let reported_stale = async {
            sleep(MIN_DISCOVERY_INTERVAL).await;
            stale.notified().await;
        };
        tokio::select! {
            biased;
            () = discovery.wait_for_promotion(&transport) => {}
            () = reported_stale => discovery.mark_stale(),
            () = sleep(interval) => {}
        }
    }
}

fn run_maintenance(transport: &Transport, reported_lost: &mut u64) {
    let mut listed = lock(&transport.maintenance_tasks);
    listed.retain(|task| task.strong_count() > 0);
    let maintenance_tasks: Vec<_> = listed.iter().filter_map(|task| task.upgrade()).collect();
    drop(listed);
    maintenance_tasks.iter().for_each(|task| task.run());

    transport.health.publish_state();
    let lost = transport.backlog.lost();
    if lost > *reported_lost {
        transport.health.record_lost(lost - std::mem::replace(reported_lost, lost));
    }
}
