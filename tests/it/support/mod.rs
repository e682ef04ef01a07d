#[cfg(feature = "redis")]
pub mod busiest;
#[cfg(feature = "redis")]
pub mod relay;
#[cfg(feature = "redis")]
pub mod server;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Mutex, Once},
    thread::{self, ThreadId},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{ConnectInfo, Request},
    http::request::Builder,
    response::Response,
};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_weir::{Clock, KeyExtractor, Memory, Quota, RateLimitLayer, SlidingLog};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

/// A GET from the peer 10.0.0.1.
pub fn get(uri: &str) -> Builder {
    from("10.0.0.1").uri(uri)
}

pub fn from(peer: &str) -> Builder {
    let peer: IpAddr = peer.parse().unwrap();
    Request::builder().extension(ConnectInfo(SocketAddr::new(peer, 40_000)))
}

pub fn send(app: &Router, request: Builder) -> impl Future<Output = Response> + use<> {
    let response = app.clone().oneshot(request.body(Body::empty()).unwrap());
    async { response.await.unwrap() }
}

pub async fn status(app: &Router, request: Builder) -> u16 {
    send(app, request).await.status().as_u16()
}

pub async fn statuses<const N: usize>(app: &Router, requests: [Builder; N]) -> [u16; N] {
    let mut statuses = [0; N];
    for (at, request) in requests.into_iter().enumerate() {
        statuses[at] = status(app, request).await;
    }
    statuses
}

/// A header's value, or "" if it is absent.
pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

pub async fn text(response: Response) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

/// Answers 200 on every path.
pub fn open() -> Router {
    Router::new().fallback(|| async { "ok" })
}

/// So many a minute, on tokio's clock.
pub fn limit<K: KeyExtractor>(key: K, count: u32) -> RateLimitLayer<K> {
    RateLimitLayer::new(
        key,
        Memory::new(SlidingLog, Quota::per_minute(count)).clock(Clock::tokio()),
    )
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// On a connection of its own.
pub async fn call(request: Builder, body: impl Into<Body>) -> Response {
    let client = Client::builder(TokioExecutor::new()).build_http();
    client.request(request.body(body.into()).unwrap()).await.unwrap().map(Body::new)
}

pub async fn fetch(server: SocketAddr, path: &str) -> Response {
    call(Request::get(format!("http://{server}{path}")), ()).await
}

pub async fn wait_until_async(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..3_000 {
        if condition().await {
            return;
        }
        tokio::time::sleep(10 * MS).await;
    }
    panic!("gave up waiting until {description}");
}

static LINES: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());

/// What this crate logs. One global subscriber serves all tests, since tracing caches for the
/// whole process whether anyone listens.
pub struct Logs;

impl Logs {
    pub fn capture() -> Self {
        static START: Once = Once::new();
        START.call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| Logs).init());
        Self
    }

    /// How many of this thread's lines hold `text`.
    pub fn count(&self, text: &str) -> usize {
        let lines = LINES.lock().unwrap();
        lines
            .iter()
            .filter(|line| line.0 == thread::current().id() && line.1.contains(text))
            .count()
    }

    /// How many lines of any thread hold `text`.
    #[cfg(feature = "redis")]
    pub fn count_anywhere(&self, text: &str) -> usize {
        LINES.lock().unwrap().iter().filter(|line| line.1.contains(text)).count()
    }

    #[cfg(any(feature = "redis", feature = "policy"))]
    pub fn anywhere(&self, text: &str) -> bool {
        LINES.lock().unwrap().iter().any(|line| line.1.contains(text))
    }
}

impl io::Write for Logs {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.lock().unwrap().push((thread::current().id(), String::from_utf8_lossy(line).into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The names of the items in an IETF field, which must be on one line.
pub fn item_names<B>(response: &Response<B>, field: &str) -> Vec<String> {
    assert_eq!(response.headers().get_all(field).iter().count(), 1, "lines of {field}");
    let list: sfv::List = sfv::Parser::new(header(response, field)).parse().unwrap();
    let name = |entry: &sfv::ListEntry| match entry {
        sfv::ListEntry::Item(item) => item.bare_item.as_string().unwrap().as_str().to_owned(),
        sfv::ListEntry::InnerList(_) => panic!("{field} holds an inner list"),
    };
    list.iter().map(name).collect()
}

/// The limit, remaining and reset headers whose names end in `suffix`, such as "" or "-tokens".
pub fn family<'a, B>(response: &'a Response<B>, suffix: &str) -> [&'a str; 3] {
    ["limit", "remaining", "reset"].map(|it| header(response, &format!("x-ratelimit-{it}{suffix}")))
}

/// The limits that a default refusal's body names.
pub async fn violated(rejection: Response) -> Vec<String> {
    let mut problem: serde_json::Value = serde_json::from_str(&text(rejection).await).unwrap();
    serde_json::from_value(problem["violated-policies"].take()).expect("violated-policies")
}
