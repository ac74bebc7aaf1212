//! Writers, proxies and the simulated node in virtual time.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkweir::bulk::{CallError, CallKind, Harmless, Reply, Route, read_actions};
use bulkweir::client::{Client, Profile, Share};
use bulkweir::config::{Limits, Settings};
use bulkweir::engine::{Batch, Engine, Epoch, IdAssigner, classify};
use bulkweir::request::{Kind, Payload, Response};
use bulkweir::stats::Snapshot;
use bulkweir::targets::{IdPolicy, ShardMap, Takes};
use bulkweir_loadtest::load::Zipf;
use bulkweir_loadtest::message::{Outcome, Request};
use bulkweir_loadtest::node::{self, Keep, Model, RequestId};
use bytes::Bytes;
use http::Method;

/// Writers that each send one request, wait for its answer, and send the next.
#[derive(Clone)]
pub struct Writers {
    pub count: usize,
    pub documents: usize,
    pub document_bytes: usize,
    /// Each document goes to one of these, Zipf-distributed.
    pub indices: &'static [&'static str],
    /// Its requests ask for their documents back, so they cannot merge.
    pub is_unbatched: bool,
    /// With a credential each, nothing can merge.
    pub own_keys: bool,
    pub share: Share,
}

#[derive(Clone)]
pub struct Setup {
    pub node: node::Settings,
    pub shards: u32,
    pub steered: bool,
    /// Each group is one client.
    pub groups: Vec<Writers>,
    /// Writers are dealt out to the proxies. With none they write direct.
    pub proxies: usize,
    pub limits: Limits,
    pub seed: u64,
}

impl Setup {
    pub fn new(node: node::Settings, shards: u32, groups: &[Writers]) -> Self {
        let limits = Settings::from_layer(Default::default()).unwrap().limits;
        let node = node::Settings { keep: Keep::Counts, default_shards: shards, ..node };
        let seed = std::env::var("SCENARIO_SEED").map_or(1, |seed| seed.parse().unwrap());
        Self { node, shards, steered: false, groups: groups.to_vec(), proxies: 1, limits, seed }
    }

    pub fn direct(&self) -> Self {
        Self { proxies: 0, ..self.clone() }
    }
}

/// What happened in one stretch of time.
#[derive(Default)]
pub struct Stretch {
    seconds: f64,
    /// For each answered request: the writer's group and proxy, its documents and its latency.
    answers: Vec<(usize, usize, usize, Duration)>,
    pub errors: usize,
    pub batches: u64,
    pub rejected_batches: u64,
}

impl Stretch {
    /// Documents per second.
    pub fn goodput(&self) -> f64 {
        self.goodput_of(|_, _| true)
    }

    pub fn goodput_of(&self, counts: impl Fn(usize, usize) -> bool) -> f64 {
        let answers = self.answers.iter().filter(|(group, proxy, ..)| counts(*group, *proxy));
        answers.map(|answer| answer.2).sum::<usize>() as f64 / self.seconds
    }

    pub fn group(&self, group: usize) -> f64 {
        self.goodput_of(|it, _| it == group)
    }

    pub fn latency(&self, group: usize, quantile: f64) -> Duration {
        let mut all: Vec<_> =
            self.answers.iter().filter(|it| it.0 == group).map(|it| it.3).collect();
        all.sort();
        all[((all.len() - 1) as f64 * quantile) as usize]
    }
}

struct Writer {
    group: usize,
    proxy: usize,
    client: Arc<Client>,
    route: Arc<Route>,
    /// It sends them in turn.
    bodies: VecDeque<Bytes>,
    sent_at: Instant,
}

enum Sender {
    Writer(usize),
    Proxy(usize, Batch),
}

pub struct World {
    pub now: Instant,
    pub node: Model,
    pub is_reachable: bool,
    setup: Setup,
    protection: IdPolicy,
    engines: Vec<Engine<usize>>,
    /// One for each engine.
    ids: Vec<IdAssigner>,
    writers: Vec<Writer>,
    due: BTreeSet<(Instant, usize)>,
    in_flight: HashMap<RequestId, Sender>,
    paused_until: Option<(usize, Instant)>,
    rng: fastrand::Rng,
    stretch: Stretch,
}

