use http::request::Parts;

/// The request's path, including any prefix that axum's `Router::nest` has removed from its URI.
/// Use it in `exempt`, `cost`, `priority` and key extractors, where `request.uri.path()` would
/// depend on where the layer is mounted.
///
/// It is the path that a policy's rules read, but it is not decoded or normalized. Without feature
/// `axum`, it is `request.uri.path()`.
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_weir::{Quota, RateLimitLayer, full_path};
///
/// let layer = RateLimitLayer::per_ip(Quota::per_minute(100))
///     .cost(|request| if full_path(request) == "/v1/export" { 10 } else { 1 });
/// let api = Router::new().route("/export", get(|| async { "rows" })).layer(layer);
/// let app: Router = Router::new().nest("/v1", api);
/// ```
#[inline]
pub fn full_path(request: &Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(original) = request.extensions.get::<axum::extract::OriginalUri>() {
        return original.0.path();
    }
    request.uri.path()
}
