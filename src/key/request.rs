//! Keys read from a request's fields.

use std::{borrow::Cow, sync::Arc};

use http::{HeaderName, header::COOKIE, request::Parts};
use percent_encoding::percent_decode;

use super::{Key, KeyExtractor, KeyPart, NoKey, Shape, normalization::HeaderSyntax};
use crate::util::error::ConfigError;

/// An extractor from a function that writes the key, or returns `None` if it is missing.
struct Writer<F>(Arc<F>);

impl<F> Clone for Writer<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: Fn(&Parts, &mut Key) -> Option<()> + Send + Sync + 'static> KeyExtractor for Writer<F> {
    #[inline]
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        (self.0)(head, key).ok_or(NoKey::Missing)
    }
}

fn writer<F: Fn(&Parts, &mut Key) -> Option<()>>(write: F) -> Writer<F> {
    Writer(Arc::new(write))
}

/// We cannot know which of two values the application reads, so a repeated field counts as
/// missing, like an empty one.
#[inline]
fn get_single_value<T>(mut values: impl Iterator<Item = T>, key: &mut Key) -> Option<T> {
    let value = values.next()?;
    if values.next().is_some() {
        key.has_repeated_field = true;
        return None;
    }
    Some(value)
}

fn push_single_value<T: AsRef<[u8]>>(values: impl Iterator<Item = T>, key: &mut Key) -> Option<()> {
    let value = get_single_value(values, key)?;
    (!value.as_ref().is_empty()).then(|| key.push(value.as_ref()))
}

/// A header's value. An empty or repeated header counts as missing.
///
/// Equivalent spellings are one key. Surrounding whitespace is ignored. So are, in `authorization`
/// and `proxy-authorization`, the scheme's case, the whitespace after it and variations of
/// `Basic`'s base64; and in `host`, case, a trailing dot and ports 80 and 443.
///
/// Fails if `name` is not a valid header name.
pub fn header(name: &str) -> Result<impl KeyExtractor + Clone + use<>, ConfigError> {
    let name = header_name(name)?;
    Ok(Header { syntax: HeaderSyntax::from_name(&name), name })
}

#[derive(Clone)]
struct Header {
    name: HeaderName,
    syntax: HeaderSyntax,
}

impl KeyExtractor for Header {
    #[inline]
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        let value = match get_single_value(head.headers.get_all(&self.name).iter(), key) {
            Some(value) => value.as_bytes().trim_ascii(),
            // HTTP/2 and HTTP/3 carry the host in the URI.
            None if self.syntax == HeaderSyntax::Host && !head.headers.contains_key(&self.name) => {
                head.uri.authority().ok_or(NoKey::Missing)?.as_str().as_bytes()
            }
            None => return Err(NoKey::Missing),
        };
        if value.is_empty() {
            return Err(NoKey::Missing);
        }
        self.syntax.write_value(value, key);
        Ok(())
    }

    fn shape(&self) -> Shape {
        Shape::Header(self.syntax)
    }
}

pub(super) fn header_name(name: &str) -> Result<HeaderName, ConfigError> {
    name.parse().map_err(|_| {
        ConfigError::new(format!("{name:?} is not a header name: write one such as x-api-key"))
    })
}

/// A query parameter's decoded value. An empty or repeated parameter counts as missing.
pub fn query(name: &str) -> impl KeyExtractor + Clone + use<> {
    let name = name.to_owned();
    writer(move |head, key| {
        let fields = form_urlencoded::parse(head.uri.query()?.as_bytes());
        let values = fields.filter(|field| field.0 == name).map(|field| match field.1 {
            Cow::Borrowed(value) => Cow::Borrowed(value.as_bytes()),
            Cow::Owned(value) => Cow::Owned(value.into_bytes()),
        });
        push_single_value(values, key)
    })
}

/// A cookie's value, unquoted and decoded. An empty or repeated cookie counts as missing.
pub fn cookie(name: &str) -> impl KeyExtractor + Clone + use<> {
    let name = name.to_owned();
    writer(move |head, key| {
        let lines = head.headers.get_all(COOKIE).iter();
        let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let values = cookies.filter_map(|cookie| {
            let (found, value) = cookie.split_at(cookie.iter().position(|&byte| byte == b'=')?);
            // Most names are ruled out by their first byte, with no decoding.
            let found = found.trim_ascii();
            let may_match =
                matches!(found.first(), Some(b'%')) || found.first() == name.as_bytes().first();
            (may_match && percent_decode(found).eq(name.bytes())).then(|| {
                let ([b'"', value @ .., b'"'] | value) = value[1..].trim_ascii();
                Cow::from(percent_decode(value))
            })
        });
        push_single_value(values, key)
    })
}

/// A value from a request extension, such as the user that authentication put there.
///
/// The value is owned, so clone text: `|user: &User| user.name.clone()`. The layer that inserts
/// the extension must run first, which in axum means that it is added last.
pub fn extension<T, P>(part: impl Fn(&T) -> P + Send + Sync + 'static) -> impl KeyExtractor + Clone
where
    T: Send + Sync + 'static,
    P: KeyPart,
{
    writer(move |head, key| head.extensions.get().map(|found| key.push(part(found))))
}

/// Whatever the closure returns, with `None` for a missing key.
///
/// A closure cannot return a borrow here, so end with `.to_owned()`. To save that allocation,
/// implement [`KeyExtractor`], which can borrow.
///
/// ```
/// let token = tower_weir::key::from_fn(|request| {
///     let value = request.headers.get("authorization")?.to_str().ok()?;
///     let (scheme, token) = value.split_once(' ')?;
///     scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
/// });
/// ```
pub fn from_fn<P: KeyPart>(
    part: impl Fn(&Parts) -> Option<P> + Send + Sync + 'static,
) -> impl KeyExtractor + Clone {
    writer(move |head, key| part(head).map(|found| key.push(found)))
}

/// The route that axum matched, such as `/orders/{id}`, or the method called on a tonic server.
/// Without feature `axum` or `tonic`, it is always missing.
///
/// It is missing on unmatched paths, and when the layer wraps the whole router from outside.
pub fn route() -> impl KeyExtractor + Clone {
    writer(|head, key| matched_route(head).map(|route| key.push(route)))
}

#[cfg_attr(not(any(feature = "axum", feature = "tonic")), expect(unused_variables))]
fn matched_route(head: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    if let Some(path) = head.extensions.get::<axum::extract::MatchedPath>() {
        return Some(path.as_str());
    }
    #[cfg(feature = "tonic")]
    if super::peer::from_tonic(&head.extensions).is_some() {
        return Some(head.uri.path());
    }
    None
}

/// The request's method. HEAD counts as GET, since it runs the same handler.
pub fn method() -> impl KeyExtractor + Clone {
    writer(|head, key| {
        key.push(if head.method == http::Method::HEAD { "GET" } else { head.method.as_str() });
        Some(())
    })
}

/// One key for every request. The direct limiter names it `""`.
pub fn global() -> impl KeyExtractor + Clone {
    writer(|_, key| {
        key.push("");
        Some(())
    })
}
