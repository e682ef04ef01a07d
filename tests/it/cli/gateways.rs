//! The manual's configurations, on the real gateways.

mod nginx;

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
    process::{Command, Stdio},
};

use axum::{Router, body::Body, extract::Request, response::Response};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tempfile::TempDir;

use super::serve::{Listening, Serving, TRUSTING};
use crate::support::{server::free_port, *};

/// The first configuration block under `heading` in the manual.
fn read_snippet(heading: &str) -> String {
    let manual =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/gateways.md")).unwrap();
    let section = manual.split(&format!("\n## {heading}\n")).nth(1).unwrap();
    let mut blocks = section.split("```").skip(1).step_by(2);
    let block = blocks.find(|block| !block.starts_with("sh\n")).unwrap();
    block.split_once('\n').unwrap().1.to_owned()
}

/// Replaces the manual's ports in one pass, since a new port may contain the digits of an old one.
fn replace_ports(config: &str, gateway: u16, weir: u16, service: SocketAddr) -> String {
    let replace_port = |part: &str| {
        for (old, new) in [("8080", gateway), ("8429", weir), ("3000", service.port())] {
            if part.contains(old) {
                return part.replace(old, &new.to_string());
            }
        }
        part.to_owned()
    };
    config.split_inclusive(char::is_whitespace).map(replace_port).collect()
}

/// Each client has a loopback address of its own, which the policy does not trust.
async fn visit(port: u16, client: u8, path: &str, headers: &[(&str, &str)]) -> Response {
    let mut connector = HttpConnector::new();
    connector.set_local_address(Some(IpAddr::from([127, 0, 0, client])));
    let mut request = Request::post(format!("http://127.0.0.1:{port}{path}"));
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let client = Client::builder(TokioExecutor::new()).build(connector);
    client.request(request.body(Body::from("an upload")).unwrap()).await.unwrap().map(Body::new)
}

/// Writes a gateway's files into a folder, given its snippet and its port.
type Setup = fn(&Path, &str, u16) -> Command;

async fn start(heading: &str, policy: &str, setup: Setup) -> (Serving, (Listening, TempDir), u16) {
    let weir = Serving::start(&heading.split(' ').next().unwrap().to_lowercase(), policy);
    let service = serve(Router::new().fallback(async |body: String| body)).await;
    let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
    let mut command =
        setup(dir.path(), &replace_ports(&read_snippet(heading), port, weir.port, service), port);
    command.current_dir(&dir).stdout(Stdio::null()).stderr(Stdio::null());
    let gateway = Listening::start(&mut command, port);
    wait_until_async("it routes", async || visit(port, 9, "/", &[]).await.status() == 200).await;
    (weir, (gateway, dir), port)
}

async fn holds_the_limit(heading: &str, when_down: u16, setup: Setup) {
    let rule = "{ name: api, paths: ['/api/{*rest}'], methods: [POST], hosts: [127.0.0.1], limits: 5/min }";
    let (weir, _gateway, port) = start(heading, &format!("{TRUSTING}rules: [{rule}]"), setup).await;
    let together =
        futures_util::future::join_all((0..20).map(|_| visit(port, 2, "/api/a", &[]))).await;
    let (passed, refused): (Vec<_>, Vec<_>) =
        together.into_iter().partition(|it| it.status() == 200);
    assert_eq!(passed.len(), 5);
    for refusal in &refused {
        assert_eq!(refusal.status(), 429);
        assert!((50..=60).contains(&header(refusal, "retry-after").parse().unwrap()));
    }
    for forged in [
        &[("x-forwarded-for", "192.0.2.1")][..],
        &[("x-real-ip", "192.0.2.1"), ("forwarded", "for=192.0.2.1")],
        &[("x-forwarded-uri", "/"), ("x-original-uri", "/")],
        &[("x-forwarded-method", "GET")],
        &[("x-forwarded-host", "other.test")],
        &[("content-type", "application/grpc")],
    ] {
        assert_eq!(visit(port, 2, "/api/a", forged).await.status(), 429, "{forged:?}");
    }
    for name in ["x-forwarded-for", "x-forwarded-host", "x-forwarded-uri", "x-forwarded-method"] {
        let response = visit(port, 2, "/api/a", &[("connection", name)]).await;
        assert!(response.status().is_client_error(), "{name} as a hop-by-hop header: {response:?}");
    }
    for path in ["/api/a", "/metrics", "/healthz"] {
        assert_eq!(text(visit(port, 3, path, &[]).await).await, "an upload");
    }
    drop(weir);
    assert_eq!(visit(port, 3, "/api/a", &[]).await.status(), when_down);
}

#[tokio::test]
async fn nginx_holds_the_limit() {
    holds_the_limit("nginx", 500, |dir, snippet, _| nginx::build_command(dir, snippet)).await;
}

#[tokio::test]
async fn caddy_holds_the_limit() {
    holds_the_limit("Caddy", 502, |dir, snippet, _| {
        let snippet =
            snippet.replace("\treverse_proxy", "\trewrite * /index.html\n\treverse_proxy");
        fs::write(
            dir.join("Caddyfile"),
            format!("{{\nadmin off\ndefault_bind 127.0.0.1\n}}\n{snippet}"),
        )
        .unwrap();
        let mut command = Command::new("caddy");
        command.arg("run").envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, dir)));
        command
    })
    .await;
}

/// The entry point trusts 127.0.0.2 as it would a load balancer.
fn traefik(dir: &Path, snippet: &str, port: u16) -> Command {
    fs::write(dir.join("dynamic.yaml"), snippet).unwrap();
    let mut command = Command::new("traefik");
    command.arg(format!("--entrypoints.web.address=127.0.0.1:{port}"));
    command.arg("--entrypoints.web.forwardedHeaders.trustedIPs=127.0.0.2");
    command.args(["--providers.file.filename=dynamic.yaml", "--global.checknewversion=false"]);
    command
}

#[tokio::test]
async fn traefik_holds_the_limit() {
    holds_the_limit("Traefik", 500, traefik).await;
    holds_the_limit("Traefik behind a load balancer", 500, traefik).await;
}

#[tokio::test]
async fn traefik_holds_the_limit_for_each_client_of_a_balancer() {
    let policy = "client_ip: { trusted_proxies: [127.0.0.0/8] }\nrules: [{ name: a, paths: [/a], limits: 1/min }]";
    let (_weir, _gateway, port) = start("Traefik behind a load balancer", policy, traefik).await;
    for (client, status) in [("192.0.2.1", 200), ("192.0.2.2", 200), ("192.0.2.9, 192.0.2.1", 429)]
    {
        assert_eq!(visit(port, 2, "/a", &[("x-forwarded-for", client)]).await.status(), status);
    }
}
