//! Holds the Lua to the Rust, on a real server whose clock the test sets.

#[cfg(feature = "policy")]
mod adapter;
mod agreement;
mod batches;
mod calendars;
mod errors;
mod first_release;
mod format;
mod long_log;
mod previous;
mod refunds;
mod reservations;
mod rolling_deploy;
#[path = "../../../../../tests/it/support/server.rs"]
mod server;

use std::time::Duration;

use super::{Arguments, Step, parse_reply, source};
use crate::{
    algorithm::{
        AlgorithmConfig, Kind,
        tests::{KINDS, START, Subject, acquire, config_of},
    },
    model::{Decision, Limit, Op, OpContext, Quota},
    util::clock::SECOND,
};
use server::Server;

/// Answers TIME with the last argument, and expires keys by that time too.
const SET_CLOCK: &str = "
local real, clock = redis.call, tonumber(table.remove(ARGV))
local function expire(key, millis)
  real('HSET', 'deadlines', key, string.format('%d', math.floor(clock / 1000) + millis))
end
for _, key in ipairs(KEYS) do
  local deadline = real('HGET', 'deadlines', key)
  if deadline and math.floor(clock / 1000) > deadline + 0 then real('DEL', key) end
end
local function clocked(run)
  return function(name, ...)
    local key, value, _, millis = ...
    if name == 'TIME' then return { (clock - clock % 1000000) / 1000000, clock % 1000000 } end
    if name == 'PTTL' then return 1 end
    if name == 'PEXPIRE' then return expire(key, value) end
    if name == 'SET' then expire(key, millis) return run(name, key, value) end
    return run(name, ...)
  end
end
local redis = { call = clocked(redis.call), pcall = clocked(redis.pcall) }
";

/// The number of a key, its limits and what to do.
type Request<'a> = (u128, &'a [Limit], Op);

/// The keys, steps and arguments of one script call.
struct ScriptCall<'a> {
    keys: Vec<String>,
    steps: Vec<Step<'a>>,
    arguments: Vec<Vec<u8>>,
}

impl<'a> ScriptCall<'a> {
    /// Requests for one key must be next to each other. Equal acquisitions in a row share a step.
    fn new(config: AlgorithmConfig, requests: &[Request<'a>], wall: u64) -> Self {
        let (mut keys, mut steps) = (Vec::new(), Vec::new());
        let mut arguments = Arguments::new(requests.len(), wall);
        for of_key in requests.chunk_by(|a, b| a.0 == b.0) {
            keys.push(format!("k{}", of_key[0].0));
            let mut runs =
                of_key.chunk_by(|a, b| a == b && matches!(a.2, Op::Acquire { .. })).peekable();
            while let Some(run) = runs.next() {
                let (_, limits, op) = run[0];
                let step = Step {
                    config,
                    limits,
                    op,
                    context: OpContext::default(),
                    times: run.len().try_into().unwrap(),
                };
                arguments.push(&step, runs.peek().is_some());
                steps.push(step);
            }
        }
        Self { keys, steps, arguments: arguments.packed }
    }

    fn single(key: String, step: Step<'a>, wall: u64) -> Self {
        let mut arguments = Arguments::new(1, wall);
        arguments.push(&step, false);
        Self { keys: vec![key], steps: vec![step], arguments: arguments.packed }
    }

    fn command(&self, verb: &str, script: &str) -> redis::Cmd {
        let mut command = redis::cmd(verb);
        command.arg(script).arg(self.keys.len()).arg(&self.keys).arg(&self.arguments);
        command
    }
}

struct LuaServer {
    connection: redis::Connection,
    /// The hash of each algorithm's script.
    scripts: [(Kind, String); 6],
    server: Server,
    /// How far the caller's clock is ahead of the server's.
    skew: i64,
}

impl LuaServer {
    fn new() -> Self {
        let server = Server::start();
        let scripts = KINDS.map(|kind| (kind, load(&server, &source(kind))));
        Self { connection: server.connect(), scripts, server, skew: 0 }
    }

    fn clear(&mut self) {
        redis::cmd("FLUSHALL").exec(&mut self.connection).unwrap();
    }

    fn call(
        &mut self,
        config: AlgorithmConfig,
        requests: &[Request<'_>],
        now: u64,
    ) -> Vec<Decision> {
        self.run(
            config,
            &ScriptCall::new(config, requests, now.saturating_add_signed(self.skew)),
            now,
        )
    }

    /// One operation on key 0, with a context.
    fn apply_with(
        &mut self,
        config: AlgorithmConfig,
        limits: &[Limit],
        op: Op,
        context: OpContext,
        now: u64,
    ) -> Decision {
        let step = Step { config, limits, op, context, times: 1 };
        self.run(config, &ScriptCall::single("k0".into(), step, now), now)[0]
    }

    fn run(&mut self, config: AlgorithmConfig, call: &ScriptCall<'_>, now: u64) -> Vec<Decision> {
        let (_, hash) = self.scripts.iter().find(|(kind, _)| *kind == config.kind).unwrap();
        let reply: Vec<u8> =
            call.command("EVALSHA", hash).arg(now).query(&mut self.connection).unwrap();
        decisions(&call.steps, &reply).unwrap()
    }

    /// One operation on key 0, which `value` and `plant` also use.
    fn one(&mut self, kind: Kind, limits: &[Limit], op: Op, now: u64) -> Decision {
        self.call(config_of(kind), &[(0, limits, op)], now)[0]
    }

    fn value(&mut self) -> Vec<u8> {
        redis::cmd("GET").arg("k0").query(&mut self.connection).unwrap()
    }

    fn plant(&mut self, value: &[u8]) {
        self.clear();
        redis::cmd("SET").arg("k0").arg(value).exec(&mut self.connection).unwrap();
    }
}

fn decisions(steps: &[Step<'_>], reply: &[u8]) -> Option<Vec<Decision>> {
    Some(parse_reply(steps, reply)?.iter().map(|reply| reply.decision).collect())
}

/// Loads a script under the test's clock, and returns its hash.
fn load(server: &Server, script: &str) -> String {
    let script = format!("{SET_CLOCK}{script}");
    redis::cmd("SCRIPT").arg("LOAD").arg(script).query(&mut server.connect()).unwrap()
}

fn settle(charge: Decision, charged: u32, actual: u32) -> Op {
    Op::Settle { stamp: charge.stamp, charged, actual, ban: Duration::ZERO }
}

fn refund(charge: Decision) -> Op {
    settle(charge, 1, 0)
}

/// A seeded source of numbers below the bound that it is given.
fn dice(mut seed: u64) -> impl FnMut(usize) -> usize {
    move |bound| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % bound
    }
}

fn decode_hex(hex: &str) -> Vec<u8> {
    let hex = hex.replace(' ', "");
    (0..hex.len())
        .step_by(2)
        .map(|index| u8::from_str_radix(&hex[index..index + 2], 16).unwrap())
        .collect()
}
