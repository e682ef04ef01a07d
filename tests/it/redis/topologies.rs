//! Cluster and Sentinel.

use super::*;
use crate::support::server::{Cluster, wait_until};

/// The node that holds the load's shared key, and that key.
fn owner(cluster: &Cluster) -> (usize, String) {
    let find = |node: &Server| node.keys().into_iter().find(|key| key.contains(":load:"));
    cluster.0.iter().enumerate().find_map(|(at, node)| Some((at, find(node)?))).unwrap()
}

/// Adds a node that can take over from the node `at`.
pub fn add_replica(cluster: &mut Cluster, at: usize) {
    let id: String = cluster.0[at].query("CLUSTER MYID");
    let replica = cluster.add();
    // To be elected, it must know every primary, and not think its own data too old.
    replica.run("CONFIG SET cluster-replica-validity-factor 0");
    replica.wait_for("CLUSTER INFO", "cluster_state:ok");
    replica.run(&format!("CLUSTER REPLICATE {id}"));
    replica.wait_for("INFO replication", "master_link_status:up");
    cluster.0.iter().for_each(|node| node.wait_for("CLUSTER NODES", &format!("slave {id}")));
}

/// A sentinel that knows `primary` as "main", and can promote `replica`.
pub fn monitor(primary: &Server, replica: &Server) -> Server {
    replica.replicate(primary);
    let sentinel = Server::with(&format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\n\
         sentinel failover-timeout main 2000",
        primary.port
    ));
    let replicas = || format!("{:?}", sentinel.query::<::redis::Value>("SENTINEL REPLICAS main"));
    wait_until("the sentinel has seen the replica", || replicas().contains("\"ok\""));
    sentinel
}

#[tokio::test]
async fn five_processes_on_a_cluster_admit_exactly_the_limit() {
    race("redis::topologies::five_processes_on_a_cluster_admit_exactly_the_limit", || {
        let cluster = Cluster::start();
        let url = cluster.url();
        (cluster, url)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_spread_over_a_cluster_whatever_braces_they_hold() {
    let cluster = Cluster::start();
    let store = strict(&cluster.url()).build().unwrap();
    for limiter in each_algorithm(&store, total(1).and(Quota::per_day(9))) {
        let results = join_all((0..30).map(|n| passes(&limiter, format!("{{tag}}{n}"), 2))).await;
        assert_eq!(results, [1; 30]);
    }
    assert!(cluster.0.iter().all(|node| node.keys().len() > 30));

    #[cfg(feature = "conformance")]
    {
        let backend = move |name: &str, quota: Quota| Redis::new(&store, name, SlidingLog, quota);
        tower_weir::conformance::run(backend.clone()).await;
        tower_weir::conformance::run_extended(backend).await;
    }

    let logs = Logs::capture();
    let mistaken = log(&strict(&cluster.0[0].url()).build().unwrap(), total(1));
    join_all((0..30).map(|key| passes(&mistaken, key, 1))).await;
    assert!(logs.anywhere("use a redis+cluster:// URL"));
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_slot_migration() {
    let cluster = Cluster::start();
    let load = Load::start(&cluster.url()).await;
    let (at, key) = owner(&cluster);
    let (from, to) = (&cluster.0[at], &cluster.0[(at + 1) % 3]);
    let id = |node: &Server| node.query::<String>("CLUSTER MYID");
    let slot: u16 = from.query(&format!("CLUSTER KEYSLOT {key}"));
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
    tokio::time::sleep(50 * MS).await;
    [to, from].iter().for_each(|node| node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to))));
    load.finish(0).await;
    assert!(to.keys().contains(&key));
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_cluster_failover() {
    let mut cluster = Cluster::start();
    let load = Load::start(&cluster.url()).await;
    let (at, key) = owner(&cluster);
    add_replica(&mut cluster, at);
    cluster.0[at].kill();
    cluster.0[3].wait_for("INFO replication", "role:master");
    load.finish(1).await;
    assert!(cluster.0[3].keys().contains(&key));
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_sentinel_failover() {
    let (mut primary, replica, gone) = (Server::start(), Server::start(), Server::stopped(""));
    let sentinel = monitor(&primary, &replica);

    let url = format!("redis+sentinel://{},{}/main", gone.address(), sentinel.address());
    let load = Load::start(&url).await;
    primary.kill();
    load.until_all_down().await;
    load.finish(1).await;
    replica.wait_for("INFO replication", "role:master");
}
