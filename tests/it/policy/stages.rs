//! One policy on both sides of authentication.

use std::sync::{Arc, Mutex};

use axum::{
    extract::Request,
    http::StatusCode,
    middleware::{Next, from_fn, map_request},
    response::{IntoResponse, Response},
};
use tower_weir::key;

use super::*;

const FILE: &str = "rules:
  - { name: api, key: user, limits: 2/h }
  - { name: flood, before_auth: true, limits: 4/h }";

#[derive(Clone)]
struct User(String);

async fn authenticate(mut request: Request, next: Next) -> Response {
    let Some(name) = request.uri().query().map(str::to_owned) else {
        return StatusCode::UNAUTHORIZED.into_response();
    };
    request.extensions_mut().insert(User(name));
    next.run(request).await
}

/// A policy, and the rule and key of each decision.
fn watched() -> (PolicyLayer, Arc<Mutex<Vec<String>>>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sink = seen.clone();
    let builder = PolicyLayer::builder().on_decision(move |event| {
        sink.lock().unwrap().push(format!("{} {}", event.name, event.key.unwrap().reveal()));
    });
    let builder = builder.key("user", key::extension(|user: &User| user.0.clone()));
    (builder.build(FILE.parse().unwrap()).unwrap(), seen)
}

#[tokio::test]
async fn each_rule_runs_on_its_own_side() {
    let (policy, seen) = watched();
    let app = open().layer(policy.around(from_fn(authenticate)));
    let requests = ["/?ann", "/", "/?ann", "/?ann", "/?bob", "/"].map(get);
    assert_eq!(statuses(&app, requests).await, [200, 401, 200, 429, 429, 429]);
    assert_eq!(seen.lock().unwrap()[..3], ["flood 10.0.0.1", "api ann", "flood 10.0.0.1"]);
}

#[tokio::test]
async fn no_wiring_skips_or_repeats_a_rule() {
    let wirings: [fn(PolicyLayer) -> Router; 5] = [
        |it| open().layer(it).layer(from_fn(authenticate)),
        |it| open().layer(it.clone()).layer(it.around(from_fn(authenticate))),
        |it| open().layer(it.around(from_fn(authenticate))).layer(it),
        |it| open().layer(it.around(from_fn(authenticate))).layer(it.around(from_fn(authenticate))),
        |it| open().layer(it.around(watched().0.around(from_fn(authenticate)))),
    ];
    let logs = Logs::capture();
    for wire in wirings {
        let (policy, seen) = watched();
        assert_eq!(status(&wire(policy), get("/?ann")).await, 200);
        let mut seen = seen.lock().unwrap();
        seen.sort();
        assert!(seen.len() == 2 && seen[0].starts_with("api") && seen[1].starts_with("flood"));
    }
    assert_eq!(logs.count("policy.around(auth)"), 1);
}

#[tokio::test]
async fn a_reload_during_authentication_applies_to_the_next_request() {
    let (policy, seen) = watched();
    let handle = policy.clone();
    let swap_sides = map_request(move |request: Request| {
        let file = "rules:
          - { name: api, before_auth: true, key: user, limits: 2/h }
          - { name: flood, limits: 4/h }";
        handle.reload(file.parse().unwrap()).unwrap();
        async { request }
    });
    let app = open().layer(policy.around(swap_sides));
    assert_eq!(statuses(&app, [get("/"), get("/")]).await, [200, 200]);
    assert_eq!(
        *seen.lock().unwrap(),
        ["flood 10.0.0.1", "api 10.0.0.1", "api 10.0.0.1", "flood 10.0.0.1"]
    );
}
