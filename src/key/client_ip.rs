use std::{
    net::IpAddr,
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{HeaderMap, HeaderName, header::FORWARDED, request::Parts};
use ipnet::IpNet;

use super::{Key, KeyExtractor, NoKey, Peer, Shape, forwarded, request::header_name};
use crate::util::error::{ConfigError, require};

pub(super) const DEFAULT_V6_PREFIX: u8 = 64;
const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The client's IP address. Ports are dropped, and IPv6 addresses are grouped by /64.
///
/// ```
/// use tower_weir::ClientIp;
///
/// let direct = ClientIp::peer();
/// let behind_a_balancer = ClientIp::behind(["10.0.0.0/8"])?;
/// let behind_nginx = ClientIp::behind(["127.0.0.1", "unix"])?.header("x-real-ip")?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ClientIp {
    trust: Trust,
    header: HeaderName,
    format: HeaderFormat,
    v6_prefix: u8,
    warned: Arc<AtomicBool>,
}

#[derive(Clone, Debug)]
enum Trust {
    None,
    Ranges(Ranges),
    Hops(usize),
}

#[derive(Clone, Copy, Debug)]
enum HeaderFormat {
    List,
    Standard,
    Single,
    WithPort,
}

#[derive(Clone, Debug, Default)]
struct Ranges {
    v4: Vec<RangeInclusive<u32>>,
    v6: Vec<RangeInclusive<u128>>,
    unix: bool,
}

impl Ranges {
    fn parse(ranges: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        let mut this = Self::default();
        for range in ranges {
            let range = range.as_ref().trim();
            if range == "unix" {
                this.unix = true;
                continue;
            }
            let net = range.parse().ok().or_else(|| range.parse::<IpAddr>().ok().map(IpNet::from));
            let net = net.ok_or_else(|| {
                ConfigError::new(format!(
                    "{range:?} is not an address range: write 10.0.0.0/8, 2001:db8::/32, one address, or unix"
                ))
            })?;
            // Addresses are unmapped before they are compared, so a mapped range must be too.
            let unmapped = (net.prefix_len().checked_sub(96))
                .filter(|_| net.addr().to_canonical() != net.addr())
                .and_then(|prefix| IpNet::new(net.addr().to_canonical(), prefix).ok());
            match unmapped.unwrap_or(net) {
                IpNet::V4(net) => this.v4.push(net.network().into()..=net.broadcast().into()),
                IpNet::V6(net) => this.v6.push(net.network().into()..=net.broadcast().into()),
            }
        }
        Ok(this)
    }

    /// `None` is a Unix-socket peer.
    #[inline]
    fn contains(&self, ip: Option<IpAddr>) -> bool {
        // `IpNet::contains` works out both ends of the range on every call.
        match ip {
            None => self.unix,
            Some(IpAddr::V4(ip)) => self.v4.iter().any(|range| range.contains(&ip.to_bits())),
            Some(IpAddr::V6(ip)) => self.v6.iter().any(|range| range.contains(&ip.to_bits())),
        }
    }
}

impl Default for ClientIp {
    fn default() -> Self {
        Self::peer()
    }
}

impl ClientIp {
    /// The socket's peer. Forwarding headers are ignored.
    pub fn peer() -> Self {
        Self::with_trust(Trust::None)
    }

