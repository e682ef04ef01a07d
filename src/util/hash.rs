//! Randomly keyed hashes. Clients choose their keys and can time the replies, so no hash of a key
//! may be predictable.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(0)
}

/// Identifies a key of any length in 128 bits. One half is its hash, and the other picks its shard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyDigest([u64; 2]);

impl KeyDigest {
    #[inline]
    pub(crate) fn to_hash(self) -> u64 {
        self.0[0]
    }

    #[inline]
    pub(crate) fn to_shard_index(self, shard_count: usize) -> usize {
        (((self.0[1] >> 32) * shard_count as u64) >> 32) as usize
    }
}

#[derive(Clone, Default)]
pub(crate) struct KeyHasher([SeededState; 2]);

impl KeyHasher {
    #[inline(always)]
    pub(crate) fn digest(&self, key: &[u8]) -> KeyDigest {
        let mut hashers = [self.0[0].build_hasher(), self.0[1].build_hasher()];
        hashers[0].write(key);
        hashers[1].write(key);
        KeyDigest([hashers[0].finish(), hashers[1].finish()])
    }

    pub(crate) fn digest_value(&self, value: &impl Hash) -> KeyDigest {
        KeyDigest(self.0.each_ref().map(|state| state.hash_one(value)))
    }
}

/// A `BuildHasher` with a random key.
#[derive(Clone)]
pub(crate) struct SeededState(ahash::RandomState);

impl Default for SeededState {
    fn default() -> Self {
        Self(ahash::RandomState::with_seeds(random(), random(), random(), random()))
    }
}

impl BuildHasher for SeededState {
    type Hasher = ahash::AHasher;

    #[inline]
    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}
