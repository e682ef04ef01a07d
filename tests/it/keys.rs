use std::net::IpAddr;

use axum::{Router, http::request::Builder, routing};
use proptest::{prelude::*, test_runner::RngSeed};
use tower_weir::{
    ClientIp, KeyExtractor,
    key::{self, Key, OnMissing, Peer},
};

use crate::support::*;

fn proxied() -> ClientIp {
    ClientIp::behind(["10.0.0.0/8"]).unwrap()
}

fn client(ip: &ClientIp, name: &str, lines: &[&str]) -> String {
    let request = lines.iter().fold(get("/"), |request, line| request.header(name, *line));
    ip.address(&request.body(()).unwrap().into_parts().0).unwrap().to_string()
}

fn key_of(extractor: impl KeyExtractor, request: Builder) -> Key {
    limit(extractor, 1)
        .on_missing_key(OnMissing::Share)
        .key(&request.body(()).unwrap().into_parts().0)
}

#[test]
fn x_forwarded_for_is_walked_from_the_right() {
    let cases: &[(&[&str], &str)] = &[
        (&[], "10.0.0.1"),
        (&[""], "10.0.0.1"),
        (&["203.0.113.7:50001"], "203.0.113.7"),
        (&["198.51.100.1, 203.0.113.7"], "203.0.113.7"),
        (&["198.51.100.1", "203.0.113.7,10.1.1.1", "10.2.2.2"], "203.0.113.7"),
        (&["203.0.113.7 10.1.1.1,,\t"], "203.0.113.7"),
        (&["unknown, 203.0.113.7"], "203.0.113.7"),
        (&["198.51.100.1, unknown"], "10.0.0.1"),
        (&["198.51.100.1, 1.2.3.4:x, 10.1.1.1"], "10.1.1.1"),
        (&["198.51.100.1, [::1]80"], "10.0.0.1"),
        (&["198.51.100.1, 1.2.3.04"], "10.0.0.1"),
        (&["198.51.100.1, 1.2.3.256"], "10.0.0.1"),
        (&["10.3.3.3, 10.1.1.1"], "10.3.3.3"),
        (&["[2001:db8::9]:443"], "2001:db8::9"),
        (&["2001:db8::9"], "2001:db8::9"),
        (&["::ffff:203.0.113.7, [::ffff:10.1.1.1]"], "203.0.113.7"),
    ];
    for (lines, expected) in cases {
        assert_eq!(client(&proxied(), "x-forwarded-for", lines), *expected, "{lines:?}");
    }
}

#[test]
fn forwarded_is_read_whatever_the_client_put_before_it() {
    let cases = [
        ("for=203.0.113.7", "203.0.113.7"),
        (
            "for=198.51.100.1, proto=https;For=\"[2001:db8::9]:443\";by=_a, for=10.1.1.1",
            "2001:db8::9",
        ),
        ("for=\"198.51.100.1, for=203.0.113.7", "203.0.113.7"),
        ("for=203.0.113.7;host=\"a,for=198.51.100.1;\\\",\"", "203.0.113.7"),
        ("for=203.0.113.7;host=\"a\\\\\",, for=10.1.1.1", "203.0.113.7"),
        ("for=\"203.0.113.7:_hidden\"", "203.0.113.7"),
        ("for=198.51.100.1, for=_hidden", "10.0.0.1"),
        ("for=198.51.100.1, by=10.0.0.1", "10.0.0.1"),
        ("for=198.51.100.1;for=203.0.113.7", "10.0.0.1"),
    ];
    for (line, expected) in cases {
        assert_eq!(
            client(&proxied().header("Forwarded").unwrap(), "forwarded", &[line]),
            expected,
            "{line}"
        );
    }
}

