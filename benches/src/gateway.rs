//! `weir serve` under wrk, alone and behind nginx, for 16,000 clients. The servers share one core.

use std::{env, fs, path::Path, process::Stdio, time::Duration};

use axum::http::Response;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;

use crate::{
    process::{Running, build, on_first_core},
    relay,
    server::{Server, free_port},
    timing::*,
    wrk,
};

/// The argument that makes this program the bare server.
pub const SERVE: &str = "--bare-hyper";
const ROUNDS: usize = 7;
const CONTENDERS: [&str; 8] = [
    "bare hyper, 204",
    "weir serve",
    "weir serve, refusing",
    "weir serve, Redis 1 ms away",
    "nginx, no limit",
    "nginx with limit_req",
    "nginx with weir serve",
    "nginx with weir serve, refusing",
];

const SCRIPT: &str = r#"
local requests, at = {}, 0
function init()
  for n = 1, 16000 do
    requests[n] = wrk.format("GET", "/api/orders/7", {
      ["X-Forwarded-For"] = "11.0." .. math.floor(n / 256) .. "." .. n % 256,
      ["X-Forwarded-Method"] = "GET", ["X-Forwarded-Host"] = "shop.test",
      ["X-Forwarded-Uri"] = "/api/orders/7", ["User-Agent"] = "Mozilla/5.0", ["Accept"] = "*/*" })
  end
end
function request() at = at % #requests + 1; return requests[at] end
"#;

#[tokio::main]
pub async fn serve() {
    let port = env::args().nth(2).unwrap();
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
    let empty = async |_| Ok::<_, !>(Response::builder().status(204).body(String::new()).unwrap());
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        tokio::spawn(
            http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(empty)),
        );
    }
}

fn start_weir(contender: &str, weir: &Path, dir: &Path, port: u16, redis: &str) -> Running {
    let limit = if contender.contains("refusing") { "1/h" } else { "5000/min" };
    let store = if contender.contains("Redis") {
        format!("store: {{redis: '{redis}', timeout: 5s, on_failure: refuse}}")
    } else {
        String::new()
    };
    let policy = format!(
        "{store}\nclient_ip: {{trusted_proxies: [127.0.0.1]}}\nexempt: {{paths: [/healthz]}}\nrules:\n\
         - {{name: login, paths: [/login], limits: 5/15min}}\n\
         - {{name: api, paths: ['/api/{{*rest}}'], limits: {limit}}}"
    );
    fs::write(dir.join("policy"), policy).unwrap();
    let mut command = on_first_core(weir);
    command.args([
        "serve",
        "policy",
        "--gateway",
        "nginx",
        "--listen",
        &format!("127.0.0.1:{port}"),
    ]);
    Running::start(command.current_dir(dir).stderr(Stdio::null()), port)
}

/// The manual's configuration, in front of a bare server.
fn start_nginx(contender: &str, dir: &Path, [port, weir, service]: [u16; 3]) -> Running {
    let manual = include_str!("../../docs/gateways.md").split("```nginx").nth(1).unwrap();
    let keep_alive =
        "proxy_http_version 1.1; proxy_set_header Connection ''; proxy_pass http://service";
    let mut server = (manual
        .split("```")
        .next()
        .unwrap()
        .replace("proxy_pass http://127.0.0.1:3000", keep_alive))
    .replace("/run/weir", dir.to_str().unwrap())
    .replace(":8429", &format!(":{weir}"))
    .replace("listen 8080", &format!("listen 127.0.0.1:{port}"));
    if !contender.contains("weir") {
        let limit = if contender.contains("limit_req") {
            "limit_req zone=z burst=5000 nodelay;"
        } else {
            ""
        };
        server =
            format!("server {{ listen 127.0.0.1:{port}; location / {{ {limit} {keep_alive}; }} }}");
    }
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{
           access_log off; keepalive_requests 1000000;
           set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
           limit_req_zone $binary_remote_addr zone=z:16m rate=5000r/m;
           upstream service {{ server 127.0.0.1:{service}; keepalive 64; }}
           {server}
         }}"
    );
    fs::write(dir.join("nginx.conf"), config).unwrap();
    Running::start(
        on_first_core("nginx").args(["-c", "nginx.conf", "-e", "errors", "-p"]).arg(dir),
        port,
    )
}

fn measure(contender: &str, weir: &Path, redis: &str) -> wrk::Report {
    let (dir, ports) = (tempfile::tempdir().unwrap(), [(); 3].map(|()| free_port()));
    let (dir, [nginx_port, weir_port, bare_port]) = (dir.path(), ports);
    let mut bare = on_first_core(env::current_exe().unwrap());
    let _bare = Running::start(bare.args([SERVE, &bare_port.to_string()]), bare_port);
    let serving =
        contender.contains("weir").then(|| start_weir(contender, weir, dir, weir_port, redis));
    let nginx = contender.contains("nginx").then(|| start_nginx(contender, dir, ports));
    let port = nginx.as_ref().map(|_| nginx_port).or(serving.as_ref().map(|_| weir_port));
    let script = dir.join("clients.lua");
    fs::write(&script, SCRIPT).unwrap();
    let report = wrk::run(port.unwrap_or(bare_port), &["-s", script.to_str().unwrap()]);
    let most_admitted = if contender.contains("refusing") { 16_000.0 } else { report.requests };
    assert!((report.requests - report.refused - most_admitted).abs() <= 64.0, "{contender}");
    report
}

pub fn run() {
    let (weir, redis) = (build("--features cli --bin weir").join("weir"), Server::start());
    let away = format!("redis://{}", relay::start(redis.address(), Duration::from_millis(1)));
    let rounds =
        Vec::from_iter((0..ROUNDS).map(|_| CONTENDERS.map(|it| measure(it, &weir, &away))));
    table(&["wrk, 64 connections", "requests a second", "% of bare hyper or nginx", "p99, µs"]);
    for (at, contender) in CONTENDERS.iter().enumerate() {
        let bare = at / 4 * 4;
        let of = |figure: &dyn Fn(&[wrk::Report]) -> f64| {
            median(rounds.iter().map(|it| figure(it)).collect())
        };
        let share = of(&|it| 100.0 * it[at].per_second / it[bare].per_second);
        row(contender, [of(&|it| it[at].per_second), share, of(&|it| it[at].p99)]);
    }
}
