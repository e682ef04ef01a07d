//! Shedding over real sockets.

use std::time::Duration;

use axum::{Router, body::Body, http::Response, routing::get as route};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tower::{Layer, service_fn};
use tower_weir::ShedLayer;

use crate::support::*;

fn one_seat() -> ShedLayer {
    ShedLayer::new().bounds(1..=1).unwrap()
}

#[tokio::test]
async fn plain_hyper_sheds() {
    let (listener, address) = listen().await;
    let layer = one_seat();
    let hang = |_| std::future::pending::<Result<Response<Body>, !>>();
    let service = TowerToHyperService::new(layer.layer(service_fn(hang)));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let builder = hyper::server::conn::http1::Builder::new();
            tokio::spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    let first = tokio::spawn(fetch(address, "/"));
    wait_until_async("the permit is taken", async || layer.shedder().in_flight() == 1).await;
    assert_eq!(fetch(address, "/").await.status(), 503);
    first.abort();
    wait_until_async("the hang-up frees it", async || layer.shedder().in_flight() == 0).await;
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn tonic_answers_unavailable() {
    use tonic::transport::{Endpoint, Server, server::TcpIncoming};
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let ((listener, address), layer) = (listen().await, one_seat());
    let server = Server::builder()
        .layer(layer.clone())
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let channel = Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await;
    let mut client = HealthClient::new(channel.unwrap());
    let _watching = client.watch(HealthCheckRequest::default()).await.unwrap();
    client.check(HealthCheckRequest::default()).await.unwrap();

    let shedder = layer.shedder();
    let job =
        shedder.call("job", tower_weir::Priority::High, std::future::pending::<Result<(), ()>>());
    let status = tokio::select! {
        biased;
        _ = job => unreachable!(),
        refused = client.check(HealthCheckRequest::default()) => refused.unwrap_err(),
    };
    assert_eq!(status.code(), tonic::Code::Unavailable);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "1000");
}

/// Without the layer's yield, only one request at a time would ever be inside it.
#[tokio::test]
async fn requests_that_block_their_thread_are_counted_while_they_queue() {
    let (layer, (report, mut seen)) = (ShedLayer::new(), tokio::sync::mpsc::unbounded_channel());
    let shedder = layer.shedder();
    let handler = move || {
        std::thread::sleep(Duration::from_millis(2));
        report.send(shedder.in_flight()).unwrap();
        async {}
    };
    let address = serve(Router::new().route("/", route(handler)).layer(layer)).await;
    let mut streams = Vec::new();
    for _ in 0..10 {
        streams.push(TcpStream::connect(address).await.unwrap());
    }
    for stream in &mut streams {
        stream.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
    }
    let mut most = 0;
    for stream in &mut streams {
        stream.read_u8().await.unwrap();
        most = most.max(seen.recv().await.unwrap());
    }
    assert!(most >= 3, "{most}");
}
