//! A planned Sentinel failover. The old primary accepts writes after the replica's promotion, and
//! those are lost, so the store must leave it at the promotion.

use super::{topologies::monitor, *};
use crate::support::server::wait_until;

fn start_failover(sentinel: &Server) {
    let command = ::redis::cmd("SENTINEL").arg("FAILOVER").arg("main").clone();
    wait_until("a failover starts", || command.exec(&mut sentinel.connect()).is_ok());
}

/// Sends at most 2,000 requests a second until the first rejection, and counts the admissions.
async fn send_until_rejected(limiter: Limiter<Redis>) -> u32 {
    let (mut admitted, mut interval) = (0, tokio::time::interval(10 * MS));
    interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        interval.tick().await;
        for _ in 0..20 {
            let Ok(receipt) = limiter.try_acquire("ann", 1).await else { return admitted };
            assert!(!receipt.decision().is_fallback());
            admitted += 1;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_planned_failover_under_overload_admits_about_the_limit() {
    const LIMIT: u32 = 60_000;
    let (primary, replica) = (Server::start(), Server::start());
    let sentinel = monitor(&primary, &replica);
    let url = format!("redis+sentinel://{}/main", sentinel.address());
    let mut clients = JoinSet::new();
    for _ in 0..5 {
        let store = lenient(&url).instances(5).build().unwrap();
        until_up(&store).await;
        let backend = Redis::new(&store, "api", SlidingWindow::default(), Quota::per_minute(LIMIT));
        clients.spawn(send_until_rejected(Limiter::new(backend)));
    }
    sleep(SECOND).await;
    start_failover(&sentinel);
    replica.wait_for("INFO replication", "role:master");
    let admitted: u32 = clients.join_all().await.iter().sum();
    // At 10,000 requests a second, this allows 300 ms of writes to the old primary.
    assert!(admitted.abs_diff(LIMIT) < LIMIT / 20, "admitted {admitted}");
}

#[tokio::test]
async fn a_replica_whose_promotion_fails_is_not_used() {
    let (primary, replica) = (Server::start(), Server::start());
    let sentinel = monitor(&primary, &replica);
    let store = strict(&format!("redis+sentinel://{}/main", sentinel.address())).build().unwrap();
    until_up(&store).await;
    replica.run("ACL SETUSER default -slaveof -replicaof");
    start_failover(&sentinel);
    let limiter = log(&store, total(1));
    for key in 0..100 {
        assert_eq!(passes(&limiter, key, 1).await, 1);
        sleep(20 * MS).await;
    }
    assert_eq!(primary.keys().len(), 100);
}

#[tokio::test]
async fn a_promotion_is_followed_before_any_sentinel_reports_it() {
    const ACL: &str =
        "+sentinel|get-master-addr-by-name +subscribe &+failover-state-wait-promotion";
    let (primary, replica) = (Server::start(), Server::start());
    let leader = monitor(&primary, &replica);
    // The store polls this one, which is first in the URL.
    let follower = Server::with(&format!("sentinel monitor main 127.0.0.1 {} 2", primary.port));
    for sentinel in [&leader, &follower] {
        sentinel.run(&format!("ACL SETUSER app on >secret {ACL}"));
    }
    let (hosts, login) = (
        format!("{},{}", follower.address(), leader.address()),
        "sentinel_username=app&sentinel_password=secret",
    );
    let store = lenient(&format!("redis+sentinel://{hosts}/main?{login}")).build().unwrap();
    until_up(&store).await;
    leader.wait_for("CLIENT LIST", " sub=1 ");

    // Without INFO, no sentinel sees the promotion.
    replica.run("ACL SETUSER default -info");
    start_failover(&leader);
    let (limiter, mut key) = (log(&store, total(1)), 0_u32);
    wait_until_async("only the replica gets a write", async || {
        let key_count = primary.keys().len();
        key += 1;
        let receipt = limiter.try_acquire(key, 1).await.unwrap();
        !receipt.decision().is_fallback() && primary.keys().len() == key_count
    })
    .await;
    for sentinel in [&leader, &follower] {
        let (_, port): (String, u16) = sentinel.query("SENTINEL GET-MASTER-ADDR-BY-NAME main");
        assert_eq!(port, primary.port);
    }
}
