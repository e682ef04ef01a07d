//! Detects whether a plain URL leads to one server or to a proxy over shards.
//!
//! A proxy refuses a script with several keys, or sends it to the shard of its first key, which
//! splits the counts. So keys share a call only after two checks have passed. The placement check
//! finds keys on several shards. The echo check finds a proxy that has only one live shard now, and
//! that will spread the keys again when the others return.

use std::time::Duration;

use redis::{Pipeline, Value};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    credentials::Login,
    dial::{CONNECT_TIMEOUT, Endpoint},
    health::describe_error,
};
use crate::util::hash::random;

/// Over two shards, all of the keys are on one with probability 2^-31.
const PLACEMENT_KEY_COUNT: usize = 32;
/// A check misses one failed shard of 16 with probability 1.6%.
const SHARD_CHECK_KEY_COUNT: usize = 64;
const ECHO_ATTEMPT_COUNT: usize = 5;
const ECHO_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The results of both checks for one connection. The default shares no calls.
#[derive(Default)]
pub(super) struct ProxyDetector {
    echo_check: JoinSet<bool>,
    has_echoed: bool,
    pub(super) has_colocated_keys: bool,
}

impl ProxyDetector {
    /// Starts the echo check. It has its own connection, because twemproxy closes it.
    pub(super) fn start(endpoint: &Endpoint, login: Option<&Login>) -> Self {
        let (mut detector, endpoint, login) = (Self::default(), endpoint.clone(), login.cloned());
        detector.echo_check.spawn(async move {
            for _ in 0..ECHO_ATTEMPT_COUNT {
                if let Some(has_echoed) = check_echo(&endpoint, login.as_ref()).await {
                    return has_echoed;
                }
                sleep(ECHO_RETRY_DELAY).await;
            }
            false
        });
        detector
    }

    /// Whether both checks have passed.
    pub(super) fn is_single_server(&mut self) -> bool {
        if let Some(result) = self.echo_check.try_join_next() {
            self.has_echoed = result.unwrap_or(false);
        }
        self.has_echoed && self.has_colocated_keys
    }

    /// Reads the replies to [`build_placement_check`].
    pub(super) fn record_placement(&mut self, replies: &[Value]) {
        let values = replies.get(PLACEMENT_KEY_COUNT).and_then(Value::as_sequence);
        self.has_colocated_keys = values.is_some_and(|values| !values.contains(&Value::Nil));
    }
}

/// Whether `PING message` returns `message`, as it does on a server. A proxy that handles `PING`
/// itself replies `PONG` or closes the connection. `None` if the check should be repeated.
async fn check_echo(endpoint: &Endpoint, login: Option<&Login>) -> Option<bool> {
    const MESSAGE: &str = "weir";
    let mut connection = endpoint.dial(login).await.ok()?;
    let mut command = redis::cmd("PING");
    command.arg(MESSAGE);
    match timeout(CONNECT_TIMEOUT, command.query_async::<String>(&mut connection)).await.ok()? {
        Ok(reply) => Some(reply == MESSAGE),
        // The ACL is checked after the arguments, so a server accepted them.
        Err(error) if error.code() == Some("NOPERM") => Some(true),
        Err(error) if error.is_connection_dropped() => Some(false),
        Err(_) => None,
    }
}

/// A random key name under `probe_stem`.
pub(super) fn generate_probe_key(probe_stem: &str) -> String {
    format!("{probe_stem}{:016x}", random())
}

/// Writes random keys one by one, reads them all in one script, and deletes them.
pub(super) fn build_placement_check(probe_stem: &str) -> Pipeline {
    let keys: Vec<_> = (0..PLACEMENT_KEY_COUNT).map(|_| generate_probe_key(probe_stem)).collect();
    let mut pipeline = redis::pipe();
    for key in &keys {
        pipeline.cmd("SET").arg(key).arg(1).arg("PX").arg(10_000);
    }
    let read_all = "return redis.call('MGET', unpack(KEYS))";
    pipeline.cmd("EVAL").arg(read_all).arg(keys.len()).arg(&keys);
    for key in &keys {
        pipeline.cmd("DEL").arg(key);
    }
    pipeline
}

/// How many of the shards behind a proxy accept writes. A failure carries its error.
pub(super) enum ShardStatus {
    AllUp,
    SomeDown(String),
    AllDown(String),
}

/// Writes random keys that expire after 1 ms, to sample the shards.
pub(super) fn build_shard_check(probe_stem: &str) -> Pipeline {
    let mut pipeline = redis::pipe();
    for _ in 0..SHARD_CHECK_KEY_COUNT {
        pipeline.cmd("SET").arg(generate_probe_key(probe_stem)).arg(1).arg("PX").arg(1);
    }
    pipeline
}

/// Reads the replies to [`build_shard_check`].
pub(super) fn parse_shard_check(replies: Vec<Value>) -> ShardStatus {
    let errors: Vec<_> =
        replies.into_iter().filter_map(|reply| reply.extract_error().err()).collect();
    match errors.first() {
        None => ShardStatus::AllUp,
        Some(error) if errors.len() < SHARD_CHECK_KEY_COUNT => {
            ShardStatus::SomeDown(describe_error(error))
        }
        Some(error) => ShardStatus::AllDown(describe_error(error)),
    }
}
