use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use arc_swap::ArcSwapOption;

use crate::{key::Shape, model::Quota, util::semaphore::Semaphores};

/// What a layer, its clones and its direct limiters share.
pub(crate) struct Pool<A: ?Sized> {
    /// Distinguishes this pool's receipts from those of other pools.
    pub(crate) id: u64,
    /// Lets requests skip `quota` until it has been set.
    has_quota: AtomicBool,
    quota: ArcSwapOption<Quota>,
    /// The callers of `Limiter::acquire` that are on their first attempt, in arrival order.
    pub(super) arrivals: Semaphores,
    /// The callers that are waiting for quota, in the same order.
    pub(super) waiters: Semaphores,
    /// The `KeyExtractor::shape` of the pool's layer. Unset if the pool has no layer.
    pub(crate) key_shape: OnceLock<Shape>,
    /// The backend's own quota, if a policy's next pool may settle this one's receipts under
    /// another.
    pub(super) receipt_quota: OnceLock<Arc<Quota>>,
    pub(crate) backend: A,
}

impl<A> Pool<A> {
    pub(crate) fn new(id: u64, backend: A) -> Arc<Self> {
        let (has_quota, quota, arrivals, waiters, key_shape) = Default::default();
        Arc::new(Self {
            id,
            has_quota,
            quota,
            arrivals,
            waiters,
            key_shape,
            receipt_quota: OnceLock::new(),
            backend,
        })
    }
}

impl<A: ?Sized> Pool<A> {
    /// The default quota, if it is no longer the backend's own.
    #[inline]
    pub(super) fn quota(&self) -> Option<Arc<Quota>> {
        if self.has_quota.load(Ordering::Acquire) { self.quota.load_full() } else { None }
    }

    pub(super) fn set_quota(&self, quota: Quota) {
        self.quota.store(Some(Arc::new(quota)));
        self.has_quota.store(true, Ordering::Release);
    }
}
