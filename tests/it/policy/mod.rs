mod calendars;
mod costs;
mod file;
mod growth;
mod reload;
mod rules;
mod settings;
mod spellings;
mod stages;

use axum::Router;
use tower_weir::{Clock, PolicyLayer};

use crate::support::*;

fn layer(yaml: &str) -> PolicyLayer {
    PolicyLayer::builder().clock(Clock::tokio()).build(yaml.parse().unwrap()).unwrap()
}

/// `/status/N` answers with that status, and any other path with 200.
fn app(layer: &PolicyLayer) -> Router {
    let answer = |axum::extract::Path(status)| async move {
        axum::http::StatusCode::from_u16(status).unwrap()
    };
    open().route("/status/{status}", axum::routing::any(answer)).layer(layer.clone())
}
