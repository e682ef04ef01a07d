//! How a direct limiter turns a value that its caller names into the key that its layer writes.

use std::net::IpAddr;

use super::{
    Key, KeyPart, client_ip::DEFAULT_V6_PREFIX, normalization::HeaderSyntax, value::FALLBACK,
};

/// Where an extractor's keys hold an address or a header value, whose bytes can differ from those
/// of its text.
#[derive(Clone, Debug)]
pub enum Shape {
    /// A value that is written as it is.
    Plain,
    /// An address, of which this many bits are kept if it is IPv6.
    Address(u8),
    /// A header value, which is normalized.
    Header(HeaderSyntax),
    /// The two sides of an `or`.
    Or(Box<[Shape; 2]>),
    /// The two sides of an `and`.
    And(Box<[Shape; 2]>),
}

impl Shape {
    /// The shape of a value with no [`fallback`] marker: the first alternative of any `or`.
    pub(super) fn first_choice(&self) -> &Self {
        match self {
            Self::Or(choices) => choices[0].first_choice(),
            other => other,
        }
    }

    /// Adds `fallback` after the last alternative.
    #[cfg(feature = "policy")]
    pub(crate) fn append_fallback(self, fallback: Self) -> Self {
        Self::Or(Box::new(match self {
            Self::Or(choices) => {
                let [first, second] = *choices;
                [first, second.append_fallback(fallback)]
            }
            last => [last, fallback],
        }))
    }

    pub(super) fn write_text(&self, text: &str, key: &mut Key) {
        if let Self::Address(prefix) = self.first_choice()
            && let Ok(ip) = text.parse()
        {
            key.push_ip(ip, *prefix);
        } else {
            self.write_bytes(text.as_bytes(), key);
        }
    }

    pub(super) fn write_bytes(&self, bytes: &[u8], key: &mut Key) {
        match self.first_choice() {
            Self::Header(syntax) => syntax.write_value(bytes, key),
            _ => key.push(bytes),
        }
    }

    #[inline]
    pub(super) fn write_ip(&self, ip: IpAddr, key: &mut Key) {
        match self.first_choice() {
            Self::Address(prefix) => key.push_ip(ip, *prefix),
            _ => key.push(ip),
        }
    }
}

/// Names, for a direct limiter, a key from the right side of an [`or`](super::KeyExtractor::or).
/// A plain value names the left side.
///
/// It also names a client that is [counted by address](super::OnMissing::ClientIp) because its
/// requests lack the key. That address follows the last alternative, so under `a.or(b)` it is
/// `fallback(fallback("192.0.2.7"))`.
///
/// ```
/// use tower_weir::{Limiter, key};
///
/// // The layer counts by `user.or(ClientIp::peer())`.
/// async fn forgive(limiter: &Limiter) {
///     let _ = limiter.reset("alice").await;
///     let _ = limiter.reset(key::fallback("192.0.2.7")).await;
/// }
/// ```
pub fn fallback<P: KeyPart>(part: P) -> impl KeyPart {
    Fallback(part)
}

struct Fallback<P>(P);

impl<P: KeyPart> KeyPart for Fallback<P> {
    fn write(&self, key: &mut Key) {
        key.append(&[FALLBACK]);
        self.0.write(key);
    }

    fn write_as(&self, shape: &Shape, key: &mut Key) {
        key.append(&[FALLBACK]);
        match shape {
            Shape::Or(choices) => self.0.write_as(&choices[1], key),
            // Past the last alternative is the address of a request that lacks the key.
            _ => self.0.write_as(&Shape::Address(DEFAULT_V6_PREFIX), key),
        }
    }
}
