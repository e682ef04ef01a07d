//! Cluster redirects that name no host, or that never end.

use super::{forwarder::start_forwarder, *};
use crate::support::server::{Cluster, free_port};

/// Three primaries that announce one port at different addresses, and `?` as their endpoint.
async fn start_cluster_without_hostnames() -> (Cluster, String) {
    let (port, hosts) = (free_port(), ["127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    let cluster = Cluster::with(hosts.map(|host| {
        format!(
            "bind 127.0.0.1 {host}\ncluster-announce-ip {host}\ncluster-announce-port {port}\n\
             cluster-preferred-endpoint-type hostname\ncluster-node-timeout 60000"
        )
    }));
    for (host, node) in hosts.iter().zip(&cluster.0) {
        start_forwarder(&format!("{host}:{port}"), node, |_| {}).await;
    }
    (cluster, format!("redis+cluster://{}:{port}", hosts[0]))
}

#[tokio::test]
async fn an_unknown_hostname_resolves_to_the_ip_metadata() {
    let (cluster, url) = start_cluster_without_hostnames().await;
    let limiter = log(&strict(&url).build().unwrap(), total(1));
    assert_eq!(join_all((0..90).map(|key| passes(&limiter, key, 2))).await, [1; 90]);
    assert!(cluster.0.iter().all(|node| !node.keys().is_empty()));
}

#[tokio::test]
async fn a_slot_migration_to_an_unknown_hostname_is_followed() {
    let (cluster, url) = start_cluster_without_hostnames().await;
    let limiter = log(&strict(&url).build().unwrap(), total(9));
    assert_eq!(passes(&limiter, "ann", 1).await, 1);
    let index = cluster.0.iter().position(|node| !node.keys().is_empty()).unwrap();
    // The target is the last candidate that the store tries.
    let (source, target) = (&cluster.0[index], &cluster.0[(index + 2) % 3]);
    let [source_id, target_id] = [source, target].map(|node| node.query::<String>("CLUSTER MYID"));
    let key = source.keys().remove(0);
    let slot: u16 = source.query(&format!("CLUSTER KEYSLOT {key}"));

    target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
    source.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port));
    assert_eq!(passes(&limiter, "ann", 1).await, 1, "after ASK");
    for node in [target, source] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
    }
    assert_eq!(passes(&limiter, "ann", 1).await, 1, "after MOVED");
    assert_eq!(remaining(&limiter, "ann").await, 6);
}

#[tokio::test]
async fn a_redirect_loop_is_a_failure_with_a_cause() {
    // Every node announces the address of the first, which so redirects to itself.
    let (logs, port) = (Logs::capture(), free_port());
    let cluster = Cluster::with([(); 3].map(|()| format!("cluster-announce-port {port}")));
    let address = start_forwarder(&format!("127.0.0.1:{port}"), &cluster.0[0], |_| {}).await;
    let limiter = log(&strict(&format!("redis+cluster://{address}")).build().unwrap(), total(1));
    let decisions = join_all((0..30).map(|key| limiter.peek(key))).await;
    assert!(decisions.iter().any(|decision| decision.is_fallback()));
    assert!(logs.anywhere(&format!("redirects or retries ended at {address}")));
}
