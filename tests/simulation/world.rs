//! One run: clients write while faults strike, the cluster heals, and everything comes to rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bulkweir::config::{Limits, Settings};
use bulkweir::engine::RequestId;
use bulkweir_loadtest::node::IndexState;
use fastrand::Rng;

use crate::clients::{Fashion, Shipper};
use crate::cluster;
use crate::driver::{Answer, Driver};
use crate::faults::Faults;
use crate::history::{Call, History};
use crate::seeds::{one_in, pick};
use crate::told::Told;

/// How many requests with new actions a run has before the cluster heals, at most.
const REQUESTS: usize = 36;
/// After healing, every delayed write has landed within this time.
const AFTERMATH: Duration = Duration::from_secs(15);
/// A run that takes more steps than this will never come to rest.
const MAX_STEPS: usize = 50_000;

enum Event {
    /// A worker of this shipper is free.
    Write(usize),
    /// The client of this call stops waiting.
    Leave(usize),
    /// This call's answer reaches its client.
    Deliver(usize),
    Weather,
    Stall,
    MemoryShortage,
    Heal,
    Drain,
    /// Each shipper writes once more, to a healthy cluster.
    Probe,
}

struct World {
    rng: Rng,
    now: Instant,
    /// The number keeps events of the same instant in the order they were set.
    events: BTreeMap<(Instant, usize), Event>,
    events_set: usize,
    driver: Driver<usize>,
    faults: Faults,
    history: History,
    /// The calls whose clients still wait, each with its answer once that has been given out.
    waiting: BTreeMap<usize, (RequestId, Option<Answer>)>,
    requests_left: usize,
    /// An index stalls early on, and for long.
    has_stall: bool,
    serial: u32,
    /// One call in this many is cut short by its client.
    disconnect_odds: u32,
}

pub fn run(rng: &mut Rng) -> History {
    let mut world = World::new(rng.fork());
    world.plan();
    for _ in 0..MAX_STEPS {
        let next_event = world.events.first_key_value().map(|((at, _), _)| *at);
        let Some(next) = next_event.into_iter().chain(world.driver.poll_timeout()).min() else {
            world.history.came_to_rest = true;
            break;
        };
        world.now = world.now.max(next);
        if next_event == Some(next) {
            let (_, event) = world.events.pop_first().unwrap();
            world.handle(event);
        }
        world.advance();
    }
    let World { mut history, driver, now, .. } = world;
    history.close(driver.snapshot(now), driver.trips, driver.node.writes());
    history
}

fn limits(rng: &mut Rng) -> Limits {
    let mut limits = Settings::from_layer(Default::default()).unwrap().limits;
    let (least, most) = pick(rng, &[(1, 1), (1, 1), (1, 2), (2, 2), (1, 4), (4, 8), (1, 512)]);
    limits.in_flight = least..=most;
    if !one_in(rng, 3) {
        limits.batch_bytes = 1024..=pick(rng, &[1024, 4096]);
    }
    if one_in(rng, 10) {
        limits.resend_bytes = 1024;
    }
    limits
}

impl World {
    fn new(mut rng: Rng) -> Self {
        let now = Instant::now();
        let mut limits = limits(&mut rng);
        let seed = rng.u64(..);
        let fashion = Fashion::new(&mut rng);
        if fashion.is_uniform {
            limits.in_flight = 1..=pick(&mut rng, &[8, 512]);
            limits.batch_bytes = 65_536..=65_536;
        }
        let mut node = cluster::start(now, &mut rng, fashion.has_pipelines);
        let faults = Faults::new(now, rng.fork(), &mut node, fashion.is_uniform);
        let attempt_timeout = Duration::from_secs(pick(&mut rng, &[1, 3, 120]));
        let shippers = (0..if fashion.is_uniform { 6 } else { rng.usize(1..=6) })
            .map(|number| Shipper::new(&mut rng, &format!("client {number}"), &fashion))
            .collect();
        let driver = Driver::new(now, &limits, seed, node, attempt_timeout);
        Self {
            now,
            events: BTreeMap::new(),
            events_set: 0,
            history: History::new(now, limits, shippers, driver.metrics.clone()),
            driver,
            faults,
            waiting: BTreeMap::new(),
            requests_left: REQUESTS * if fashion.is_uniform { 2 } else { 1 },
            has_stall: fashion.is_uniform,
            serial: 0,
            disconnect_odds: pick(&mut rng, &[4, 12, 1000]),
            rng,
        }
    }

    fn plan(&mut self) {
        for shipper in 0..self.history.shippers.len() {
            for _ in 0..self.history.shippers[shipper].workers {
                self.set_within(Duration::from_millis(20), Event::Write(shipper));
            }
        }
        let mut storm = Duration::from_millis(pick(&mut self.rng, &[500, 2000, 5000]));
        if self.has_stall {
            storm += Duration::from_secs(2);
            self.set_within(Duration::from_millis(150), Event::Stall);
        }
        for _ in 0..self.rng.usize(..6) {
            let span = storm / pick(&mut self.rng, &[1, 8]);
            self.set_within(span, Event::Weather);
        }
        self.set_within(storm, Event::MemoryShortage);
        self.set(storm, Event::Heal);
        match one_in(&mut self.rng, 15) {
            true => self.set_within(storm, Event::Drain),
            false => self.set(storm + AFTERMATH, Event::Probe),
        }
    }

