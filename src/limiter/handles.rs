//! Keeps the direct handles of a layer up to date with setters that are called after they were
//! made.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;

/// The current configuration of the layer that a handle came from.
pub(crate) type HandleSource<T> = Arc<ArcSwap<T>>;

/// The layer's side of a [`HandleSource`], allocated with the first handle.
pub(crate) struct Handles<T>(OnceLock<HandleSource<T>>);

impl<T> Handles<T> {
    pub(crate) fn subscribe(&self, build: impl FnOnce() -> T) -> HandleSource<T> {
        self.0.get_or_init(|| Arc::new(ArcSwap::from_pointee(build()))).clone()
    }

    pub(crate) fn publish(&self, build: impl FnOnce() -> T) {
        if let Some(source) = self.0.get() {
            source.store(Arc::new(build()));
        }
    }
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

/// A clone of a layer has no handles, so configuring it does not affect those of the original.
impl<T> Clone for Handles<T> {
    fn clone(&self) -> Self {
        Self::default()
    }
}
