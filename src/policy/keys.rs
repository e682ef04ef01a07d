//! Turns a policy's `key` into an extractor.

use std::sync::Arc;

use http::request::Parts;
use serde_saphyr::Spanned;

use super::{
    config::{
        key_expr::{Extractor, KeyExpr, Term},
        schema::locate_error,
    },
    hooks::Hooks,
    matcher::{Matcher, path::Pattern},
};
use crate::{
    key::{self, ClientIp, Key, KeyExtractor, MissingKeyDetector, NoKey, Shape},
    util::error::ConfigError,
};

/// Builds extractors from key expressions.
pub(super) struct KeyBuilder<'a> {
    pub(super) hooks: &'a Hooks,
    pub(super) client_ip: &'a Arc<ClientIp>,
    pub(super) matcher: &'a Matcher,
    /// The `paths` of the key's rule.
    pub(super) paths: &'a [Pattern],
}

impl KeyBuilder<'_> {
    pub(super) fn build(&self, field: &Option<Spanned<KeyExpr>>) -> Result<Extractor, ConfigError> {
        let Some(field) = field else { return self.term(&Term::Ip, false) };
        let has_fallback = field.value.alternatives().len() > 1;
        let extractor =
            locate_error(field, field.value.build(|term| self.term(term, has_fallback)))?;
        if self.client_ip.has_default_prefix() || !field.value.can_be_missing() {
            return Ok(extractor);
        }
        Ok(Arc::new(WithAddressShape { extractor, address: self.client_ip.shape() }))
    }

    fn term(&self, term: &Term, has_fallback: bool) -> Result<Extractor, ConfigError> {
        Ok(match term {
            Term::Ip => self.client_ip.clone(),
            Term::Global => Arc::new(key::global()),
            Term::Method => Arc::new(key::method()),
            Term::Header(name) => Arc::new(key::header(name)?),
            Term::Query(name) => Arc::new(key::query(name)),
            Term::Cookie(name) => Arc::new(key::cookie(name)),
            Term::Route => {
                let texts = self.paths.iter().map(|pattern| pattern.text.clone()).collect();
                Arc::new(Route(key::route(), self.matcher.first_of(self.paths), texts))
            }
            Term::Registered(name) => match self.hooks.keys.get(name).cloned() {
                Some((key, missing_key_detector)) if has_fallback => {
                    Arc::new(MonitoredKey { name: name.clone(), key, missing_key_detector })
                }
                Some((key, _)) => key,
                None => {
                    return Err(ConfigError::new(format!(
                        "no key is registered as {name:?}: add `PolicyLayer::builder().key({name:?}, ..)`, or use \
                         ip, global, route, method, header:NAME, query:NAME or cookie:NAME"
                    )));
                }
            },
        })
    }
}

/// A registered key in an `or`. It warns if no request has the key, which the fallback would hide.
struct MonitoredKey {
    name: String,
    key: Extractor,
    missing_key_detector: MissingKeyDetector,
}

impl KeyExtractor for MonitoredKey {
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        let result = self.key.extract(head, key);
        if result.is_ok() {
            self.missing_key_detector.record_found();
        } else if self.missing_key_detector.record_missing() {
            tracing::warn!(
                "none of the first {} requests had the policy's key {:?}, so they were counted by what \
                 follows `or`. If authentication provides it, that must run first: add \
                 `policy.around(auth)` in place of the two layers",
                MissingKeyDetector::THRESHOLD,
                self.name
            );
        }
        result
    }

    fn shape(&self) -> Shape {
        self.key.shape()
    }

    fn fallback_depth(&self) -> usize {
        self.key.fallback_depth()
    }
}

/// Gives direct limiters the policy's `ipv6_prefix` for requests that lack the key.
struct WithAddressShape {
    extractor: Extractor,
    address: Shape,
}

impl KeyExtractor for WithAddressShape {
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        self.extractor.extract(head, key)
    }

    fn shape(&self) -> Shape {
        self.extractor.shape().append_fallback(self.address.clone())
    }

    fn fallback_depth(&self) -> usize {
        self.extractor.fallback_depth()
    }
}

/// The router's route or, in front of a proxy, the first of the rule's paths that matches.
struct Route<K, F>(K, F, Vec<String>);

impl<K, F> KeyExtractor for Route<K, F>
where
    K: KeyExtractor,
    F: Fn(&Parts) -> Option<usize> + Send + Sync + 'static,
{
    fn extract(&self, head: &Parts, key: &mut Key) -> Result<(), NoKey> {
        let Self(routed, first_match, paths) = self;
        let from_paths = |key: &mut Key| first_match(head).map(|first| key.push(&paths[first]));
        routed.extract(head, key).or_else(|missing| from_paths(key).ok_or(missing))
    }
}