    fn set(&mut self, after: Duration, event: Event) {
        self.events_set += 1;
        self.events.insert((self.now + after, self.events_set), event);
    }

    /// Never at once, so that the history can tell cause from effect by the time.
    fn set_within(&mut self, span: Duration, event: Event) {
        let after = Duration::from_micros(1) + span.mul_f64(self.rng.f64());
        self.set(after, event);
    }

    fn handle(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Write(shipper) => self.write(shipper),
            Event::Leave(call) => self.leave(call),
            Event::Deliver(call) => self.deliver(call),
            Event::Weather => self.faults.change_weather(now, &mut self.driver.node),
            Event::Stall => {
                let index = pick(&mut self.rng, &[cluster::PLAIN, cluster::STEERED]);
                self.driver.node.set_index_state(now, index, IndexState::Stalled);
            }
            Event::MemoryShortage => self.driver.engine.handle_memory_shortage(now, true),
            Event::Heal => {
                self.requests_left = 0;
                self.faults.heal(now, &mut self.driver.node);
            }
            Event::Drain => {
                let last_call = now + Duration::from_millis(200);
                self.history.last_call = Some(last_call);
                self.driver.engine.handle_drain(last_call);
            }
            Event::Probe => {
                self.history.calm_from = Some(now);
                self.requests_left = self.history.shippers.len();
                (0..self.requests_left).for_each(|it| self.set(Duration::ZERO, Event::Write(it)));
            }
        }
    }

    fn write(&mut self, number: usize) {
        let shipper = &mut self.history.shippers[number];
        let has_news = self.requests_left > 0;
        if self.history.last_call.is_some() || !(has_news || shipper.has_backlog()) {
            return;
        }
        self.requests_left -= usize::from(has_news);
        let actions = shipper.compose(&mut self.rng, has_news, &mut self.serial);
        let payload = shipper.payload(&actions, !one_in(&mut self.rng, 25));
        let (call, timeout) = (self.history.calls.len(), shipper.timeout);
        self.history.calls.push(Call {
            shipper: number,
            actions,
            is_passthrough: payload.is_passthrough(),
            arrived: self.now,
            answers: Vec::new(),
            left: None,
            evicted_before: self.driver.metrics.get("evicted_ids"),
        });
        let id = self.driver.write(self.now, payload, call);
        self.waiting.insert(call, (id, None));
        // Once the faults are over, clients are patient, so that their backlogs can end.
        if has_news {
            self.set(timeout, Event::Leave(call));
            if one_in(&mut self.rng, self.disconnect_odds) {
                let span = Duration::from_millis(pick(&mut self.rng, &[5, 50, 500]));
                self.set_within(span, Event::Leave(call));
            }
        }
    }

    fn advance(&mut self) {
        self.driver.advance(self.now, |request| self.faults.strike(request));
        while let Some((call, answer)) = self.driver.poll_answer() {
            self.history.calls[call].answers.push((self.now, Told::read(&answer)));
            if let Some((_, given_out)) = self.waiting.get_mut(&call) {
                *given_out = Some(answer);
            }
            // The client's task has yet to run, and may be dropped first.
            let is_dropped =
                self.requests_left > 0 && one_in(&mut self.rng, self.disconnect_odds * 2);
            let event = if is_dropped { Event::Leave(call) } else { Event::Deliver(call) };
            self.set_within(Duration::from_micros(300), event);
        }
    }

    fn leave(&mut self, call: usize) {
        let Some((id, given_out)) = self.waiting.remove(&call) else { return };
        let was_open = self.driver.cancel(self.now, id);
        assert_eq!(was_open, given_out.is_none(), "a client must find its request or its answer");
        if let Some(answer) = given_out {
            self.driver.deliver(self.now, &answer, false);
        }
        self.history.calls[call].left = Some(self.now);
        self.move_on(call);
    }

    fn deliver(&mut self, call: usize) {
        let Some((_, Some(answer))) = self.waiting.remove(&call) else { return };
        self.driver.deliver(self.now, &answer, true);
        self.move_on(call);
    }

    fn move_on(&mut self, call: usize) {
        let History { calls, shippers, peak_remembered_ids, .. } = &mut self.history;
        let remembered = self.driver.snapshot(self.now).remembered_ids;
        *peak_remembered_ids = remembered.max(*peak_remembered_ids);
        let (call, shipper) = (&calls[call], calls[call].shipper);
        shippers[shipper].take_note(&call.actions, call.heard());
        // Shippers back off once they have nothing but failures to send.
        let backoff = Duration::from_millis(if self.requests_left == 0 { 400 } else { 0 });
        let span = shippers[shipper].pause * 2 + backoff;
        self.set_within(span, Event::Write(shipper));
    }
}
