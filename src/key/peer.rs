use std::net::{IpAddr, SocketAddr};

use http::Extensions;

/// The other end of the connection.
///
/// axum's `ConnectInfo<SocketAddr>` and tonic's connect info are found with features `axum` and
/// `tonic`. On any other server, insert a `Peer` into each request's extensions. For axum on a
/// Unix socket, that is `.layer(Extension(Peer::Unix))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Peer {
    /// A TCP or QUIC peer.
    Ip(IpAddr),
    /// A Unix-socket peer, which has no address to key on.
    Unix,
}

impl From<SocketAddr> for Peer {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        Self::Ip(address.ip())
    }
}

impl Peer {
    /// In order of precedence: axum's `ConnectInfo`, a `Peer`, tonic's connect info, axum's mock.
    #[inline]
    pub(crate) fn of(extensions: &Extensions) -> Option<Self> {
        #[cfg(feature = "axum")]
        if let Some(info) = extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
            return Some(info.0.into());
        }
        let peer = extensions.get().copied();
        #[cfg(feature = "tonic")]
        let peer = peer.or_else(|| from_tonic(extensions));
        #[cfg(feature = "axum")]
        let peer = peer.or_else(|| {
            type Mock = axum::extract::connect_info::MockConnectInfo<SocketAddr>;
            extensions.get::<Mock>().map(|mock| mock.0.into())
        });
        peer
    }
}

#[cfg(feature = "tonic")]
pub(super) fn from_tonic(extensions: &Extensions) -> Option<Peer> {
    use tonic::transport::server::{Connected, TcpConnectInfo};

    /// All that tonic gives on a TLS stream that the application made. It exports this type by
    /// name only with a crypto provider, which is the application's to choose.
    type OverTls<Io> = <tokio_rustls::server::TlsStream<Io> as Connected>::ConnectInfo;

    let over_tls = || extensions.get::<OverTls<tokio::net::TcpStream>>().map(|tls| tls.get_ref());
    if let Some(tcp) = extensions.get::<TcpConnectInfo>().or_else(over_tls) {
        return tcp.remote_addr().map(Peer::from);
    }
    #[cfg(unix)]
    if extensions.get::<tonic::transport::server::UdsConnectInfo>().is_some()
        || extensions.get::<OverTls<tokio::net::UnixStream>>().is_some()
    {
        return Some(Peer::Unix);
    }
    None
}
