//! Runs the application's `credentials` callback. Its duration does not count towards the Redis
//! timeout, since a slow callback is not an outage.

use std::{future::ready, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::timeout};

use crate::util::sync::BoxFuture;

/// The user and the password.
pub(super) type Login = (String, String);

/// Returns a login, or the cause of its failure.
pub(crate) type Credentials = Arc<dyn Fn() -> BoxFuture<Result<Login, String>> + Send + Sync>;

/// A fetch that takes longer counts as hung, and is dropped so that another can be tried.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns `None` at once if there is no callback. A callback runs as a task, so that its panic
/// becomes an error.
pub(super) fn fetch(credentials: Option<&Credentials>) -> BoxFuture<Result<Option<Login>, String>> {
    let Some(credentials) = credentials.cloned() else { return Box::pin(ready(Ok(None))) };
    let mut task = JoinSet::new();
    task.spawn(timeout(FETCH_TIMEOUT, async move { credentials().await }));
    Box::pin(async move {
        match task.join_next().await.expect("one task was spawned") {
            Ok(Ok(login)) => login.map(Some),
            Ok(Err(_)) => Err(format!("no credentials within {FETCH_TIMEOUT:?}")),
            Err(panic) => Err(format!("no credentials: {panic}")),
        }
    })
}

/// The cause to report when requests stop waiting for a connection that is still being made.
pub(super) fn describe_timeout(timeout: Duration) -> String {
    format!("fetching credentials and connecting is taking over {timeout:?}")
}
