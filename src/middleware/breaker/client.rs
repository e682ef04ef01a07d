//! Identifies a layer's clients, so that one of them cannot open a circuit for the rest.

use std::sync::LazyLock;

use http::request::Parts;

use crate::{
    key::{Key, KeyExtractor, NoKey, Peer},
    limiter::breaker::ClientId,
    util::hash::KeyHasher,
};

/// One for the process, since layers can share a breaker.
static HASHER: LazyLock<KeyHasher> = LazyLock::new(KeyHasher::default);

/// The client that `extractor` names, or by default the peer. `None` if there is no peer address,
/// as around an outbound client.
pub(super) fn identify(extractor: Option<&dyn KeyExtractor>, head: &Parts) -> Option<ClientId> {
    let mut key = Key::new();
    match extractor.map(|extractor| extractor.extract(head, &mut key)) {
        None => match Peer::of(&head.extensions)? {
            Peer::Ip(ip) => key.push(ip),
            Peer::Unix => return None,
        },
        Some(Ok(())) => {}
        Some(Err(NoKey::NoPeerAddress)) => return None,
        // The requests that lack the key are one client together.
        Some(Err(_)) => key.truncate(0),
    }
    Some(ClientId::MIN | HASHER.digest(key.bytes()).to_hash())
}
