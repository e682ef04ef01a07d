//! What is not understood is left out and named, and never becomes "every request".

use super::*;

#[test]
fn a_stream_routes_cap_limits_no_http_request() {
    import(include_str!("samples/apisix-stream-route.yaml")).fails("it limits TCP or UDP");
    import(&routes(&[format!("protocols: [tcp], destinations: [{{port: 1}}], {}", kong(1))]))
        .fails("it is not HTTP");
}

#[test]
fn a_plugin_in_an_unknown_place_is_not_global() {
    for (config, cause) in [
        (format!("{{name: x, {}}}", kong(1)), "attached to is not understood"),
        (format!("{{id: 1, {}}}", apisix(1)), "attached to is not understood"),
        (format!("{{username: ann, {}}}", kong(1)), "one consumer"),
        (format!("{{name: s, url: 'http://a', {}}}", kong(1)), "no route in this file"),
        (format!("tenants: [{{{}}}]", kong(1)), "form is not known"),
        (format!("_format_version: '3.0'\ntenants: [{{{}}}]", kong(1)), "tenants: this section"),
        (format!("{{_workspace: team, {}}}", kong(1)), "no route in this file"),
        (routes(&[kong(1)]), "lack of any condition"),
        (routes(&[apisix(1)]), "lack of a uri"),
    ] {
        import(&config).fails(cause);
    }
}

#[test]
fn a_plugin_with_a_condition_is_left_out() {
    for (field, cause) in [
        ("route: elsewhere", "no route in this file"),
        ("service: {id: 7}", "no route in this file"),
        ("consumer_group: gold", "one consumer or group"),
        ("route_id: 7", "its route_id"),
        ("condition: x", "its condition"),
        ("protocols: [tcp]", "neither http nor https"),
        ("enabled: 'false'", "disabled"),
        ("enabled: $ON", "neither true nor false"),
        ("_config: absent", "its _config"),
    ] {
        import(&format!("{{name: rate-limiting, config: {{minute: 1}}, {field}}}")).fails(cause);
    }
    import("limit-count: {count: 1, time_window: 1, _meta: {filter: [[arg_a, ==, b]]}}")
        .fails("its _meta.filter");
}

#[tokio::test(start_paused = true)]
async fn a_route_with_a_condition_that_a_policy_lacks_gets_no_rule() {
    let for_kong = ["headers: {a: [b]}", "snis: [a]", "shiny: 1", "hosts: ['a.*']", "methods: [X]"];
    let for_apisix = ["vars: [[a, ==, b]]", "remote_addr: 10.0.0.9", "shiny: 1", "hosts: [[a]]"];
    let kongs = for_kong.map(|it| ("paths", kong(1), it));
    for (path, plugins, field) in
        kongs.into_iter().chain(for_apisix.map(|it| ("uri", apisix(1), it)))
    {
        let config = routes(&[
            format!("name: plain, {path}: /a, {plugins}"),
            format!("name: odd, {path}: /b, {field}, {plugins}"),
        ]);
        allows(&config, &[("/a", 1), ("/b", FREE)]).await.notes("route odd: its ");
    }
}

#[test]
fn a_services_unknown_field_is_a_condition_of_its_routes() {
    for (route, plugins) in [("paths", kong(1)), ("uri", apisix(1))] {
        import(&format!("services: [{{shiny: 1, routes: [{{{route}: /a}}], {plugins}}}]"))
            .fails("its service's shiny");
    }
}

#[tokio::test(start_paused = true)]
async fn the_format_version_says_which_paths_are_regular_expressions() {
    let sample = include_str!("samples/kong-2x-regex.yaml");
    import(sample).fails("/users/.+/export is a regular expression");
    import(&sample.replace("_format_version", "#")).fails("is a regular expression");
    allows(&sample.replace("2.1", "3.0"), &[("/users/.+/export", 10), ("/users/1/export", FREE)])
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_regular_expression_of_plain_text_is_converted() {
    let config = routes(&[format!(r"paths: ['~/a\.b$', '~/c', '~/d|/e'], {}", kong(1))]);
    let cases = [("/a.b", 1), ("/a.bc", FREE), ("/cd", 1), ("/d", FREE)];
    allows(&config, &cases).await.notes("~/d|/e is a regular expression");
}

#[test]
fn a_colon_in_kongs_path_is_no_parameter() {
    let config = routes(&[format!("paths: ['/a/:id'], {}", kong(1))]);
    import(&format!("_format_version: '3.0'\n{config}")).fails("/a/:id");
}

#[tokio::test(start_paused = true)]
async fn limit_by_path_stays_within_the_plugins_routes() {
    let config = "routes: [{paths: [/a], plugins: [{name: rate-limiting,
        config: {minute: 1, limit_by: path, path: /b}}]}]";
    allows(config, &[("/a", 1), ("/b", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_workspaces_plugins_stay_in_it() {
    let config = format!(
        "{{_workspace: a, routes: [{{name: r, paths: [/a]}}], {}}}\n---\n\
         {{_workspace: b, routes: [{{name: r, paths: [/b]}}]}}",
        kong(1)
    );
    allows(&config, &[("/a", 1), ("/b", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn kongs_admin_dumps_are_joined_by_id() {
    let config = "
data: [{id: p, name: rate-limiting, route: null, service: {id: s}, consumer: null, config: {minute: 2}}]
next: null
---
data: [{id: r, paths: [/a], hosts: null, headers: {}, protocols: [http, https], service: {id: s}},
       {id: q, paths: [/b], service: {id: t}}]
---
data: [{id: s, name: shop, host: a, port: 80, enabled: true}]";
    allows(config, &[("/a", 2), ("/b", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_route_inherits_its_apisix_services_hosts() {
    let route = routes(&[format!("uri: /a, service_id: 1, {}", apisix(1))]);
    import(&route).notes("any host is assumed");
    let config = format!("{route}\nservices: [{{id: 1, hosts: [a.test]}}]");
    allows(&config, &[("http://a.test/a", 1), ("http://b.test/a", FREE)]).await;
}
