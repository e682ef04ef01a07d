//! The layer on bare hyper, where the server has to say who the peer is.
//!
//!     cargo run --example hyper

use http_body_util::Full;
use hyper::{Request, Response, body::Bytes, body::Incoming, server::conn::http1};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::TcpListener;
use tower::ServiceBuilder;
use tower_weir::{Quota, RateLimitLayer, key::Peer};

async fn hello(_: Request<Incoming>) -> Result<Response<Full<Bytes>>, !> {
    Ok(Response::new("Hello!\n".into()))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    // Made once, outside the loop, so that all connections share its counts.
    let limit = RateLimitLayer::per_ip(Quota::per_minute(100));

    let port = std::env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!("Try: curl -i http://{}/", listener.local_addr()?);
    loop {
        let (stream, address) = listener.accept().await?;
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(Peer::from(address));
                request
            })
            .layer(limit.clone())
            .service_fn(hello);
        let service = TowerToHyperService::new(service);
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}
