//! A rule leaves out a route only if the gateway would surely prefer it.

use super::*;

const KEPT: &str = "it is kept for requests that the gateway may give to route";

#[tokio::test(start_paused = true)]
async fn in_kong_more_conditions_beat_a_longer_path() {
    let sample = include_str!("samples/kong-host-beats-path.yaml");
    let cases = [("http://api.example.com/public", 10), ("http://b.test/public", FREE)];
    assert!(!allows(sample, &cases).await.out.contains(KEPT));

    let config =
        routes(&[format!("paths: [/a], methods: [POST], {}", kong(1)), "paths: [/a/b]".into()]);
    allows(&config, &[("POST /a/b", 1), ("/a/b", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_rival_with_a_condition_removes_no_limit() {
    let sample = include_str!("samples/kong-conditional-rival.yaml");
    allows(sample, &[("/api/login", 10)]).await.notes(&format!("{KEPT} canary"));
    for condition in ["vars: [[a, ==, b]]", "methods: [POST]", "host: a.test", "shiny: 1"] {
        let config = routes(&[format!("uri: /*, {}", apisix(1)), format!("uri: /a, {condition}")]);
        allows(&config, &[("/a", 1)]).await.notes(KEPT);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wildcard_hosts_limit_is_kept_and_named_where_a_plain_host_wins() {
    let sample = include_str!("samples/kong-wildcard-host.yaml");
    let ran = allows(sample, &[("http://a.example.com/", 10)]).await;
    ran.notes(&format!("tenants rate-limiting: {KEPT} big"));
    assert!(!ran.out.contains("big rate-limiting: it is kept"));
}

#[tokio::test(start_paused = true)]
async fn a_plain_host_beats_a_wildcard_with_a_longer_path() {
    for (path, rest, plugins) in [("paths", "", kong(1)), ("uri", "*", apisix(1))] {
        let config = routes(&[
            format!("hosts: [a.b.test], {path}: /{rest}, {plugins}"),
            format!("hosts: ['*.b.test'], {path}: /free"),
        ]);
        allows(&config, &[("http://a.b.test/free", 1)]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn apisix_tries_routes_with_a_host_first() {
    let config = routes(&[format!("host: a.test, uri: /*, {}", apisix(1)), "uri: /free".into()]);
    allows(&config, &[("http://a.test/free", 1), ("http://b.test/free", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn apisix_priority_decides_only_between_equal_paths() {
    let config = routes(&[
        format!("uris: [/a, /b, /c], priority: 1, {}", apisix(1)),
        "uri: /a, priority: 2".into(),
        "uri: /b".into(),
        "uri: /*, priority: 9".into(),
    ]);
    allows(&config, &[("/a", FREE), ("/b", 1), ("/c", 1)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_tie_keeps_the_limit() {
    let config = routes(&[format!("paths: [/a], {}", kong(1)), "paths: [/a]".into()]);
    allows(&config, &[("/a", 1)]).await.notes(KEPT);
}

#[tokio::test(start_paused = true)]
async fn in_kong_a_regular_expression_beats_a_longer_prefix() {
    let config = routes(&[format!("paths: ['~/a'], {}", kong(1)), "paths: [/a/b]".into()]);
    allows(&config, &[("/a/b", 1)]).await;
    let config = routes(&[format!("paths: [/a], {}", kong(1)), "paths: ['~/a/.+']".into()]);
    allows(&config, &[("/a/b", 1)]).await.notes(KEPT);
}

#[tokio::test(start_paused = true)]
async fn a_global_plugin_stays_on_a_route_that_beats_its_replacement() {
    let config =
        routes(&[format!("paths: [/a], {}", kong(5)), "paths: [/], hosts: [a.test]".into()]);
    allows(&format!("{config}\n{}", kong(1)), &[("http://a.test/a", 1)]).await.notes(KEPT);
}

#[tokio::test(start_paused = true)]
async fn a_route_that_differs_only_in_case_keeps_its_own_limit() {
    let config =
        routes(&[format!("paths: [/api], {}", kong(1)), format!("paths: [/API], {}", kong(3))]);
    allows(&config, &[("/api", 1), ("/API", 3)]).await.says(r#"except: ["/API", "/API{*rest}"]"#);
}

#[tokio::test(start_paused = true)]
async fn a_plugin_on_both_a_route_and_a_service_needs_both_and_comes_first() {
    let config = format!(
        "services: [{{name: s, routes: [{{name: a, paths: [/a], {}}}]}}, {{name: t, routes: [{{name: b, paths: [/b]}}]}}]
plugins:
- {{name: rate-limiting, route: a, service: s, config: {{minute: 3}}}}
- {{name: rate-limiting, route: b, service: s, config: {{minute: 1}}}}",
        kong(1)
    );
    allows(&config, &[("/a", 3), ("/b", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_disabled_apisix_plugin_turns_off_its_services_and_no_global_rule() {
    let config = format!(
        "global_rules: [{{id: 1, {}}}]
services: [{{id: 1, {}}}]
routes:
- {{uri: /*, service_id: 1}}
- {{uri: /off, service_id: 1, plugins: {{limit-count: {{_meta: {{disable: true}}}}}}}}",
        apisix(5),
        apisix(1)
    );
    allows(&config, &[("/on", 1), ("/off", 5)]).await.notes("it is disabled");
}

#[tokio::test(start_paused = true)]
async fn a_disabled_services_routes_are_no_rivals() {
    let config = format!(
        "services: [{{routes: [{{paths: [/], {}}}]}}, {{enabled: false, routes: [{{paths: [/a]}}]}}]",
        kong(1)
    );
    allows(&config, &[("/a", 1)]).await.notes("its service is disabled");
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_is_left_out_replaces_no_other() {
    let config = routes(&["paths: [/a], plugins: [{name: rate-limiting, condition: x}]".into()]);
    allows(&format!("{config}\n{}", kong(1)), &[("/a", 1)]).await.notes("its condition");
}