impl World {
    pub fn new(setup: &Setup) -> Self {
        let now = Instant::now();
        let mut rng = fastrand::Rng::with_seed(setup.seed);
        let epoch = Epoch { instant: now, since_unix: Duration::from_secs(1_800_000_000) };
        let seeds: Vec<_> = (0..setup.proxies).map(|_| rng.u64(..)).collect();
        let engines = seeds.iter().map(|seed| Engine::new(now, &setup.limits, *seed)).collect();
        let ids =
            seeds.iter().map(|seed| IdAssigner::new(&setup.limits, epoch, *seed, None)).collect();
        let members = setup
            .groups
            .iter()
            .enumerate()
            .flat_map(|(group, it)| (0..it.count).map(move |n| (group, it, n)));
        let writers: Vec<_> =
            members.map(|(group, it, n)| Writer::new(now, group, it, n, setup.proxies)).collect();
        let slots = setup.shards << (1024 / setup.shards).ilog2();
        let shards =
            ShardMap::new("logs", setup.shards, slots).filter(|_| setup.steered).map(Arc::new);
        Self {
            now,
            node: Model::new(setup.node.clone(), setup.seed),
            is_reachable: true,
            setup: setup.clone(),
            protection: IdPolicy { takes: Takes::Ids, shards, ..IdPolicy::default() },
            engines,
            ids,
            due: (0..writers.len())
                .map(|at| (now + Duration::from_micros(rng.u64(..5000)), at))
                .collect(),
            writers,
            in_flight: HashMap::new(),
            paused_until: None,
            rng,
            stretch: Stretch::default(),
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        self.engines[0].snapshot(self.now)
    }

    /// Its writers send nothing for that long, once their requests are answered.
    pub fn pause(&mut self, group: usize, seconds: f64) {
        self.paused_until = Some((group, self.now + Duration::from_secs_f64(seconds)));
    }

    pub fn configure(&mut self, change: impl FnOnce(&mut node::Settings)) {
        self.node.configure(self.now, change);
    }

    pub fn run(&mut self, seconds: f64) -> Stretch {
        let end = self.now + Duration::from_secs_f64(seconds);
        let before = self.node.stats();
        while self.now < end {
            let timers = self.engines.iter().map(Engine::poll_timeout);
            let others = [self.node.poll_timeout(), self.due.first().map(|(at, _)| *at)];
            self.now = timers.chain(others).flatten().fold(end, Instant::min).max(self.now);
            self.step();
        }
        let after = self.node.stats();
        let rejected = |stats: &node::Stats| stats.queue_rejections + stats.pressure_rejections;
        let (batches, rejected_batches) =
            (after.bulks - before.bulks, rejected(&after) - rejected(&before));
        Stretch { seconds, batches, rejected_batches, ..std::mem::take(&mut self.stretch) }
    }

    fn step(&mut self) {
        self.node.handle_timeout(self.now);
        while let Some(&(_, writer)) = self.due.first().filter(|(at, _)| *at <= self.now) {
            self.due.pop_first();
            self.send(writer);
        }
        for proxy in 0..self.engines.len() {
            if self.engines[proxy].poll_timeout().is_some_and(|due| due <= self.now) {
                self.engines[proxy].handle_timeout(self.now);
                self.drain(proxy);
            }
        }
        while let Some((id, outcome)) = self.node.poll_reply() {
            let Outcome::Reply(reply) = outcome else { unreachable!("no fault is scripted") };
            match self.in_flight.remove(&id).unwrap() {
                Sender::Writer(writer) => {
                    let is_flawless =
                        reply.status == 200 && !reply.body[..48].windows(4).any(|it| it == b"true");
                    self.finish(writer, is_flawless);
                }
                Sender::Proxy(proxy, batch) => {
                    let status = reply.status.try_into().unwrap();
                    let reply = Reply { status, headers: reply.headers, body: reply.body };
                    self.engines[proxy].handle_report(self.now, classify(batch, Ok(reply)));
                    self.drain(proxy);
                }
            }
        }
    }

    fn send(&mut self, at: usize) {
        let writer = &mut self.writers[at];
        if let Some((_, until)) =
            self.paused_until.filter(|it| it.0 == writer.group && self.now < it.1)
        {
            self.due.insert((until, at));
            return;
        }
        writer.sent_at = self.now;
        writer.bodies.rotate_left(1);
        let (proxy, body) = (writer.proxy, writer.bodies[0].clone());
        let Some(engine) = self.engines.get_mut(proxy) else {
            let id = self.node.handle_request(self.now, Request::bulk(body));
            self.in_flight.insert(id, Sender::Writer(at));
            return;
        };
        let actions = read_actions(&body, None).unwrap();
        let mut payload =
            Payload::new(writer.client.clone(), writer.route.clone(), Kind::Bulk, body, actions);
        payload.id_policies = vec![self.protection.clone(); payload.actions.targets.len()];
        payload.share = self.setup.groups[writer.group].share;
        self.ids[proxy].assign(self.now, &mut payload);
        engine.handle_request(self.now, self.now, payload, at);
        self.drain(proxy);
    }

    fn drain(&mut self, proxy: usize) {
        while let Some(mut batch) = self.engines[proxy].poll_batch(self.now) {
            self.ids[proxy].steer(&mut batch);
            if self.is_reachable {
                let body = batch.body().1().collect::<Vec<_>>().concat();
                let request = Request { target: batch.path_and_query(), ..Request::bulk(body) };
                let id = self.node.handle_request(self.now, request);
                self.in_flight.insert(id, Sender::Proxy(proxy, batch));
            } else {
                self.engines[proxy].handle_report(
                    self.now,
                    classify(batch, Err(CallError::NeverSent("refused".into()))),
                );
            }
        }
        self.engines[proxy].take_garbage();
        while let Some((writer, answer)) = self.engines[proxy].poll_answer() {
            self.finish(
                writer,
                matches!(answer.response(), Some(Response::Items { summary, .. }) if !summary.errors),
            );
        }
    }

    fn finish(&mut self, at: usize, is_flawless: bool) {
        let writer = &self.writers[at];
        let mut pause = Duration::from_micros(self.rng.u64(100..500));
        if is_flawless {
            let documents = self.setup.groups[writer.group].documents;
            self.stretch.answers.push((
                writer.group,
                writer.proxy,
                documents,
                self.now - writer.sent_at,
            ));
        } else {
            self.stretch.errors += 1;
            pause += Duration::from_secs(2);
        }
        self.due.insert((self.now + pause, at));
    }
}

impl Writer {
    fn new(now: Instant, group: usize, writers: &Writers, number: usize, proxies: usize) -> Self {
        let mut request = Request::bulk("");
        if writers.own_keys {
            request = request.with_header("authorization", &format!("ApiKey {number}"));
        }
        let url = if writers.is_unbatched { "/_bulk?_source=true" } else { "/_bulk" };
        let CallKind::Bulk(endpoint, _) = CallKind::read(&Method::POST, &url.parse().unwrap())
        else {
            unreachable!()
        };
        let padding = "x".repeat(writers.document_bytes);
        let (zipf, mut rng) =
            (Zipf::new(writers.indices.len()), fastrand::Rng::with_seed(number as u64));
        let mut action = || {
            let index = writers.indices[zipf.draw(rng.u64(..))];
            format!("{{\"index\":{{\"_index\":\"{index}\"}}}}\n{{\"a\":\"{padding}\"}}\n")
        };
        let body = |_| (0..writers.documents).map(|_| action()).collect::<String>().into();
        Self {
            group,
            proxy: number % proxies.max(1),
            client: Arc::new(Client::new(&group.to_string(), Profile::default())),
            route: Arc::new(Route::new(endpoint, &request.headers, &Harmless::default()).unwrap()),
            bodies: (0..if writers.indices.len() > 1 { 16 } else { 1 }).map(body).collect(),
            sent_at: now,
        }
    }
}
