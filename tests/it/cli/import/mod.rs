//! `weir import`. Each policy that it prints is checked, and most are then sent requests.

mod kubernetes;
mod precedence;
mod scope;

use axum::Router;
use tower_weir::{Clock, PolicyLayer};

use super::*;
use crate::support::*;

fn import(config: &str) -> Ran {
    let ran = weir("import f", &[("f", config.as_bytes())]);
    if ran.ok {
        weir("check p", &[("p", ran.out.as_bytes())]).says("");
    }
    ran
}

impl Ran {
    /// Asserts a note, both as a comment and on standard error.
    #[track_caller]
    fn notes(&self, text: &str) -> &Self {
        let is_comment = self.out.lines().any(|line| line.starts_with('#') && line.contains(text));
        assert!(is_comment && self.err.contains(text), "no {text:?} in:\n{}{}", self.out, self.err);
        self
    }
}

/// Imports `config`, and asserts how many of 20 requests pass for each `[METHOD ]url`, with fresh
/// counts each time.
async fn allows(config: &str, cases: &[(&str, usize)]) -> Ran {
    let ran = import(config);
    for &(request, expected) in cases {
        let (app, mut passed) = (serve(&ran), 0);
        let (method, url) = request.split_once(' ').unwrap_or(("GET", request));
        for _ in 0..FREE {
            passed += usize::from(status(&app, get(url).method(method)).await == 200);
        }
        assert_eq!(passed, expected, "{request} under:\n{}", ran.out);
    }
    ran
}

/// What [`allows`] finds where nothing is limited.
const FREE: usize = 20;

/// Kong's `plugins` field, with so many requests a minute.
fn kong(count: u32) -> String {
    format!("plugins: [{{name: rate-limiting, config: {{minute: {count}, limit_by: ip}}}}]")
}

/// The same for APISIX.
fn apisix(count: u32) -> String {
    format!("plugins: {{limit-count: {{count: {count}, time_window: 60}}}}")
}

fn routes(routes: &[String]) -> String {
    format!("routes: [{{{}}}]", routes.join("}, {"))
}

fn app(config: &str) -> Router {
    serve(&import(config))
}

fn serve(ran: &Ran) -> Router {
    let policy = ran.says("rules:").out.parse().unwrap();
    open().layer(PolicyLayer::builder().clock(Clock::tokio()).build(policy).unwrap())
}

/// How many of ten requests pass.
async fn passes(app: &Router, path: &str) -> usize {
    statuses(app, [path; 10].map(get)).await.iter().filter(|&&status| status == 200).count()
}

