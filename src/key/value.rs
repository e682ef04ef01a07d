//! The bytes of a key. They are hashed into Redis key names, so this encoding is stored data.

use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use super::Shape;

const INLINE: usize = 64;

// A part starts with one of these tags, or with its length if that is below `LONG`. So no value can
// imitate a tag, or extend into the next part.
pub(super) const LONG: u8 = 0xf0;
pub(super) const V4: u8 = 0xf1;
pub(super) const V6_NETWORK: u8 = 0xf2;
pub(super) const V6: u8 = 0xf3;
pub(super) const SEPARATOR: u8 = 0xf4;
pub(super) const FIRST: u8 = 0xf5;
pub(super) const FALLBACK: u8 = 0xf6;

/// The parts that identify a client, on the stack unless they pass 64 bytes. `Debug` hides them.
#[derive(Clone)]
pub struct Key {
    inline: [u8; INLINE],
    len: usize,
    /// Holds the whole key once it has outgrown `inline`.
    heap: Vec<u8>,
    /// Set when an extractor reports `NoKey::Missing` for a repeated field. It is not part of the
    /// key's identity.
    pub(crate) has_repeated_field: bool,
}

impl Key {
    #[inline]
    pub(crate) const fn new() -> Self {
        Self { inline: [0; INLINE], len: 0, heap: Vec::new(), has_repeated_field: false }
    }

    #[inline]
    pub(crate) fn of(part: impl KeyPart) -> Self {
        let mut key = Self::new();
        key.push(part);
        key
    }

    /// The key that an extractor of `shape` writes for the value that `part` names.
    pub(crate) fn from_name(part: impl KeyPart, shape: Option<&Shape>) -> Self {
        let Some(shape) = shape else { return Self::of(part) };
        let mut key = Self::new();
        part.write_as(shape, &mut key);
        key
    }

    /// Adds a part. Boundaries are kept, so `"ab", "c"` differs from `"a", "bc"`.
    #[inline]
    pub fn push(&mut self, part: impl KeyPart) {
        part.write(self);
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.inline.get(..self.len).unwrap_or(&self.heap)
    }

    #[inline]
    pub(super) fn append(&mut self, bytes: &[u8]) {
        let end = self.len + bytes.len();
        match self.inline.get_mut(self.len..end) {
            Some(destination) => destination.copy_from_slice(bytes),
            None => self.spill(bytes),
        }
        self.len = end;
    }

    #[cold]
    fn spill(&mut self, bytes: &[u8]) {
        if let Some(inline_bytes) = self.inline.get(..self.len) {
            self.heap = Vec::with_capacity(inline_bytes.len() + bytes.len() + INLINE);
            self.heap.extend_from_slice(inline_bytes);
        }
        self.heap.extend_from_slice(bytes);
    }

    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        if self.len > INLINE {
            self.inline.copy_from_slice(&self.heap[..INLINE]);
            self.heap.truncate(len);
        }
        self.len = len;
    }

    /// Adds an address, keeping `v6_prefix` bits of an IPv6 one.
    #[inline(always)]
    pub(super) fn push_ip(&mut self, ip: IpAddr, v6_prefix: u8) {
        match ip {
            IpAddr::V4(ip) => self.push_ipv4(ip),
            IpAddr::V6(ip) => self.push_ipv6(ip, v6_prefix),
        }
    }

    #[inline(always)]
    fn push_ipv4(&mut self, ip: Ipv4Addr) {
        // One 8-byte store, so that the hash can read it back without a stall.
        let word = u64::from(V4) | u64::from(u32::from_le_bytes(ip.octets())) << 8;
        match self.inline.get_mut(self.len..self.len + 8) {
            Some(room) => {
                room.copy_from_slice(&word.to_le_bytes());
                self.len += 5;
            }
            None => self.append(&word.to_le_bytes()[..5]),
        }
    }

    fn push_ipv6(&mut self, ip: Ipv6Addr, v6_prefix: u8) {
        match extract_embedded_ipv4(ip.into()) {
            IpAddr::V4(ip) => self.push_ipv4(ip),
            IpAddr::V6(ip) => {
                // In NAT64's local-use range, where the IPv4 address sits is up to the operator.
                let is_translated = matches!(ip.segments(), [0x64, 0xff9b, 1, ..]);
                let bits =
                    ip.to_bits() & u128::MAX << if is_translated { 0 } else { 128 - v6_prefix };
                if bits as u64 == 0 {
                    self.append(&[V6_NETWORK]);
                    self.append(&bits.to_be_bytes()[..8]);
                } else {
                    self.append(&[V6]);
                    self.append(&bits.to_be_bytes());
                }
            }
        }
    }
}

