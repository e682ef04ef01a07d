//! Cases for calendar limits.
#![expect(clippy::disallowed_methods, reason = "the backend under test follows the real calendar")]

use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::{
    app::{Case, total},
    key_client::{HOUR, KeyClient, NO_BAN, assert_decision, assert_near},
};
use crate::{Calendar, Quota, Reason::RateLimited, backend::Op};

/// A daily quota whose running period ends after `time_left`.
fn build_daily_quota(count: u64, time_left: Duration) -> Quota {
    let calendar = Calendar::day().starting(SystemTime::now() + time_left);
    Quota::calendar(count, calendar.expect("the anniversary is within a day of now"))
}

pub(super) async fn a_calendar_limit_rejects_until_its_period_ends(case: Case) {
    let daily = build_daily_quota(5, 10 * HOUR);
    let client = KeyClient::new(&case, total(100).and(daily));
    let stamp = client.charge(4).await;
    let rejection = client.acquire(2, NO_BAN).await;
    assert_decision(rejection, Some(RateLimited), 1);
    assert_near(rejection.retry_after(), 10 * HOUR);
    assert_decision(client.with_quota(total(100)).peek().await, None, 96);

    assert_decision(client.settle(stamp, 4, 8).await, Some(RateLimited), 0);
    let usage = client.with_quota(daily).read_usage().await;
    assert_eq!((usage.used, usage.overage(), usage.previous), (8, 3, Some(0)));
    assert_near(Some(usage.reset), 10 * HOUR);
    assert_decision(client.settle(stamp, 8, 0).await, None, 5);
}

pub(super) async fn a_calendar_limit_counts_in_64_bits(case: Case) {
    let client = KeyClient::new(&case, build_daily_quota(9_000_000_000, 10 * HOUR));
    assert_decision(client.acquire(4_000_000_000, NO_BAN).await, None, 5_000_000_000);
    let usage = client.read_usage().await;
    assert_eq!((usage.limit, usage.used), (9_000_000_000, 4_000_000_000));
}

pub(super) async fn the_previous_period_stays_readable(case: Case) {
    let (base, mut time_left) = (KeyClient::new(&case, total(10)), Duration::from_secs(3));
    // If a slow machine misses the end of the period, it tries again with a later one.
    let (client, stamp) = loop {
        let deadline = SystemTime::now() + time_left / 2;
        let key = format!("attempt-{}", time_left.as_secs());
        let client = base.with_key(&key).with_quota(build_daily_quota(10, time_left));
        let stamp = client.charge(7).await;
        if SystemTime::now() < deadline {
            break (client, stamp);
        }
        time_left *= 2;
        assert!(time_left < Duration::from_mins(1), "a charge took over 24 s");
    };
    sleep(time_left / 2).await;
    client.wait_until("a new period", |peek| peek.allowance.remaining_u64() == 10).await;
    let read_totals = async || {
        let usage = client.read_usage().await;
        (usage.used, usage.previous)
    };
    assert_eq!(read_totals().await, (0, Some(7)));

    client.charge(2).await;
    // A late refund comes out of the charge's own period.
    assert_decision(client.settle(stamp, 7, 4).await, None, 8);
    assert_eq!(read_totals().await, (2, Some(4)));
    assert_decision(client.send(Op::Reset, None).await, None, 10);
    assert_eq!(read_totals().await, (0, Some(4)));
}

pub(super) async fn only_known_limits_fix_the_end_of_a_period(case: Case) {
    let client = KeyClient::new(&case, build_daily_quota(10, 10 * HOUR));
    let other_quota = build_daily_quota(10, 2 * HOUR);
    client.with_guess(other_quota).charge(3).await;
    client.charge(1).await;
    for reader in [client.with_quota(other_quota), client] {
        let usage = reader.read_usage().await;
        assert_eq!(usage.used, 4);
        assert_near(Some(usage.reset), 10 * HOUR);
    }
}