#[test]
fn hops_and_one_address_headers() {
    let chain = ["198.51.100.1, 203.0.113.7, 192.0.2.4"];
    for (hops, expected) in
        ["10.0.0.1", "192.0.2.4", "203.0.113.7", "198.51.100.1", "10.0.0.1"].iter().enumerate()
    {
        assert_eq!(client(&ClientIp::behind_hops(hops), "x-forwarded-for", &chain), *expected);
    }
    let real_ip =
        |ip: ClientIp, lines| client(&ip.header("x-real-ip").unwrap(), "x-real-ip", lines);
    assert_eq!(real_ip(proxied(), &["198.51.100.1", "10.5.5.5"]), "10.5.5.5");
    assert_eq!(real_ip(proxied(), &["junk"]), "10.0.0.1");
    assert_eq!(real_ip(ClientIp::behind_hops(1), &["203.0.113.7"]), "203.0.113.7");
    assert_eq!(real_ip(ClientIp::behind_hops(0), &["203.0.113.7"]), "10.0.0.1");
    let mapped = ClientIp::behind(["::ffff:10.0.0.0/104"]).unwrap();
    assert_eq!(client(&mapped, "x-forwarded-for", &["203.0.113.7"]), "203.0.113.7");
    assert_eq!(
        client(&proxied().header("forwarded").unwrap(), "x-forwarded-for", &chain),
        "10.0.0.1"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nothing_a_client_sends_changes_its_address(junk in r#"(for=|[0-9a-f.:,; "\\\[\]]){0,40}"#) {
        let listed = client(&proxied(), "x-forwarded-for", &[&format!("{junk}, 203.0.113.7")]);
        let standard = proxied().header("forwarded").unwrap();
        let named = client(&standard, "forwarded", &[&format!("{junk}, for=\"203.0.113.7:1\"")]);
        prop_assert_eq!([listed, named], ["203.0.113.7"; 2]);
    }
}

#[tokio::test]
async fn an_untrusted_peer_is_not_believed_and_a_private_one_earns_one_warning() {
    let (logs, app) = (Logs::capture(), open().layer(limit(proxied(), 1)));
    let forged = |peer, ip| from(peer).header("x-forwarded-for", ip);
    let public = [forged("192.0.2.4", "198.51.100.1"), forged("192.0.2.4", "198.51.100.2")];
    assert_eq!(statuses(&app, public).await, [200, 429]);
    assert_eq!(status(&app, from("192.168.0.9").header("accept", "*/*")).await, 200);
    assert_eq!(logs.count("ClientIp::behind"), 0);
    let private = [forged("192.168.0.1", "198.51.100.1"), forged("192.168.0.1", "198.51.100.2")];
    assert_eq!(statuses(&app, private).await, [200, 429]);
    assert_eq!(logs.count("ClientIp::behind"), 1);

    for (seen, peer) in (2..).zip(["127.0.0.1", "169.254.0.1", "::1", "fd00::1", "fe80::1"]) {
        send(&open().layer(limit(proxied(), 1)), from(peer).header("x-real-ip", "::2")).await;
        assert_eq!(logs.count("ClientIp::behind"), seen, "{peer}");
    }
}

#[tokio::test]
async fn ipv6_clients_are_grouped_by_prefix() {
    let peers = ["2001:db8:0:1::1", "2001:db8:0:1::2", "2001:db8:0:1::3", "2001:db8:0:2::1"];
    let expected = [(64, [200, 200, 429, 200]), (56, [200, 200, 429, 429]), (128, [200; 4])];
    for (bits, expected) in expected {
        let app = open().layer(limit(ClientIp::peer().ipv6_prefix(bits).unwrap(), 2));
        assert_eq!(statuses(&app, peers.map(from)).await, expected);
    }
    let app = open().layer(limit(ClientIp::peer(), 1));
    let mapped = ["192.0.2.1", "::ffff:192.0.2.1", "::ffff:192.0.2.2"].map(from);
    assert_eq!(statuses(&app, mapped).await, [200, 429, 200]);
}

#[tokio::test]
async fn a_unix_socket_peer_is_believed_only_if_listed() {
    let request = |ip| Builder::new().extension(Peer::Unix).header("x-forwarded-for", ip);
    for (trusted, expected) in [("unix", [200, 200, 429]), ("10.0.0.0/8", [200, 429, 429])] {
        let app = open().layer(limit(ClientIp::behind([trusted]).unwrap(), 1));
        assert_eq!(
            statuses(&app, ["192.0.2.1", "192.0.2.2", "192.0.2.1"].map(request)).await,
            expected
        );
    }
}

#[tokio::test]
async fn a_missing_key_is_never_unlimited_by_default() {
    let api_key = || key::header("x-api-key").unwrap();
    let requests = || ["192.0.2.1", "192.0.2.1", "192.0.2.2"].map(from);
    let cases = [
        (OnMissing::default(), [200, 429, 200]),
        (OnMissing::Share, [200, 429, 429]),
        (OnMissing::Refuse, [400; 3]),
        (OnMissing::Skip, [200; 3]),
    ];
    for (on_missing, expected) in cases {
        let app = open().layer(limit(api_key(), 1).on_missing_key(on_missing));
        assert_eq!(statuses(&app, requests()).await, expected);
    }
    let app = open().layer(limit(api_key().or(ClientIp::peer()), 1));
    assert_eq!(statuses(&app, requests()).await, [200, 429, 200]);
}

#[test]
fn combined_keys_keep_their_borders_and_branches() {
    let (a, b) = (|| key::query("a"), || key::query("b"));
    assert_ne!(key_of(a().and(b()), get("/?a=x:y&b=z")), key_of(a().and(b()), get("/?a=x&b=y:z")));
    assert_ne!(key_of(a().and(b()), get("/?a=ab&b=c")), key_of(a().and(b()), get("/?a=a&b=bc")));
    let nested = || a().or(b()).or(key::query("c"));
    let keys = ["/?a=1", "/?b=1", "/?c=1", "/"].map(|uri| key_of(nested(), get(uri)));
    assert_eq!(std::collections::HashSet::from(keys).len(), 4);
    let or_ip = || a().or(ClientIp::peer());
    assert_ne!(key_of(or_ip(), get("/?a=10.0.0.1")), key_of(or_ip(), get("/")));
    let long = format!("/?a={}", "x".repeat(300));
    assert_eq!(key_of(a().and(b()).or(ClientIp::peer()), get(&long)).reveal(), "10.0.0.1");
    assert_eq!(key_of(a().and(key::method()), get(&long)).reveal(), format!("{} GET", &long[4..]));
}

#[test]
fn every_spelling_of_a_value_is_one_key_and_a_repeated_field_is_missing() {
    let query = |uri| key_of(key::query("k"), get(uri)).reveal();
    assert_eq!(
        ["/?k=a+b", "/?x=1&%6b=%61%20b", "/?k=a&k=b", "/?k="].map(query),
        ["a b", "a b", "", ""]
    );
    let cookie = |line| key_of(key::cookie("id"), get("/").header("cookie", line)).reveal();
    assert_eq!(["a=1; id=x", "id=\"%78\"", "id=x; id=y", "xid=x"].map(cookie), ["x", "x", "", ""]);
    let twice = get("/").header("k", "1").header("k", "2");
    assert_eq!(key_of(key::header("K").unwrap(), twice).reveal(), "");
    assert_eq!(key_of(key::method(), get("/").method("HEAD")).reveal(), "GET");
    assert_eq!(key_of(key::extension(|id: &u64| *id), get("/").extension(7_u64)).reveal(), "7");
    let address = key::from_fn(|_| "2001:db8::1".parse::<IpAddr>().ok());
    assert_eq!(key_of(address, get("/")).reveal(), "2001:db8::");
}

#[tokio::test]
async fn a_route_is_one_key_whatever_its_parameters() {
    let ok = routing::get(|| async {});
    let app = Router::new().route("/verify/{code}", ok.clone()).route("/other", ok);
    let app = app.layer(limit(key::route(), 2));
    let requests = ["/verify/1", "/verify/2", "/verify/3", "/other"].map(get);
    assert_eq!(statuses(&app, requests).await, [200, 200, 429, 200]);
}

#[test]
fn bad_settings_name_the_value() {
    let errors = [
        (ClientIp::behind(["10.0.0.0/33"]).unwrap_err(), "10.0.0.0/33"),
        (proxied().header("a b").unwrap_err(), "\"a b\""),
        (ClientIp::peer().ipv6_prefix(0).unwrap_err(), "prefix of 0"),
        (tower_weir::Quota::new(1, std::time::Duration::ZERO).unwrap_err(), "period of 0ns"),
        (tower_weir::SlidingWindow::with_slots(0).unwrap_err(), "0 slots"),
    ];
    for (error, value) in errors {
        assert!(error.to_string().contains(value), "{error}");
    }
}

#[test]
fn the_host_header_is_the_same_key_on_http1_and_http2() {
    let host = |request| key_of(key::header("Host").unwrap(), request).reveal();
    for name in ["a.test", "a.test:8443", "[2001:db8::1]:8443"] {
        assert_eq!(host(get("/").header("host", name)), name);
        assert_eq!(host(get(&format!("https://{name}/"))), name);
    }
    assert_eq!(host(get("https://a.test/").header("host", "b.test")), "b.test");
    assert_eq!(key_of(key::header("x-host").unwrap(), get("https://a.test/")).reveal(), "");
}

#[test]
fn a_forwarding_header_with_no_trusted_proxy_is_an_error() {
    for name in ["x-forwarded-for", "forwarded", "cf-connecting-ip"] {
        let error = ClientIp::peer().header(name).unwrap_err().to_string();
        assert!(error.contains("behind"), "it should name the fix: {error}");
    }
}

#[tokio::test]
async fn equivalent_header_values_have_the_key_of_the_usual_spelling() {
    let cases: &[(&str, &str, &[&str])] = &[
        ("authorization", "Bearer t1", &["bearer t1", "BEARER  t1", "Bearer \tt1", " Bearer\tt1 "]),
        ("proxy-authorization", "Bearer T1", &["bEARER T1"]),
        ("authorization", "Basic YTpiYw==", &["basic YTpiYw", "Basic YTpiYx==", "Basic YT.piYw="]),
        ("authorization", "Basic YTpiY2Q=", &["Basic YTpiY2R=", "Basic YTpiY2Q====="]),
        ("authorization", "Basic YTo/", &["Basic YTo_", "Basic YTo/="]),
        ("authorization", "Basic raw_token", &["basic raw_token"]),
        ("authorization", "DPoP t1", &["dpop t1"]),
        ("authorization", "Custom t1", &["CUSTOM  t1"]),
        ("authorization", "sk_Live", &["sk_Live "]),
        ("host", "a.test", &["A.Test", "a.test.", "a.test:80", "a.test.:0443", "a.test:"]),
        ("host", "a.test:8443", &["A.test.:08443"]),
        ("host", "[2001:db8::80]", &["[2001:DB8::80]:443"]),
        ("x-api-key", "bearer  T1", &[" bearer  T1\t"]),
    ];
    for &(name, usual, variants) in cases {
        let extractor = key::header(name).unwrap();
        let stored_key = key_of(key::from_fn(move |_| Some(usual)), get("/"));
        let layer = limit(extractor.clone(), 1);
        assert_eq!(status(&open().layer(layer.clone()), get("/").header(name, usual)).await, 200);
        for &value in variants.iter().chain([&usual]) {
            let key = key_of(extractor.clone(), get("/").header(name, value));
            assert_eq!(key, stored_key, "{value:?} became {:?}", key.reveal());
            assert!(!layer.limiter().peek(value).await.is_admitted(), "{value:?}");
            assert!(!layer.limiter().peek(value.as_bytes()).await.is_admitted(), "{value:?}");
        }
    }
}

#[tokio::test]
async fn full_path_includes_the_prefix_of_a_nested_router() {
    let layer = limit(key::global(), 10)
        .cost(|request| if tower_weir::full_path(request) == "/v1/export" { 10 } else { 1 });
    let api = Router::new().route("/export", routing::get(|| async {})).layer(layer);
    let app = Router::new().nest("/v1", api);
    assert_eq!(statuses(&app, ["/v1/export?all", "/v1/export"].map(get)).await, [200, 429]);
}
