//! What real upstreams, networks and editors do to a policy's inputs.

use axum::Router;
use tower_weir::{ClientIp, Clock, PolicyLayer, key};

use crate::support::*;

fn build(policy: &str) -> (Router, PolicyLayer) {
    let builder = PolicyLayer::builder().key("user", key::header("x-user").unwrap());
    let layer = builder.clock(Clock::tokio()).build(policy.parse().unwrap()).unwrap();
    (open().layer(layer.clone()), layer)
}

#[tokio::test]
async fn every_spelling_that_an_upstream_routes_to_the_handler_is_limited() {
    let (app, _) = build("rules: [{ name: a, paths: [/login, /Café/Menu], limits: 1/h }]");
    assert_eq!(status(&app, get("/login")).await, 200);
    for path in [
        "/LOGIN",
        "/Login/",
        "/%4cogin",
        "/login;jsessionid=1",
        "/a/..;/login",
        "/;x/login",
        "/a%5c..%5clogin",
        "/a\\..\\login",
        "/login.",
        "/login%20",
        "/caf%C3%89/menu",
    ] {
        assert_eq!(status(&app, get(path)).await, 429, "{path}");
    }
    assert_eq!(
        statuses(&app, [get("/logins"), get("/login.css"), get("/a;/login")]).await,
        [200; 3]
    );
}

#[tokio::test]
async fn an_exemption_needs_every_reading_to_match() {
    let (app, _) =
        build("exempt: { paths: [/healthz, '/Pub/{*rest}'] }\nrules: [{ name: a, limits: 1/h }]");
    assert_eq!(
        statuses(&app, [get("/"), get("/healthz"), get("/Pub/A.css"), get("/Pub/a;v=1")]).await,
        [200; 4]
    );
    for path in ["/HEALTHZ", "/healthz;x", "/pub/a", "/Pub/..;/admin", "/Pub/..%5cadmin"] {
        assert_eq!(status(&app, get(path)).await, 429, "{path}");
    }
}

#[tokio::test]
async fn translated_and_cloudfront_addresses_are_each_their_own_client() {
    let app = open().layer(limit(ClientIp::peer(), 1));
    let peers = [
        "64:ff9b::192.0.2.1",
        "64:ff9b::192.0.2.2",
        "64:ff9b:1::1",
        "64:ff9b:1::2",
        "2001:0:1:2::1",
        "2001:0:1:2::2",
    ];
    assert_eq!(statuses(&app, peers.map(from)).await, [200; 6]);
    assert_eq!(status(&app, from("192.0.2.1")).await, 429);

    let viewer =
        ClientIp::behind(["10.0.0.1"]).unwrap().header("CloudFront-Viewer-Address").unwrap();
    let app = open().layer(limit(viewer, 1));
    let clients = [
        "2001:db8:1:1:a:b:c:d:46532",
        "2001:db8:1:2:a:b:c:d:46532",
        "192.0.2.1:80",
        "2001:db8::1:2:3:4:443",
        "2001:db8::5:6:7:8:443",
        "2001:db8:1:1::9:1",
        "192.0.2.1:81",
    ];
    let requests = clients.map(|client| get("/").header("cloudfront-viewer-address", client));
    assert_eq!(statuses(&app, requests).await, [200, 200, 200, 200, 429, 429, 429]);
}

#[tokio::test]
async fn a_user_that_no_request_has_is_warned_of_once() {
    let logs = Logs::capture();
    let rules = "rules: [{ name: a, key: user or ip, limits: 99/h }, { name: b, key: user or ip, limits: 99/h }]";
    for (has_a_user, warnings) in [(true, 0), (false, 1)] {
        let (app, _) = build(rules);
        if has_a_user {
            status(&app, get("/").header("x-user", "ann")).await;
        }
        for _ in 0..50 {
            status(&app, get("/")).await;
        }
        assert_eq!(logs.count("the policy's key \"user\""), warnings);
    }
}

#[tokio::test(start_paused = true)]
async fn a_ban_outlives_a_brief_absence_of_its_rule() {
    let first = "rules:\n- { name: a, limits: 99/min }\n";
    let half = format!("{first}- name: login\n  limits: 1/min\n");
    let whole = format!("{half}  algorithm: sliding-log\n  ban: 1h\n");
    for (between, pause, expected) in [(first, 2, 429), (&half, 2, 429), (first, 61, 200)] {
        let (app, layer) = build(&whole);
        assert_eq!(statuses(&app, [get("/"), get("/")]).await, [200, 429]);
        layer.reload(between.parse().unwrap()).unwrap();
        tokio::time::sleep(pause * SECOND).await;
        layer.reload(whole.parse().unwrap()).unwrap();
        tokio::time::sleep(120 * SECOND).await;
        assert_eq!(status(&app, get("/")).await, expected);
    }
}
