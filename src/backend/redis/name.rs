//! The names of keys in Redis. They are stored data: see docs/redis-format.md.

use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use sha2::Sha256;

const VERSION: &str = "v1";

/// Braces would make a hash tag, and put every key on one node.
const IN_PREFIX: &AsciiSet = &CONTROLS.add(b'{').add(b'}').add(b'%').add(b' ');
const IN_NAME: &AsciiSet = &IN_PREFIX.add(b':');

pub(super) type Digest = u128;

/// Names the keys of one limiter, or with no `kind` yet, of one store.
#[derive(Clone)]
pub(super) struct Names {
    pub(super) stem: Arc<str>,
    mac: Hmac<Sha256>,
}

impl Names {
    pub(super) fn new(prefix: &str, secret: &[u8]) -> Self {
        Self {
            stem: format!("{}:{VERSION}:", utf8_percent_encode(prefix, IN_PREFIX)).into(),
            mac: Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"),
        }
    }

    pub(super) fn within(&self, limiter: &str, kind: &str) -> Self {
        let stem = format!("{}{}:{kind}:", self.stem, utf8_percent_encode(limiter, IN_NAME));
        Self { stem: stem.into(), mac: self.mac.clone() }
    }

    pub(super) fn of(&self, key: &[u8]) -> Digest {
        let tag: [u8; 32] = self.mac.clone().chain_update(key).finalize().into_bytes().into();
        tag.first_chunk().copied().map_or(0, Digest::from_be_bytes)
    }
}

/// Writes a key's whole name over `name`.
pub(super) fn format_key_name(stem: &str, digest: Digest, name: &mut Vec<u8>) {
    name.clear();
    name.extend_from_slice(stem.as_bytes());
    let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    name.extend_from_slice(
        digest.to_be_bytes().map(|byte| [hex(byte >> 4), hex(byte & 15)]).as_flattened(),
    );
}
