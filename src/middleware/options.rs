//! The settings that all the layers take.

use std::sync::Arc;

use http::request::Parts;

use crate::{
    key::{ClientIp, Key, KeyExtractor, MissingKeyDetector, NoKey, OnMissing},
    model::Reason,
    response::Responder,
    telemetry::Reporter,
};

type Predicate = Arc<dyn Fn(&Parts) -> bool + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) responder: Responder,
    pub(crate) exempt: Vec<Predicate>,
    pub(crate) disabled: bool,
    pub(crate) on_missing: OnMissing,
    /// The address source for [`OnMissing::ClientIp`]. With `None`, requests that lack the key
    /// share the empty key.
    pub(crate) client_ip: Option<Arc<ClientIp>>,
    missing_key_detector: MissingKeyDetector,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            responder: Responder::default(),
            exempt: Vec::new(),
            disabled: false,
            on_missing: OnMissing::default(),
            client_ip: Some(Arc::default()),
            missing_key_detector: MissingKeyDetector::default(),
        }
    }
}

pub(crate) enum Keyed {
    Counted,
    /// The request lacks the key. It is counted under a substitute, and starts no ban.
    Anonymous,
    Skipped,
    Rejected(Reason),
}

impl Options {
    #[inline]
    pub(crate) fn exempts(&self, head: &Parts) -> bool {
        self.disabled || self.exempt.iter().any(|exempt| exempt(head))
    }

    /// Writes the request's key. If it lacks one, writes the substitute that `on_missing` selects.
    #[inline]
    pub(crate) fn key(
        &self,
        extractor: &dyn KeyExtractor,
        head: &Parts,
        key: &mut Key,
        reporter: &Reporter,
    ) -> Keyed {
        match extractor.extract(head, key) {
            Ok(()) => {
                self.missing_key_detector.record_found();
                Keyed::Counted
            }
            Err(NoKey::NoPeerAddress) => Keyed::Rejected(Reason::NoPeerAddress),
            Err(NoKey::Missing) => {
                self.write_substitute_key(extractor, head, key);
                self.handle_missing_key(reporter.name)
            }
        }
    }

    /// The key under which the request is counted, without logging or recording anything.
    pub(crate) fn resolve_key(&self, extractor: &dyn KeyExtractor, head: &Parts) -> Key {
        let mut key = Key::new();
        if extractor.extract(head, &mut key).is_err() {
            self.write_substitute_key(extractor, head, &mut key);
        }
        key
    }

    /// Replaces what a failed `extractor` left in `key` with the client's address, or with the
    /// empty key.
    #[inline(never)]
    fn write_substitute_key(&self, extractor: &dyn KeyExtractor, head: &Parts, key: &mut Key) {
        // A repeated field may still authenticate, so it must not get an allowance per address.
        if self.on_missing == OnMissing::ClientIp
            && !key.has_repeated_field
            && let Some(client_ip) = &self.client_ip
        {
            key.reset_to_fallback(extractor);
            if client_ip.extract(head, key).is_ok() {
                return;
            }
        }
        key.truncate(0);
    }

    /// The request's key, read again only if there is a hook to see it. Carrying it through a queue
    /// would cost every request a copy.
    pub(crate) fn key_for_hook(
        &self,
        extractor: &dyn KeyExtractor,
        head: &Parts,
        reporter: &Reporter,
    ) -> Option<Key> {
        reporter.hook.as_ref()?;
        let mut key = Key::new();
        match extractor.extract(head, &mut key) {
            Ok(()) => Some(key),
            Err(_) if matches!(self.on_missing, OnMissing::Refuse | OnMissing::Skip) => None,
            Err(_) => {
                self.write_substitute_key(extractor, head, &mut key);
                Some(key)
            }
        }
    }

    fn handle_missing_key(&self, limiter: &str) -> Keyed {
        if self.missing_key_detector.record_missing() {
            tracing::warn!(
                limiter,
                "none of the first {} requests had this limiter's key. If authentication \
                 provides it, that must run first: in axum, add its layer after this one",
                MissingKeyDetector::THRESHOLD
            );
        }
        match self.on_missing {
            OnMissing::ClientIp => Keyed::Anonymous,
            OnMissing::Share => Keyed::Counted,
            OnMissing::Refuse => Keyed::Rejected(Reason::MissingKey),
            OnMissing::Skip => Keyed::Skipped,
        }
    }
}

/// The builder methods for [`Options`] and for the reporter, on a layer whose `with` changes its
/// one rule.
macro_rules! common_options {
    () => {
        /// The name in logs, metrics, rejections and IETF headers.
        pub fn name(self, name: &str) -> Self {
            self.with(|rule| rule.rename(name))
        }

        /// Counts, reports and logs as usual, but rejects nothing, delays nothing and sends no
        /// headers.
        pub fn dry_run(self, dry_run: bool) -> Self {
            self.with(|rule| rule.reporter_mut().dry_run = dry_run)
        }

        /// Calls `hook` with each decision, on the request's task and outside any lock. See
        /// [`Event`](crate::Event) for an example.
        pub fn on_decision(
            self,
            hook: impl Fn(&$crate::telemetry::Event<'_>) + Send + Sync + 'static,
        ) -> Self {
            self.with(|rule| rule.reporter_mut().hook = Some(std::sync::Arc::new(hook)))
        }

        /// The off switch: with `false`, every request passes uncounted.
        pub fn enabled(self, enabled: bool) -> Self {
            self.with(|rule| rule.options.disabled = !enabled)
        }

        /// Lets requests that pass `test` through uncounted. Each call adds a test. For address
        /// ranges, see [`ClientIp::within`](crate::ClientIp::within).
        pub fn exempt(
            self,
            test: impl Fn(&http::request::Parts) -> bool + Send + Sync + 'static,
        ) -> Self {
            self.with(|rule| rule.options.exempt.push(std::sync::Arc::new(test)))
        }

        /// What to do with a request that lacks the key. By default it is
        /// [counted by its peer address](crate::key::OnMissing::ClientIp).
        pub fn on_missing_key(self, on_missing: $crate::key::OnMissing) -> Self {
            self.with(|rule| rule.options.on_missing = on_missing)
        }

        /// Replaces the peer address as the substitute key, in a layer that has one.
        #[cfg(feature = "policy")]
        pub(crate) fn client_ip(self, client_ip: &std::sync::Arc<$crate::key::ClientIp>) -> Self {
            self.with(|rule| {
                if let Some(current) = &mut rule.options.client_ip {
                    *current = client_ip.clone();
                }
            })
        }

        /// How to answer a rejected request, and which headers to send.
        pub fn responder(self, responder: $crate::response::Responder) -> Self {
            self.with(|rule| rule.options.responder = responder)
        }
    };
}
pub(crate) use common_options;
