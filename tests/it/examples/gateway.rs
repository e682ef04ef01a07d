use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::*;

#[tokio::test]
async fn the_gateway_forwards_limits_and_follows_its_file() {
    let echo = async |headers: http::HeaderMap, body: String| {
        ([("connection", "x-inner"), ("x-inner", "1")], format!("{headers:?} {body}"))
    };
    let upstream = serve(axum::Router::new().fallback(echo)).await;
    let policy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&policy, "rules: [{name: a, limits: 2/min}]").unwrap();
    let start = |upstream: SocketAddr| {
        let arguments = ["127.0.0.1:0".into(), format!("http://{upstream}")];
        Running::start(example("gateway").arg(policy.path()).args(arguments).stderr(Stdio::null()))
    };
    let gateway = start(upstream);

    let request = http::Request::post(format!("http://{}/x", gateway.1));
    let request = request.header("x-forwarded-for", "192.0.2.1").header("connection", "x-outer");
    let response = call(request.header("x-outer", "1"), "payload").await;
    assert_eq!(
        [header(&response, "x-inner"), header(&response, "x-ratelimit-remaining")],
        ["", "1"]
    );
    let seen = text(response).await;
    assert!(
        seen.contains("192.0.2.1, 127.0.0.1")
            && seen.ends_with("payload")
            && !seen.contains("x-outer"),
        "{seen}"
    );

    assert_eq!(gateway.passes("/", 3).await, 1);
    std::fs::write(&policy, "rules: [{name: a, limits: 4/min}]").unwrap();
    wait_until_async("the new limit applies", async || gateway.passes("/", 1).await == 1).await;
    assert_eq!(gateway.passes("/", 3).await, 1);

    // Bound and not listening, so that no other test can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    assert_eq!(fetch(start(closed.local_addr().unwrap()).1, "/").await.status(), 502);
}

/// A gateway that waits 1 s, with a breaker that opens at the first failure. Its upstream echoes
/// the body, and never answers `/silent`.
async fn touchy_gateway() -> (Running, tempfile::NamedTempFile) {
    let upstream = axum::Router::new()
        .route("/silent", axum::routing::any(std::future::pending::<()>))
        .fallback(async |body: String| body);
    let arguments = ["127.0.0.1:0".into(), format!("http://{}", serve(upstream).await)];
    let policy = tempfile::NamedTempFile::new().unwrap();
    let rules = "rules: [{name: a, breaker: {min_calls: 1, open_for: 60s}}]";
    std::fs::write(&policy, rules).unwrap();
    let mut command = example("gateway");
    command.arg(policy.path()).args(arguments).env("TIMEOUT_SECS", "1").stderr(Stdio::null());
    (Running::start(&mut command), policy)
}

async fn begin_upload(gateway: &Running, rest: &str) -> TcpStream {
    let mut stream = TcpStream::connect(gateway.1).await.unwrap();
    stream.write_all(format!("POST / HTTP/1.1\r\nhost: a\r\n{rest}").as_bytes()).await.unwrap();
    stream
}

async fn status_of(stream: TcpStream) -> u16 {
    let (mut stream, mut line) = (tokio::io::BufReader::new(stream), String::new());
    timeout(20 * SECOND, stream.read_line(&mut line)).await.unwrap().unwrap();
    line.split(' ').nth(1).expect("a status line").parse().unwrap()
}

#[tokio::test]
async fn a_cut_off_upload_gets_400_and_is_no_breaker_failure() {
    let (gateway, _policy) = touchy_gateway().await;
    for rest in [
        "content-length: 100\r\n\r\nabc",
        "transfer-encoding: chunked\r\n\r\n3\r\nabc\r\n",
        "transfer-encoding: chunked\r\n\r\nnot a size\r\n",
    ] {
        let mut stream = begin_upload(&gateway, rest).await;
        stream.shutdown().await.unwrap();
        assert_eq!(status_of(stream).await, 400, "{rest}");
    }
    assert_eq!(fetch(gateway.1, "/").await.status(), 200);
}

#[tokio::test]
async fn a_slow_upload_is_forwarded_and_a_stalled_one_gets_408() {
    let (gateway, _policy) = touchy_gateway().await;
    let stalled = begin_upload(&gateway, "content-length: 100\r\n\r\nabc").await;
    let mut slow = begin_upload(&gateway, "content-length: 15\r\n\r\n").await;
    for _ in 0..15 {
        sleep(100 * MS).await;
        slow.write_all(b"x").await.unwrap();
    }
    assert_eq!([status_of(slow).await, status_of(stalled).await], [200, 408]);
    assert_eq!(fetch(gateway.1, "/").await.status(), 200);
}

#[tokio::test]
async fn the_body_of_a_chunked_get_is_forwarded() {
    let (gateway, _policy) = touchy_gateway().await;
    let request = http::Request::get(format!("http://{}/", gateway.1));
    let response = call(request.header("transfer-encoding", "chunked"), "payload").await;
    assert_eq!(text(response).await, "payload");
}

#[tokio::test]
async fn a_silent_upstream_gives_504_and_is_a_breaker_failure() {
    let (gateway, _policy) = touchy_gateway().await;
    let response = timeout(20 * SECOND, fetch(gateway.1, "/silent")).await.unwrap();
    assert_eq!(response.status(), 504);
    assert_eq!(fetch(gateway.1, "/").await.status(), 503);
}
