//! The manual's nginx recipe, added to configurations that have their own settings.

use std::{fs, path::Path, process::Command, time::Duration};

use axum::{Router, extract::Request, http::StatusCode, routing::any};
use tempfile::TempDir;

use super::{Listening, Serving, TRUSTING, free_port, read_snippet, replace_ports, visit};
use crate::support::{call, header, serve, text};

const DEFAULT_LOCATION: &str = "location / { proxy_pass http://127.0.0.1:3000; }";
const PROXY: &str = "proxy_pass http://127.0.0.1:3000;";
const BASIC_AUTH: &str = "auth_basic staff; auth_basic_user_file users;";
/// `user:pass`.
const CREDENTIALS: &[(&str, &str)] = &[("authorization", "Basic dXNlcjpwYXNz")];
const LOGIN_RULE: &str = "{ name: login, paths: [/login], methods: [POST], limits: 3/min }";

/// Writes a configuration whose `http` block holds `config`, and returns the command that runs it.
pub fn build_command(directory: &Path, config: &str) -> Command {
    let config = config
        .replace("/run/weir", directory.to_str().unwrap())
        .replace("listen ", "listen 127.0.0.1:")
        .replace("127.0.0.1:unix:", "unix:");
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|module| format!("{module}_temp_path .;"))
        .concat();
    let main = "daemon off; master_process off; pid pid; events {}";
    let config = format!("{main} http {{ access_log off; {temp_paths} {config} }}");
    fs::write(directory.join("nginx.conf"), config).unwrap();
    fs::write(directory.join("users"), "user:{PLAIN}pass\n").unwrap();
    let mut command = Command::new("nginx");
    command.args(["-c", "nginx.conf", "-e", "errors", "-p"]).arg(directory);
    command
}

struct Nginx {
    port: u16,
    weir: Option<Serving>,
    _process: Listening,
    _directory: TempDir,
}

impl Nginx {
    /// Starts the manual's recipe, with `http` in the http block and `server` in the user's server.
    async fn start(http: &str, server: &str, rule: &str) -> Self {
        let recipe = read_snippet("nginx");
        assert!(recipe.contains(DEFAULT_LOCATION));
        let recipe = recipe.replace(DEFAULT_LOCATION, &format!("{server} {DEFAULT_LOCATION}"));
        Self::start_with_config(&format!("{http} {recipe}"), rule).await
    }

    async fn start_with_config(config: &str, rule: &str) -> Self {
        let weir = Serving::start("nginx", &format!("{TRUSTING}rules: [{rule}]"));
        let service = Router::new()
            .route("/forbidden", any(async || (StatusCode::FORBIDDEN, "from the service")))
            .route("/slow", any(async || tokio::time::sleep(Duration::from_millis(500)).await))
            .fallback(async |body: String| body);
        let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
        let config = replace_ports(config, port, weir.port, serve(service).await);
        let process = Listening::start(&mut build_command(directory.path(), &config), port);
        Self { port, weir: Some(weir), _process: process, _directory: directory }
    }

    /// Sends a POST from 127.0.0.`client`.
    async fn fetch_status(&self, client: u8, path: &str, headers: &[(&str, &str)]) -> u16 {
        visit(self.port, client, path, headers).await.status().as_u16()
    }

    /// Asserts that `LOGIN_RULE` admits three requests, and rejects the next with its headers.
    async fn assert_login_limit(&self, context: &str) {
        for remaining in ["2", "1", "0"] {
            let response = visit(self.port, 2, "/login", &[]).await;
            assert_eq!(response.status(), 200, "{context}");
            assert_eq!(header(&response, "x-ratelimit-remaining"), remaining, "{context}");
        }
        let rejection = visit(self.port, 2, "/login", &[]).await;
        assert_eq!(rejection.status(), 429, "{context}");
        assert!(rejection.headers().contains_key("retry-after"), "{context}");
        assert_eq!(self.fetch_status(3, "/login", &[]).await, 200, "{context}");
    }
}

#[tokio::test]
async fn protected_locations_stay_closed_and_are_limited() {
    let allowlist = "allow 127.0.0.1; allow 127.0.0.4; deny all;";
    let either = format!("satisfy any; {allowlist} {BASIC_AUTH}");
    let sso = "location = /sso { internal; if ($http_authorization) { return 204; } return 401; }";
    let admin = |directives: &str| format!("location /admin {{ {directives} {PROXY} }}");
    // The http block, the server block, and the status for an unauthorized client.
    for (http, server, expected) in [
        ("", admin(&either), 401),
        ("", admin(&format!("satisfy any; {allowlist}")), 403),
        ("", admin(&format!("satisfy all; {allowlist} {BASIC_AUTH}")), 403),
        ("", admin("deny 127.0.0.2; allow all;"), 403),
        ("", format!("location /a {{ {BASIC_AUTH} {} }}", admin("satisfy any;")), 401),
        ("", format!("satisfy any; {}", admin(BASIC_AUTH)), 401),
        ("", either.clone(), 401),
        ("satisfy any;", admin(BASIC_AUTH), 401),
        (&either, String::new(), 401),
        ("", format!("{sso} {}", admin("auth_request /sso;")), 401),
        ("", format!("{sso} auth_request /sso;"), 401),
        ("auth_request /sso;", sso.to_owned(), 401),
    ] {
        let nginx = Nginx::start(http, &server, "{ name: all, limits: 2/min }").await;
        let context = format!("http: {http} server: {server}");
        let forged =
            ["x-weir-client", "x-real-ip", "x-forwarded-for"].map(|name| (name, "127.0.0.4"));
        for (client, headers, expected) in [
            (2, &[][..], expected),
            (2, &forged, expected),
            (2, &[], 429),
            (4, CREDENTIALS, 200),
            (4, CREDENTIALS, 200),
            (4, CREDENTIALS, 429),
        ] {
            assert_eq!(nginx.fetch_status(client, "/admin", headers).await, expected, "{context}");
        }
    }
}

