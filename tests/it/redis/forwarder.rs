//! A TCP forwarder that gives a server another loopback address, and can rewrite its requests.

use std::net::SocketAddr;

use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;

/// Forwards `address` to `server` until the test's runtime ends, and returns the bound address.
/// `rewrite` is applied to each chunk that a client sends.
pub async fn start_forwarder(address: &str, server: &Server, rewrite: fn(&mut [u8])) -> SocketAddr {
    let listener = TcpListener::bind(address).await.unwrap();
    let (bound_address, target) = (listener.local_addr().unwrap(), server.address());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(forward_connection(client, target.clone(), rewrite));
        }
    });
    bound_address
}

async fn forward_connection(
    mut client: TcpStream,
    target: String,
    rewrite: fn(&mut [u8]),
) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), server.split());
    let forward_requests = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = requests.read(&mut buffer).await? {
            rewrite(&mut buffer[..length]);
            to_server.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = forward_requests => result,
        result = io::copy(&mut replies, &mut to_client) => result.map(drop),
    }
}
