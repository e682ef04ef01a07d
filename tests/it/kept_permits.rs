//! Work that outlives its response.

use std::net::SocketAddr;

use axum::{Router, extract::Request, http::StatusCode, routing::get as route};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tower_weir::{InFlightLimitLayer, KeptPermit};

use crate::support::*;

/// Upgrades the connection, and holds it until the client closes it.
async fn upgrade(permit: KeptPermit, request: Request) -> StatusCode {
    let permit = (request.uri().path() == "/kept").then_some(permit);
    tokio::spawn(async move {
        let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        drop((socket.read_u8().await, permit));
    });
    StatusCode::SWITCHING_PROTOCOLS
}

async fn open_socket(server: SocketAddr, path: &str) -> Option<TcpStream> {
    let mut stream = TcpStream::connect(server).await.unwrap();
    let request = format!(
        "GET {path} HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    (&status == b"HTTP/1.1 101").then_some(stream)
}

#[tokio::test]
async fn a_kept_permit_caps_open_sockets_and_a_lost_one_is_logged_once() {
    let logs = Logs::capture();
    let server = serve(Router::new().fallback(upgrade).layer(InFlightLimitLayer::new(2))).await;
    let sockets = [open_socket(server, "/kept").await, open_socket(server, "/kept").await];
    assert!(sockets.iter().all(Option::is_some));
    assert!(open_socket(server, "/kept").await.is_none());
    assert_eq!(logs.count("KeptPermit"), 0);

    drop(sockets);
    wait_until_async("closing frees a place", async || {
        open_socket(server, "/lost").await.is_some()
    })
    .await;
    let _sockets =
        [open_socket(server, "/lost").await.unwrap(), open_socket(server, "/lost").await.unwrap()];
    assert_eq!(logs.count("KeptPermit"), 1);
}

#[tokio::test(start_paused = true)]
async fn background_work_keeps_the_permits_of_stacked_caps_and_an_exempt_request_has_none() {
    let handler = |permit: KeptPermit| async {
        tokio::spawn(async { drop((tokio::time::sleep(SECOND).await, permit)) });
    };
    let inner = InFlightLimitLayer::new(5);
    let outer = InFlightLimitLayer::new(1).exempt(|request| request.uri.query().is_some());
    let app = Router::new().route("/", route(handler)).layer(inner).layer(outer);
    assert_eq!(statuses(&app, [get("/"), get("/"), get("/?exempt")]).await, [200, 503, 200]);
    tokio::time::sleep(2 * SECOND).await;
    assert_eq!(status(&app, get("/")).await, 200);
    assert_eq!(status(&Router::new().route("/", route(handler)), get("/")).await, 200);
}
