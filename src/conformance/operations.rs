//! Cases for single operations under ordinary limits.

use std::time::Duration;

use super::{
    app::{Case, MS, total},
    key_client::{HOUR, KeyClient, NO_BAN, assert_decision, assert_near},
};
use crate::{
    Decision, Quota,
    Reason::{Banned, RateLimited, TooCostly},
    backend::Op,
};

pub(super) async fn a_block_keeps_the_later_deadline(case: Case) {
    let client = KeyClient::new(&case, total(10));
    for (duration, expected) in [(HOUR, HOUR), (HOUR / 2, HOUR), (2 * HOUR, 2 * HOUR)] {
        let decision = client.send(Op::Block { duration }, None).await;
        assert_eq!(decision.reason(), Some(Banned));
        assert_near(decision.retry_after(), expected);
    }
    assert_eq!(client.acquire(1, NO_BAN).await.reason(), Some(Banned));
    assert_decision(client.with_key("second").acquire(1, NO_BAN).await, None, 9);
    assert_decision(client.send(Op::Reset, None).await, None, 10);
}

pub(super) async fn a_block_expires_and_keeps_the_usage(case: Case) {
    let client = KeyClient::new(&case, total(10));
    client.charge(3).await;
    let decision = client.send(Op::Block { duration: 300 * MS }, None).await;
    assert_eq!(decision.reason(), Some(Banned));
    client.wait_until("the block to expire", Decision::is_admitted).await;
    assert_decision(client.peek().await, None, 7);
}

pub(super) async fn a_quote_tests_its_cost_and_charges_nothing(case: Case) {
    let client = KeyClient::new(&case, total(10));
    client.charge(7).await;
    for (cost, reason) in [(3, None), (4, Some(RateLimited)), (11, Some(TooCostly)), (3, None)] {
        let decision = client.quote(cost).await;
        assert_decision(decision, reason, 3);
        assert_eq!(decision.retry_after().is_some(), reason == Some(RateLimited), "cost {cost}");
    }
    assert_decision(client.acquire(3, NO_BAN).await, None, 0);
}

pub(super) async fn a_refund_from_before_a_reset_has_no_effect(case: Case) {
    let client = KeyClient::new(&case, total(10));
    let before_reset = client.charge(6).await;
    assert_decision(client.send(Op::Reset, None).await, None, 10);
    let after_reset = client.charge(8).await;
    assert_decision(client.settle(before_reset, 6, 0).await, None, 2);
    assert_decision(client.settle(after_reset, 8, 0).await, None, 10);
}

pub(super) async fn a_settlement_bans_only_a_full_key(case: Case) {
    let client = KeyClient::new(&case, total(10));
    let stamp = client.charge(1).await;
    let settle =
        |charged, actual, ban| client.send(Op::Settle { stamp, charged, actual, ban }, None);
    assert_decision(settle(1, 9, HOUR).await, None, 1);
    assert_decision(settle(9, 10, NO_BAN).await, Some(RateLimited), 0);
    assert_eq!(settle(10, 10, HOUR).await.reason(), Some(Banned));
    // A running ban is not extended, and a refund does not lift it.
    assert_eq!(settle(10, 10, 2 * HOUR).await.reason(), Some(Banned));
    let refunded = settle(10, 0, NO_BAN).await;
    assert_eq!(refunded.reason(), Some(Banned));
    assert_near(refunded.retry_after(), HOUR);
}

pub(super) async fn usage_includes_the_overage(case: Case) {
    let client = KeyClient::new(&case, total(10));
    let stamp = client.charge(4).await;
    for (charged, actual, overage) in [(4, 4, 0), (4, 25, 15), (25, 12, 2), (12, 0, 0)] {
        assert!(client.settle(stamp, charged, actual).await.allowance().is_some());
        let usage = client.read_usage().await;
        assert_eq!(
            (usage.limit, usage.used, usage.overage(), usage.previous),
            (10, actual.into(), overage, None)
        );
    }
}

pub(super) async fn guessed_limits_create_no_debt(case: Case) {
    let period = Duration::from_millis(500);
    let client = KeyClient::new(&case, Quota::per(500, period));
    let guess = client.with_guess(Quota::per(1, period));
    let stamp = guess.charge(1).await;
    assert_eq!(guess.settle(stamp, 1, 1_000).await.reason(), Some(RateLimited));
    // At the guessed rate this would take over four minutes.
    client.wait_until("an admission under the real quota", Decision::is_admitted).await;
}
