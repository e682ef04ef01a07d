//! Carries each request and batch through its client's steps, as `pending` and `remote_limiter` do
//! on real time, and reports what happens to the oracles.

use super::*;

impl Fleet {
    fn schedule(&mut self, time: u64, origin: Origin, event: Event) {
        let id = self.generate_id();
        self.events.insert((time.max(self.now), id), (origin, event));
    }

    fn draw_latency(&mut self) -> u64 {
        self.random.u64(self.latency / 2..=self.latency)
    }

    /// Returns whether the call will run.
    fn send(&mut self, origin: Origin, command: Command, purpose: Purpose) -> bool {
        let (is_settlement, latency) =
            (matches!(command.op, Op::Settle { .. }), self.draw_latency());
        let delivery = self.nodes[origin.key].plan_delivery(is_settlement, self.now, latency);
        if let Some(time) = delivery.runs_at {
            let last_run = &mut self.instances[origin.instance].last_run[origin.key];
            *last_run = time.max(*last_run);
            let time = *last_run;
            self.schedule(time, origin, Event::Run(command, purpose));
        }
        // A batch waits for its reply however late that is.
        let waits = delivery.runs_at.is_some() && !matches!(purpose, Purpose::Request(_));
        if let Some(time) = delivery.fails_at.filter(|_| !waits) {
            self.schedule(time, origin, Event::Failure(purpose));
        }
        delivery.runs_at.is_some()
    }

