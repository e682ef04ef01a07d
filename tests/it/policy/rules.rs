use futures_util::future::join_all;
use tokio::time::{Instant, advance};
use tower_weir::key;

use super::*;

/// Which of these requests a rule that refuses everything applies to.
async fn applies<const N: usize>(
    top: &str,
    fields: &str,
    requests: [axum::http::request::Builder; N],
) -> [bool; N] {
    let app = app(&layer(&format!("{top}\nrules: [{{name: a, limits: 0/s, {fields}}}]")));
    statuses(&app, requests).await.map(|status| status == 429)
}

#[tokio::test]
async fn no_spelling_of_a_path_escapes_its_rule() {
    let spellings = [
        "/login",
        "//login",
        "/login/",
        "/./login",
        "/x/../login",
        "/%6cogin",
        "/x%2f..%2flogin",
        "/login?a",
    ];
    assert_eq!(applies("", "paths: /login", spellings.map(get)).await, [true; 8]);
    assert_eq!(
        applies("", "paths: /login", ["/", "/logins", "/login/a", "/%256cogin"].map(get)).await,
        [false; 4]
    );

    let paths = ["/healthz", "/export/../healthz", "/healthz/../export", "/a/x", "/a/.."];
    let expected = [false, true, true, false, true];
    assert_eq!(
        applies("exempt: {paths: [/healthz, '/a/{*b}']}", "", paths.map(get)).await,
        expected
    );
    assert_eq!(applies("", "except: [/healthz, '/a/{*b}']", paths.map(get)).await, expected);
}

#[tokio::test]
async fn patterns_match_as_axum_routes_do() {
    let patterns = ["/", "/a/{x}", "/a/{x}/b", "/a/{*rest}", "/{*rest}", "/a/v{x}", "/a/b"];
    let paths = ["/", "/a", "/a/b", "/a/v", "/a/v1", "/a/1/b", "/a/1/b/c", "/b"];
    for pattern in patterns {
        let router = Router::new().route(pattern, axum::routing::get(|| async {}));
        let routed = statuses(&router, paths.map(get)).await.map(|status| status == 200);
        assert_eq!(
            applies("", &format!("paths: '{pattern}'"), paths.map(get)).await,
            routed,
            "{pattern}"
        );
    }
    let nested = app(&layer("rules: [{name: a, limits: 0/s, paths: /api/x}]"));
    assert_eq!(status(&Router::new().nest_service("/api", nested), get("/api/x")).await, 429);
}

#[tokio::test]
async fn methods_hosts_and_exempt_addresses() {
    let methods = ["GET", "HEAD", "POST"].map(|method| get("/").method(method));
    assert_eq!(applies("", "methods: get", methods).await, [true, true, false]);
    let hosts = ["a.test", "A.TEST.:8080", "x.y.b.test", "b.test", "aa.test"]
        .map(|host| get("/").header("host", host));
    assert_eq!(
        applies("", "hosts: [a.test, '*.b.test']", hosts).await,
        [true, true, true, false, false]
    );

    let top = "client_ip: {trusted_proxies: [10.0.0.0/8]}\nexempt: {ips: [192.0.2.0/24]}";
    let claim = |peer| from(peer).header("x-forwarded-for", "192.0.2.9");
    let requests = [from("192.0.2.1"), claim("10.0.0.1"), claim("203.0.113.7")];
    assert_eq!(applies(top, "", requests).await, [false, false, true]);
}

#[tokio::test]
async fn a_request_that_one_rule_refuses_costs_nothing_in_the_others() {
    for guard in ["limits: 0/s", "concurrency: {max: 0}"] {
        let app = app(&layer(&format!(
            "rules: [{{name: all, limits: 2/min}}, {{name: x, paths: /x, {guard}}}]"
        )));
        assert_eq!(
            statuses(&app, ["/x", "/x", "/x", "/", "/", "/"].map(get)).await,
            [429, 429, 429, 200, 200, 429]
        );
    }
}

