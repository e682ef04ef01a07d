//! Limits that count only failed responses, and ban for them.

use http::{StatusCode, Uri};
use tokio::{sync::Semaphore, task::JoinSet};

use super::*;

on_each_backend!(
    a_typo_beside_good_logins_bans_nobody,
    a_typo_beside_good_logins_on_another_instance_bans_nobody,
    eight_good_logins_are_told_to_retry_in_a_second,
    failures_on_two_instances_add_up_to_a_ban,
    a_ban_starts_at_a_cost_that_does_not_divide_the_limit,
);

const LOGINS: Quota = Quota::per(5, std::time::Duration::from_mins(15));

/// One instance. `/typo` fails at once, `/slow` succeeds once it is let go, and `/` at once.
struct Site {
    app: Router,
    limiter: Limiter<Store>,
    gate: Arc<Semaphore>,
}

impl Site {
    fn new(fleet: &Fleet, quota: Quota, cost: u32) -> Self {
        let layer = fleet.layer("login", quota).cost(move |_| cost);
        let layer = layer.count_if(|response| response.status == 401).ban(3_600 * SECOND);
        let gate = Arc::new(Semaphore::new(0));
        let waiting = gate.clone();
        let login = move |uri: Uri| async move {
            if uri == "/slow" {
                let _ = waiting.acquire().await;
            }
            if uri == "/typo" { StatusCode::UNAUTHORIZED } else { StatusCode::OK }
        };
        Self { limiter: layer.limiter(), app: Router::new().fallback(login).layer(layer), gate }
    }

    fn start_slow(&self, count: usize) -> JoinSet<Response> {
        (0..count).map(|_| send(&self.app, get("/slow"))).collect()
    }

    async fn finish(&self, logins: JoinSet<Response>) {
        self.gate.close();
        assert!(logins.join_all().await.iter().all(|it| it.status() == 200));
    }

    async fn until_banned(&self) {
        let is_banned = async || self.limiter.peek("ann").await.reason() == Some(Reason::Banned);
        wait_until_async("the ban starts", is_banned).await;
        assert!(retry_after(&send(&self.app, get("/")).await) > 3_500);
    }
}

async fn typo_beside_good_logins(busy: &Site, other: &Site) {
    let logins = busy.start_slow(4);
    until_used(&other.limiter, "ann", 4).await;
    assert_eq!(status(&other.app, get("/typo")).await, 401);
    assert_eq!(retry_after(&send(&other.app, get("/")).await), 1);
    busy.finish(logins).await;
    for site in [busy, other] {
        until_used(&site.limiter, "ann", 1).await;
        wait_until_async("a login passes", async || status(&site.app, get("/")).await == 200).await;
    }
}

async fn a_typo_beside_good_logins_bans_nobody(fleet: Fleet) {
    let site = Site::new(&fleet, LOGINS, 1);
    typo_beside_good_logins(&site, &site).await;
}

async fn a_typo_beside_good_logins_on_another_instance_bans_nobody(fleet: Fleet) {
    typo_beside_good_logins(&Site::new(&fleet, LOGINS, 1), &Site::new(&fleet, LOGINS, 1)).await;
}

async fn eight_good_logins_are_told_to_retry_in_a_second(fleet: Fleet) {
    let site = Site::new(&fleet, LOGINS, 1);
    let mut logins = site.start_slow(8);
    for _ in 0..3 {
        assert_eq!(retry_after(&logins.join_next().await.unwrap().unwrap()), 1);
    }
    site.finish(logins).await;
    tokio::time::sleep(SECOND).await;
    assert_eq!(status(&site.app, get("/")).await, 200);
}

async fn failures_on_two_instances_add_up_to_a_ban(fleet: Fleet) {
    let sites = [(); 2].map(|()| Site::new(&fleet, LOGINS, 1));
    for at in 0..5 {
        assert_eq!(status(&sites[at % 2].app, get("/typo")).await, 401);
    }
    for site in sites {
        site.until_banned().await;
    }
}

async fn a_ban_starts_at_a_cost_that_does_not_divide_the_limit(fleet: Fleet) {
    let site = Site::new(&fleet, Quota::per_minute(10), 3);
    assert_eq!(statuses(&site.app, ["/typo"; 3].map(get)).await, [401; 3]);
    site.until_banned().await;
}
