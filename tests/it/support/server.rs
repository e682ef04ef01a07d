//! Real Redis servers on loopback, stopped when dropped. `REDIS_SERVER` names another binary.
#![allow(dead_code, reason = "the unit tests and the benchmarks each use a part")]

use std::{
    fs,
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread::sleep,
    time::Duration,
};

use redis::FromRedisValue;
use tempfile::TempDir;

/// A port below those that the kernel hands out, so that it is still free after a restart.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let next =
        || (10_000 + (std::process::id() * 211 + NEXT.fetch_add(1, Relaxed)) % 20_000) as u16;
    std::iter::repeat_with(next)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let held = (0..3_000).any(|_| condition() || (sleep(Duration::from_millis(10)), false).1);
    assert!(held, "gave up waiting until {description}");
}

pub struct Server {
    pub port: u16,
    dir: TempDir,
    sentinel: bool,
    child: Option<Child>,
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is lines of redis.conf.
    pub fn with(config: &str) -> Self {
        let mut server = Self::stopped(config);
        server.resume();
        server
    }

    pub fn stopped(config: &str) -> Self {
        let (port, dir) = (free_port(), TempDir::new().unwrap());
        let sentinel = config.starts_with("sentinel");
        let data = if sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        let config = format!("port {port}\nbind 127.0.0.1\n{data}\n{config}\n");
        fs::write(dir.path().join("redis.conf"), config).unwrap();
        Self { port, dir, sentinel, child: None }
    }

    /// Starts it with no data.
    pub fn resume(&mut self) {
        let binary = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        let mut command = Command::new(&binary);
        command.arg(self.dir.path().join("redis.conf")).args(self.sentinel.then_some("--sentinel"));
        let child = command.current_dir(&self.dir).stdout(Stdio::null()).spawn();
        let missing = |error| panic!("cannot run {binary} ({error}): scripts/test installs it");
        self.child = Some(child.unwrap_or_else(missing));
        wait_until("Redis listens", || TcpStream::connect(self.address()).is_ok());
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.pid());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    /// Runs a command whose words are split at spaces.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        let words: Vec<_> = line.split(' ').collect();
        redis::Cmd::new().arg(words).query(&mut self.connect()).unwrap()
    }

    #[track_caller]
    pub fn run(&self, line: &str) {
        self.query::<redis::Value>(line);
    }

    /// Leaves out the short-lived keys with which a store probes a server.
    pub fn keys(&self) -> Vec<String> {
        let keys: Vec<String> = self.query("KEYS *");
        keys.into_iter().filter(|key| !key.contains("probe")).collect()
    }

    /// A number from `INFO`, such as `used_memory` or `cmdstat_evalsha:calls`. Zero if absent.
    pub fn stat(&self, name: &str) -> f64 {
        let info: String = self.query("INFO everything");
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix([':', '=']));
        value.map_or(0.0, |value| value.split(',').next().unwrap().parse().unwrap())
    }

    pub fn replicate(&self, primary: &Self) {
        self.run(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
        self.wait_for("INFO replication", "master_link_status:up");
    }

    #[track_caller]
    pub fn wait_for(&self, command: &str, text: &str) {
        wait_until(text, || self.query::<String>(command).contains(text));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Three primaries.
pub struct Cluster(pub Vec<Server>);

impl Cluster {
    pub fn start() -> Self {
        Self::with(Default::default())
    }

    /// With more lines of redis.conf for each node.
    pub fn with(configs: [String; 3]) -> Self {
        let mut cluster = Self(Vec::new());
        for (slots, config) in ["0 5460", "5461 10922", "10923 16383"].iter().zip(configs) {
            cluster.add_with(&config).run(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        }
        cluster.0.iter().for_each(|node| node.wait_for("CLUSTER INFO", "cluster_state:ok"));
        cluster
    }

    /// Adds a node with no slots.
    pub fn add(&mut self) -> &Server {
        self.add_with("")
    }

    fn add_with(&mut self, more: &str) -> &Server {
        let bus = free_port();
        let config = format!("cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 1500");
        let node = Server::with(&format!("{config}\n{more}"));
        node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", self.0.len() + 1));
        let meet = format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port);
        self.0.iter().for_each(|other| other.run(&meet));
        self.0.push(node);
        self.0.last().unwrap()
    }

    pub fn url(&self) -> String {
        let nodes: Vec<_> = self.0.iter().map(Server::address).collect();
        format!("redis+cluster://{}", nodes.join(","))
    }
}
