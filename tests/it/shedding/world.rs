//! Runs a scenario through the real layer, event by event, on a clock that it moves itself.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use axum::http::{Request, Response, StatusCode};
use futures_util::{
    StreamExt,
    future::{AbortHandle, LocalBoxFuture, abortable},
    stream::FuturesUnordered,
};
use tokio::sync::oneshot;
use tower::{Layer, Service, service_fn};
use tower_weir::{ManualClock, Priority, ShedLayer, key::Peer};

use super::{
    scenarios::{Model, Phase, Scenario, Twist},
    score::{Score, Scorer},
    workers::Workers,
};

/// One request. Times are in seconds.
#[derive(Clone, Copy)]
struct Job {
    born: f64,
    work: f64,
    kind: Kind,
    client: u8,
    priority: Priority,
    tries: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Scored,
    Unscored,
    Export,
    QuickError,
    LongPoll,
}

enum Event {
    Arrival,
    NextPhase,
    Send(Job),
    Answer(oneshot::Sender<()>),
    HangUp(u64, AbortHandle),
    /// Nothing but the layer's timers.
    Tick,
}

struct World<'a> {
    model: Model,
    scenario: &'a Scenario,
    phase: usize,
    now: f64,
    random: fastrand::Rng,
    /// By time, whose bits sort as it does, and then in order of making.
    events: BTreeMap<(u64, u64), Event>,
    made: u64,
}

pub fn run(model: Model, scenario: &Scenario, seed: u64) -> Score {
    let random = fastrand::Rng::with_seed(seed);
    let mut world =
        World { model, scenario, phase: 0, now: 0.0, random, events: BTreeMap::new(), made: 0 };
    let (clock, started) = (ManualClock::new(), Arc::new(Mutex::new(Vec::new())));
    let inner = service_fn(|request: Request<(u64, Job)>| {
        let ((id, job), (done, answered)) = (request.into_body(), oneshot::channel());
        started.lock().unwrap().push((id, job, done));
        async move {
            _ = answered.await;
            let status = if job.kind == Kind::QuickError { 500 } else { 200 };
            Ok::<_, !>(Response::builder().status(status).body(()).unwrap())
        }
    });
    let layer = ShedLayer::new().clock(&clock).priority(|head| *head.extensions.get().unwrap());
    let (mut service, origin) = (layer.layer(inner), clock.now());
    let mut requests = FuturesUnordered::<LocalBoxFuture<'_, (Job, Option<StatusCode>)>>::new();
    let (mut workers, mut running) = (Workers::new(model.thrashing), HashMap::new());
    let end = scenario.phases.last().unwrap().until;
    let mut scorer = Scorer::new(scenario.from, end, world.deadline());
    world.schedule(end);

    while world.now < end + world.deadline() {
        let next_event = f64::from_bits(world.events.first_key_value().unwrap().0.0);
        let size = (model.workers * world.phase().workers).round().max(1.0);
        let finished;
        (world.now, finished) = workers.run(size, world.now, next_event);
        clock.set(origin + Duration::from_secs_f64(world.now));
        let mut job = None;
        match finished {
            Some(id) => drop(running.remove(&id)),
            None => match world.events.pop_first().unwrap().1 {
                Event::Arrival => job = Some(world.arrive()),
                Event::NextPhase => world.next_phase(),
                Event::Send(it) => job = Some(it),
                Event::Answer(done) => drop(done),
                Event::HangUp(id, request) => {
                    request.abort();
                    running.remove(&id).inspect(|_| workers.cancel(id));
                }
                Event::Tick => world.after(0.01, Event::Tick),
            },
        }
        if let Some(job) = job {
            if job.kind == Kind::Scored && job.tries == 0 {
                scorer.offer(world.now, job.work, world.capacity());
            }
            world.made += 1;
            let (response, handle) = abortable(service.call(request(world.made, job)));
            if scenario.twist == Twist::HangUps {
                world.after(world.deadline(), Event::HangUp(world.made, handle));
            }
            requests.push(Box::pin(async move {
                (job, response.await.ok().map(|response| response.unwrap().status()))
            }));
        }
        let mut is_busy = true;
        while std::mem::take(&mut is_busy) {
            let wakes = Arc::new(Wakes::default());
            let waker = Waker::from(wakes.clone());
            while let Poll::Ready(Some((job, status))) =
                requests.poll_next_unpin(&mut Context::from_waker(&waker))
            {
                world.finish(job, status, &mut scorer);
            }
            is_busy = *wakes.0.lock().unwrap();
        }
        for (id, job, done) in started.lock().unwrap().drain(..) {
            match job.kind {
                Kind::QuickError => world.after(50e-6, Event::Answer(done)),
                Kind::LongPoll => world.after(30.0, Event::Answer(done)),
                _ => {
                    workers.add(id, job.work);
                    running.insert(id, done);
                }
            }
        }
    }
    scorer.score()
}

/// Whether `FuturesUnordered` has asked to be polled again.
#[derive(Default)]
struct Wakes(Mutex<bool>);

