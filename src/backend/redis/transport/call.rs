//! Turns jobs into one script call, and its reply into their decisions.

use std::sync::OnceLock;

use bytes::BufMut;
use redis::{Cmd, ErrorKind, RedisResult, Value};

use super::job::{Job, Work};
use crate::{
    algorithm::Kind,
    backend::redis::{
        name::format_key_name,
        script::{self, Arguments, ServerReply, Step},
    },
    model::{Decision, Op, Reason},
    util::clock::Clock,
};

/// The maximum number of jobs in one call. The script stores key indexes and repeats in one byte.
pub(super) const MAX_JOBS: usize = 128;
pub(super) const SCRIPT_COUNT: usize = 7;

struct Script {
    source: String,
    hash: String,
}

/// The index of a job's script, below [`SCRIPT_COUNT`].
pub(super) fn script_index(job: &Job) -> usize {
    job.work.script().map_or(0, |kind: Kind| kind as usize + 1)
}

fn get_script(job: &Job) -> &'static Script {
    static ALL: [OnceLock<Script>; SCRIPT_COUNT] = [const { OnceLock::new() }; SCRIPT_COUNT];
    ALL[script_index(job)].get_or_init(|| {
        let lease = || include_str!("../lease.lua").into();
        let source = job.work.script().map_or_else(lease, script::source);
        Script { hash: redis::Script::new(&source).get_hash().into(), source }
    })
}

/// The steps of one key's jobs. Equal requests in a row make one step.
fn build_steps(jobs: &[Job]) -> impl Iterator<Item = Step<'_>> {
    fn step(job: &Job, times: u8) -> Option<Step<'_>> {
        let Work::Limit { config, ref quota, op, context } = job.work else { return None };
        Some(Step { config, limits: quota.limits(), op, context, times })
    }
    let merges = |a: &Job, b: &Job| {
        matches!(a.work, Work::Limit { op: Op::Acquire { .. }, .. }) && step(a, 1) == step(b, 1)
    };
    jobs.chunk_by(merges).filter_map(|equal| step(&equal[0], equal.len() as u8))
}

/// `jobs` share a script, and those of one key are adjacent. The command is `EVALSHA` if
/// `has_script`, and otherwise `EVAL` with the source.
pub(super) fn build_command(jobs: &[Job], has_script: bool) -> Cmd {
    let keys = || jobs.chunk_by(Job::has_key_of);
    let (mut arguments, mut leases) =
        (Arguments::new(jobs.len(), Clock::default().wall()), Vec::new());
    for (key_jobs, key_index) in keys().zip(1_u8..) {
        let mut steps = build_steps(key_jobs).peekable();
        while let Some(step) = steps.next() {
            arguments.push(&step, steps.peek().is_some());
        }
        for job in key_jobs {
            if let Work::Lease(op) = job.work {
                leases.put_slice(&[key_index, op.action as u8]);
                leases.put_u128(op.id);
                leases.put_u32_le(op.max);
                leases.put_u32_le(op.millis);
            }
        }
    }
    let arguments = if leases.is_empty() { arguments.packed } else { vec![leases] };
    let (Script { source, hash }, count) = (get_script(&jobs[0]), keys().count());
    let size = 128 + count * 80 + arguments.iter().map(Vec::len).sum::<usize>();
    let mut command = Cmd::with_capacity(3 + count + arguments.len(), size);
    if has_script {
        command.arg("EVALSHA").arg(hash)
    } else {
        command.arg("EVAL").arg(source)
    };
    command.arg(count);
    let mut name = Vec::with_capacity(96);
    for key_jobs in keys() {
        format_key_name(&key_jobs[0].stem, key_jobs[0].digest, &mut name);
        command.arg(name.as_slice());
    }
    for argument in &arguments {
        command.arg(argument.as_slice());
    }
    command
}

/// One decision for each of the jobs that [`build_command`] was given.
pub(super) fn parse_decisions(jobs: &[Job], reply: Value) -> RedisResult<Vec<ServerReply>> {
    let lease = |&granted: &u8| match granted {
        1 => Decision::admit().into(),
        _ => Decision::refuse(Reason::Overloaded).into(),
    };
    let decisions = match (reply.extract_error()?, jobs[0].work) {
        (Value::BulkString(reply), Work::Lease(_)) => Some(reply.iter().map(lease).collect()),
        (Value::BulkString(reply), Work::Limit { .. }) => {
            let steps: Vec<_> = jobs.chunk_by(Job::has_key_of).flat_map(build_steps).collect();
            script::parse_reply(&steps, &reply)
        }
        _ => None,
    };
    let decisions = decisions.filter(|decisions| decisions.len() == jobs.len());
    decisions.ok_or((ErrorKind::UnexpectedReturnType, "the script's reply is malformed").into())
}
