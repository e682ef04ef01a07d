//! Addresses and forwarding chains, as logs spell them.

use std::net::{IpAddr, SocketAddr};

use memchr::memrchr;

/// An address, with or without a port, brackets or an IPv6 zone.
pub(super) fn parse(text: &str) -> Option<IpAddr> {
    let with_port = || text.parse().map(|it: SocketAddr| it.ip());
    let bare = || text.trim_start_matches('[').split([']', '%']).next().unwrap_or(text).parse();
    text.parse().or_else(|_| with_port()).or_else(|_| bare()).ok()
}

/// The entry that the nearest proxy wrote. A client can write all the others.
pub(super) fn last_entry(chain: &str) -> &str {
    memrchr(b',', chain.as_bytes()).map_or(chain, |at| chain[at + 1..].trim_ascii())
}

pub(super) fn first_entry(chain: &str) -> &str {
    chain.split(',').next().unwrap_or(chain).trim_ascii()
}

pub(super) fn ends_in_address(chain: &str) -> bool {
    chain.rsplit([',', ' ']).next().and_then(parse).is_some()
}
