//! Calls the inner service once a request is admitted and the service is ready, and completes its
//! response.

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{admission::Admission, body::ResponseBody};
use crate::util::sync::{BoxFuture, on_panic};

pin_project! {
    /// The future of a response from any of the layers.
    pub struct ResponseFuture<S: Service<Request<B>>, B> {
        #[pin]
        state: State<S::Future, S::Error, WaitingRequest<S, B>>,
        admission: Admission,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, E, W> {
        Waiting { request: Box<W> },
        Called { #[pin] future: F },
        // The result is known without calling the inner service.
        Answered { result: Option<Result<Box<Response<Bytes>>, E>> },
    }
}

/// A request that waits for its decision, and then for the inner service to be ready.
struct WaitingRequest<S, B> {
    /// `None` once it is admitted.
    decision: Option<DecisionFuture>,
    head: Option<Parts>,
    body: Option<B>,
    service: S,
}

/// Returns the request's head if it is admitted, and its response if not.
type DecisionFuture = BoxFuture<Result<(Parts, Admission), Response<Bytes>>>;

const POLLED_AFTER_READY: &str = "the future was polled after it finished";

impl<S: Service<Request<B>> + Clone, B> ResponseFuture<S, B> {
    #[inline]
    pub(super) fn call(inner: &mut S, head: Parts, body: B, mut admission: Admission) -> Self {
        // There is no task to wake here. If it is not ready, the future's first poll asks again.
        let poll_ready = || inner.poll_ready(&mut Context::from_waker(Waker::noop()));
        match on_panic(&mut admission, Admission::record_failure, poll_ready) {
            Poll::Ready(Ok(())) => {
                let call = || inner.call(Request::from_parts(head, body));
                let future = on_panic(&mut admission, Admission::record_failure, call);
                Self { state: State::Called { future }, admission }
            }
            Poll::Ready(Err(error)) => {
                admission.record_failure();
                Self::answer(Err(error))
            }
            Poll::Pending => {
                // The service that was polled holds the position in its queue, so take that one.
                let service = mem::replace(inner, inner.clone());
                let request =
                    WaitingRequest { decision: None, head: Some(head), body: Some(body), service };
                Self { state: State::Waiting { request: Box::new(request) }, admission }
            }
        }
    }

    pub(super) fn answer(result: Result<Box<Response<Bytes>>, S::Error>) -> Self {
        Self { state: State::Answered { result: Some(result) }, admission: Admission::default() }
    }

    pub(super) fn wait(service: S, body: B, decision: DecisionFuture) -> Self {
        let request =
            WaitingRequest { decision: Some(decision), head: None, body: Some(body), service };
        Self {
            state: State::Waiting { request: Box::new(request) },
            admission: Admission::default(),
        }
    }
}

impl<S: Service<Request<B>>, B> WaitingRequest<S, B> {
    #[inline(never)]
    fn poll(
        &mut self,
        admission: &mut Admission,
        cx: &mut Context<'_>,
    ) -> Poll<State<S::Future, S::Error, Self>> {
        if let Some(decision) = &mut self.decision {
            match ready!(decision.as_mut().poll(cx)) {
                Ok(admitted) => (self.head, *admission) = (Some(admitted.0), admitted.1),
                Err(response) => {
                    return Poll::Ready(State::Answered { result: Some(Ok(response.into())) });
                }
            }
            self.decision = None;
        }
        if let Err(error) =
            ready!(on_panic(admission, Admission::record_failure, || self.service.poll_ready(cx)))
        {
            admission.record_failure();
            return Poll::Ready(State::Answered { result: Some(Err(error)) });
        }
        let (head, body) = self.head.take().zip(self.body.take()).expect(POLLED_AFTER_READY);
        let call = || self.service.call(Request::from_parts(head, body));
        Poll::Ready(State::Called { future: on_panic(admission, Admission::record_failure, call) })
    }
}

impl<S, B, Out> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<Out>>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let StateProjection::Waiting { request } = this.state.as_mut().project()
            && let Poll::Ready(state) = request.poll(this.admission, cx)
        {
            this.state.set(state);
        }
        match this.state.as_mut().project() {
            StateProjection::Called { future } => {
                match on_panic(this.admission, Admission::record_failure, || future.poll(cx)) {
                    Poll::Ready(Ok(response)) => {
                        let response = this.admission.complete(response);
                        let guards = mem::take(&mut this.admission.guards);
                        return Poll::Ready(Ok(
                            response.map(|body| ResponseBody::inner(body, guards))
                        ));
                    }
                    Poll::Ready(Err(error)) => {
                        this.admission.record_failure();
                        return Poll::Ready(Err(error));
                    }
                    Poll::Pending => {}
                }
            }
            StateProjection::Answered { result } => {
                let result = result.take().expect(POLLED_AFTER_READY);
                return Poll::Ready(result.map(|response| response.map(ResponseBody::own)));
            }
            StateProjection::Waiting { .. } => {}
        }
        let timeout_response = ready!(this.admission.poll_timeout(cx));
        this.state.set(State::Answered { result: None });
        Poll::Ready(Ok(mem::take(this.admission).complete(timeout_response).map(ResponseBody::own)))
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
