//! The instances and nodes of a simulated fleet, and what can be done to them.

mod events;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use super::{
    MILLI,
    network::{Fault, FaultKind, Node},
    oracle::KeyOracle,
};
use crate::{
    algorithm::AlgorithmConfig,
    backend::{
        Backend,
        failure::OnFailure,
        memory::Memory,
        redis::{
            client::{BatchCall, Client, Command, NextStep, Request, SendBatchCall, SharedState},
            prefetch::BatchRequest,
            script::ServerReply,
        },
    },
    model::{BatchOp, Decision, Op, OpContext, Quota, Reason},
    util::clock::{Clock, ManualClock, SECOND},
};

/// Key `n` is on node `n`.
pub(super) const KEY_COUNT: usize = 2;

struct Instance {
    client: Client,
    shared: Arc<SharedState>,
    /// Unique among all the instances that the fleet has had.
    incarnation: usize,
    /// By node: when its latest call runs and its latest reply arrives, since both keep their order.
    last_run: [u64; KEY_COUNT],
    last_reply: [u64; KEY_COUNT],
    /// By key: the end of a ban that Redis has reported to it.
    known_ban_end: [u64; KEY_COUNT],
    open_batches: Vec<(usize, BatchRequest)>,
}

/// One key on one incarnation of an instance.
#[derive(Clone, Copy)]
struct Origin {
    instance: usize,
    incarnation: usize,
    key: usize,
}

#[derive(Clone, Copy)]
struct Pending {
    origin: Origin,
    quota: Quota,
    request: Request,
    /// For a refund, the charge that it refunds. For a charge, the one that Redis has made.
    charge_index: Option<usize>,
    is_in_flight: bool,
    is_reply_lost: bool,
    is_rejection_justified: bool,
    is_refunded_later: bool,
    /// Its decision, if the fallback made one before Redis replied.
    fallback_decision: Option<Decision>,
}

#[derive(Clone, Copy)]
enum Purpose {
    Request(u64),
    Reserve(BatchRequest),
    Commit,
}

enum Event {
    Run(Command, Purpose),
    Reply(ServerReply, Purpose),
    /// The sender stops waiting.
    Failure(Purpose),
    LostReply(Purpose),
    Resend(u64),
    ExpireBatch(BatchRequest),
    Refund {
        stamp: u64,
        cost: u32,
        charge_index: usize,
        quota: Quota,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub(super) admitted: u64,
    pub(super) rejected: u64,
    pub(super) from_batches: u64,
    pub(super) from_fallback: u64,
    pub(super) operations: u64,
}

pub(super) struct Fleet {
    pub(super) now: u64,
    pub(super) random: fastrand::Rng,
    pub(super) counts: Counts,
    pub(super) last_decision: Decision,
    /// One-way, in microseconds. Each call takes from half of it to all of it.
    pub(super) latency: u64,
    /// Out of 1,000.
    pub(super) lost_reply_rate: u32,
    config: AlgorithmConfig,
    clock: ManualClock,
    instances: Vec<Instance>,
    nodes: Vec<Node>,
    oracles: Vec<KeyOracle>,
    events: BTreeMap<(u64, u64), (Origin, Event)>,
    pending: HashMap<u64, Pending>,
    last_id: u64,
}

fn format_key(key: usize) -> [u8; 1] {
    [key as u8]
}

impl Fleet {
    /// No reload may raise a count above that in `quota`.
    pub(super) fn new(
        config: AlgorithmConfig,
        quota: Quota,
        instance_count: usize,
        seed: u64,
    ) -> Self {
        let clock = ManualClock::new();
        let mut fleet = Self {
            now: Clock::from(&clock).now(),
            random: fastrand::Rng::with_seed(seed),
            counts: Counts::default(),
            last_decision: Decision::admit(),
            latency: 500,
            lost_reply_rate: 0,
            config,
            instances: Vec::new(),
            nodes: (0..KEY_COUNT).map(|_| Node::new(config, &clock)).collect(),
            oracles: (0..KEY_COUNT)
                .map(|_| KeyOracle::new(config.kind, quota, instance_count as u32))
                .collect(),
            events: BTreeMap::new(),
            pending: HashMap::new(),
            last_id: 0,
            clock,
        };
        fleet.instances =
            (0..instance_count).map(|_| fleet.new_instance(quota, instance_count)).collect();
        fleet
    }

    fn generate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn new_instance(&mut self, quota: Quota, instance_count: usize) -> Instance {
        let (memory, shared) =
            (Memory::with_config(self.config, quota).clock(&self.clock), Arc::default());
        Instance {
            client: Client::new(
                self.config,
                memory,
                instance_count as u32,
                true,
                Arc::clone(&shared),
            ),
            shared,
            incarnation: self.generate_id() as usize,
            last_run: [0; KEY_COUNT],
            last_reply: [0; KEY_COUNT],
            known_ban_end: [0; KEY_COUNT],
            open_batches: Vec::new(),
        }
    }

