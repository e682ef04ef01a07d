//! The algorithms in Lua: their source, their arguments and their reply.

mod arguments;
mod reply;
#[cfg(test)]
mod tests;

use crate::algorithm::Kind;
pub(crate) use {
    arguments::{Arguments, Step},
    reply::{ServerReply, parse_reply},
};

/// For each family: the arithmetic with the fast path's `admit`, and then the limit state.
const WINDOW: [&str; 2] = [
    include_str!("window_admit.lua"),
    concat!(include_str!("window_entries.lua"), include_str!("window.lua")),
];
const COUNTER: [&str; 2] = [include_str!("counter_admit.lua"), include_str!("counter.lua")];
const BUCKET: [&str; 2] = [include_str!("bucket_admit.lua"), include_str!("bucket.lua")];

/// The script of one algorithm: its settings, and then its files in order.
pub(crate) fn source(kind: Kind) -> String {
    let (settings, [admit, limit_state]) = match kind {
        Kind::SlidingWindow => ("", WINDOW),
        // A value is read whole unless `PAGE` is set, and then only that many bytes at first.
        Kind::SlidingLog => ("PAGE, PAGE_END = 1024, '1023'", WINDOW),
        Kind::SlidingCounter => ("SLIDING = true", COUNTER),
        Kind::FixedWindow => ("", COUNTER),
        Kind::TokenBucket => ("TOKEN_BUCKET = true", BUCKET),
        Kind::LeakyBucket => ("LEAKY = true", BUCKET),
    };
    [
        "local PAGE, PAGE_END, SLIDING, TOKEN_BUCKET, LEAKY",
        settings,
        include_str!("common.lua"),
        admit,
        include_str!("fast_path.lua"),
        limit_state,
        include_str!("marks.lua"),
        include_str!("key_state.lua"),
        include_str!("reservations.lua"),
        include_str!("calendar.lua"),
        include_str!("settle.lua"),
        include_str!("batches.lua"),
        include_str!("steps.lua"),
    ]
    .join("\n")
}
