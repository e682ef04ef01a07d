//! A callback that panics while a handler's panic unwinds must not abort the process.

use axum::{Router, body::Body};
use tower_weir::{CircuitBreaker, CircuitBreakerLayer, breaker::State, key};

use crate::support::*;

async fn panic_in_handler() -> &'static str {
    panic!("the handler failed")
}

async fn panic_in_body() -> Body {
    Body::from_stream(futures_util::stream::once(async {
        Ok::<_, std::io::Error>(panic_in_handler().await)
    }))
}

fn build_panicking_breaker() -> CircuitBreaker {
    let builder = CircuitBreaker::builder().consecutive_failures(1);
    builder.on_change(|_| panic!("on_change failed")).build().unwrap()
}

async fn assert_request_panics(app: Router) {
    let task = tokio::spawn(async move { text(send(&app, get("/")).await).await });
    assert!(task.await.unwrap_err().is_panic());
}

#[tokio::test]
async fn a_panic_in_on_change_fails_one_task() {
    for app in [Router::new().fallback(panic_in_handler), Router::new().fallback(panic_in_body)] {
        let breaker = build_panicking_breaker();
        let layer = CircuitBreakerLayer::new(breaker.clone()).clients(key::global());
        assert_request_panics(app.layer(layer)).await;
        assert_eq!(breaker.state(), State::Open);
    }

    let breaker = build_panicking_breaker();
    let handle = breaker.clone();
    let call = async move { handle.call(async { Ok::<_, ()>(panic_in_handler().await) }).await };
    assert!(tokio::spawn(call).await.unwrap_err().is_panic());
    assert_eq!(breaker.state(), State::Open);
}

#[tokio::test]
async fn a_panic_in_a_classifier_fails_one_task() {
    for app in [Router::new().fallback(panic_in_handler), Router::new().fallback(panic_in_body)] {
        let layer = CircuitBreakerLayer::new(CircuitBreaker::default()).classify(|observed| {
            assert!(!matches!(observed, tower_weir::breaker::Observed::Error));
            observed.outcome()
        });
        assert_request_panics(app.layer(layer)).await;
    }
}
