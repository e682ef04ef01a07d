//! Rate limits, in-flight caps, shedding and breakers for a whole service, from one file. Needs
//! feature `policy`.
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::get};
//! use tower::ServiceExt;
//! use tower_weir::{Policy, PolicyLayer};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let policy: Policy = "rules: [{ name: all, key: global, limits: [2/min] }]".parse()?;
//! let layer = PolicyLayer::builder().build(policy)?;
//! let app = Router::new().route("/", get(|| async { "Hello!" })).layer(layer);
//!
//! for status in [200, 200, 429] {
//!     assert_eq!(app.clone().oneshot(Request::new(Body::empty())).await?.status(), status);
//! }
//! # Ok(()) }
//! ```
//!
//! [`Builder::watch`] reads the policy from a file, and reloads it when it changes. The file's
//! fields are listed in [the manual](crate::manual::policy).

#[cfg(feature = "cli")]
mod admin;
mod assemble;
mod config;
mod hooks;
mod keys;
mod layer;
mod layers;
mod matcher;
mod reload;
mod simulation;
mod stage;
mod store;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use admin::Subject;
pub use config::Policy;
pub use layer::{Builder, PolicyLayer, PolicyService};
#[doc(hidden)]
pub use simulation::{Replayed, RuleInfo, Ruling, Simulation};
pub use stage::Around;
