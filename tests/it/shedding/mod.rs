mod behaviour;
#[cfg(feature = "policy")]
mod policy;
mod servers;

use std::time::Duration;

use axum::{Router, extract::Path, http::request::Builder, routing::get};
use tokio::task::JoinHandle;

use crate::support::{MS, status};

/// `/NAME/MILLISECONDS` takes that long.
fn slow() -> Router {
    let sleep = |Path((_, ms)): Path<(String, u64)>| tokio::time::sleep(Duration::from_millis(ms));
    Router::new().route("/{name}/{ms}", get(sleep))
}

/// Sends a request, and lets it reach the layer.
async fn start(app: &Router, request: Builder) -> JoinHandle<u16> {
    let app = app.clone();
    let task = tokio::spawn(async move { status(&app, request).await });
    tokio::time::sleep(MS).await;
    task
}
