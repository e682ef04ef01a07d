//! Metered APIs. Most cases run twice: in memory, and on a real Redis.

/// Makes the tests `in_memory` and `on_redis` of each `async fn(Fleet)`.
macro_rules! on_each_backend {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            #[tokio::test]
            async fn in_memory() {
                super::$case(super::Fleet::Memory(Default::default())).await;
            }

            #[cfg(feature = "redis")]
            #[tokio::test]
            async fn on_redis() {
                super::$case(super::Fleet::Redis(super::Server::start())).await;
            }
        }
    )+};
}

mod billing;
mod calendar;
mod charges;
#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../../examples/llm.rs"]
mod llm;
mod logins;
mod operators;
mod plans;
#[cfg(feature = "redis")]
mod redis_calls;
mod reservations;
mod streams;

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{Router, body::Body, response::Response};
use tower::ServiceExt;
use tower_weir::{
    Backend, Charge, KeyExtractor, Limiter, Memory, Quota, RateLimitLayer, Reason, SlidingWindow,
    key,
};
#[cfg(feature = "redis")]
use tower_weir::{
    Redis, RedisStore,
    backend::redis::{Builder, OnFailure},
};

#[cfg(feature = "redis")]
use crate::support::server::Server;
use crate::support::*;

type Store = Arc<dyn Backend>;

enum Fleet {
    Memory(RefCell<HashMap<String, Store>>),
    #[cfg(feature = "redis")]
    Redis(Server),
}

impl Fleet {
    /// A new instance's backend for the limit `name`. On Redis it has a connection of its own.
    fn backend(&self, name: &str, quota: Quota) -> Store {
        match self {
            Self::Memory(tables) => {
                let new = || Arc::new(Memory::new(SlidingWindow::default(), quota)) as Store;
                tables.borrow_mut().entry(name.into()).or_insert_with(new).clone()
            }
            #[cfg(feature = "redis")]
            Self::Redis(server) => on(&strict(&server.url()).build().unwrap(), name, quota),
        }
    }

    fn limiter(&self, name: &str, quota: Quota) -> Limiter<Store> {
        Limiter::new(self.backend(name, quota))
    }

    fn layer(&self, name: &str, quota: Quota) -> RateLimitLayer<impl KeyExtractor + use<>, Store> {
        as_ann(self.backend(name, quota)).name(name)
    }
}

/// It never stands in for Redis, so that every answer came from there.
#[cfg(feature = "redis")]
fn strict(url: &str) -> Builder {
    RedisStore::builder(url).timeout(20 * SECOND).on_failure(OnFailure::Refuse)
}

#[cfg(feature = "redis")]
fn on(store: &RedisStore, name: &str, quota: Quota) -> Store {
    Arc::new(Redis::new(store, name, SlidingWindow::default(), quota))
}

fn as_ann(backend: Store) -> RateLimitLayer<impl KeyExtractor, Store> {
    RateLimitLayer::new(key::from_fn(|_| Some("ann")), backend)
}

async fn used(limiter: &Limiter<Store>, key: &str) -> u64 {
    limiter.usage(key).await.unwrap()[0].used
}

async fn until_used(limiter: &Limiter<Store>, key: &str, expected: u64) {
    let what = format!("{key} has used {expected} of {limiter:?}");
    wait_until_async(&what, async || used(limiter, key).await == expected).await;
}

fn retry_after(response: &Response) -> u64 {
    assert_eq!(response.status(), 429);
    header(response, "retry-after").parse().unwrap()
}

/// Asks the LLM example, as "ann" of "acme", for so many chunks of so many tokens.
async fn complete(app: &Router, chunks: usize, tokens: usize) -> Response {
    let request = http::Request::post("/v1/complete").header("authorization", "Bearer sk-ann");
    let prompt = format!("{} ", "x".repeat(tokens)).repeat(chunks);
    let response = app.clone().oneshot(request.body(Body::from(prompt)).unwrap()).await.unwrap();
    assert_eq!(response.status(), 200);
    response
}

/// An app whose handler keeps each request's charge, as a stream that is still running would.
fn keep_charges<K: KeyExtractor>(
    layer: RateLimitLayer<K, Store>,
) -> (Router, Arc<Mutex<Vec<Charge>>>) {
    let charges = Arc::<Mutex<Vec<Charge>>>::default();
    let kept = charges.clone();
    let handler = move |charge: Charge| async move { kept.lock().unwrap().push(charge) };
    (Router::new().fallback(handler).layer(layer), charges)
}
