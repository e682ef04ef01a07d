//! Locks, boxed futures, and guards around user code.

use std::{
    pin::Pin,
    sync::{Mutex, MutexGuard, PoisonError},
};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// No user code runs under our locks, so a poisoned one still guards whole state.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs user code from a destructor. While the thread is already unwinding, a second panic would
/// abort the process, so it is caught and discarded.
pub(crate) fn call_from_drop(callback: impl FnOnce()) {
    if std::thread::panicking() {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(callback)));
    } else {
        callback();
    }
}

/// Runs `work`. If that panics, `on_failure` is called with `state` during the unwinding.
#[inline]
pub(crate) fn on_panic<S, T>(
    state: &mut S,
    on_failure: impl Fn(&mut S),
    work: impl FnOnce() -> T,
) -> T {
    struct UnwindGuard<'a, S, F: Fn(&mut S)>(&'a mut S, F);

    impl<S, F: Fn(&mut S)> Drop for UnwindGuard<'_, S, F> {
        fn drop(&mut self) {
            call_from_drop(|| (self.1)(self.0));
        }
    }

    let guard = UnwindGuard(state, on_failure);
    let result = work();
    std::mem::forget(guard);
    result
}