    /// Calls the client, and sends the batch calls that it makes.
    fn call_client<T>(
        &mut self,
        origin: Origin,
        call: impl FnOnce(&Client, SendBatchCall<'_>) -> T,
    ) -> T {
        let mut calls = Vec::new();
        let result = call(&self.instances[origin.instance].client, &mut |call| calls.push(call));
        for call in calls {
            match call {
                BatchCall::Reserve(batch) => {
                    self.send(origin, batch.to_command(), Purpose::Reserve(batch))
                }
                BatchCall::Commit(command) => self.send(origin, command, Purpose::Commit),
            };
        }
        result
    }

    pub(super) fn start(
        &mut self,
        origin: Origin,
        quota: Quota,
        op: Op,
        charge_index: Option<usize>,
        is_refunded_later: bool,
    ) {
        let (key, limits) = (format_key(origin.key), quota.limits());
        let request = self.new_request(origin, &quota, op);
        let pending = Pending {
            origin,
            quota,
            request,
            charge_index,
            is_in_flight: false,
            is_reply_lost: false,
            is_rejection_justified: false,
            is_refunded_later,
            fallback_decision: None,
        };
        match self.call_client(origin, |client, send| client.start(&key, limits, &request, send)) {
            Some(decision) => {
                if let Some(index) = charge_index {
                    self.oracles[origin.key].record_refund(index, self.now);
                }
                self.record_decision(&pending, decision);
            }
            None => {
                let id = self.generate_id();
                self.pending.insert(id, pending);
                self.send_request(id);
            }
        }
    }

    fn new_request(&self, origin: Origin, quota: &Quota, op: Op) -> Request {
        let client = &self.instances[origin.instance].client;
        client.new_request(&format_key(origin.key), quota.limits(), op, OpContext::NONE, self.now)
    }

    fn send_request(&mut self, id: u64) {
        let Pending { origin, quota, request, .. } = self.pending[&id];
        let command = Command::new(self.config, quota.limits(), request.op, request.context);
        let is_in_flight = self.send(origin, command, Purpose::Request(id));
        self.pending.entry(id).and_modify(|pending| pending.is_in_flight = is_in_flight);
    }

    pub(super) fn handle(&mut self, origin: Origin, event: Event) {
        match event {
            Event::Run(command, purpose) => self.run(origin, &command, purpose),
            Event::Reply(reply, Purpose::Request(id)) => self.record_reply(id, &reply),
            Event::Failure(Purpose::Request(id)) => self.record_failure(id),
            Event::Reply(reply, Purpose::Reserve(batch)) => {
                self.record_grant(origin, batch, Some(&reply))
            }
            Event::LostReply(Purpose::Request(id)) => {
                self.pending.entry(id).and_modify(|pending| pending.is_in_flight = false);
                self.record_failure(id);
            }
            Event::Failure(Purpose::Reserve(batch)) | Event::LostReply(Purpose::Reserve(batch)) => {
                self.record_grant(origin, batch, None);
            }
            Event::Reply(..) | Event::Failure(_) | Event::LostReply(_) => {}
            Event::Resend(id) => self.send_request(id),
            Event::ExpireBatch(batch) => {
                let (digest, now) =
                    (self.new_request(origin, &batch.terms.quota, Op::Peek).digest, self.now);
                let open_batches = &mut self.instances[origin.instance].open_batches;
                open_batches.retain(|(key, open)| (*key, open.id) != (origin.key, batch.id));
                self.call_client(origin, |client, send| {
                    client.expire_batch(digest, &batch, now, send)
                });
            }
            Event::Refund { stamp, cost, charge_index, quota } => {
                let op = Op::Settle { stamp, charged: cost, actual: 0, ban: Duration::ZERO };
                self.start(origin, quota, op, Some(charge_index), false);
            }
        }
    }

    fn run(&mut self, origin: Origin, command: &Command, purpose: Purpose) {
        let (now, oracle) = (self.now, &mut self.oracles[origin.key]);
        let reply = self.nodes[origin.key].execute(&format_key(origin.key), command, now);
        let is_admitted = reply.decision.is_admitted();
        let is_reply_lost = self.random.u32(..1_000) < self.lost_reply_rate;
        self.counts.operations += 1;
        match (purpose, command.op, command.context.batch) {
            (Purpose::Request(id), op, _) => {
                let pending = self.pending.get_mut(&id).expect("it waits for its call");
                pending.is_reply_lost = is_reply_lost;
                match op {
                    Op::Acquire { cost, .. } if is_admitted => {
                        let index = oracle.record_charge(now, cost, None);
                        assert!(pending.charge_index.replace(index).is_none(), "charged twice");
                    }
                    Op::Acquire { cost, .. } => {
                        let limits = command.quota.limits();
                        pending.is_rejection_justified = oracle.justifies(
                            &reply.decision,
                            limits,
                            cost,
                            origin.incarnation,
                            now,
                        );
                    }
                    Op::Settle { .. } => oracle.record_refund(pending.charge_index.unwrap(), now),
                    Op::Block { duration } => {
                        oracle.ban_end = oracle.ban_end.max(now + duration.as_micros() as u64);
                    }
                    _ => {}
                }
            }
            (Purpose::Reserve(batch), ..) if is_admitted => {
                oracle.record_grant(origin.incarnation, batch.amount, now);
                if is_reply_lost {
                    oracle.strand_last_batch();
                }
            }
            (_, _, Some(BatchOp::Commit { granted_at, .. })) => {
                oracle.record_commit(origin.incarnation, granted_at, now);
            }
            _ => {}
        }
        let arrival = now + self.draw_latency();
        let last_reply = &mut self.instances[origin.instance].last_reply[origin.key];
        *last_reply = arrival.max(*last_reply);
        let event =
            if is_reply_lost { Event::LostReply(purpose) } else { Event::Reply(reply, purpose) };
        let arrival = *last_reply;
        self.schedule(arrival, origin, event);
    }

    fn record_grant(&mut self, origin: Origin, batch: BatchRequest, reply: Option<&ServerReply>) {
        let (digest, now) =
            (self.new_request(origin, &batch.terms.quota, Op::Peek).digest, self.now);
        let record = |client: &Client, send: SendBatchCall<'_>| {
            client.record_grant(digest, &batch, reply, now, send)
        };
        if let Some(expires) = self.call_client(origin, record) {
            self.instances[origin.instance].open_batches.push((origin.key, batch));
            self.schedule(expires, origin, Event::ExpireBatch(batch));
        }
    }

