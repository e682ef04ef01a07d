//! Core and edge routes draw on separate pools, so a flood of searches leaves checkout alone.
//!
//!     cargo run --example pools

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tokio::net::TcpListener;
use tower_weir::{ClientIp, Memory, Quota, RateLimitLayer, TokenBucket};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    // The routes under one layer share its pool.
    let core = Router::new()
        .route("/cart", get(|| async { "cart\n" }))
        .route("/checkout", get(|| async { "paid\n" }))
        .route_layer(RateLimitLayer::new(
            ClientIp::peer(),
            Memory::new(TokenBucket, Quota::per_second(5).burst(20)),
        ));
    let edge = Router::new()
        .route("/search", get(|| async { "results\n" }))
        .route("/export", get(|| async { "rows\n" }))
        .route_layer(RateLimitLayer::per_ip(Quota::per_minute(10).and(Quota::per_hour(100))));
    let app = core.merge(edge);

    let port = std::env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!("Try: curl 'http://{0}/search?[1-12]' http://{0}/checkout", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
