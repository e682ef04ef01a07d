//! Cases where the response changes the charge, and bans.

use std::time::Duration;

use http::response::Parts;
use tokio::{task::JoinSet, time::sleep};

use super::app::{CLIENT, Case, MS, total};
use crate::Reason::{Banned, RateLimited};

const HOUR: Duration = Duration::from_hours(1);

fn failed(response: &Parts) -> bool {
    response.status == 401
}

pub(super) async fn an_estimate_is_settled_up_or_down(case: Case) {
    let app = case.app(total(100), |layer| layer.estimate(|_| 40));
    assert_eq!(app.statuses(["actual=10"]).await, [200]);
    app.comes_to(90, None).await;
    assert_eq!(app.statuses(["actual=140"]).await, [200]);
    app.comes_to(0, Some(RateLimited)).await;
    // The debt is kept whole.
    app.limiter.set_quota(total(160)).expect("it has no burst");
    app.comes_to(10, None).await;
}

pub(super) async fn parallel_guesses_cannot_outrun_the_limit(case: Case) {
    let app = case.app(total(5), |layer| layer.count_if(failed));
    let mut guesses = JoinSet::from_iter((0..200).map(|_| app.from(CLIENT, "status=401&hold=1")));
    for refused in (0..200).map(|n| n < 195) {
        app.release.add_permits(usize::from(!refused));
        let response = guesses.join_next().await.expect("one is left").expect("none panics");
        assert_eq!(response.status(), if refused { 429 } else { 401 });
    }
}

pub(super) async fn a_success_or_a_hang_up_wipes_nothing(case: Case) {
    let app = case.app(total(4), |layer| layer.count_if(failed));
    assert_eq!(app.statuses(["status=401", "", "status=401"]).await, [401, 200, 401]);
    app.comes_to(2, None).await;
    let held = tokio::spawn(app.from(CLIENT, "hold=1"));
    app.comes_to(1, None).await;
    held.abort();
    assert!(held.await.is_err());
    assert_eq!(app.statuses(["status=401", ""]).await, [401, 429]);
}

pub(super) async fn a_ban_is_not_extended(case: Case) {
    let app = case.app(total(1), |layer| layer.ban(500 * MS));
    assert_eq!((app.refusal("").await, app.refusal("").await), (None, Some(Banned)));
    app.limiter.set_quota(total(9)).expect("it has no burst");
    assert_eq!(app.refusal("").await, Some(Banned));
    for _ in 0..10 {
        sleep(55 * MS).await;
        if app.refusal("").await.is_none() {
            return;
        }
    }
    panic!("refused requests made the ban longer");
}

pub(super) async fn only_a_counted_response_starts_a_ban(case: Case) {
    let app = case.app(total(2), |layer| layer.count_if(failed).ban(HOUR));
    let good = JoinSet::from_iter((0..2).map(|_| app.from(CLIENT, "hold=1")));
    app.comes_to(0, Some(RateLimited)).await;
    assert_eq!(app.refusal("").await, Some(RateLimited));
    app.release.add_permits(2);
    good.join_all().await;
    app.comes_to(2, None).await;

    assert_eq!(app.statuses(["status=401"; 2]).await, [401; 2]);
    app.comes_to(0, Some(Banned)).await;
    assert!(app.limiter.reset(CLIENT).await.is_admitted());
    assert_eq!(app.refusal("").await, None);
}
