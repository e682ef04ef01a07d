//! A key extractor of your own: each tenant has one allowance, for all its users.
//!
//!     cargo run --example custom_key

use std::net::SocketAddr;

use axum::{Router, http::request::Parts, routing::get};
use tokio::net::TcpListener;
use tower_weir::{
    ClientIp, KeyExtractor, Memory, Quota, RateLimitLayer, SlidingWindow, full_path,
    key::{Key, NoKey},
};

/// The first segment of the path, if it names a tenant. A made-up name earns no fresh allowance.
struct Tenant(&'static [&'static str]);

impl KeyExtractor for Tenant {
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        let name = full_path(head).split('/').nth(1).filter(|name| self.0.contains(name));
        key.push(name.ok_or(NoKey::Missing)?);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let who = Tenant(&["north", "south"]).or(ClientIp::peer());
    let backend = Memory::new(SlidingWindow::default(), Quota::per_minute(3));
    let app = Router::new()
        .route("/{tenant}/orders", get(|| async { "[]\n" }))
        .layer(RateLimitLayer::new(who, backend));

    let port = std::env::var("PORT").unwrap_or("3000".into());
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!("Try: curl 'http://{}/{{north,south}}/orders?[1-4]'", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
