//! The check on connecting names what a server lacks.

use super::{access::ACL, forwarder::start_forwarder, *};

#[tokio::test]
async fn a_server_without_time_in_scripts_is_down_with_that_cause() {
    let server = Server::with("rename-command TIME \"\"\nrename-command ZADD \"\"");
    let error = strict(&server.url()).build().unwrap().ping().await.unwrap_err().to_string();
    assert!(error.contains("lacks TIME in scripts") && error.contains("ZADD"), "{error}");
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
async fn each_node_of_a_cluster_is_checked() {
    let configs = ["", "", "rename-command TIME \"\""].map(String::from);
    let cluster = server::Cluster::with(configs);
    let error = strict(&cluster.url()).build().unwrap().ping().await.unwrap_err().to_string();
    assert!(error.contains("lacks TIME in scripts"), "{error}");
}

/// Makes the server pack only 32 bits of each 7-byte integer, by rewriting the scripts' formats.
fn truncate_wide_integers(request: &mut [u8]) {
    for index in 1..request.len() {
        if request[index - 1..=index] == *b"I7" {
            request[index] = b'4';
        }
    }
}

#[tokio::test]
async fn a_server_that_truncates_packed_integers_decides_nothing() {
    let server = Server::start();
    let address = start_forwarder("127.0.0.1:0", &server, truncate_wide_integers).await;
    let store = strict(&format!("redis://{address}")).build().unwrap();
    let limiter = log(&store, total(9));
    // Long enough for several probes.
    for _ in 0..10 {
        assert!(limiter.try_acquire("ann", 1).await.unwrap_err().is_fallback());
        sleep(50 * MS).await;
        let is_named =
            matches!(store.health(), Health::Down { cause } if cause.contains("struct.pack"));
        assert!(is_named, "{:?}", store.health());
    }
}

#[tokio::test]
async fn a_missing_command_is_logged_and_limits_that_do_not_use_it_work() {
    let (logs, server) = (Logs::capture(), Server::start());
    server.run(&format!("ACL SETUSER app on >secret {ACL} -zscore -zadd"));
    let store = strict(&format!("redis://app:secret@{}", server.address())).build().unwrap();
    assert_eq!(passes(&log(&store, total(2)), "ann", 3).await, 2);
    assert!(logs.anywhere("commands=\"ZSCORE, ZADD\""));
}
