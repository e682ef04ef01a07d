//! 100 requests a minute for each client.
//!
//!     cargo run --example quickstart

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tokio::net::TcpListener;
use tower_weir::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    tracing_subscriber::fmt::init();

    let router = Router::new().route("/", get(|| async { "Hello!\n" }));
    let app = router.layer(RateLimitLayer::per_ip(Quota::per_minute(100)));

    let port = std::env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!("Try: curl -i http://{}/", listener.local_addr()?);
    // The connect info is what tells the layer who each client is.
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
