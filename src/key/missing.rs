use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

/// Detects a key that no request has, as when authentication runs after the limit that needs it. It
/// counts the requests that lacked the key, and stays at [`THRESHOLD`](Self::THRESHOLD) once it has
/// warned or seen the key.
#[derive(Clone, Default)]
pub(crate) struct MissingKeyDetector(Arc<AtomicU8>);

impl MissingKeyDetector {
    pub(crate) const THRESHOLD: u8 = 20;

    #[inline]
    pub(crate) fn record_found(&self) {
        if self.0.load(Relaxed) < Self::THRESHOLD {
            self.0.store(Self::THRESHOLD, Relaxed);
        }
    }

    /// Returns true once, when the first `THRESHOLD` requests have all lacked the key.
    pub(crate) fn record_missing(&self) -> bool {
        let next = |count| (count < Self::THRESHOLD).then(|| count + 1);
        self.0.try_update(Relaxed, Relaxed, next) == Ok(Self::THRESHOLD - 1)
    }
}
