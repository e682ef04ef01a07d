//! Health belongs to a node, and a new primary is followed.

use super::{topologies::*, *};
use crate::support::server::{Cluster, wait_until};

/// The node that holds each of the keys `0..30`, which are spent on the way.
async fn spend(cluster: &Cluster) -> Vec<usize> {
    let limiter = log(&strict(&cluster.url()).build().unwrap(), total(1));
    let sizes = || cluster.0.iter().map(|node| node.keys().len()).collect::<Vec<_>>();
    let mut owners = Vec::new();
    for key in 0..30_usize {
        let before = sizes();
        assert_eq!(passes(&limiter, key, 1).await, 1);
        owners.push(sizes().iter().zip(before).position(|(now, then)| *now > then).unwrap());
    }
    assert!((0..3).all(|node| owners.contains(&node)));
    owners
}

async fn only_its_keys_fall_back(harm: fn(&mut Server)) -> (Cluster, RedisStore) {
    let mut cluster = Cluster::start();
    // Or the others would stop serving, for want of the lost node's slots.
    cluster.0.iter().for_each(|node| node.run("CONFIG SET cluster-node-timeout 600000"));
    let owners = spend(&cluster).await;
    let store = lenient(&cluster.url()).build().unwrap();
    until_up(&store).await;
    harm(&mut cluster.0[0]);

    let limiter = log(&store, total(1));
    for _ in 0..5 {
        let answers = join_all((0..owners.len()).map(|key| limiter.peek(key))).await;
        for (answer, &owner) in answers.iter().zip(&owners) {
            assert_eq!((answer.is_fallback(), answer.is_admitted()), (owner == 0, owner == 0));
        }
        sleep(100 * MS).await;
    }
    std::assert_matches!(store.health(), Health::Degraded { .. });
    (cluster, store)
}

#[tokio::test]
async fn a_dead_node_takes_only_its_own_keys_down() {
    only_its_keys_fall_back(Server::kill).await;
}

#[tokio::test]
async fn a_hung_node_takes_only_its_own_keys_down_until_it_wakes() {
    let (cluster, store) = only_its_keys_fall_back(|node| node.signal("STOP")).await;
    cluster.0[0].signal("CONT");
    until_up(&store).await;
}

#[tokio::test]
async fn under_light_traffic_a_hung_primary_gives_way_to_its_replica() {
    let mut cluster = Cluster::start();
    let key = spend(&cluster).await.iter().position(|&owner| owner == 0).unwrap();
    add_replica(&mut cluster, 0);
    let store = lenient(&cluster.url()).build().unwrap();
    let limiter = log(&store, total(1));
    wait_until_async("the primary answers", async || !limiter.peek(key).await.is_fallback()).await;

    cluster.0[0].signal("STOP");
    cluster.0[3].wait_for("INFO replication", "role:master");
    let promoted = Instant::now();
    while limiter.peek(key).await.is_fallback() {
        assert!(promoted.elapsed() < 20 * SECOND, "the replica was not followed");
        sleep(250 * MS).await;
    }
    assert_eq!(passes(&limiter, key, 1).await, 0);
}

#[tokio::test]
async fn a_primary_that_still_answers_is_left_on_the_sentinels_word() {
    let (primary, replica) = (Server::start(), Server::start());
    let sentinel = monitor(&primary, &replica);
    let store = lenient(&format!("redis+sentinel://{}/main", sentinel.address())).build().unwrap();
    let limiter = log(&store, total(1));
    until_up(&store).await;

    // The sentinel demotes the old primary some ten seconds later, unless it may not.
    primary.run("ACL SETUSER default -slaveof -replicaof");
    let failover = ::redis::cmd("SENTINEL").arg("FAILOVER").arg("main").clone();
    wait_until("a failover starts", || failover.exec(&mut sentinel.connect()).is_ok());
    let named = || sentinel.query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1;
    wait_until("the sentinel names the replica", || named() == replica.port);

    let (word, before) = (Instant::now(), replica.keys().len());
    for key in 0_u32.. {
        passes(&limiter, key, 1).await;
        if replica.keys().len() > before {
            break;
        }
        assert!(word.elapsed() < 7 * SECOND, "the old primary was kept");
        sleep(50 * MS).await;
    }
    let before = primary.keys().len();
    assert_eq!(passes(&limiter, "ann", 2).await, 1);
    assert_eq!(primary.keys().len(), before);
}

#[tokio::test]
async fn a_sentinel_that_does_not_know_the_primary_is_passed_over() {
    let (primary, replica) = (Server::start(), Server::start());
    let knowing = monitor(&primary, &replica);
    let other = Server::with(&format!("sentinel monitor other 127.0.0.1 {} 2", primary.port));
    let url = format!("redis+sentinel://{},{}/main", other.address(), knowing.address());
    assert_eq!(strict(&url).build().unwrap().ping().await, Ok(()));
}

#[tokio::test]
async fn a_sentinel_needs_only_the_documented_acl() {
    const ACL: &str = "+sentinel|get-master-addr-by-name";
    let (primary, replica) = (Server::start(), Server::start());
    let sentinel = monitor(&primary, &replica);
    sentinel.run(&format!("ACL SETUSER app on >secret {ACL}"));
    let login = "sentinel_username=app&sentinel_password=secret";
    let url = format!("redis+sentinel://{}/main?{login}", sentinel.address());
    assert_eq!(strict(&url).build().unwrap().ping().await, Ok(()));
    assert!(include_str!("../../../docs/redis.md").contains(ACL));
}
