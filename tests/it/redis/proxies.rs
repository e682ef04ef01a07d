//! A plain URL that leads to shards counts exactly, with no setting.

use std::{fs, net::TcpStream, process::Child};

use tower_weir::InFlightLimiter;

use super::*;
use crate::support::server::{free_port, wait_until};

struct Twemproxy {
    url: String,
    child: Child,
    _dir: tempfile::TempDir,
}

impl Twemproxy {
    fn over(shards: &[Server]) -> Self {
        Self::start_with(shards, "")
    }

    /// `settings` is more lines of the pool's configuration.
    fn start_with(shards: &[Server], settings: &str) -> Self {
        let (address, dir) = (format!("127.0.0.1:{}", free_port()), tempfile::tempdir().unwrap());
        let mut config = format!("pool:\n  listen: {address}\n  redis: true\n{settings}");
        config += "  hash: murmur\n  distribution: modula\n  servers:\n";
        config.extend(shards.iter().map(|shard| format!("    - {}:1\n", shard.address())));
        fs::write(dir.path().join("pool.yml"), config).unwrap();
        let arguments = format!("-c pool.yml -o log -a 127.0.0.1 -s {}", free_port());
        let child = Command::new("nutcracker").args(arguments.split(' ')).current_dir(&dir).spawn();
        let child = child.expect("scripts/test installs nutcracker");
        let proxy = Self { url: format!("redis://{address}"), child, _dir: dir };
        wait_until("twemproxy listens", || TcpStream::connect(&address).is_ok());
        proxy
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Two instances ask about 64 keys at once, in a new order each time, so that a call with many
/// keys would have a different one first.
async fn assert_exact(url: &str) {
    assert_stores_are_exact([(); 2].map(|()| strict(url).build().unwrap())).await;
}

async fn assert_stores_are_exact(stores: [RedisStore; 2]) {
    let limiters = stores.each_ref().map(|store| log(store, total(5)));
    let mut admitted = [0; 64];
    for round in 0..12 {
        let keys: Vec<_> = (0..64).map(|key| (key + round * 7) % 64).collect();
        let answers = join_all(keys.iter().map(|key| limiters[round % 2].try_acquire(key, 1)));
        for (key, answer) in keys.iter().zip(answers.await) {
            match answer {
                Ok(_) => admitted[*key] += 1,
                Err(rejection) => assert!(!rejection.is_fallback(), "{rejection}"),
            }
        }
    }
    assert_eq!(admitted, [5; 64]);

    let caps = stores.each_ref().map(|it| InFlightLimiter::per_key(1).redis(it, "cap").unwrap());
    let held = join_all((0..64).map(|key| caps[0].try_acquire(key))).await;
    let refused = join_all((0..64).rev().map(|key| caps[1].try_acquire(key))).await;
    assert!(held.iter().all(Result::is_ok) && refused.iter().all(Result::is_err));
    for store in stores {
        store.ping().await.unwrap();
        assert_eq!(store.health(), Health::Up);
    }
}

/// A cluster of one shard stands in for the managed services that check slots behind one address.
#[tokio::test]
async fn a_server_that_refuses_keys_of_several_slots_counts_exactly() {
    let server = Server::with(&format!("cluster-enabled yes\ncluster-port {}", free_port()));
    server.run("CLUSTER ADDSLOTSRANGE 0 16383");
    server.wait_for("CLUSTER INFO", "cluster_state:ok");
    assert_exact(&server.url()).await;
}

#[tokio::test]
async fn a_proxy_that_routes_a_script_by_its_first_key_counts_exactly() {
    let shards = [Server::start(), Server::start()];
    let proxy = Twemproxy::over(&shards);
    assert_exact(&proxy.url).await;
    assert!(shards.iter().all(|shard| !shard.keys().is_empty()));
}

/// Whether a write of a new key through `proxy` succeeds.
fn write_new_key(proxy: &Twemproxy) -> bool {
    static NEXT_KEY: AtomicU32 = AtomicU32::new(0);
    let mut stream = TcpStream::connect(proxy.url.trim_start_matches("redis://")).unwrap();
    let mut command = ::redis::cmd("SET");
    command.arg(format!("filler{}", NEXT_KEY.fetch_add(1, SeqCst))).arg(1);
    stream.write_all(&command.get_packed_command()).unwrap();
    BufReader::new(stream).lines().next().unwrap().unwrap() == "+OK"
}

#[tokio::test]
async fn a_proxy_that_has_ejected_a_shard_at_connection_time_counts_exactly() {
    let mut shards = [Server::start(), Server::stopped("")];
    let settings =
        "  auto_eject_hosts: true\n  server_failure_limit: 1\n  server_retry_timeout: 3000\n";
    let proxy = Twemproxy::start_with(&shards, settings);
    wait_until("the stopped shard is ejected", || !write_new_key(&proxy));
    let stores = [(); 2].map(|()| strict(&proxy.url).build().unwrap());
    join_all(stores.iter().map(until_up)).await;

    shards[1].resume();
    wait_until("the shard is back", || write_new_key(&proxy) && !shards[1].keys().is_empty());
    assert_stores_are_exact(stores).await;
}

#[tokio::test]
async fn a_dead_shard_behind_a_proxy_takes_only_its_own_keys_down() {
    let mut shards = [Server::start(), Server::start()];
    let proxy = Twemproxy::over(&shards);
    let spender = log(&strict(&proxy.url).build().unwrap(), total(1));
    let (mut live_keys, mut dead_keys) = (Vec::new(), Vec::new());
    for key in 0..40_u32 {
        assert_eq!(passes(&spender, key, 1).await, 1);
        let is_live = shards[0].keys().len() > live_keys.len();
        if is_live { &mut live_keys } else { &mut dead_keys }.push(key);
    }
    let store = lenient(&proxy.url).build().unwrap();
    let limiter = log(&store, total(1));
    until_up(&store).await;

    shards[1].kill();
    for round in 0..25 {
        for key in &dead_keys {
            assert!(limiter.peek(key).await.is_fallback());
        }
        for key in &live_keys {
            let decision = limiter.peek(key).await;
            assert!(!decision.is_fallback() && !decision.is_admitted(), "round {round}");
        }
        std::assert_matches!(store.health(), Health::Degraded { .. }, "round {round}");
        sleep(100 * MS).await;
    }
    assert!(store.ping().await.unwrap_err().to_string().contains("refused"));

    shards[0].kill();
    until_down(&store).await;
    shards.iter_mut().for_each(Server::resume);
    until_up(&store).await;
}

#[tokio::test]
async fn a_refund_waits_for_its_shard_behind_a_proxy() {
    let mut shards = [Server::start(), Server::start()];
    let proxy = Twemproxy::over(&shards);
    let store = strict(&proxy.url).build().unwrap();
    let limiter = log(&store, total(9));
    let receipt = limiter.try_acquire("ann", 5).await.unwrap();
    let shard = shards.iter_mut().find(|shard| !shard.keys().is_empty()).unwrap();
    shard.run("SAVE");
    shard.kill();
    assert!(limiter.peek("ann").await.is_fallback());
    let _ = limiter.settle(receipt, 2).await;

    shard.resume();
    store.flush().await.unwrap();
    assert_eq!((remaining(&limiter, "ann").await, store.lost()), (7, 0));
    until_up(&store).await;
}

#[tokio::test]
async fn a_script_that_fails_on_every_shard_is_an_outage() {
    let shards = [(); 2].map(|()| Server::with("rename-command GETRANGE \"\""));
    let proxy = Twemproxy::over(&shards);
    let cause = until_down(&strict(&proxy.url).build().unwrap()).await;
    assert!(cause.contains("GETRANGE"), "{cause}");
}
