//! What an instance knows about keys outlives a policy's reload, and yields to a new quota.

use tower_weir::{Backend, Policy, PolicyLayer, Reason};

use super::*;

const BANNING: &str = "name: a, limits: 1/day, ban: 1h";
/// Large enough to be prefetched. A batch of it lives for a second.
const LARGE: &str = "name: a, limits: 1024000/day";

/// A policy of one rule, which counts all requests under one key.
struct Instance {
    server: Server,
    layer: PolicyLayer,
}

fn policy(server: &Server, rule: &str) -> Policy {
    let store = format!("store: {{redis: '{}', timeout: 20s}}", server.url());
    format!("{store}\nrules: [{{key: global, {rule}}}]").parse().unwrap()
}

impl Instance {
    fn start(rule: &str) -> Self {
        let server = Server::start();
        Self { layer: PolicyLayer::builder().build(policy(&server, rule)).unwrap(), server }
    }

    async fn banned() -> Self {
        let this = Self::start(BANNING);
        assert_eq!((this.passes(2).await, this.reason().await), (1, Some(Reason::Banned)));
        this
    }

    /// Spends under [`LARGE`] until it holds a batch.
    async fn with_batch() -> Self {
        let this = Self::start(LARGE);
        for _ in 0..100 {
            if this.calls_for(100).await < 20 {
                return this;
            }
        }
        panic!("nothing was prefetched");
    }

    fn reload(&self, rule: &str) {
        self.layer.reload(policy(&self.server, rule)).unwrap();
    }

    async fn lose_redis(&mut self) {
        self.server.kill();
        until_down(&self.layer.store().unwrap()).await;
    }

    async fn reason(&self) -> Option<Reason> {
        send(&open().layer(self.layer.clone()), get("/")).await.extensions().get().copied()
    }

    async fn passes(&self, tries: u32) -> u32 {
        let mut passed = 0;
        for _ in 0..tries {
            passed += u32::from(self.reason().await.is_none());
        }
        passed
    }

    /// How many script calls Redis gets for these requests, which all pass.
    async fn calls_for(&self, requests: u32) -> u32 {
        let stats = ["cmdstat_evalsha:calls", "cmdstat_eval:calls"];
        let so_far = || stats.iter().map(|name| self.server.stat(name)).sum::<f64>() as u32;
        let before = so_far();
        assert_eq!(self.passes(requests).await, requests);
        so_far() - before
    }
}

#[tokio::test]
async fn a_ban_outlives_reloads_before_and_during_an_outage() {
    let mut instance = Instance::banned().await;
    instance.reload(BANNING);
    instance.lose_redis().await;
    assert_eq!(instance.reason().await, Some(Reason::Banned));
    instance.reload("name: a, limits: 50/day, ban: 1h");
    assert_eq!(instance.reason().await, Some(Reason::Banned));
}

#[tokio::test]
async fn a_ban_outlives_a_failed_reload_to_another_algorithm() {
    let mut instance = Instance::banned().await;
    instance.lose_redis().await;
    let broken = "name: a, limits: 1/day, algorithm: token-bucket, cost: unregistered";
    instance.layer.reload(policy(&instance.server, broken)).unwrap_err();
    instance.reload(BANNING);
    assert_eq!(instance.reason().await, Some(Reason::Banned));
}

#[tokio::test]
async fn the_fallback_stays_warm_through_reloads() {
    let rule = "name: a, limits: 10/day";
    let mut instance = Instance::start(rule);
    assert_eq!(instance.passes(6).await, 6);
    instance.reload(rule);
    instance.lose_redis().await;
    assert_eq!(instance.passes(1).await, 1);
    instance.reload(rule);
    assert_eq!(instance.passes(10).await, 3);
}

#[tokio::test]
async fn the_counts_of_a_large_outage_outlive_a_reload() {
    let rule = "name: a, limits: 10/day";
    let mut instance = Instance::start(rule);
    instance.lose_redis().await;
    let old = instance.layer.limiter("a").unwrap();
    for key in 0..20_000 {
        old.try_acquire(key, 1).await.unwrap();
    }
    instance.reload(rule);
    // Past the next sweep.
    sleep(1_500 * MS).await;
    assert_eq!(instance.layer.limiter("a").unwrap().backend().stats().keys, 20_000);
}

#[tokio::test]
async fn an_old_handle_does_not_wipe_the_table_of_a_rule_that_moved_to_memory() {
    let instance = Instance::start("name: a, limits: 100/min");
    let old = instance.layer.limiter("a").unwrap();
    old.try_acquire("other", 1).await.unwrap();
    instance.reload("name: a, limits: 100/min, store: memory");
    let new = instance.layer.limiter("a").unwrap();
    for key in 0..20_000 {
        new.try_acquire(key, 1).await.unwrap();
    }
    assert_eq!(instance.passes(150).await, 100);
    // Past two of the old backend's sweeps.
    sleep(2_200 * MS).await;
    assert_eq!(instance.passes(150).await, 0);
}

#[tokio::test]
async fn a_new_algorithm_knows_nothing_and_a_rule_that_is_soon_back_knows_its_bans() {
    let mut instance = Instance::banned().await;
    instance.lose_redis().await;
    instance.reload(&format!("{BANNING}, algorithm: token-bucket"));
    assert_eq!(instance.reason().await, None);

    let mut instance = Instance::banned().await;
    instance.lose_redis().await;
    instance.reload("name: b, limits: 1/day");
    instance.reload(BANNING);
    assert_eq!(instance.reason().await, Some(Reason::Banned));
}

#[tokio::test]
async fn a_remembered_refusal_does_not_answer_for_a_new_quota() {
    let instance = Instance::start("name: a, limits: 1/day");
    assert_eq!(instance.passes(3).await, 1);
    instance.reload("name: a, limits: 3/day");
    assert_eq!(instance.passes(5).await, 2);
}

#[tokio::test]
async fn a_remembered_refusal_does_not_answer_for_a_new_max_delay() {
    let rule =
        |delay| format!("name: a, limits: 60/min, algorithm: leaky-bucket, max_delay: {delay}");
    let instance = Instance::start(&rule("1ms"));
    wait_until_async("it is refused", async || instance.reason().await.is_some()).await;
    instance.reload(&rule("10s"));
    assert_eq!(instance.reason().await, None);
}

#[tokio::test]
async fn a_batch_does_not_answer_for_a_new_quota() {
    let instance = Instance::with_batch().await;
    instance.reload("name: a, limits: 10/day");
    assert_eq!(instance.passes(5).await, 0);
}

#[tokio::test]
async fn a_reload_that_adds_a_ban_ends_prefetching() {
    let instance = Instance::with_batch().await;
    instance.reload(&format!("{LARGE}, ban: 1h"));
    let start = Instant::now();
    while start.elapsed() < 1_500 * MS {
        assert_eq!(instance.passes(10).await, 10);
        sleep(MS).await;
    }
    assert!(instance.calls_for(100).await >= 100);
}
