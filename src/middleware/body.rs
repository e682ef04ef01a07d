use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::{admission::Guards, breaker::Observed};
use crate::util::sync::on_panic;

pin_project! {
    /// The body of a response from any of the layers: the inner service's, or a rejection's. It
    /// holds the request's permits until it ends or is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        source: BodySource<B>,
    }
}

pin_project! {
    #[project = SourceProjection]
    enum BodySource<B> {
        Inner { #[pin] body: B, guards: Guards },
        Generated { bytes: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B, guards: Guards) -> Self {
        Self { source: BodySource::Inner { body, guards } }
    }

    pub(super) fn own(bytes: Bytes) -> Self {
        Self { source: BodySource::Generated { bytes } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let (body, guards) = match self.project().source.project() {
            SourceProjection::Inner { body, guards } if guards.is_empty() => {
                return body.poll_frame(cx);
            }
            SourceProjection::Inner { body, guards } => (body, guards),
            SourceProjection::Generated { bytes } => {
                let bytes = std::mem::take(bytes);
                return Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(bytes))));
            }
        };
        let fail = |guards: &mut Guards| guards.record_end(Observed::Error);
        let poll = on_panic(guards, fail, || body.poll_frame(cx));
        match &poll {
            Poll::Ready(Some(Ok(frame))) => {
                if let Some(trailers) = frame.trailers_ref() {
                    guards.record_end(Observed::Trailers(trailers));
                }
            }
            Poll::Ready(Some(Err(_))) => fail(guards),
            Poll::Ready(None) => *guards = Guards::default(),
            Poll::Pending => {}
        }
        poll
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            BodySource::Inner { body, .. } => body.is_end_stream(),
            BodySource::Generated { bytes } => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            BodySource::Inner { body, .. } => body.size_hint(),
            BodySource::Generated { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
