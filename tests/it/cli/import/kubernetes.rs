use super::*;

fn plugin(kind: &str, metadata: &str, count: u32) -> String {
    format!(
        "{{kind: {kind}, metadata: {{{metadata}}}, plugin: rate-limiting, config: {{minute: {count}}}}}"
    )
}

/// An Ingress for the prefix `path`, before the Service `echo`.
fn ingress(namespace: &str, annotations: &str, path: &str) -> String {
    format!(
        "{{kind: Ingress, metadata: {{name: web, namespace: {namespace}, annotations: {{{annotations}}}}},
          spec: {{rules: [{{http: {{paths: [{{path: {path}, pathType: Prefix, backend: {{service: {{name: echo}}}}}}]}}}}]}}}}"
    )
}

fn file(resources: &[String]) -> String {
    resources.join("\n---\n")
}

const USES_P: &str = "konghq.com/plugins: p";
const GATEWAY_API: &str = include_str!("samples/apisix-gateway-api.yaml");

#[tokio::test(start_paused = true)]
async fn a_plugin_config_reaches_only_the_http_routes_that_name_it() {
    allows(GATEWAY_API, &[("/login", 5), ("/login/x", FREE), ("/", FREE)]).await;
    import(GATEWAY_API.split("---").next().unwrap()).fails("no route in this file");
}

#[test]
fn an_http_routes_other_conditions_leave_it_out() {
    let with_header = GATEWAY_API.replace("{path:", "{headers: [{name: a, value: b}], path:");
    import(&with_header).fails("its headers");
    import(&GATEWAY_API.replace("Exact", "RegularExpression")).fails("regular expression");
    let policy = "{kind: HTTPRoutePolicy, spec: {targetRefs: [{kind: HTTPRoute, name: login}]}}";
    import(&file(&[GATEWAY_API.into(), policy.into()])).fails("its HTTPRoutePolicy");
}

#[tokio::test(start_paused = true)]
async fn an_http_route_takes_its_listeners_hosts() {
    let route =
        GATEWAY_API.replace("  rules:", "  parentRefs: [{name: g, sectionName: a}]\n  rules:");
    import(&route).notes("Gateway g is not in this file");
    let gateway = "{kind: Gateway, metadata: {name: g},
        spec: {listeners: [{name: a, hostname: a.test}, {name: b}]}}";
    let cases = [("http://a.test/login", 5), ("http://b.test/login", FREE)];
    allows(&file(&[route, gateway.into()]), &cases).await;
}

#[test]
fn a_consumers_plugin_is_left_out_even_on_a_route_that_names_it() {
    let sample = include_str!("samples/kic-consumer.yaml");
    import(sample).fails("one consumer");
    let route = ingress("default", "konghq.com/plugins: five", "/a");
    import(&file(&[sample.into(), route])).fails("one consumer");
}

#[tokio::test(start_paused = true)]
async fn an_ingress_keeps_its_methods_aliases_and_whole_segments() {
    let cases = [
        ("POST http://shop.example.com/api", 5),
        ("POST http://alias.example.com/api/1", 5),
        ("POST http://shop.example.com/apiary", FREE),
        ("POST http://other.example.com/api", FREE),
        ("http://shop.example.com/api", FREE),
    ];
    let ran = allows(include_str!("samples/kic-ingress.yaml"), &cases).await;
    ran.notes("/~/users/.+/export is a regular expression");
}

#[test]
fn an_unknown_kong_annotation_leaves_an_ingress_out() {
    for name in ["headers.x-a", "snis", "override", "shiny"] {
        let route = ingress("default", &format!("{USES_P}, konghq.com/{name}: a"), "/a");
        import(&file(&[plugin("KongPlugin", "name: p", 1), route])).fails(name);
    }
}

#[tokio::test(start_paused = true)]
async fn a_services_plugin_reaches_the_routes_to_it_in_its_namespace() {
    let sample = include_str!("samples/kic-service-annotation.yaml");
    let config = file(&[sample.into(), ingress("other", "", "/other")]);
    allows(&config, &[("/echo/1", 5), ("/", FREE), ("/other", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_name_means_the_namespaces_plugin_and_then_the_clusters() {
    let mut resources = vec![
        plugin("KongPlugin", "name: p, namespace: a", 1),
        plugin("KongPlugin", "name: p, namespace: b", 2),
    ];
    resources.extend(["a", "b", "c"].map(|it| ingress(it, USES_P, &format!("/{it}"))));
    let ran = allows(&file(&resources), &[("/a", 1), ("/b", 2), ("/c", FREE)]).await;
    ran.notes("KongPlugin p of namespace c is not in this file");
    resources.push(plugin("KongClusterPlugin", "name: p", 3));
    allows(&file(&resources), &[("/a", 1), ("/c", 3), ("/d", FREE)]).await;
}

#[tokio::test(start_paused = true)]
async fn only_a_cluster_plugin_is_global() {
    let metadata = "name: p, labels: {global: 'true'}";
    allows(&plugin("KongClusterPlugin", metadata, 1), &[("/", 1)]).await;
    import(&plugin("KongPlugin", metadata, 1)).fails("only a KongClusterPlugin");
}

#[test]
fn a_disabled_kong_plugin_is_left_out() {
    let disabled = plugin("KongPlugin", "name: p", 1).replace("plugin:", "disabled: true, plugin:");
    import(&file(&[disabled, ingress("default", USES_P, "/a")])).fails("it is disabled");
}

#[tokio::test(start_paused = true)]
async fn only_an_ingress_of_the_same_class_takes_requests_away() {
    let with_rival = |annotations| {
        let (limited, rival) = (ingress("default", USES_P, "/"), ingress("b", annotations, "/a"));
        file(&[plugin("KongPlugin", "name: p", 1), limited, rival])
    };
    allows(&with_rival(""), &[("/a", FREE), ("/a/1", FREE), ("/ab", 1)]).await;
    let other_class = with_rival("kubernetes.io/ingress.class: nginx");
    allows(&other_class, &[("/a", 1)]).await.notes("route b/web");
}

#[test]
fn an_unknown_kind_is_named_and_its_plugins_are_not_read() {
    import(&format!("{{kind: Shiny, spec: {{{}}}}}", kong(1))).fails("Shiny: this kind");
}