#[tokio::test]
async fn registered_keys_and_plans() {
    let yaml =
        "rules: [{name: a, key: user or ip, limits: 1/min, plans: {pro: 2/min, staff: unlimited}}]";
    let layer = (PolicyLayer::builder().key("user", key::extension(|id: &u64| *id)))
        .plan(|head| head.extensions.get::<&str>().copied())
        .build(yaml.parse().unwrap())
        .unwrap();
    let user = |(id, plan): (u64, &'static str)| get("/").extension(id).extension(plan);
    let requests =
        [(1, "odd"), (1, "odd"), (1, "pro"), (1, "pro"), (1, "staff"), (2, "")].map(user);
    assert_eq!(statuses(&app(&layer), requests).await, [200, 429, 200, 429, 200, 200]);
    assert!(layer.limiter("a").unwrap().reset(1).await.is_admitted());
    assert_eq!(statuses(&app(&layer), [user((1, "")), get("/"), get("/")]).await, [200, 200, 429]);
}

#[tokio::test(start_paused = true)]
async fn failed_logins_bring_a_ban() {
    let app = app(&layer(
        "rules: [{name: a, limits: 2/min, count_statuses: [401, 5xx], ban: 1h, status: 403, message: Wait.}]",
    ));
    let requests = ["/status/401", "/", "/", "/status/502"].map(get);
    assert_eq!(statuses(&app, requests).await, [401, 200, 200, 502]);
    advance(600 * SECOND).await;
    let refusal = send(&app, get("/")).await;
    assert_eq!((refusal.status().as_u16(), header(&refusal, "retry-after")), (403, "3000"));
    assert_eq!(text(refusal).await, "Wait.");
}

#[tokio::test(start_paused = true)]
async fn delays_caps_breakers_and_dry_runs_work_together() {
    let app = app(&layer(
        "rules:
          - {name: trial, limits: 0/s, dry_run: true}
          - {name: pace, paths: /pace, limits: 1/s, algorithm: leaky-bucket, burst: 2}
          - {name: cap, concurrency: {max: 1, queue: 1, max_wait: 2s}}
          - {name: fuse, paths: '/status/{n}', breaker: {consecutive_failures: 2}}",
    ));
    let start = Instant::now();
    assert_eq!(join_all(["/pace"; 3].map(|path| status(&app, get(path)))).await, [200, 200, 429]);
    let held = send(&app, get("/")).await;
    assert_eq!((status(&app, get("/")).await, start.elapsed()), (429, 3 * SECOND));
    drop(held);
    let requests = ["/status/500", "/status/500", "/status/200", "/"].map(get);
    assert_eq!(statuses(&app, requests).await, [500, 500, 503, 200]);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn two_gateways_share_the_rules_that_are_on_redis() {
    let server = server::Server::start();
    let yaml = format!(
        "store: {{redis: '{}', timeout: 20s}}\nrules:
          - {{name: fleet, paths: [/fleet, /both], limits: 1/min}}
          - {{name: own, paths: [/own, /both], limits: 1/min, store: memory}}
          - {{name: cap, paths: /cap, concurrency: {{max: 1}}}}",
        server.url()
    );
    let (one, two) = (app(&layer(&yaml)), app(&layer(&yaml)));
    assert_eq!(statuses(&one, ["/own", "/both"].map(get)).await, [200, 429]);
    wait_until_async("the charge is given back", async || server.keys().is_empty()).await;
    assert_eq!(status(&one, get("/fleet")).await, 200);
    let _held = send(&one, get("/cap")).await;
    assert_eq!(statuses(&two, ["/fleet", "/own", "/cap"].map(get)).await, [429, 200, 429]);
}

#[tokio::test]
async fn a_refused_flood_touches_no_shared_limit_and_earns_no_ban() {
    let policy = "rules:
      - {name: all, key: global, limits: 5/min}
      - {name: strict, limits: 5/min, ban: 1h}
      - {name: each, limits: 1/min}";
    let asked = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let log = asked.clone();
    let builder =
        PolicyLayer::builder().on_decision(move |it| log.lock().unwrap().push(it.name.to_owned()));
    let app = app(&builder.build(policy.parse().unwrap()).unwrap());
    assert_eq!(statuses(&app, ["/"; 3].map(get)).await, [200, 429, 429]);
    let mut asked = asked.lock().unwrap();
    asked[..3].sort();
    assert_eq!(*asked, ["all", "each", "strict", "each", "each"]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_charged_and_says_so() {
    let slow = Router::new().fallback(|| tokio::time::sleep(9 * SECOND));
    let app = slow.layer(layer("rules: [{name: a, limits: 5/min, breaker: {timeout: 1s}}]"));
    let response = send(&app, get("/")).await;
    assert_eq!(
        (response.status().as_u16(), header(&response, "x-ratelimit-remaining")),
        (504, "4")
    );
}

#[tokio::test(start_paused = true)]
async fn a_refusal_gives_the_longest_wait_of_all_the_rules() {
    let (second, minute) = ("{name: second, limits: 1/s}", "{name: minute, limits: 1/min}");
    let shared = "{name: minute, key: global, limits: 1/min}";
    for rules in [[second, minute], [minute, second], [second, shared]] {
        let app = app(&layer(&format!("rules: [{}]", rules.join(", "))));
        assert_eq!(status(&app, get("/")).await, 200);
        let refusal = send(&app, get("/")).await;
        assert_eq!(header(&refusal, "retry-after"), "60", "{rules:?}");
        assert_eq!(violated(refusal).await, ["minute"]);
        advance(60 * SECOND).await;
        assert_eq!(status(&app, get("/")).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_can_have_its_own_header_family() {
    let app = app(&layer(
        "rules:
          - {name: requests, limits: 1/s}
          - {name: tokens, limits: 100/min, cost: 30, header_suffix: tokens}",
    ));
    for status in [200, 429] {
        let response = send(&app, get("/")).await;
        assert_eq!(response.status(), status);
        assert_eq!(family(&response, ""), ["1", "0", "1"]);
        assert_eq!(family(&response, "-tokens"), ["100", "70", "60"]);
    }
    let spaced = "rules: [{name: a, limits: 1/s, header_suffix: a b}]";
    let error = spaced.parse::<tower_weir::Policy>().unwrap_err().to_string();
    assert!(error.starts_with("line 1, column ") && error.contains("a b"), "{error}");
}

#[tokio::test]
async fn a_cap_can_vary_by_plan() {
    let yaml = "rules: [{name: a, concurrency: {max: 1, plans: {pro: 3}}}]";
    let error = PolicyLayer::builder().build(yaml.parse().unwrap()).unwrap_err().to_string();
    assert!(error.contains(".plan(..)"), "{error}");

    let builder = PolicyLayer::builder().plan(|head| head.extensions.get::<&str>().copied());
    let app = app(&builder.build(yaml.parse().unwrap()).unwrap());
    let mut held = Vec::new();
    for (plan, expected) in [("", 200), ("odd", 429), ("pro", 200), ("pro", 200), ("pro", 429)] {
        held.push(send(&app, get("/").extension(plan)).await);
        assert_eq!(held.last().unwrap().status(), expected, "request {}", held.len());
    }
}

#[tokio::test]
async fn a_host_key_is_found_in_the_uri_as_on_http2() {
    let app = app(&layer("rules: [{name: a, key: 'header:host', limits: 1/min}]"));
    let requests =
        [get("/").header("host", "a.test"), get("https://a.test/"), get("https://b.test/")];
    assert_eq!(statuses(&app, requests).await, [200, 429, 200]);
}

#[tokio::test(start_paused = true)]
async fn an_ietf_problem_body_names_the_announced_policies() {
    let cases: &[(&str, &[&str])] = &[
        ("{ name: multi, limits: [1/s, 100/min], headers: ietf }", &["multi-1s"]),
        ("{ name: multi, limits: [100/s, 1/min], headers: both }", &["multi-60s"]),
        ("{ name: multi, limits: [100/s, 1/min], headers: ietf, ban: 1h }", &["multi-60s"]),
        ("{ name: multi, limits: [9/s, 1/calendar day], headers: ietf }", &["multi-day"]),
        ("{ name: café, limits: 1/min, headers: ietf }", &["caf_"]),
        (
            "{ name: a-1s, limits: 9/min, headers: ietf }, { name: a, limits: [1/s, 9/h], headers: ietf }",
            &["a-1s-2"],
        ),
        (
            "{ name: a, limits: 1/min, headers: ietf }, { name: b, limits: 1/h, headers: ietf }",
            &["a", "b"],
        ),
    ];
    for (rules, expected) in cases {
        let policy = format!("rules: [{rules}]").parse().unwrap();
        let builder = PolicyLayer::builder().clock(tower_weir::Clock::tokio());
        let app = app(&builder.build(policy).unwrap());
        assert_eq!(status(&app, get("/")).await, 200);
        // Under a ban, the second rejection has the reason `Banned`.
        for _ in 0..2 {
            let rejection = send(&app, get("/")).await;
            let announced = item_names(&rejection, "ratelimit-policy");
            assert!(
                expected.iter().all(|name| announced.iter().any(|item| item == name)),
                "{rules}"
            );
            let problem: serde_json::Value = serde_json::from_str(&text(rejection).await).unwrap();
            assert_eq!(problem["violated-policies"], serde_json::json!(expected), "{rules}");
            assert_eq!(
                problem["type"],
                "https://iana.org/assignments/http-problem-types#quota-exceeded"
            );
        }
    }
}
