//! Cases for reservations.

use std::time::Duration;

use tokio::task::JoinSet;

use super::{
    app::{CLIENT, Case, header, total},
    key_client::{HOUR, KeyClient, NO_BAN, assert_decision},
};
use crate::{
    Decision,
    Reason::{Banned, RateLimited},
    backend::Op,
    backend::Reservation,
};

const MAX_SHORT_WAIT: Duration = Duration::from_secs(1);
const MAX_ID: u64 = (1 << 47) - 1;

fn close_with_id(id: u64) -> Option<Reservation> {
    Some(Reservation::Close { id, next_cost: 1 })
}

#[track_caller]
fn assert_short_wait(decision: Decision) {
    assert_eq!(decision.reason(), Some(RateLimited));
    assert!(
        decision.is_blocked_by_reservations
            && decision.retry_after().is_some_and(|wait| wait <= MAX_SHORT_WAIT),
        "expected `Decision::blocked_by_reservations`, but found {decision:?}"
    );
}

#[track_caller]
fn assert_true_wait(decision: Decision) {
    assert_eq!(decision.reason(), Some(RateLimited));
    assert!(
        !decision.is_blocked_by_reservations && decision.retry_after() > Some(MAX_SHORT_WAIT),
        "expected the wait until the usage expires, but found {decision:?}"
    );
}

pub(super) async fn an_open_reservation_counts_and_causes_a_short_wait(case: Case) {
    let client = KeyClient::new(&case, total(5));
    let stamp = client.reserve(MAX_ID, 5, 5).await;
    assert_short_wait(client.acquire(1, NO_BAN).await);
    assert_eq!(client.read_usage().await.used, 5);
    let commit = Op::Settle { stamp, charged: 5, actual: 5, ban: NO_BAN };
    assert_true_wait(client.send(commit, close_with_id(MAX_ID)).await);
}

pub(super) async fn only_the_reserved_amount_shortens_a_wait(case: Case) {
    let client = KeyClient::new(&case, total(5));
    client.reserve(1, 5, 2).await;
    assert_short_wait(client.quote(2).await);
    assert_true_wait(client.quote(3).await);
}

pub(super) async fn a_renewal_changes_the_reserved_amount(case: Case) {
    let client = KeyClient::new(&case, total(5));
    let stamp = client.reserve(1, 2, 2).await;
    let renew = |charged, actual, amount| {
        let op = Op::Settle { stamp, charged, actual, ban: NO_BAN };
        client.send(op, Some(Reservation::Open { id: 1, amount }))
    };
    assert_decision(renew(2, 2, 2).await, None, 3);
    assert_short_wait(renew(2, 5, 5).await);
    assert_short_wait(renew(5, 5, 1).await);
    assert_true_wait(client.quote(2).await);
    let release = Op::Settle { stamp, charged: 5, actual: 4, ban: NO_BAN };
    assert_decision(client.send(release, close_with_id(1)).await, None, 1);
}

pub(super) async fn a_repeated_close_changes_nothing(case: Case) {
    let client = KeyClient::new(&case, total(10));
    let stamp = client.reserve(1, 4, 4).await;
    client.charge(3).await;
    let close =
        |ban| client.send(Op::Settle { stamp, charged: 4, actual: 1, ban }, close_with_id(1));
    assert_decision(close(NO_BAN).await, None, 6);
    assert_decision(close(NO_BAN).await, None, 6);
    client.charge(6).await;
    assert_decision(close(HOUR).await, Some(RateLimited), 0);
}

pub(super) async fn an_abandoned_charge_counts_and_starts_no_ban(case: Case) {
    let client = KeyClient::new(&case, total(5));
    let stamp = client.reserve(1, 4, 4).await;
    client.charge(1).await;
    let keep = Op::Settle { stamp, charged: 4, actual: 4, ban: NO_BAN };
    assert_true_wait(client.send(keep, Some(Reservation::Abandon { id: 1 })).await);
    assert_true_wait(client.acquire(1, HOUR).await);
    let refund = Op::Settle { stamp, charged: 4, actual: 0, ban: NO_BAN };
    assert_decision(client.send(refund, close_with_id(1)).await, Some(RateLimited), 0);
}

pub(super) async fn only_committed_charges_start_a_ban(case: Case) {
    let client = KeyClient::new(&case, total(2));
    let stamps = [client.reserve(1, 1, 1).await, client.reserve(2, 1, 1).await];
    assert_short_wait(client.acquire(1, HOUR).await);
    let commit = |stamp| Op::Settle { stamp, charged: 1, actual: 1, ban: HOUR };
    assert_short_wait(client.send(commit(stamps[0]), close_with_id(1)).await);
    assert_eq!(client.send(commit(stamps[1]), close_with_id(2)).await.reason(), Some(Banned));
}

pub(super) async fn a_close_decides_the_ban_for_its_next_cost(case: Case) {
    let base = KeyClient::new(&case, total(5));
    for (key, next_cost, expected) in [("fits", 2, None), ("exceeds", 3, Some(Banned))] {
        let client = base.with_key(key);
        let stamp = client.reserve(1, 3, 3).await;
        let commit = Op::Settle { stamp, charged: 3, actual: 3, ban: HOUR };
        let decision = client.send(commit, Some(Reservation::Close { id: 1, next_cost })).await;
        assert_eq!(decision.reason(), expected, "next_cost {next_cost}");
    }
}

pub(super) async fn a_reset_ends_open_reservations(case: Case) {
    let client = KeyClient::new(&case, total(5));
    let stamp = client.reserve(1, 5, 5).await;
    assert_decision(client.send(Op::Reset, None).await, None, 5);
    client.charge(5).await;
    assert_true_wait(client.peek().await);
    let refund = Op::Settle { stamp, charged: 5, actual: 0, ban: HOUR };
    assert_decision(client.send(refund, close_with_id(1)).await, Some(RateLimited), 0);
}

pub(super) async fn requests_in_flight_cause_a_retry_and_no_ban(case: Case) {
    let app =
        case.app(total(3), |layer| layer.count_if(|response| response.status == 401).ban(HOUR));
    let in_flight = JoinSet::from_iter((0..2).map(|_| app.from(CLIENT, "hold=1")));
    app.comes_to(1, None).await;
    assert_eq!(app.statuses(["status=401"]).await, [401]);
    let rejection = app.from(CLIENT, "").await;
    assert_eq!(rejection.extensions().get(), Some(&RateLimited));
    assert_eq!(header(&rejection, "retry-after"), Some(1));
    app.release.add_permits(2);
    in_flight.join_all().await;
    app.comes_to(2, None).await;
}
