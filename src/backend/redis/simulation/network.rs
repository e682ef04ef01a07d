//! A Redis node, its faults, and when a call reaches it, as the real transport would deliver it.

use super::MILLI;
use crate::{
    algorithm::AlgorithmConfig,
    backend::{
        memory::Memory,
        redis::{client::Command, script::ServerReply},
    },
    model::{Op, OpContext, Quota, Reason},
    util::clock::ManualClock,
};

/// The store's default `timeout`.
const TIMEOUT: u64 = 250 * MILLI;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FaultKind {
    /// The calls that were sent before it was noticed run at its end.
    Pause,
    /// Only settlements and commits run, at its end.
    Outage,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fault {
    pub(super) kind: FaultKind,
    pub(super) start: u64,
    pub(super) end: u64,
}

pub(super) struct Node {
    memory: Memory,
    pub(super) fault: Option<Fault>,
}

/// What becomes of a call.
pub(super) struct Delivery {
    pub(super) runs_at: Option<u64>,
    /// When its sender stops waiting for it.
    pub(super) fails_at: Option<u64>,
}

impl Node {
    pub(super) fn new(config: AlgorithmConfig, clock: &ManualClock) -> Self {
        let memory = Memory::with_config(config, Quota::unlimited()).clock(clock);
        Self { memory, fault: None }
    }

    pub(super) fn plan_delivery(&self, is_settlement: bool, now: u64, latency: u64) -> Delivery {
        let is_affected = |fault: &Fault| now + latency >= fault.start && now < fault.end;
        let Some(Fault { kind, start, end }) = self.fault.filter(is_affected) else {
            return Delivery { runs_at: Some(now + latency), fails_at: None };
        };
        let noticed_at = if kind == FaultKind::Pause { start + TIMEOUT } else { start };
        let is_sent = is_settlement || kind == FaultKind::Pause && now < noticed_at;
        Delivery {
            runs_at: is_sent.then_some(end + latency),
            fails_at: (noticed_at < end).then_some(noticed_at.max(now)),
        }
    }

    pub(super) fn execute(&self, key: &[u8], command: &Command, now: u64) -> ServerReply {
        let limits = command.quota.limits();
        let decision = self.memory.decide(key, limits, &command.op, &command.context);
        let mut reply = ServerReply { time: now, ..decision.into() };
        for (allowance, &limit) in reply.allowances.iter_mut().zip(limits) {
            let peek = self.memory.decide(key, &[limit], &Op::Peek, &OpContext::NONE);
            *allowance = peek.allowance;
            // A ban hides the limit's own allowance, which the script reports.
            if peek.reason == Some(Reason::Banned) {
                allowance.remaining = limit.count_u64().saturating_sub(peek.used);
                allowance.next = allowance.reset;
            }
        }
        if decision.reason == Some(Reason::Banned) {
            reply.ban =
                self.memory.decide(key, limits, &Op::Quote { cost: 0 }, &OpContext::NONE).wait;
        }
        reply
    }
}
