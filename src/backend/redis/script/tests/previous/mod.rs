//! Another writer of format v1: the scripts of release 0.2, and how it called them.
//! The Lua files are fixtures, and must not be edited.

use super::*;
use crate::algorithm::Family;

pub(super) fn script(kind: Kind) -> String {
    let settings = match kind {
        Kind::SlidingWindow | Kind::FixedWindow => "",
        Kind::SlidingLog => "PAGE, PAGE_END = 1024, '1023'",
        Kind::SlidingCounter => "SLIDING = true",
        Kind::TokenBucket => "TOKEN_BUCKET = true",
        Kind::LeakyBucket => "LEAKY = true",
    };
    let [admit, limit_state] = match config_of(kind).family() {
        Family::Log => [
            include_str!("window_admit.lua"),
            concat!(include_str!("window_entries.lua"), include_str!("window.lua")),
        ],
        Family::Counter => [include_str!("counter_admit.lua"), include_str!("counter.lua")],
        Family::Bucket => [include_str!("bucket_admit.lua"), include_str!("bucket.lua")],
    };
    [
        "local PAGE, PAGE_END, SLIDING, TOKEN_BUCKET, LEAKY",
        settings,
        include_str!("common.lua"),
        admit,
        include_str!("fast_path.lua"),
        limit_state,
        include_str!("key_state.lua"),
        include_str!("calendar.lua"),
        include_str!("settle.lua"),
        include_str!("steps.lua"),
    ]
    .join("\n")
}

/// One operation, by the script with this `hash`.
pub(super) fn call(
    lua: &mut LuaServer,
    hash: &str,
    config: AlgorithmConfig,
    request: Request<'_>,
    now: u64,
) -> Decision {
    let mut call = ScriptCall::new(config, &[request], now);
    // Its settlements carry only the first four doubles of the payload, and no flag.
    call.arguments[0][0] %= 8;
    call.arguments[0].truncate(4 + 4 * 8);
    // Its terms have a fifth double, for prefetching.
    call.arguments[1].splice(4 * 8..4 * 8, [0; 8]);
    let reply: Vec<u8> = call.command("EVALSHA", hash).arg(now).query(&mut lua.connection).unwrap();
    // Its records lack the status, the batches and the debt's count, which is the limit's.
    let (mut widened, records) = (reply[..24].to_vec(), &reply[24..]);
    for (record, limit) in records.chunks(9 * 8).zip(request.1) {
        let count = f64::from(limit.count).to_le_bytes();
        widened.extend(
            [&record[..8], &[0; 8], &record[8..40], &count, &[0; 16], &record[40..]].concat(),
        );
    }
    decisions(&call.steps, &widened).unwrap()[0]
}
