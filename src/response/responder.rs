//! Turns a rejection into a response.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
    request::Parts,
};

use super::{
    grpc,
    headers::{Fields, HeaderNames, HeaderStyle, Headers},
    number, problem,
};
use crate::{
    model::{Reason, Rejection},
    util::{clock::SECOND, error::ConfigError},
};

type Custom = dyn Fn(&Rejection, &Parts, StatusCode) -> Response<Bytes> + Send + Sync;

/// Builds the response to a [`Rejection`], and chooses the rate-limit headers.
///
/// By default: 429, `Retry-After`, `X-RateLimit-*`, `Cache-Control: no-store` and an
/// `application/problem+json` body that names the limit. A gRPC call always gets a gRPC status
/// instead. Every rejection carries its [`Reason`] in the response's extensions.
///
/// ```
/// use http::HeaderValue;
/// use tower_weir::{Headers, Quota, RateLimitLayer, Responder};
///
/// let responder = Responder::new()
///     .headers(Headers::Both)
///     .body(HeaderValue::from_static("text/plain"), |_| "Slow down.\n");
/// let layer = RateLimitLayer::per_ip(Quota::per_minute(100)).responder(responder);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Responder {
    pub(crate) style: HeaderStyle,
    status: Option<StatusCode>,
    custom: Option<Arc<Custom>>,
}

impl Responder {
    /// The default responder.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which rate-limit headers to send. `Retry-After` is sent in any case.
    pub fn headers(mut self, headers: Headers) -> Self {
        self.style.families = headers;
        self
    }

    /// Gives this limit a family of its own: with `"tokens"`, `X-RateLimit-Limit-Tokens`,
    /// `X-RateLimit-Remaining-Tokens` and `X-RateLimit-Reset-Tokens`. Fails unless `suffix` can be
    /// part of a header's name.
    pub fn header_suffix(mut self, suffix: &str) -> Result<Self, ConfigError> {
        self.style.suffixed_names = Some(Arc::new(HeaderNames::with_suffix(suffix)?));
        Ok(self)
    }

    /// Leaves the rate-limit headers off admitted requests.
    pub fn headers_on_refusals_only(mut self) -> Self {
        self.style.rejections_only = true;
        self
    }

    /// Answers with this status where it would answer 429.
    pub fn status(self, status: StatusCode) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Replaces the problem+json body of a rejection with what `body` returns. The status and the
    /// rate-limit headers stay.
    pub fn body<B: Into<Bytes>>(
        self,
        content_type: HeaderValue,
        body: impl Fn(&Rejection) -> B + Send + Sync + 'static,
    ) -> Self {
        let custom = move |rejection: &Rejection, _: &Parts, status| {
            with_body(status, content_type.clone(), body(rejection).into())
        };
        Self { custom: Some(Arc::new(custom)), ..self }
    }

    /// Your own status, headers and body. The rate-limit headers and `Retry-After` are added.
    ///
    /// ```
    /// # use tower_weir::Responder;
    /// let responder = Responder::new().response(|_rejection, _request| {
    ///     http::Response::builder().status(303).header("location", "/slow-down").body("").unwrap()
    /// });
    /// ```
    pub fn response<B: Into<Bytes>>(
        self,
        response: impl Fn(&Rejection, &Parts) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let custom =
            move |rejection: &Rejection, head: &Parts, _| response(rejection, head).map(B::into);
        Self { custom: Some(Arc::new(custom)), ..self }
    }

    /// The response to `request` for `rejection`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_weir::{Reason, Rejection, Responder};
    /// # let (request, ()) = http::Request::new(()).into_parts();
    /// let rejection = Rejection::new(Reason::RateLimited, Some(Duration::from_secs(30)));
    /// let response = Responder::new().respond(&rejection, &request);
    /// assert_eq!(response.status(), 429);
    /// assert_eq!(response.headers()["retry-after"], "30");
    /// ```
    pub fn respond(&self, rejection: &Rejection, request: &Parts) -> Response<Bytes> {
        self.render(rejection, &self.fields(rejection), Some(request))
    }

    fn fields(&self, rejection: &Rejection) -> Fields {
        let (mut fields, name) = (Fields::default(), rejection.limit().unwrap_or("default"));
        fields.add(&self.style, name, || &[], &rejection.decision(), true);
        fields
    }

    /// `request` may be `None` unless [`needs_head`](Self::needs_head) returned true.
    pub(crate) fn render(
        &self,
        rejection: &Rejection,
        fields: &Fields,
        request: Option<&Parts>,
    ) -> Response<Bytes> {
        let status = match (problem::status(rejection.reason()), self.status) {
            (StatusCode::TOO_MANY_REQUESTS, Some(chosen)) => chosen,
            (standard, _) => standard,
        };
        let mut needs_problem_body = false;
        let mut response = match (request.and_then(grpc::content_type), request, &self.custom) {
            (Some(content_type), ..) => grpc::build_rejection(content_type, rejection),
            (_, Some(request), Some(custom)) => custom(rejection, request, status),
            _ => {
                needs_problem_body = true;
                with_body(status, problem::CONTENT_TYPE, Bytes::new())
            }
        };
        let (status, headers) = (response.status(), response.headers_mut());
        if let wait @ 1.. = rejection.decision().wait {
            headers
                .entry(RETRY_AFTER)
                .or_insert_with(|| number::to_header_value(wait.div_ceil(SECOND)));
        }
        // It is one client's rejection, which a shared cache must not serve to another.
        headers.entry(CACHE_CONTROL).or_insert(const { HeaderValue::from_static("no-store") });
        let mut violated = String::new();
        fields.write_and_list_violated(status, headers, &mut violated);
        if needs_problem_body {
            let is_ietf = matches!(self.style.families, Headers::Ietf | Headers::Both);
            *response.body_mut() = problem::body(rejection, status, is_ietf.then_some(&violated));
        }
        finish_generated(response, rejection.reason(), request.map(|request| &request.method))
    }

    /// Whether the answer to this request depends on its head.
    pub(crate) fn needs_head(&self, request: &Parts) -> bool {
        self.custom.is_some()
            || request.method == Method::HEAD
            || grpc::content_type(request).is_some()
    }
}

/// Adds `reason` to a generated response's extensions, and drops its body where HTTP allows none.
pub(crate) fn finish_generated(
    mut response: Response<Bytes>,
    reason: Reason,
    method: Option<&Method>,
) -> Response<Bytes> {
    if method == Some(&Method::HEAD) || matches!(response.status().as_u16(), 204 | 205 | 304) {
        *response.body_mut() = Bytes::new();
    }
    response.extensions_mut().insert(reason);
    response
}

#[inline]
fn with_body(status: StatusCode, content_type: HeaderValue, body: Bytes) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("headers", &self.style.families).finish_non_exhaustive()
    }
}

/// The default [`Responder`]'s HTTP answer.
///
/// Needs feature `axum`.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Rejection {
    fn into_response(self) -> axum::response::Response {
        let responder = Responder::new();
        responder.render(&self, &responder.fields(&self), None).map(axum::body::Body::from)
    }
}
