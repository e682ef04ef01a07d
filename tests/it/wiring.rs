//! The layer on each kind of server, in each place that it can go.

use std::{io, net::SocketAddr};

use axum::{
    Router,
    body::Body,
    extract::{Request, connect_info::MockConnectInfo},
    http::{HeaderName, Response},
    routing,
};
use futures_util::{FutureExt, future::join_all};
use http_body_util::Full;
use hyper::body::{Body as _, Bytes};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_http::cors::{Any, CorsLayer};
use tower_weir::{ClientIp, Quota, RateLimitLayer, key::Peer};

use crate::support::*;

fn per_ip(count: u32) -> RateLimitLayer {
    RateLimitLayer::per_ip(Quota::per_minute(count))
}

#[tokio::test(flavor = "multi_thread")]
async fn clones_share_one_pool_across_routes_routers_and_connections() {
    let (layer, ok) = (per_ip(5), routing::get(|| async {}));
    let first = serve(Router::new().route("/a", ok.clone()).route_layer(layer.clone())).await;
    let second = serve(Router::new().route("/b", ok.layer(layer))).await;
    let calls = (0..20).map(|n| if n % 2 == 0 { fetch(first, "/a") } else { fetch(second, "/b") });
    assert_eq!(join_all(calls).await.iter().filter(|it| it.status() == 200).count(), 5);
}

#[tokio::test]
async fn separate_layers_have_separate_pools() {
    let route = |count| routing::get(|| async {}).layer(per_ip(count));
    let app = Router::new().route("/edge", route(1)).route("/core", route(1));
    assert_eq!(statuses(&app, ["/edge", "/edge", "/core"].map(get)).await, [200, 429, 200]);
}

#[tokio::test]
async fn nested_routes_and_unknown_paths_are_limited() {
    let app = Router::new().nest("/api", Router::new().route("/x", routing::get(|| async {})));
    let app = app.layer(per_ip(1));
    assert_eq!(statuses(&app, ["/api/x"; 2].map(get)).await, [200, 429]);
    assert_eq!(statuses(&app, ["192.0.2.1"; 2].map(from)).await, [404, 429]);
}

#[tokio::test]
async fn no_connect_info_is_a_500_and_one_log_line_with_the_fix() {
    let (logs, app) = (Logs::capture(), open().layer(per_ip(1)));
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app.clone()).into_future());
    for _ in 0..3 {
        assert_eq!(fetch(address, "/").await.status(), 500);
    }
    assert_eq!(logs.count("into_make_service_with_connect_info"), 1);

    let mocked = app.layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
    assert_eq!(statuses(&mocked, [Request::builder(), Request::builder()]).await, [200, 429]);
}

#[tokio::test]
async fn bare_hyper_needs_only_the_peer() {
    let (listener, address) = listen().await;
    let service = ServiceBuilder::new()
        .map_request(move |mut request: Request<_>| {
            request.extensions_mut().insert(Peer::from(address));
            request
        })
        .layer(per_ip(1))
        .service_fn(|_| async { Ok::<_, !>(Response::new(Full::<Bytes>::from("hello"))) });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (stream, service) =
                (TokioIo::new(stream), TowerToHyperService::new(service.clone()));
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(stream, service),
            );
        }
    });
    assert_eq!(header(&fetch(address, "/").await, "content-length"), "5");
    let refusal = fetch(address, "/").await;
    assert_eq!(refusal.status(), 429);
    assert_eq!(
        header(&refusal, "content-length").to_owned(),
        text(refusal).await.len().to_string()
    );
}

