//! Who a request is counted against.
//!
//! ```
//! use tower_weir::{ClientIp, KeyExtractor, key};
//!
//! #[derive(Clone)]
//! struct User { id: u64 }
//!
//! // Users by id, everyone else by address, and each route apart.
//! let who = key::extension(|user: &User| user.id).or(ClientIp::behind(["10.0.0.0/8"])?);
//! let who_and_where = who.and(key::route());
//! # Ok::<(), tower_weir::ConfigError>(())
//! ```
//!
//! A client can invent a new header, query or cookie value for every request. Key on what
//! authentication has verified, or put a limit by address beside it.

mod client_ip;
mod combine;
mod forwarded;
mod missing;
mod normalization;
pub(crate) mod path;
mod peer;
mod request;
mod shape;
mod text;
mod value;

use std::sync::Arc;

use http::request::Parts;

pub use client_ip::ClientIp;
pub use combine::{And, Or};
#[cfg(feature = "cli")]
pub(crate) use forwarded::address as parse_address;
pub(crate) use missing::MissingKeyDetector;
pub use peer::Peer;
pub use request::{cookie, extension, from_fn, global, header, method, query, route};
#[doc(hidden)]
pub use shape::Shape;
pub use shape::fallback;
pub use value::{Key, KeyPart};

/// Writes a request's key from its head.
///
/// ```
/// use http::request::Parts;
/// use tower_weir::key::{Key, KeyExtractor, NoKey};
///
/// struct FirstSegment;
///
/// impl KeyExtractor for FirstSegment {
///     fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
///         key.push(tower_weir::full_path(head).split('/').nth(1).ok_or(NoKey::Missing)?);
///         Ok(())
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a key extractor",
    note = "use `ClientIp::peer()` or a function of `tower_weir::key`; wrap a closure in `key::from_fn`",
    note = "`key::header` and `ClientIp::behind` return a `Result`: add `?`"
)]
pub trait KeyExtractor: Send + Sync + 'static {
    /// Adds this request's parts to `key`.
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey>;

    /// Where its keys hold an address.
    #[doc(hidden)]
    fn shape(&self) -> Shape {
        Shape::Plain
    }

    /// The number of nested `or` fallbacks that precede its last alternative.
    #[doc(hidden)]
    fn fallback_depth(&self) -> usize {
        0
    }

    /// Falls back to `other` when the request lacks this key. The two never share an allowance,
    /// even when their text is the same.
    ///
    /// ```
    /// # use tower_weir::{ClientIp, KeyExtractor, key};
    /// #[derive(Clone)]
    /// struct User { id: u64 }
    ///
    /// let who = key::extension(|user: &User| user.id).or(ClientIp::peer());
    /// ```
    fn or<B: KeyExtractor>(self, other: B) -> Or<Self, B>
    where
        Self: Sized,
    {
        Or(self, other)
    }

    /// Counts each pair of values apart. The direct limiter names such a key with a tuple.
    ///
    /// ```
    /// # use tower_weir::*;
    /// let backend = Memory::new(SlidingLog, Quota::per_minute(1));
    /// let limiter = RateLimitLayer::new(ClientIp::peer().and(key::method()), backend).limiter();
    /// assert!(limiter.try_acquire(("192.0.2.7", "GET"), 1).now().is_ok());
    /// assert!(limiter.try_acquire(("192.0.2.7", "POST"), 1).now().is_ok());
    /// assert!(limiter.try_acquire(("192.0.2.7", "POST"), 1).now().is_err());
    /// ```
    fn and<B: KeyExtractor>(self, other: B) -> And<Self, B>
    where
        Self: Sized,
    {
        And(self, other)
    }
}

impl<K: KeyExtractor + ?Sized> KeyExtractor for Arc<K> {
    #[inline]
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        (**self).extract(head, key)
    }

    fn shape(&self) -> Shape {
        (**self).shape()
    }

    fn fallback_depth(&self) -> usize {
        (**self).fallback_depth()
    }
}

/// Why there is no key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NoKey {
    /// The request lacks it. `or` falls back, and the layer follows its [`OnMissing`].
    Missing,
    /// The server gave no peer address, which the layer answers with 500.
    NoPeerAddress,
}

/// What a layer does with a request that lacks the key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "policy", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum OnMissing {
    /// Count it by its client's address: the peer's in a layer, and `client_ip` in a policy. A
    /// direct limiter names that key with [`fallback`]. Such requests never start a ban.
    ///
    /// Requests with no address, or with a repeated header, query parameter or cookie, share one
    /// allowance. A breaker has one circuit for all requests that lack the key.
    #[default]
    #[cfg_attr(feature = "policy", serde(rename = "ip"))]
    ClientIp,
    /// All such requests share one allowance, and can be banned together.
    Share,
    /// Answer 400.
    Refuse,
    /// Let it through, uncounted.
    Skip,
}
