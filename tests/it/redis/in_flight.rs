//! The in-flight cap's direct limiter, across instances.

use tokio::time::timeout;
use tower_weir::{InFlightLimiter, Reason};

use super::*;

fn instance(server: &Server) -> InFlightLimiter {
    let limiter = InFlightLimiter::per_key(1).total(3).queue(1, 20 * SECOND);
    limiter.redis(&strict(&server.url()).build().unwrap(), "exports").unwrap()
}

async fn refusal(limiter: &InFlightLimiter, key: &str) -> Option<Reason> {
    limiter.try_acquire(key).await.err().map(|rejection| rejection.reason())
}

#[tokio::test]
async fn permits_and_plans_count_across_instances() {
    let server = Server::start();
    let (one, two) = (instance(&server), instance(&server));
    let first = one.try_acquire("ann").await.unwrap();
    assert_eq!(refusal(&two, "ann").await, Some(Reason::TooManyInFlight));

    let pro = two.clone().with_max(2);
    let second = pro.try_acquire("ann").await.unwrap();
    assert_eq!(refusal(&pro, "ann").await, Some(Reason::TooManyInFlight));
    let third = two.try_acquire("bob").await.unwrap();
    assert_eq!(refusal(&one, "cat").await, Some(Reason::Overloaded));

    drop((first, second, third));
    wait_until_async("nothing is left", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn acquire_waits_for_a_permit_that_another_instance_holds() {
    let server = Server::start();
    let (one, two) = (instance(&server), instance(&server));
    let held = one.acquire("ann").await.unwrap();
    let mut waiter = Box::pin(two.acquire("ann"));
    assert!(timeout(200 * MS, &mut waiter).await.is_err());
    drop(held);
    let _permit = waiter.await.unwrap();
    assert_eq!(refusal(&one, "ann").await, Some(Reason::TooManyInFlight));
}