#[cfg(unix)]
#[tokio::test]
async fn axum_on_a_unix_socket_reads_the_forwarded_address() {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{UnixListener, UnixStream},
    };
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let app = open().layer(limit(ClientIp::behind(["unix"]).unwrap(), 1));
    let app = app.layer(axum::Extension(Peer::Unix));
    tokio::spawn(axum::serve(UnixListener::bind(&path).unwrap(), app).into_future());
    for (ip, expected) in [("192.0.2.1", "200"), ("192.0.2.1", "429"), ("192.0.2.2", "200")] {
        let (mut stream, mut response) = (UnixStream::connect(&path).await.unwrap(), String::new());
        stream
            .write_all(format!("GET / HTTP/1.0\r\nx-forwarded-for: {ip}\r\n\r\n").as_bytes())
            .await
            .unwrap();
        stream.read_to_string(&mut response).await.unwrap();
        assert_eq!(&response[9..12], expected);
    }
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn a_grpc_client_gets_resource_exhausted_with_pushback() {
    use tonic::transport::{Channel, Server, server::TcpIncoming};
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    use tower_weir::{CircuitBreaker, CircuitBreakerLayer, InFlightLimitLayer, KeyExtractor, key};

    let ((listener, address), breaker) = (listen().await, CircuitBreaker::default());
    let server = Server::builder()
        .layer(CircuitBreakerLayer::new(breaker.clone()))
        .layer(limit(ClientIp::peer().and(key::route()), 1))
        .layer(InFlightLimitLayer::new(9))
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    let mut client = HealthClient::new(channel);

    let admitted = client.check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(admitted.metadata().get("x-ratelimit-remaining").unwrap(), "0");
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
    let pushback = status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap();
    assert!((50_000..=60_000).contains(&pushback.parse::<u32>().unwrap()));
    assert!(client.watch(HealthCheckRequest::default()).await.is_ok(), "it is another route");

    breaker.force_open();
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Unavailable);
}

#[tokio::test]
async fn the_inner_error_passes_through() {
    let failing = service_fn(|_| async { Err::<Response<Body>, _>(io::Error::other("down")) });
    let service = per_ip(1).layer(failing);
    let error: io::Error = service.clone().oneshot(get("/").body(()).unwrap()).await.unwrap_err();
    assert_eq!(error.to_string(), "down");
    let refusal = service.oneshot(get("/").body(()).unwrap()).await.unwrap();
    assert!(refusal.status() == 429 && !refusal.body().is_end_stream());
}

#[test]
fn a_known_key_costs_at_most_one_temporary_allocation_and_needs_no_runtime() {
    let ready = |_| {
        let mut response = Response::new(());
        response.headers_mut().reserve(4);
        std::future::ready(Ok::<_, !>(response))
    };
    for (count, most) in [(100, 0), (1_000_000, 1)] {
        let (mut bare, mut limited) = (service_fn(ready), per_ip(count).layer(service_fn(ready)));
        let request = || get("/").body(()).unwrap();
        limited.call(request()).now_or_never().unwrap().unwrap();
        let mut retained_count = 0;
        for _ in 0..4 {
            let bare = allocation_counter::measure(|| drop(bare.call(request()).now_or_never()));
            let ours = allocation_counter::measure(|| drop(limited.call(request()).now_or_never()));
            let temporary_count = ours.count_total - ours.count_current.cast_unsigned();
            assert!(temporary_count <= bare.count_total + most, "{ours:?} beside {bare:?}");
            retained_count += ours.count_current;
        }
        // The window allocates its ring buffer once, for its second entry.
        assert!(retained_count <= 1, "{retained_count} allocations were retained");
    }
}

#[tokio::test]
async fn with_cors_outside_preflights_are_free_and_a_429_is_readable() {
    let exposed = ["retry-after", "x-ratelimit-remaining"].map(HeaderName::from_static);
    let app =
        open().layer(per_ip(2)).layer(CorsLayer::new().allow_origin(Any).expose_headers(exposed));
    let request = |method| get("/").method(method).header("origin", "https://example.com");
    let pairs = ["OPTIONS", "GET", "OPTIONS", "GET", "OPTIONS", "GET"].map(request);
    assert_eq!(statuses(&app, pairs).await, [200, 200, 200, 200, 200, 429]);
    let refusal = send(&app, request("GET")).await;
    assert_eq!(header(&refusal, "access-control-allow-origin"), "*");
    assert!(header(&refusal, "access-control-expose-headers").contains("retry-after"));
}
