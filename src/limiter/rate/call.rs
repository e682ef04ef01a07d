use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use crate::{
    backend::{Answer, Memory},
    model::Decision,
    util::sync::BoxFuture,
};

/// The result of a [`Limiter`](crate::Limiter) operation: await it or, on memory, take it
/// [`now`](Self::now). The operation has already started.
#[must_use = "await it, or on memory call `.now()`"]
pub struct Call<T, A = Memory> {
    state: CallState<T>,
    backend: PhantomData<fn() -> A>,
}

#[repr(usize)]
enum CallState<T> {
    Ready(T),
    Pending(BoxFuture<T>),
    Taken,
}

impl<T, A> Call<T, A> {
    #[inline]
    pub(super) fn ready(value: T) -> Self {
        Self { state: CallState::Ready(value), backend: PhantomData }
    }

    /// Ready at once if `future` is, as it always is on memory.
    pub(super) fn started(future: impl Future<Output = T> + Send + 'static) -> Self {
        let mut future = Box::pin(future);
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => Self::ready(value),
            Poll::Pending => Self::pending(future),
        }
    }

    pub(super) fn pending(future: BoxFuture<T>) -> Self {
        Self { state: CallState::Pending(future), backend: PhantomData }
    }
}

impl<A> Call<Decision, A> {
    #[inline]
    pub(super) fn of(answer: Answer) -> Self {
        match answer {
            Answer::Now(decision) => Self::ready(decision),
            Answer::Later(future) => Self::pending(future),
        }
    }
}

impl<T> Call<T, Memory> {
    /// The result, with no async runtime.
    ///
    /// # Panics
    /// If it has already been awaited.
    #[inline]
    pub fn now(self) -> T {
        match self.state {
            CallState::Ready(value) => value,
            _ => panic!("the call was already awaited"),
        }
    }
}

impl<T: Unpin, A> Future for Call<T, A> {
    type Output = T;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let state = &mut self.get_mut().state;
        if let CallState::Pending(future) = state {
            return future.as_mut().poll(cx);
        }
        match std::mem::replace(state, CallState::Taken) {
            CallState::Ready(value) => Poll::Ready(value),
            _ => panic!("the call was already awaited"),
        }
    }
}

impl<T, A> fmt::Debug for Call<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}