    fn get_quota(&self, instance: usize) -> Quota {
        Quota::unlimited().with_all(self.instances[instance].client.fallback.memory.limits())
    }

    fn get_origin(&self, instance: usize, key: usize) -> Origin {
        Origin { instance, key, incarnation: self.instances[instance].incarnation }
    }

    pub(super) fn acquire(
        &mut self,
        instance: usize,
        key: usize,
        cost: u32,
        is_refunded_later: bool,
    ) {
        let op = Op::Acquire { cost, max_delay: Duration::MAX, ban: Duration::ZERO };
        self.start(
            self.get_origin(instance, key),
            self.get_quota(instance),
            op,
            None,
            is_refunded_later,
        );
    }

    pub(super) fn apply(&mut self, instance: usize, key: usize, op: Op) {
        self.start(self.get_origin(instance, key), self.get_quota(instance), op, None, false);
    }

    /// Replaces an instance with a new one that knows nothing. Its calls in flight are lost.
    pub(super) fn crash(&mut self, instance: usize) {
        let incarnation = self.instances[instance].incarnation;
        self.oracles.iter_mut().for_each(|oracle| oracle.strand_batches(incarnation));
        self.pending.retain(|_, pending| pending.origin.incarnation != incarnation);
        self.instances[instance] =
            self.new_instance(self.get_quota(instance), self.instances.len());
    }

    /// Commits an instance's batches now, as `RedisStore::flush` does.
    pub(super) fn flush(&mut self, instance: usize) {
        for (key, batch) in std::mem::take(&mut self.instances[instance].open_batches) {
            self.handle(self.get_origin(instance, key), Event::ExpireBatch(batch));
        }
    }

    /// Builds a new client as a policy's reload does.
    pub(super) fn reload(&mut self, instance: usize, quota: Quota) {
        let count = self.instances.len() as u32;
        let Instance { client, shared, .. } = &mut self.instances[instance];
        let memory = Memory::with_config(self.config, quota).clock(&self.clock);
        let memory = memory.continuing(&client.fallback.memory);
        *client = Client::new(self.config, memory, count, true, shared.clone());
    }

    /// The fault starts once the calls in flight have run.
    pub(super) fn schedule_fault(&mut self, node: usize, kind: FaultKind, duration: u64) {
        let start = self.now + self.latency + 1;
        self.nodes[node].fault = Some(Fault { kind, start, end: start + duration });
    }

    /// Promotes a replica that has none of the data. The fleet must be at rest.
    pub(super) fn fail_over(&mut self, node: usize) {
        self.nodes[node] = Node::new(self.config, &self.clock);
        self.oracles[node].record_data_loss();
        self.instances.iter_mut().for_each(|instance| instance.known_ban_end[node] = 0);
    }

    pub(super) fn advance(&mut self, duration: u64) {
        let end = self.now + duration;
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((time, _), (origin, event)) = entry.remove_entry();
            self.set_time(time);
            if self.instances[origin.instance].incarnation == origin.incarnation {
                self.handle(origin, event);
            }
        }
        self.set_time(end);
    }

    fn set_time(&mut self, time: u64) {
        self.clock.advance(Duration::from_micros(time - self.now));
        self.now = time;
    }

    /// Runs the periodic work of every instance.
    pub(super) fn sweep(&self) {
        self.instances.iter().for_each(|instance| instance.client.sweep(self.now));
    }

    /// Runs until nothing is in flight and no fault is left, and checks what holds at rest.
    pub(super) fn drain(&mut self) {
        let fault_end =
            self.nodes.iter().filter_map(|node| node.fault).map(|fault| fault.end).max();
        self.advance(fault_end.unwrap_or(0).saturating_sub(self.now));
        while let Some((&(time, _), _)) = self.events.last_key_value() {
            self.advance(time - self.now);
        }
        assert!(self.pending.is_empty(), "a request was never answered");
        for key in 0..KEY_COUNT {
            self.oracles[key].check_at_rest(self.read_bill(key), self.now);
        }
    }

    /// The usage under the calendar limit, if there is one.
    pub(super) fn read_bill(&self, key: usize) -> Option<u64> {
        let limit = *self.get_quota(0).limits().iter().find(|limit| limit.is_calendar())?;
        let peek = Command::new(self.config, &[limit], Op::Peek, OpContext::NONE);
        Some(self.nodes[key].execute(&format_key(key), &peek, self.now).decision.used)
    }

    /// Checks every invariant, and returns the counts.
    pub(super) fn finish(mut self) -> Counts {
        self.drain();
        self.oracles.iter().for_each(KeyOracle::check_never_over);
        self.counts
    }
}