    fn record_reply(&mut self, id: u64, reply: &ServerReply) {
        let mut pending = self.pending.remove(&id).expect("it waits for its reply");
        let (Pending { origin, quota, .. }, now) = (pending, self.now);
        if let Some(decision) = pending.fallback_decision {
            // A late charge stays if the fallback admitted its request.
            if let (Op::Acquire { cost, .. }, Some(charge_index), false) =
                (pending.request.op, pending.charge_index, decision.is_admitted())
            {
                self.handle(
                    origin,
                    Event::Refund { stamp: reply.decision.stamp, cost, charge_index, quota },
                );
            }
            return;
        }
        if reply.decision.reason == Some(Reason::Banned) {
            let ban_end = self.oracles[origin.key].ban_end.min(reply.time + reply.decision.wait);
            self.instances[origin.instance].known_ban_end[origin.key] = ban_end;
        }
        let request = &mut pending.request;
        match self.call_client(origin, |client, send| {
            client.record_reply(quota.limits(), request, reply, now, send)
        }) {
            NextStep::Done(decision) => self.record_decision(&pending, decision),
            _ => {
                self.pending.insert(id, pending);
                self.send_request(id);
            }
        }
    }

    fn record_failure(&mut self, id: u64) {
        let Some(mut pending) = self.pending.remove(&id) else { return };
        let (Pending { origin, quota, .. }, now) = (pending, self.now);
        if pending.fallback_decision.is_none() {
            let (client, key) = (&self.instances[origin.instance].client, format_key(origin.key));
            match client.record_failure(
                &key,
                quota.limits(),
                &mut pending.request,
                OnFailure::Local,
                now,
            ) {
                NextStep::Done(decision) => {
                    pending.fallback_decision = Some(decision);
                    self.record_decision(&pending, decision);
                }
                NextStep::WaitUntil(deadline) => {
                    let recovery =
                        self.nodes[origin.key].fault.map_or(now, |fault| fault.end) + 10 * MILLI;
                    let (time, event) = match (pending.is_in_flight, pending.is_reply_lost) {
                        (false, true) => (now, Event::Failure(Purpose::Request(id))),
                        (false, false) if recovery < deadline => (recovery, Event::Resend(id)),
                        _ => (deadline, Event::Failure(Purpose::Request(id))),
                    };
                    self.schedule(time, origin, event);
                }
                NextStep::Send => panic!("a failed request is not sent again at once"),
            }
        }
        if pending.is_in_flight || pending.fallback_decision.is_none() {
            self.pending.insert(id, pending);
        }
    }

    /// Counts and checks the answer to a request.
    fn record_decision(&mut self, pending: &Pending, decision: Decision) {
        self.last_decision = decision;
        let (Pending { origin, quota, request, .. }, now) = (*pending, self.now);
        let Op::Acquire { cost, .. } = request.op else { return };
        let oracle = &mut self.oracles[origin.key];
        self.counts.from_fallback += u64::from(decision.is_fallback);
        if !decision.is_admitted() {
            self.counts.rejected += 1;
            let is_outage =
                |fault: Fault| fault.kind == FaultKind::Outage || fault.end > fault.start + SECOND;
            let may_be_false = decision.is_fallback
                && (pending.is_reply_lost || self.nodes[origin.key].fault.is_some_and(is_outage));
            let is_justified = may_be_false
                || pending.is_rejection_justified
                || oracle.justifies(&decision, quota.limits(), cost, origin.incarnation, now);
            return assert!(is_justified, "a cost of {cost} with room was rejected: {decision:?}");
        }
        self.counts.admitted += 1;
        let ban_end = self.instances[origin.instance].known_ban_end[origin.key];
        assert!(
            now >= ban_end,
            "a key was admitted {} µs before the end of its ban",
            ban_end - now
        );
        let charge_index = match pending.charge_index {
            _ if decision.is_fallback => oracle.record_charge(now, cost, Some(origin.incarnation)),
            Some(index) => index,
            None => {
                self.counts.from_batches += 1;
                oracle.record_charge(now, cost, None)
            }
        };
        if pending.is_refunded_later {
            let time = now + self.random.u64(..700 * MILLI);
            self.schedule(
                time,
                origin,
                Event::Refund { stamp: decision.stamp, cost, charge_index, quota },
            );
        }
    }
}
