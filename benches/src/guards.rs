//! The time that the breaker, the in-flight caps and shedding add to a request.

use tower::limit::ConcurrencyLimitLayer;
use tower_weir::{
    CircuitBreaker, CircuitBreakerLayer, InFlightLimitLayer, Quota, RateLimitLayer, ShedLayer,
};

use crate::{layer::added, service::*, timing::*};

pub fn run() {
    let peers: Vec<_> = picks(10_000, 1 << 16).map(ip).collect();
    let from = |at: usize| request(peers[at % peers.len()]);
    let bare = || drive(Hello, 200, from);
    let resilience =
        || tower_resilience_circuitbreaker::CircuitBreakerLayer::builder().build().unwrap();
    table(&["ns added", "tower-weir", "the other"]);
    for (threads, on) in [(1, "1 thread"), (2, "2 threads")] {
        added(
            &format!("closed breaker and tower-resilience's, {on}"),
            threads,
            [
                &bare,
                &|| drive(around(CircuitBreakerLayer::new(CircuitBreaker::default())), 200, from),
                &|| drive(around(resilience()), 200, from),
            ],
        );
        added(
            &format!("shedding and our own rate limit, {on}"),
            threads,
            [&bare, &|| drive(around(ShedLayer::new()), 200, from), &|| {
                drive(around(RateLimitLayer::per_ip(Quota::per_minute(5_000))), 200, from)
            }],
        );
        added(
            &format!("shared cap and tower's ConcurrencyLimit, {on}"),
            threads,
            [&bare, &|| drive(around(InFlightLimitLayer::new(100)), 200, from), &|| {
                drive(around(ConcurrencyLimitLayer::new(100)), 200, from)
            }],
        );
    }
}
