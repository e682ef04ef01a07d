//! Checks on each new connection that the server can run the scripts correctly.

use redis::{Pipeline, Value, from_redis_value};

use super::health::Monitor;

/// `key` is a scratch key that the node owns.
pub(super) fn build_check(key: &[u8]) -> Pipeline {
    let mut pipeline = redis::pipe();
    pipeline.cmd("EVAL").arg(include_str!("capabilities.lua")).arg(1).arg(key);
    pipeline
}

/// Fails with the cause if the server lacks a feature that every decision needs, and logs any
/// missing command. An error reply proves nothing, since the server may be loading or a shard may
/// be down. If scripts cannot run at all, the first call reports that.
pub(super) fn verify_reply(reply: Value, health: &Monitor) -> Result<(), String> {
    let Ok((features, commands)) = from_redis_value::<(Vec<String>, Vec<String>)>(reply) else {
        return Ok(());
    };
    if !features.is_empty() {
        let missing = [features, commands].concat().join(", ");
        return Err(format!("the server or its ACL lacks {missing}"));
    }
    if !commands.is_empty() {
        health.report_missing_commands(commands.join(", "));
    }
    Ok(())
}