#[tokio::test]
async fn responses_from_a_location_reach_the_client_unchanged() {
    let server = format!(
        "error_page 403 /denied; location = /denied {{ internal; return 200 'custom page'; }}
         location /private {{ deny all; }}
         location /admin {{ satisfy any; deny all; {BASIC_AUTH} {PROXY} }}
         location /forbidden {{ proxy_intercept_errors off; {PROXY} }}
         location /moved {{ return 301 /new; }}
         location /host {{ return 200 $http_host; }}"
    );
    let http = "proxy_intercept_errors on; add_header X-Frame-Options DENY always;";
    let nginx = Nginx::start(http, &server, LOGIN_RULE).await;
    for (path, status, body) in [
        ("/private", 403, "custom page"),
        ("/forbidden", 403, "from the service"),
        ("/denied", 404, "404 Not Found"),
        ("/admin", 401, "401 Authorization Required"),
        ("/host", 200, &format!("127.0.0.1:{}", nginx.port)),
    ] {
        let response = visit(nginx.port, 2, path, &[]).await;
        assert_eq!(response.status(), status, "{path}");
        assert_eq!(response.headers().get_all("x-frame-options").iter().count(), 1, "{path}");
        assert!(text(response).await.contains(body), "{path}");
    }
    let challenge = visit(nginx.port, 2, "/admin", &[]).await;
    assert_eq!(header(&challenge, "www-authenticate"), r#"Basic realm="staff""#);
    assert_eq!(header(&visit(nginx.port, 2, "/moved", &[]).await, "location"), "/new");
}

#[tokio::test]
async fn inherited_settings_do_not_change_the_limit() {
    let zones = "proxy_cache_path cache keys_zone=pages:1m;
        limit_req_zone $binary_remote_addr zone=requests:1m rate=1r/m;
        limit_conn_zone $binary_remote_addr zone=connections:1m;";
    let fallback = "location = /fallback { return 200; }";
    for settings in [
        "proxy_cache pages; proxy_cache_valid any 1m; proxy_ignore_headers Cache-Control;",
        "proxy_intercept_errors on; recursive_error_pages on; error_page 403 502 = /fallback;",
        "proxy_method HEAD; proxy_pass_request_headers off;",
        "proxy_pass_request_body off; proxy_set_header Content-Length '';",
        "proxy_set_body replaced; proxy_set_header X-Forwarded-For 192.0.2.1;",
        "proxy_hide_header Retry-After; add_header X-Frame-Options DENY; expires 1h;",
        "proxy_next_upstream http_403 non_idempotent; proxy_bind 127.0.0.7;",
        "limit_req zone=requests burst=3 nodelay; limit_conn connections 1;",
        "mirror /login; client_max_body_size 16;",
    ] {
        for (http, server) in [(settings, ""), ("", settings)] {
            let (http, server) = (format!("{zones} {http}"), format!("{fallback} {server}"));
            let mut nginx = Nginx::start(&http, &server, LOGIN_RULE).await;
            nginx.assert_login_limit(settings).await;
            nginx.weir = None;
            assert_eq!(nginx.fetch_status(5, "/login", &[]).await, 500, "{settings}");
        }
    }
}

#[tokio::test]
async fn rewrites_and_internal_redirects_count_once_and_keep_the_headers() {
    for server in [
        "rewrite ^ /app last;".to_owned(),
        "if ($uri != /login) { return 204; }".to_owned(),
        "location /login { try_files /none /app; }".to_owned(),
        format!(
            "location /login {{ error_page 404 = /app; add_header X-A b; return 404; }} location /app {{ {PROXY} }}"
        ),
    ] {
        Nginx::start("", &server, LOGIN_RULE).await.assert_login_limit(&server).await;
    }
}

#[tokio::test]
async fn a_location_can_override_the_http_block() {
    let http = format!(
        "proxy_cache_path cache keys_zone=pages:1m; proxy_cache pages; proxy_cache_valid any 1m;
         client_max_body_size 1; proxy_read_timeout 200ms; {BASIC_AUTH}"
    );
    let server = format!(
        "location /slow {{ auth_basic off; client_max_body_size 1k; proxy_read_timeout 9s; {PROXY} }}"
    );
    let nginx = Nginx::start(&http, &format!("{server} proxy_cache off;"), LOGIN_RULE).await;
    assert_eq!(nginx.fetch_status(2, "/slow", &[]).await, 200);
    assert_eq!(nginx.fetch_status(2, "/", CREDENTIALS).await, 413);
    // The front server must not serve an authorized response from a cache.
    let build_request = || Request::get(format!("http://127.0.0.1:{}/page", nginx.port));
    let (name, value) = CREDENTIALS[0];
    assert_eq!(call(build_request().header(name, value), ()).await.status(), 200);
    assert_eq!(call(build_request(), ()).await.status(), 401);
}

#[tokio::test]
async fn the_single_server_recipe_still_works() {
    let nginx =
        Nginx::start_with_config(include_str!("nginx_single_server.conf"), LOGIN_RULE).await;
    nginx.assert_login_limit("single server").await;
}