impl std::task::Wake for Wakes {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
    }
}

fn request(id: u64, job: Job) -> Request<(u64, Job)> {
    let peer = Peer::Ip(IpAddr::V4(Ipv4Addr::new(192, 0, 2, job.client)));
    Request::builder().extension(peer).extension(job.priority).body((id, job)).unwrap()
}

impl World<'_> {
    fn phase(&self) -> Phase {
        self.scenario.phases[self.phase]
    }

    fn deadline(&self) -> f64 {
        self.model.deadline * if self.phase().slow_share > 0.0 { 3.0 } else { 1.0 }
    }

    /// Requests a second that the service could answer now.
    fn capacity(&self) -> f64 {
        let Phase { workers, latency, slow_share, .. } = self.phase();
        let mix = if slow_share > 0.0 { 0.25 + 24.75 * slow_share } else { 1.0 };
        let burst = if self.scenario.twist == Twist::Bursts { 1e6 } else { 1.0 };
        burst * (self.model.workers * workers).round().max(1.0) / (self.model.mean * latency * mix)
    }

    fn after(&mut self, delay: f64, event: Event) {
        self.made += 1;
        self.events.insert(((self.now + delay).to_bits(), self.made), event);
    }

    fn log_normal(&mut self, mean: f64, sigma: f64) -> f64 {
        let radius = (-2.0 * (1.0 - self.random.f64()).ln()).sqrt();
        let normal = radius * (std::f64::consts::TAU * self.random.f64()).cos();
        mean * (sigma * normal - sigma * sigma / 2.0).exp()
    }

    fn job(&mut self, born: f64) -> Job {
        let (Model { mean, sigma, .. }, phase) = (self.model, self.phase());
        let work = match phase.slow_share {
            0.0 => self.log_normal(mean * phase.latency, sigma),
            share if self.random.f64() < share => self.log_normal(25.0 * mean, 0.3),
            _ => self.log_normal(mean / 4.0, 0.3),
        };
        let client =
            if self.scenario.twist == Twist::OneClient { 1 } else { self.random.u8(1..50) };
        Job { born, work, kind: Kind::Scored, client, priority: Priority::Normal, tries: 0 }
    }

    fn export(&mut self, delay: f64) {
        let work = self.log_normal(50.0 * self.model.mean, 0.5);
        let job = Job { work, kind: Kind::Export, client: 0, ..self.job(self.now + delay) };
        self.after(delay, Event::Send(job));
    }

    fn schedule(&mut self, end: f64) {
        self.after(0.0, Event::Tick);
        self.next_arrival();
        let phases = &self.scenario.phases;
        phases[..phases.len() - 1]
            .iter()
            .for_each(|phase| self.after(phase.until, Event::NextPhase));
        if self.scenario.twist == Twist::Exports {
            (0..200).for_each(|n| self.export(self.scenario.from + f64::from(n) / 2_000.0));
        }
        for second in (5..end as u32).step_by(10).filter(|_| self.scenario.twist == Twist::Bursts) {
            for _ in 0..2 * self.model.workers as u32 {
                let job = self.job(second.into());
                self.after(job.born, Event::Send(job));
            }
        }
    }

    fn next_arrival(&mut self) {
        let rate = self.phase().load * self.model.workers / self.model.mean;
        let gap = -(1.0 - self.random.f64()).ln() / rate;
        self.after(gap, Event::Arrival);
    }

    fn next_phase(&mut self) {
        self.phase += 1;
        self.events.retain(|_, event| !matches!(event, Event::Arrival));
        self.next_arrival();
    }

    fn arrive(&mut self) -> Job {
        self.next_arrival();
        let (job, dice, load) = (self.job(self.now), self.random.f64(), self.phase().load);
        match self.scenario.twist {
            Twist::Edge(core) if dice > core / load => {
                Job { kind: Kind::Unscored, priority: Priority::Low, ..job }
            }
            Twist::Flood(rest) if dice > rest / load => {
                Job { kind: Kind::Unscored, client: 0, ..job }
            }
            Twist::QuickErrors if dice < 1.0 / 3.0 => Job { kind: Kind::QuickError, ..job },
            Twist::LongPolls if dice < 0.002 => Job { kind: Kind::LongPoll, ..job },
            _ => job,
        }
    }

    /// `status` is `None` if the caller hung up.
    fn finish(&mut self, job: Job, status: Option<StatusCode>, scorer: &mut Scorer) {
        let is_shed = status == Some(StatusCode::SERVICE_UNAVAILABLE);
        match job.kind {
            Kind::Export => self.export(if is_shed { 0.1 } else { 0.0 }),
            Kind::Scored if is_shed && self.scenario.twist == Twist::Retries && job.tries < 2 => {
                self.after(0.0, Event::Send(Job { tries: job.tries + 1, ..job }));
            }
            Kind::Scored if is_shed => scorer.shed(job.born),
            Kind::Scored if status.is_some() => scorer.answer(job.born, self.now),
            _ => {}
        }
    }
}