/// Extracts the IPv4 address that is embedded in an IPv6 one. Grouped by prefix, all such clients
/// would share one key.
#[inline]
fn extract_embedded_ipv4(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = ip else { return ip };
    match v6.segments() {
        // IPv4-mapped, and NAT64's well-known prefix.
        [0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        // Teredo, which inverts it.
        [0x2001, 0, ..] => Ipv4Addr::from_bits(!v6.to_bits() as u32).into(),
        _ => ip,
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Key {}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.bytes().hash(state);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// A value that can be a key, or a part of one: text, bytes, an integer, an address or a pair.
///
/// An integer is the same key as its decimal text. An IPv6 address stands for its /64 or, on the
/// limiter of a layer that counts by address, for the layer's prefix.
///
/// ```
/// use tower_weir::key::{Key, KeyPart};
///
/// struct TenantId(u64);
///
/// impl KeyPart for TenantId {
///     fn write(&self, key: &mut Key) {
///         key.push(self.0);
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be used as a key",
    note = "a key is text, bytes, an integer, an IP address, or a pair of those",
    note = "for another type, use `.to_string()` or implement `KeyPart`; for an `Option`, use `key::from_fn`"
)]
pub trait KeyPart {
    /// Adds the value to `key`, usually by [`Key::push`] of its fields.
    fn write(&self, key: &mut Key);

    /// Adds the value as an extractor of this shape would.
    #[doc(hidden)]
    #[inline]
    fn write_as(&self, _: &Shape, key: &mut Key) {
        self.write(key);
    }
}

impl KeyPart for [u8] {
    #[inline]
    fn write(&self, key: &mut Key) {
        if self.len() < LONG.into() {
            key.append(&[self.len() as u8]);
        } else {
            key.append(&[LONG]);
            key.append(&(self.len() as u64).to_le_bytes());
        }
        key.append(self);
    }

    #[inline]
    fn write_as(&self, shape: &Shape, key: &mut Key) {
        shape.write_bytes(self, key);
    }
}

macro_rules! parts {
    ($([$($generics:tt)*] $type:ty: |$value:ident, $key:ident| $write:expr $(, |$shape:ident| $write_as:expr)?;)*) => {$(
        impl<$($generics)*> KeyPart for $type {
            #[inline]
            fn write(&self, $key: &mut Key) {
                let $value = self;
                $write
            }
            $(
                #[inline]
                fn write_as(&self, $shape: &Shape, $key: &mut Key) {
                    let $value = self;
                    $write_as
                }
            )?
        }
    )*};
    ($($integer:ty),*) => {
        parts! { $([] $integer: |value, key| key.push(itoa::Buffer::new().format(*value));)* }
    };
}

parts!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
parts! {
    [] str: |value, key| key.push(value.as_bytes()), |shape| shape.write_text(value, key);
    [] String: |value, key| key.push(value.as_bytes()), |shape| shape.write_text(value, key);
    [] Vec<u8>: |value, key| key.push(value.as_slice()), |shape| shape.write_bytes(value, key);
    [const N: usize] [u8; N]: |value, key| key.push(value.as_slice()), |shape| shape.write_bytes(value, key);
    [] http::HeaderValue: |value, key| key.push(value.as_bytes()), |shape| shape.write_bytes(value.as_bytes(), key);
    [] IpAddr: |value, key| key.push_ip(*value, 64), |shape| shape.write_ip(*value, key);
    [] Ipv4Addr: |value, key| key.push(IpAddr::V4(*value));
    [] Ipv6Addr: |value, key| key.push(IpAddr::V6(*value)), |shape| shape.write_ip(IpAddr::V6(*value), key);
    [] Key: |value, key| key.append(value.bytes());
    [T: KeyPart + ?Sized] &T: |value, key| (**value).write(key), |shape| (**value).write_as(shape, key);
    [T: KeyPart + ?Sized] Box<T>: |value, key| (**value).write(key), |shape| (**value).write_as(shape, key);
    [T: KeyPart + ?Sized] Arc<T>: |value, key| (**value).write(key), |shape| (**value).write_as(shape, key);
    [T: KeyPart + ToOwned + ?Sized] Cow<'_, T>: |value, key| (**value).write(key), |shape| (**value).write_as(shape, key);
    [A: KeyPart, B: KeyPart] (A, B): |value, key| {
        key.push(&value.0);
        key.append(&[SEPARATOR]);
        key.push(&value.1);
    }, |shape| match shape.first_choice() {
        Shape::And(sides) => {
            value.0.write_as(&sides[0], key);
            key.append(&[SEPARATOR]);
            value.1.write_as(&sides[1], key);
        }
        _ => value.write(key),
    };
}
