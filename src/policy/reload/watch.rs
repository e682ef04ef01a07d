//! Reloads a policy when its file changes.
//!
//! It reads the file by its path, four times a second. A file-system watch would be lost when an
//! editor or a ConfigMap replaces the file, and gets no events on some mounts.

use std::{path::Path, sync::Arc, thread, time::Duration};

use super::Engine;
use crate::{
    policy::config::{Policy, read},
    util::error::ConfigError,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A file that is being written may be valid and yet lack its last rules.
const DEBOUNCE_POLLS: u32 = 2;

pub(in crate::policy) fn start(
    path: &Path,
    build: impl FnOnce(Policy) -> Result<Arc<Engine>, ConfigError>,
) -> Result<Arc<Engine>, ConfigError> {
    let bytes = read(path)?;
    let engine = build(Policy::from_yaml(&bytes)?)?;
    let failed = |error| ConfigError::new(format!("cannot watch the policy: {error}"));
    let (weak_engine, path) = (Arc::downgrade(&engine), std::path::absolute(path).map_err(failed)?);
    let (mut last_contents, mut unchanged_polls) = (Ok(bytes), u32::MAX);
    let watch = move || {
        loop {
            thread::sleep(POLL_INTERVAL);
            let Some(engine) = weak_engine.upgrade() else { return };
            engine.remove_expired_rules();
            let contents = read(&path);
            unchanged_polls =
                if contents == last_contents { unchanged_polls.saturating_add(1) } else { 0 };
            last_contents = contents;
            if unchanged_polls == DEBOUNCE_POLLS {
                let path = path.display();
                match last_contents
                    .clone()
                    .and_then(|bytes| engine.reload(Policy::from_yaml(&bytes)?))
                {
                    Ok(()) => tracing::info!(%path, "policy reloaded"),
                    Err(error) => {
                        tracing::error!(%path, %error, "policy refused: the old one stays")
                    }
                }
            }
        }
    };
    thread::Builder::new().name("weir-policy".into()).spawn(watch).map_err(failed)?;
    Ok(engine)
}