#[tokio::test]
async fn of_kongs_plugins_only_the_most_specific_applies() {
    let app = app("
        plugins:
          - {name: rate-limiting, config: {minute: 1}}
          - {name: rate-limiting, route: admin, config: {minute: 3, hour: 100}}
          - {name: rate-limiting, route: orders, enabled: false, config: {minute: 9}}
        services:
          - name: shop
            plugins: [{name: rate-limiting, config: {minute: 2}}]
            routes: [{name: orders, paths: [/api]}, {name: admin, paths: [/api/admin]}]
          - {name: blog, routes: [{name: posts, paths: [/posts]}]}");
    for (path, expected) in [("/api/admin/1", 3), ("/api/1", 2), ("/api", 0), ("/posts", 1)] {
        assert_eq!(passes(&app, path).await, expected, "{path}");
    }
}

#[tokio::test]
async fn kongs_keys_fall_back_to_the_address() {
    let app = app(
        "{name: rate-limiting, config: {hour: 1, limit_by: header, header_name: X-Key, error_code: 503}}",
    );
    let requests = [
        get("/").header("x-key", "a"),
        from("10.0.0.2").header("x-key", "a"),
        get("/"),
        from("10.0.0.2"),
    ];
    assert_eq!(statuses(&app, requests).await, [200, 503, 200, 200]);
    let app = self::app("{plugin: rate-limiting, config: {hour: 1, limit_by: path, path: /one}}");
    let requests = [get("/one"), from("10.0.0.2").uri("/one"), get("/"), from("10.0.0.2")];
    assert_eq!(statuses(&app, requests).await, [200, 429, 200, 200]);
}

#[tokio::test(start_paused = true)]
async fn apisix_plugins_keep_their_burst_delay_and_groups() {
    let app = app("
        routes:
          - {uri: /slow, plugins: {limit-req: {rate: 0.1, burst: 2, key: remote_addr}}}
          - {uri: '/fast/*', plugins: {limit-req: {rate: 1, burst: 2, nodelay: true, key: remote_addr}}}
          - {uri: '/a/:id', plugins: {limit-count: {count: 4, time_window: 60, group: g}}}
          - {uri: /b, plugins: {limit-count: {count: 4, time_window: 60, group: g}}}
          - {uri: /one, plugins: {limit-conn: {conn: 1, burst: 0, default_conn_delay: 0.1, key: remote_addr, rejected_code: 429}}}");
    for (path, expected) in [("/fast/x", 3), ("/a/1", 4), ("/b", 0), ("/other", 10)] {
        assert_eq!(passes(&app, path).await, expected, "{path}");
    }
    let held = send(&app, get("/one")).await;
    assert_eq!([held.status().as_u16(), status(&app, get("/one")).await], [200, 429]);
    let start = tokio::time::Instant::now();
    let timed = async |_| (status(&app, get("/slow")).await, start.elapsed().as_secs());
    let found = futures_util::future::join_all((0..4).map(timed)).await;
    assert_eq!(found, [(200, 0), (200, 10), (200, 20), (503, 0)]);
}

#[test]
fn whatever_is_assumed_or_left_out_is_named_and_no_password_is() {
    let ran = import(
        "plugins:
          - {name: cors}
          - {name: rate-limiting, consumer: ann, config: {day: 9}}
          - {name: rate-limiting, config: {month: 5, shiny: MARKER, policy: redis, redis: {host: h, password: MARKER, ssl: true}}}
routes: [{name: \"r\\e\\nrules: 1\", paths: ['~/v\\d'], headers: {a: [b]}}]",
    );
    for text in [
        "cors",
        "one consumer",
        "shiny",
        "rediss://:PASSWORD@h:6379",
        "regular expression",
        "its headers",
        "limit_by consumer",
    ] {
        assert!(ran.says(text).err.contains(text), "{text}");
    }
    ran.says("redis_env: REDIS_URL").says("on_failure: allow").says("timeout: 2000ms");
    let shown = ran.out + &ran.err;
    assert!(!shown.contains("MARKER") && !shown.contains('\x1b'));

    let mixed =
        import("plugins: [{name: rate-limiting, config: {rate: 5, burst: 1, policy: redis}}]");
    mixed
        .says("read as APISIX's limit-req")
        .says("127.0.0.1 is assumed")
        .says("on_failure: refuse");
}

#[test]
fn a_file_that_cannot_be_converted_says_why() {
    import("plugins: [{name: cors}]").fails("there is no rate-limiting");
    import("plugins: [").fails("line 1");
    import("limit-count: {count: $http_n, time_window: 1}").fails("count is \"$http_n\"");
    import("limit-req: {rate: 1}").fails("burst is missing");
    import("{name: rate-limiting, config: {}}").fails("no limit");
}

#[tokio::test]
async fn dumps_and_kubernetes_resources_keep_their_scope() {
    let count = |count| format!("{{count: {count}, time_window: 60}}");
    let listed =
        |n| format!("plugins: [{{name: limit-count, enable: true, config: {}}}]", count(n));
    let keyed = |n| format!("plugins: {{limit-count: {}}}", count(n));
    let route = |path, rest| {
        format!(
            "{{kind: ApisixRoute, spec: {{http: [{{name: same, match: {{paths: [{path}]}}, {rest}}}]}}}}"
        )
    };
    let entry = |key, value| format!("{{key: /apisix/{key}, value: {{{value}}}}}");
    let files = [
        [
            route("/a", listed(2)),
            route("/b", "plugin_config_name: strict".into()),
            format!(
                "{{kind: ApisixPluginConfig, metadata: {{name: strict}}, spec: {{{}}}}}",
                listed(3)
            ),
        ]
        .join("\n---\n"),
        format!(
            "list: [{}]",
            [
                entry("consumers/ann", format!("username: ann, {}", keyed(1))),
                entry("services/1", format!("id: 1, {}", keyed(2))),
                entry("routes/1", "id: 1, uri: '/:any', service_id: 1".into()),
                entry("routes/2", format!("id: 2, uri: /b, {}", keyed(3))),
                entry("routes/3", "id: 3, uri: /free".into()),
                entry("routes/4", format!("id: 4, uri: /free, status: 0, {}", keyed(1))),
            ]
            .join(", ")
        ),
        "_plugin_configs: {two: {minute: 2}}
routes: [{paths: /a, plugins: [{name: rate-limiting, _config: two, config: {hour: 9}}]}]
---
{kind: KongPlugin, metadata: {name: three}, plugin: rate-limiting, config: {minute: 3}}
---
{kind: KongPlugin, metadata: {name: unused}, plugin: rate-limiting, config: {minute: 1}}
---
kind: Ingress
metadata: {annotations: {konghq.com/plugins: 'cors, three'}}
spec: {rules: [{http: {paths: [{path: /b}]}}]}"
            .into(),
    ];
    for file in files {
        let app = app(&file);
        for (path, expected) in [("/a", 2), ("/b", 3), ("/free", 10)] {
            assert_eq!(passes(&app, path).await, expected, "{path} in {file}");
        }
    }
}

#[test]
fn a_key_of_host_is_named_as_inexact() {
    import(include_str!("samples/apisix-host-key.yaml")).notes("a port other than 80 or 443");
}

#[test]
fn a_key_template_with_no_variable_counts_by_address() {
    import("limit-count: {count: 1, time_window: 1, key: all, key_type: var_combination}")
        .says("key: ip");
}

#[tokio::test(start_paused = true)]
async fn plugin_metadata_is_named_and_is_no_limit() {
    let sample = include_str!("samples/apisix-plugin-metadata.yaml");
    let ran = allows(sample, &[("/api", 10), ("/", FREE)]).await;
    ran.notes("plugin_metadata is left out: limit_header");
    let listed = routes(&[format!("uri: /a, {}", apisix(1))])
        + "\nplugin_metadata: [{id: limit-count, reset_header: X}]";
    import(&listed).notes("plugin_metadata is left out: reset_header");
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_makes_no_valid_rule_costs_no_other() {
    let config = routes(&[
        format!("id: good, uri: /a, {}", apisix(1)),
        format!("id: zero, uri: /b, {}", apisix(0)),
        "id: cap, uri: /b, plugins: {limit-conn: {conn: 1, burst: 0, rejected_code: 99}}".into(),
        "id: var, uri: /c, plugins: {limit-count: {count: $http_n, time_window: 1}}".into(),
    ]);
    let ran = allows(&config, &[("/a", 1), ("/b", FREE), ("/c", FREE)]).await;
    ran.notes("cap limit-conn: it is left out, because this is not a status");
    ran.notes("zero limit-count: it is left out").notes("var limit-count: it is left out");
}

#[test]
fn the_example_in_the_docs_is_what_is_printed() {
    let page = include_str!("../../../../docs/import.md");
    let blocks: Vec<_> = page.split("```yaml\n").filter_map(|it| it.split("```").next()).collect();
    import(blocks[1]).says(blocks[2]);
}
