//! Checks of several limits on Redis, for a policy's rules and a combined layer alike. Each takes
//! a function that builds the app from a URL, but for the last, which needs a policy.

use axum::{Router, http::request::Builder};
use tower_weir::Reason;

use super::*;

/// The round trips that an admitted request makes, once the connection and scripts are warm.
pub async fn round_trips(build: impl Fn(&str) -> Router) -> u32 {
    let server = Server::start();
    let relay = Relay::start(&server, 150 * MS);
    let app = build(&relay.url);
    assert_eq!(status(&app, from("192.0.2.1")).await, 200);
    // A commit that is still in flight would merge with the next round trip.
    sleep(600 * MS).await;
    let before = relay.round_trips();
    assert_eq!(status(&app, from("192.0.2.2")).await, 200);
    // The request does not wait for the commit of its reservation.
    relay.completed_round_trips() - before
}

/// Stops each node in turn, and expects the others to get their claims while it is stopped. If
/// any claim waited for another's reply, stopping that other's node would hold it back.
#[cfg(feature = "redis-cluster")]
pub async fn claims_reach_a_cluster_together(build: impl Fn(&str) -> Router) {
    let cluster = server::Cluster::start();
    let (app, nodes) = (build(&cluster.url()), &cluster.0);
    nodes.iter().for_each(|node| node.run("CONFIG SET cluster-node-timeout 60000"));
    let flush = || nodes.iter().for_each(|node| node.run("FLUSHALL"));

    let mut clients = (1..=250).map(|n| format!("192.0.2.{n}"));
    let (client, keys) = loop {
        let client = clients.next().expect("a client with keys on every node");
        flush();
        assert_eq!(status(&app, from(&client)).await, 200);
        let keys: Vec<_> = nodes.iter().map(|node| node.keys().len()).collect();
        if !keys.contains(&0) {
            break (client, keys);
        }
    };
    for stopped in 0..nodes.len() {
        flush();
        nodes[stopped].signal("STOP");
        let response = tokio::spawn(send(&app, from(&client)));
        let arrived = |at: usize| at == stopped || nodes[at].keys().len() == keys[at];
        wait_until_async("the other nodes have their claims", async || (0..3).all(arrived)).await;
        assert!(!response.is_finished());
        nodes[stopped].signal("CONT");
        assert_eq!(response.await.unwrap().status(), 200);
    }
}

fn member(key: &str) -> Builder {
    get("/").header("x-key", key).header("x-org", "acme")
}

/// For 10/min with a ban by `x-key`, and 100/min by `x-org`.
pub async fn a_flood_on_one_key_spares_its_organisation(app: Router) {
    assert_eq!(status(&app, get("/").header("x-key", "k").header("x-org", "o")).await, 200);
    let (banned, mut connections) = (Arc::new(AtomicU32::new(0)), JoinSet::new());
    for _ in 0..200 {
        let (app, banned) = (app.clone(), banned.clone());
        connections.spawn(async move {
            let mut told = false;
            loop {
                let response = send(&app, member("flooder")).await;
                if !told && response.extensions().get() == Some(&Reason::Banned) {
                    told = true;
                    banned.fetch_add(1, SeqCst);
                }
                tokio::time::sleep(5 * MS).await;
            }
        });
    }
    wait_until_async("every connection has met the ban", async || banned.load(SeqCst) == 200).await;
    // The flood got ten through, so exactly 90 are left.
    for number in 0..91 {
        let expected = if number < 90 { 200 } else { 429 };
        assert_eq!(status(&app, member(&number.to_string())).await, expected, "member {number}");
    }
}

/// For 2/min, and 10/min with a ban. `lenient` has only the second limit.
pub async fn requests_that_another_limit_refuses_earn_no_ban(both: Router, lenient: Router) {
    let burst = join_all((0..20).map(|_| status(&both, get("/")))).await;
    assert_eq!(burst.iter().filter(|&&status| status == 200).count(), 2);
    let response = send(&lenient, get("/")).await;
    assert_eq!((response.status().as_u16(), family(&response, "")[1]), (200, "7"));
}

#[cfg(feature = "policy")]
#[tokio::test]
async fn requests_that_a_cap_refuses_start_no_ban() {
    let server = Server::start();
    let relay = Relay::start(&server, 20 * MS);
    let rule = "{name: api, key: global, limits: 10/min, ban: 1h, concurrency: {max: 2}}";
    let text = format!("store: {{redis: '{}', timeout: 20s}}\nrules: [{rule}]", relay.url);
    let policy = tower_weir::PolicyLayer::builder().build(text.parse().unwrap()).unwrap();
    let slow = axum::routing::get(async || sleep(300 * MS).await);
    let app = axum::Router::new().route("/", slow).layer(policy);
    let status = async || {
        let request = http::Request::new(axum::body::Body::empty());
        tower::ServiceExt::oneshot(app.clone(), request).await.unwrap().status()
    };
    let burst = join_all((0..20).map(|_| status())).await;
    assert_eq!(burst.iter().filter(|it| it.is_success()).count(), 2);
    assert_eq!(status().await, 200);
}
