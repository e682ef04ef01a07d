//! Cases about what is admitted.

use std::{
    net::Ipv4Addr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use super::app::{CLIENT, Case, MS, header, param, total};
use crate::{ClientIp, Quota, Reason, util::sync::lock};

const OTHER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

pub(super) async fn each_key_gets_exactly_its_limit(case: Case) {
    let app = case.app(total(10), |layer| layer);
    let responses = JoinSet::from_iter((0..200).map(|_| app.from(CLIENT, ""))).join_all().await;
    assert_eq!(app.from(OTHER, "").await.status(), 200);
    let (admitted, refused): (Vec<_>, Vec<_>) = responses.iter().partition(|it| it.status() == 200);
    let mut left: Vec<_> =
        admitted.iter().flat_map(|it| header(it, "x-ratelimit-remaining")).collect();
    left.sort_unstable();
    assert_eq!(left, Vec::from_iter(0..10));
    for response in refused {
        assert_eq!(response.status(), 429);
        assert_eq!(header(response, "x-ratelimit-limit"), Some(10));
        assert!(header(response, "retry-after") >= Some(1));
    }
}

pub(super) async fn a_count_of_zero_refuses_everything(case: Case) {
    let app = case.app(total(0), |layer| layer);
    assert_eq!(app.statuses(["", ""]).await, [429, 429]);
    app.limiter.set_quota(total(1)).expect("it has no burst");
    assert_eq!(app.statuses(["", ""]).await, [200, 429]);
}

pub(super) async fn several_limits_are_all_or_nothing(case: Case) {
    let tight = Quota::new(2, Duration::from_secs(999 * 86_400)).expect("it is in range");
    let app = case.app(total(100).and(tight), |layer| layer);
    assert_eq!(app.statuses([""; 5]).await, [200, 200, 429, 429, 429]);
    assert_eq!(header(&app.from(CLIENT, "").await, "x-ratelimit-limit"), Some(2));
    app.limiter.set_quota(total(100)).expect("it has no burst");
    app.comes_to(98, None).await;
}

pub(super) async fn costs_are_charged_whole_or_not_at_all(case: Case) {
    let app = case.app(total(20), |layer| layer.cost(|head| param(head, "cost").unwrap_or(1)));
    assert_eq!(app.refusal("cost=17").await, None);
    let never = app.from(CLIENT, "cost=500").await;
    assert_eq!(never.extensions().get(), Some(&Reason::TooCostly));
    assert_eq!(header(&never, "retry-after"), None);
    let not_now = app.from(CLIENT, "cost=6").await;
    assert_eq!(not_now.extensions().get(), Some(&Reason::RateLimited));
    assert_eq!(header(&not_now, "x-ratelimit-remaining"), Some(3));
    assert_eq!(app.statuses(["cost=3", "cost=1", "cost=0"]).await, [200, 429, 200]);
}

pub(super) async fn a_new_plan_or_quota_keeps_what_was_used(case: Case) {
    let plan = |count| if count == 0 { Quota::unlimited() } else { total(count) };
    let app = case.app(total(2), |layer| layer.plan(move |head| param(head, "plan").map(plan)));
    assert_eq!(app.statuses(["", "", ""]).await, [200, 200, 429]);
    assert_eq!(app.statuses(["plan=3", "plan=3", ""]).await, [200, 429, 429]);
    let unlimited = app.from(CLIENT, "plan=0").await;
    assert_eq!((unlimited.status().as_u16(), header(&unlimited, "x-ratelimit-limit")), (200, None));
    app.limiter.set_quota(total(4)).expect("it has no burst");
    assert_eq!(app.statuses(["", ""]).await, [200, 429]);
}

pub(super) async fn a_failed_lookup_falls_back_and_starts_no_ban(case: Case) {
    let app = case.app(total(1), |layer| {
        layer.ban(Duration::from_hours(1)).plan_lookup(20 * MS, |head| {
            let (plan, slow) = (param(head, "plan"), param(head, "slow").is_some());
            async move {
                if slow {
                    std::future::pending::<()>().await;
                }
                plan.map(|count| Some(total(count))).ok_or("billing is down")
            }
        })
    });
    assert_eq!(app.refusal("").await, None);
    assert_eq!(app.refusal("").await, Some(Reason::RateLimited));
    assert_eq!(app.refusal("plan=9&slow=1").await, Some(Reason::RateLimited));
    assert_eq!(app.refusal("plan=2").await, None);
    assert_eq!(app.refusal("plan=2").await, Some(Reason::Banned));
}

pub(super) async fn exempt_and_switched_off_requests_are_not_counted(case: Case) {
    let office = ClientIp::peer().within(["192.0.2.0/24"]).expect("it is a range");
    let app =
        case.app(total(1), |layer| layer.exempt(office).exempt(|it| param(it, "free").is_some()));
    assert_eq!(app.statuses(["free=1", "", "", "free=1"]).await, [200, 200, 429, 200]);
    for _ in 0..3 {
        assert_eq!(app.from(OTHER, "").await.status(), 200);
    }
    let off = Case { name: "switched_off", ..case }.app(total(1), |layer| layer.enabled(false));
    assert_eq!(off.statuses([""; 3]).await, [200; 3]);
    off.comes_to(1, None).await;
}

pub(super) async fn a_dry_run_counts_but_changes_nothing(case: Case) {
    let events = Arc::new(Mutex::new(Vec::new()));
    let sink = events.clone();
    let app = case.app(total(1), |layer| {
        layer
            .dry_run(true)
            .on_decision(move |it| lock(&sink).push((it.dry_run, it.decision.reason)))
    });
    for _ in 0..2 {
        let response = app.from(CLIENT, "").await;
        assert_eq!(
            (response.status().as_u16(), header(&response, "x-ratelimit-limit")),
            (200, None)
        );
    }
    assert_eq!(*lock(&events), [(true, None), (true, Some(Reason::RateLimited))]);
}

pub(super) async fn the_direct_limiter_shares_the_pool(case: Case) {
    let app = case.app(total(3), |layer| layer);
    let receipt = app.limiter.try_acquire(CLIENT, 2).await.expect("there is room");
    assert_eq!(app.statuses(["", ""]).await, [200, 429]);
    assert!(app.limiter.try_acquire(CLIENT, 1).await.is_err());
    assert!(app.limiter.refund(receipt).await.is_admitted());
    assert_eq!(app.statuses([""; 3]).await, [200, 200, 429]);
    assert!(app.limiter.reset(CLIENT).await.is_admitted());
    assert_eq!(app.statuses([""; 4]).await, [200, 200, 200, 429]);
    assert!(app.limiter.acquire(CLIENT, 1, Some(Duration::from_mins(1))).await.is_err());
}

pub(super) async fn waiters_go_in_order(case: Case) {
    let limiter = case.app(Quota::new(2, 60 * MS).expect("it is in range"), |it| it).limiter;
    let (order, mut waiters) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
    for (place, cost) in [2, 2, 1, 2, 1].into_iter().enumerate() {
        let (limiter, order) = (limiter.clone(), order.clone());
        let mut waiter = Box::pin(async move {
            assert!(limiter.acquire("job", cost, None).await.is_ok());
            lock(&order).push(place);
        });
        // One poll takes its place in the line.
        if tokio::time::timeout(Duration::ZERO, &mut waiter).await.is_err() {
            waiters.spawn(waiter);
        }
        sleep(MS).await;
    }
    waiters.join_all().await;
    assert_eq!(*lock(&order), [0, 1, 2, 3, 4]);
}