    /// Trusts `X-Forwarded-For` from these proxies: ranges, single addresses, or `"unix"` for
    /// Unix-socket peers. The client is the first address from the right that is not one of them.
    ///
    /// ```
    /// use tower_weir::{ClientIp, key::Peer};
    ///
    /// // The client forged the first entry. The proxy at 10.0.0.1 added the second.
    /// let request = http::Request::get("/")
    ///     .header("x-forwarded-for", "198.51.100.1, 192.0.2.7")
    ///     .extension(Peer::Ip("10.0.0.1".parse()?));
    /// let (head, ()) = request.body(())?.into_parts();
    /// assert_eq!(ClientIp::behind(["10.0.0.0/8"])?.address(&head), Some("192.0.2.7".parse()?));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn behind(proxies: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        Ok(Self::with_trust(Trust::Ranges(Ranges::parse(proxies)?)))
    }

    /// Trusts the last `hops` entries of `X-Forwarded-For`, whoever the peer is. Safe only if the
    /// server cannot be reached except through that many proxies.
    pub fn behind_hops(hops: usize) -> Self {
        Self::with_trust(Trust::Hops(hops))
    }

    fn with_trust(trust: Trust) -> Self {
        Self {
            trust,
            header: X_FORWARDED_FOR,
            format: HeaderFormat::List,
            v6_prefix: DEFAULT_V6_PREFIX,
            warned: Arc::default(),
        }
    }

    /// Reads this header instead: `forwarded`, or one that holds a single address, such as
    /// `x-real-ip` or `cf-connecting-ip`. Name only a header that your proxy writes.
    ///
    /// Fails on [`peer`](Self::peer), which reads no header.
    pub fn header(self, name: &str) -> Result<Self, ConfigError> {
        require!(
            !matches!(self.trust, Trust::None),
            "{name:?} is read only from trusted proxies: start from `ClientIp::behind` or `behind_hops`"
        );
        let header = header_name(name)?;
        let format = match &header {
            name if name == X_FORWARDED_FOR => HeaderFormat::List,
            name if name == FORWARDED => HeaderFormat::Standard,
            name if name == "cloudfront-viewer-address" => HeaderFormat::WithPort,
            _ => HeaderFormat::Single,
        };
        Ok(Self { header, format, ..self })
    }

    /// Groups IPv6 clients by this many leading bits, from 1 to 128.
    pub fn ipv6_prefix(self, bits: u8) -> Result<Self, ConfigError> {
        require!(
            (1..=128).contains(&bits),
            "an IPv6 prefix of {bits} is out of range: use 1 to 128, such as 64 or 56"
        );
        Ok(Self { v6_prefix: bits, ..self })
    }

    /// A predicate for a layer's `exempt`: whether the client is in one of these ranges.
    ///
    /// ```
    /// # use tower_weir::{ClientIp, Quota, RateLimitLayer};
    /// let office = ClientIp::peer().within(["192.0.2.0/24"])?;
    /// let layer = RateLimitLayer::per_ip(Quota::per_minute(100)).exempt(office);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn within<R: IntoIterator<Item: AsRef<str>>>(
        &self,
        ranges: R,
    ) -> Result<impl Fn(&Parts) -> bool + Clone + Send + Sync + use<R>, ConfigError> {
        let (this, ranges) = (self.clone(), Ranges::parse(ranges)?);
        Ok(move |head: &Parts| this.find_client(head).is_ok_and(|client| ranges.contains(client)))
    }

    /// The client's whole address, if the request has one.
    pub fn address(&self, head: &Parts) -> Option<IpAddr> {
        self.find_client(head).ok().flatten()
    }

    #[cfg(feature = "policy")]
    pub(crate) fn has_default_prefix(&self) -> bool {
        self.v6_prefix == DEFAULT_V6_PREFIX
    }

    /// `None` is a Unix-socket peer that forwarded no address.
    fn find_client(&self, head: &Parts) -> Result<Option<IpAddr>, NoKey> {
        let peer = match Peer::of(&head.extensions).ok_or(NoKey::NoPeerAddress)? {
            Peer::Ip(ip) => Some(ip.to_canonical()),
            Peer::Unix => None,
        };
        if !self.trusts(peer, 0) {
            if peer.is_none_or(is_private) && !self.warned.load(Relaxed) {
                self.warn_if_forwarded(&head.headers);
            }
            return Ok(peer);
        }
        let lines = head.headers.get_all(&self.header).iter().rev().map(|line| line.as_bytes());
        Ok(match self.format {
            HeaderFormat::List => self.skip_trusted_proxies(peer, lines.map(forwarded::plain)),
            HeaderFormat::Standard => {
                self.skip_trusted_proxies(peer, lines.map(forwarded::standard))
            }
            HeaderFormat::Single => lines.flat_map(forwarded::plain).next().flatten().or(peer),
            HeaderFormat::WithPort => lines.map(forwarded::with_port).next().flatten().or(peer),
        })
    }

    /// Moves left while the current address is a trusted proxy. A malformed entry ends the scan at
    /// the last valid address.
    fn skip_trusted_proxies(
        &self,
        peer: Option<IpAddr>,
        lines: impl Iterator<Item: Iterator<Item = Option<IpAddr>>>,
    ) -> Option<IpAddr> {
        let (mut client, mut hops) = (peer, 0);
        for line in lines {
            for entry in line {
                let Some(ip) = entry else { return client };
                (client, hops) = (Some(ip), hops + 1);
                if !self.trusts(client, hops) {
                    return client;
                }
            }
        }
        // Fewer entries than `Trust::Hops` expects: the request bypassed the proxies.
        if matches!(self.trust, Trust::Hops(_)) { peer } else { client }
    }

    /// Whether the address that is `hops` entries from the right is one of our proxies.
    #[inline]
    fn trusts(&self, ip: Option<IpAddr>, hops: usize) -> bool {
        match &self.trust {
            Trust::None => false,
            Trust::Ranges(proxies) => proxies.contains(ip),
            Trust::Hops(count) => hops < *count,
        }
    }

    fn warn_if_forwarded(&self, headers: &HeaderMap) {
        // Comparing names is cheaper than hashing three of them.
        let forwarding = |name: &&HeaderName| {
            matches!(name.as_str(), "x-forwarded-for" | "forwarded" | "x-real-ip")
                || *name == self.header
        };
        if let Some(header) = headers.keys().find(forwarding)
            && !self.warned.swap(true, Relaxed)
        {
            tracing::warn!(
                "a private peer that is not a trusted proxy sent {header}, which was ignored. If it \
                 is your proxy, all its clients share one allowance: list it in `ClientIp::behind`, \
                 or under `client_ip.trusted_proxies` in a policy"
            );
        }
    }
}

#[inline]
fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_private() || ip.is_loopback() || ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unique_local() || ip.is_unicast_link_local(),
    }
}

impl KeyExtractor for ClientIp {
    #[inline]
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        key.push_ip(self.find_client(head)?.ok_or(NoKey::Missing)?, self.v6_prefix);
        Ok(())
    }

    fn shape(&self) -> Shape {
        Shape::Address(self.v6_prefix)
    }
}
