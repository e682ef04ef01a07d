//! The layer on a tonic server, and what its client sees. It serves gRPC's health service, which
//! needs no protoc.
//!
//!     cargo run --example tonic --features tonic

use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_weir::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let url = format!("http://{}", incoming.local_addr()?);
    let server = Server::builder()
        .layer(RateLimitLayer::per_ip(Quota::per_minute(2)))
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(server.serve_with_incoming(incoming));

    let mut client = HealthClient::new(Channel::from_shared(url)?.connect().await?);
    for call in 1..=3 {
        match client.check(HealthCheckRequest::default()).await {
            Ok(_) => println!("call {call}: OK"),
            Err(status) => {
                let pushback = status.metadata().get("grpc-retry-pushback-ms");
                println!("call {call}: {:?}, pushback {pushback:?} ms", status.code());
            }
        }
    }
    Ok(())
}
