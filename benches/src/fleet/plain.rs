//! What a service would write for itself: a tower layer that makes one script call a request, on
//! a shared pipelined connection, and sends the same three headers.

use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll},
};

use axum::{
    body::Body,
    extract::{ConnectInfo, Request},
    http::{Response, StatusCode},
};
use futures_util::future::BoxFuture;
use redis::{Script, aio::ConnectionLike};
use tower::{Layer, Service, layer::layer_fn};

/// A token bucket of `ARGV[1]` a minute. Returns whether it admits, what is left, and the seconds
/// until it is full.
const BUCKET: &str = "
local time = redis.call('TIME')
local now, count = time[1] + time[2] / 1e6, tonumber(ARGV[1])
local held = redis.call('HMGET', KEYS[1], 'tokens', 'at')
local refill = (now - (tonumber(held[2]) or now)) * count / 60
local tokens, admitted = math.min(count, (tonumber(held[1]) or count) + refill), 0
if tokens >= 1 then
  tokens, admitted = tokens - 1, 1
  redis.call('HSET', KEYS[1], 'tokens', tokens, 'at', now)
  redis.call('EXPIRE', KEYS[1], 60)
end
return {admitted, tokens, math.ceil((count - tokens) * 60 / count)}";

#[derive(Clone)]
pub struct Plain<S, C> {
    inner: S,
    connection: C,
    script: Arc<Script>,
    count: u32,
}

pub fn layer<S, C: Clone>(connection: C, count: u32) -> impl Layer<S, Service = Plain<S, C>> {
    let script = Arc::new(Script::new(BUCKET));
    layer_fn(move |inner| Plain {
        inner,
        connection: connection.clone(),
        script: script.clone(),
        count,
    })
}

impl<S, C> Service<Request> for Plain<S, C>
where
    S: Service<Request, Response = Response<Body>, Error = !> + Clone + Send + 'static,
    S::Future: Send,
    C: ConnectionLike + Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = !;
    type Future = BoxFuture<'static, Result<Response<Body>, !>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), !>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let spare = self.clone();
        let Self { mut inner, mut connection, script, count } = std::mem::replace(self, spare);
        let peer = request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().ip();
        Box::pin(async move {
            let mut call = script.key(format!("plain:{peer}"));
            let (admitted, remaining, reset): (bool, u32, u32) =
                call.arg(count).invoke_async(&mut connection).await.unwrap();
            let mut response = if admitted {
                inner.call(request).await?
            } else {
                let refusal = Response::builder().status(StatusCode::TOO_MANY_REQUESTS);
                refusal.body(Body::from("Too many requests")).unwrap()
            };
            let headers = response.headers_mut();
            headers.insert("x-ratelimit-limit", count.into());
            headers.insert("x-ratelimit-remaining", remaining.into());
            headers.insert("x-ratelimit-reset", reset.into());
            Ok(response)
        })
    }
}
