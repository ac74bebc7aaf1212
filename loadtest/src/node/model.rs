//! The node as a state machine: requests and the time go in, replies come out.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Method;

use super::bulk::{Bulk, Share, States, state_of};
use super::catalog::Catalog;
use super::failure::Failure;
use super::faults::{Plan, Script};
use super::journal::Write;
use super::pool::{Pool, Task};
use super::shape::{Shape, check_head};
use super::single::{self, Single};
use super::{
    BulkView, Document, Fault, IndexState, Role, Settings, api, parse, primaries, security,
};
use crate::message::{Outcome, Reply, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub requests: u64,
    /// Well-formed bulks, whatever became of them.
    pub bulks: u64,
    /// The actions of those bulks.
    pub actions: u64,
    /// Well-formed single-document writes. Below, each counts as a bulk.
    pub single_writes: u64,
    /// Queue entries asked for: one per shard touched per bulk.
    pub shard_tasks: u64,
    /// Bulks that lost at least one entry to a full queue.
    pub queue_rejections: u64,
    /// Bulks refused whole for indexing pressure.
    pub pressure_rejections: u64,
    /// Bulks accepted and not yet fully written.
    pub in_flight: usize,
    pub peak_in_flight: usize,
    pub peak_queue: usize,
    /// Writes and replies that wait for [`Model::release`].
    pub held: usize,
}

enum Event {
    Begin(RequestId),
    Finish(Task),
    /// The end of a write's wait for primaries.
    GiveUp(RequestId),
    Answer(RequestId, Box<Outcome>),
}

struct Job {
    bulk: Bulk,
    is_single: bool,
    plan: Plan,
    shape: Shape,
    role: Role,
    arrived: Instant,
    timeout: Duration,
    bytes: usize,
    shares_left: usize,
    answered: bool,
}

/// After any call that takes `now`, drain [`poll_reply`](Self::poll_reply) and ask
/// [`poll_timeout`](Self::poll_timeout) again. The same seed and inputs give the same outputs.
pub struct Model {
    settings: Settings,
    rng: fastrand::Rng,
    catalog: Catalog,
    states: States,
    script: Script,
    pool: Pool,
    jobs: BTreeMap<RequestId, Job>,
    /// The number keeps events of the same instant in the order they were set.
    events: BTreeMap<(Instant, u64), Event>,
    events_set: u64,
    held: Vec<Event>,
    stalled: Vec<(RequestId, Share)>,
    replies: VecDeque<(RequestId, Outcome)>,
    pressure_bytes: usize,
    log: Vec<Request>,
    writes: Vec<Write>,
    stats: Stats,
}

impl Model {
    pub fn new(settings: Settings, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            catalog: Catalog::new(settings.flavour, rng.fork()),
            settings,
            rng,
            states: States::new(),
            script: Script::default(),
            pool: Pool::default(),
            jobs: BTreeMap::new(),
            events: BTreeMap::new(),
            events_set: 0,
            held: Vec::new(),
            stalled: Vec::new(),
            replies: VecDeque::new(),
            pressure_bytes: 0,
            log: Vec::new(),
            writes: Vec::new(),
            stats: Stats::default(),
        }
    }

    /// Every request gets exactly one outcome under the id returned here.
    pub fn handle_request(&mut self, now: Instant, request: Request) -> RequestId {
        self.handle_timeout(now);
        let id = RequestId(self.stats.requests);
        self.stats.requests += 1;
        self.catalog.set_clock(now);
        if let Some(outcome) = self.receive(now, id, &request) {
            self.answer(now, id, outcome);
        }
        if self.settings.log_requests {
            self.log.push(request);
        }
        self.handle_timeout(now);
        id
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.events.first_key_value().map(|((at, _), _)| *at)
    }

    /// Each event happens at its own time, so a late call costs the node no capacity.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((at, _), event) = entry.remove_entry();
            match event {
                Event::Begin(id) => self.begin(at, id),
                Event::Finish(task) => self.finish(at, task),
                Event::GiveUp(id) => self.give_up(at, id),
                Event::Answer(id, outcome) => self.replies.push_back((id, *outcome)),
            }
            self.start_tasks(at);
        }
    }

    pub fn poll_reply(&mut self) -> Option<(RequestId, Outcome)> {
        self.replies.pop_front()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Work that a thread has already begun keeps its old cost.
    pub fn configure(&mut self, now: Instant, change: impl FnOnce(&mut Settings)) {
        self.handle_timeout(now);
        change(&mut self.settings);
        self.start_tasks(now);
    }

    /// `name` is an index or a data stream, and need not exist yet.
    pub fn set_index_state(&mut self, now: Instant, name: &str, state: IndexState) {
        self.handle_timeout(now);
        self.states.insert(name.to_owned(), state);
        self.resume(now);
    }

    /// Takes a shard's primary away, or gives it back. Writes wait for it up to their `timeout`.
    /// The index must exist.
    pub fn set_primary(&mut self, now: Instant, index: &str, shard: usize, is_active: bool) {
        self.handle_timeout(now);
        self.catalog.set_clock(now);
        let index = self.catalog.indices.get_mut(index).expect("no such index");
        let since = &mut index.shards[shard].unassigned_at;
        *since = since.or(Some(self.catalog.clock)).filter(|_| !is_active);
        self.resume(now);
    }

    fn resume(&mut self, now: Instant) {
        for (id, share) in std::mem::take(&mut self.stalled) {
            self.enqueue(now, id, share);
        }
        self.start_tasks(now);
    }

    /// Queues a fault for the next well-formed bulk or single-document write that has none yet.
    pub fn push_fault(&mut self, fault: Fault) {
        self.script.queued.push_back(fault);
    }

    /// `hook` is asked about every such write for which no fault is queued.
    pub fn set_fault_hook(
        &mut self,
        hook: impl FnMut(&BulkView<'_>) -> Option<Fault> + Send + 'static,
    ) {
        self.script.hook = Some(Box::new(hook));
    }

    /// Drops the queued faults and the hook.
    pub fn clear_faults(&mut self) {
        self.script = Script::default();
    }

    /// Lets every held write and reply go on, oldest first.
    pub fn release(&mut self, now: Instant) {
        for event in std::mem::take(&mut self.held) {
            self.set(now, event);
        }
        self.handle_timeout(now);
    }

    /// Any call but a bulk, at once and as the administrator. Neither logged nor counted.
    pub fn call(&mut self, method: Method, target: &str, body: &str) -> Reply {
        let request = Request::new(method, target, body.to_owned());
        let reply = api::call(
            &mut self.catalog,
            &self.states,
            &self.pool,
            &self.settings,
            Role::Admin,
            &request,
        );
        Shape::of(&request, self.settings.flavour).apply(reply)
    }

    /// The documents behind an index, alias, data stream or pattern.
    pub fn documents(&self, name: &str) -> Vec<Document> {
        self.catalog.expand(name).into_iter().flat_map(|index| index.documents()).collect()
    }

    /// Finds a document that was written without custom routing.
    pub fn document(&self, name: &str, id: &str) -> Option<Document> {
        self.catalog.expand(name).into_iter().find_map(|index| index.get(id, None))
    }

    pub fn count(&self, name: &str) -> u64 {
        self.shard_counts(name).iter().sum()
    }

    pub fn shard_counts(&self, name: &str) -> Vec<u64> {
        self.catalog
            .expand(name)
            .iter()
            .flat_map(|index| &index.shards)
            .map(|shard| shard.live)
            .collect()
    }

    /// What arrived while [`Settings::log_requests`] was on.
    pub fn requests(&self) -> &[Request] {
        &self.log
    }

    /// What took effect while [`Settings::log_writes`] was on, in order.
    pub fn writes(&self) -> &[Write] {
        &self.writes
    }

    pub fn stats(&self) -> Stats {
        Stats { in_flight: self.jobs.len(), held: self.held.len(), ..self.stats }
    }

    /// Returns the outcome, unless it is a write that goes on to the queue.
    fn receive(&mut self, now: Instant, id: RequestId, request: &Request) -> Option<Outcome> {
        let shape = Shape::of(request, self.settings.flavour);
        let refuse = |reply| Some(Outcome::Reply(shape.apply(reply)));
        let limit = self.settings.max_content_length;
        let Ok(body) = request.inflated(limit) else {
            return Some(Outcome::Close);
        };
        if body.len().max(request.body.len()) > limit {
            return refuse(Reply::new(413, ""));
        }
        let role = match security::admit(request, &self.settings) {
            Ok(role) => role,
            Err(reply) => return refuse(*reply),
        };
        let single = Single::of(request);
        if !request.is_bulk() && single.is_none() {
            let request = Request { body, ..request.clone() };
            return refuse(api::call(
                &mut self.catalog,
                &self.states,
                &self.pool,
                &self.settings,
                role,
                &request,
            ));
        }
        if let Some(reply) = check_head(request, single.as_ref(), self.settings.flavour) {
            return refuse(reply);
        }
        match self.accept(now, request, &body, single, role, &shape) {
            Ok(job) => self.schedule(now, id, job),
            Err(failure) => return refuse(failure.reply()),
        }
        None
    }

    fn accept(
        &mut self,
        now: Instant,
        request: &Request,
        body: &Bytes,
        single: Option<Single>,
        role: Role,
        shape: &Shape,
    ) -> Result<Job, Failure> {
        let Settings { flavour, pressure_limit, .. } = self.settings;
        let actions = match &single {
            Some(single) => vec![single.action(request, body)?],
            None => parse::bulk_under(request, body, &self.settings)?,
        };
        let is_single = single.is_some();
        if is_single {
            self.stats.single_writes += 1;
        } else {
            self.stats.bulks += 1;
            self.stats.actions += actions.len() as u64;
        }
        let bytes = body.len();
        if self.pressure_bytes + bytes > pressure_limit {
            self.stats.pressure_rejections += 1;
            return Err(Failure::pressure(flavour, self.pressure_bytes, bytes, pressure_limit));
        }
        let plan = self.script.plan(&BulkView { request, actions: &actions });
        let (bulk, shape) = (Bulk::new(actions), shape.clone());
        Ok(Job {
            bulk,
            is_single,
            plan,
            shape,
            role,
            arrived: now,
            timeout: primaries::timeout_of(request),
            bytes,
            shares_left: 0,
            answered: false,
        })
    }

    fn schedule(&mut self, now: Instant, id: RequestId, mut job: Job) {
        if let Some(outcome) = job.plan.instead_of_writing.take() {
            return self.deliver(now, id, &job.plan, outcome);
        }
        if let Some(reply) = job.plan.early_reply.take() {
            job.answered = true;
            self.deliver(now, id, &job.plan, Outcome::Reply(reply));
        }
        if job.plan.hold_write {
            self.held.push(Event::Begin(id));
        } else {
            self.set(now + job.plan.write_delay, Event::Begin(id));
        }
        self.pressure_bytes += job.bytes;
        self.jobs.insert(id, job);
        self.stats.peak_in_flight = self.stats.peak_in_flight.max(self.jobs.len());
    }

    fn begin(&mut self, now: Instant, id: RequestId) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        for fault in job.plan.items.iter().filter(|fault| !fault.written) {
            job.bulk.fail(fault.position, Failure::new(fault.status, &fault.kind, &*fault.reason));
        }
        let mut shares = job
            .bulk
            .place(&mut self.catalog, &self.states, job.role, &self.settings)
            .unwrap_or_else(|failure| {
                job.plan
                    .instead_of_reply
                    .get_or_insert(Outcome::Reply(job.shape.apply(failure.reply())));
                Vec::new()
            });
        // Otherwise a short queue would always turn away the same shards.
        self.rng.shuffle(&mut shares);
        self.stats.shard_tasks += shares.len() as u64;
        self.pool.top_up_foreign(&self.settings);
        let mut rejected = false;
        for share in shares {
            let room = self.pool.has_room(&self.settings);
            let Some(job) = self.jobs.get_mut(&id) else {
                return;
            };
            if room {
                job.shares_left += 1;
                self.enqueue(now, id, share);
            } else {
                rejected = true;
                self.pool.rejected += 1;
                job.bulk.fail_share(
                    &share,
                    &Failure::queue_full(self.settings.flavour, self.settings.queue_size),
                );
            }
        }
        self.stats.queue_rejections += u64::from(rejected);
        self.stats.peak_queue = self.stats.peak_queue.max(self.pool.waiting(&self.settings));
        self.complete_if_written(now, id);
    }

    fn give_up(&mut self, now: Instant, id: RequestId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let waits =
            |it: &mut (RequestId, Share)| it.0 == id && primaries::is_missing(&self.catalog, &it.1);
        for (_, share) in self.stalled.extract_if(.., waits) {
            job.bulk.fail_share(&share, &primaries::failure(&share, job.timeout));
            job.shares_left -= 1;
        }
        self.complete_if_written(now, id);
    }

    fn enqueue(&mut self, now: Instant, request: RequestId, share: Share) {
        let index = self.catalog.indices.get(&share.index);
        if let Some(job) =
            self.jobs.get(&request).filter(|_| primaries::is_missing(&self.catalog, &share))
        {
            self.set(now.max(job.arrived + job.timeout), Event::GiveUp(request));
            self.stalled.push((request, share));
        } else if index.is_some_and(|index| state_of(&self.states, index) == IndexState::Stalled) {
            self.stalled.push((request, share));
        } else if let Some(job) = self.jobs.get(&request) {
            let bytes =
                share.positions.iter().map(|&at| job.bulk.items[at].action.source.len()).sum();
            self.pool.push(Task::Share { request, share, bytes });
        }
    }

    fn start_tasks(&mut self, now: Instant) {
        while let Some((task, cost)) = self.pool.start(&self.settings, &mut self.rng) {
            self.set(now + cost, Event::Finish(task));
        }
    }

    fn finish(&mut self, now: Instant, task: Task) {
        self.pool.finish();
        if let Task::Share { request, share, .. } = task
            && let Some(job) = self.jobs.get_mut(&request)
        {
            job.bulk.write(&share, &mut self.catalog, &self.settings);
            if self.settings.log_writes {
                self.writes.extend(Write::all_of(now, request, &job.bulk, &share));
            }
            job.shares_left -= 1;
            self.complete_if_written(now, request);
        }
    }

    fn complete_if_written(&mut self, now: Instant, id: RequestId) {
        if self.jobs.get(&id).is_some_and(|job| job.shares_left > 0) {
            return;
        }
        let Some(mut job) = self.jobs.remove(&id) else {
            return;
        };
        self.pressure_bytes -= job.bytes;
        if !job.answered {
            let outcome = job.outcome(now.duration_since(job.arrived), &self.settings);
            self.deliver(now, id, &job.plan, outcome);
        }
    }

    fn deliver(&mut self, now: Instant, id: RequestId, plan: &Plan, outcome: Outcome) {
        if plan.hold_reply {
            self.held.push(Event::Answer(id, Box::new(outcome)));
        } else {
            self.answer(now + plan.reply_delay, id, outcome);
        }
    }

    fn answer(&mut self, at: Instant, id: RequestId, outcome: Outcome) {
        self.set(at + self.settings.latency, Event::Answer(id, Box::new(outcome)));
    }

    fn set(&mut self, at: Instant, event: Event) {
        self.events_set += 1;
        self.events.insert((at, self.events_set), event);
    }
}

impl Job {
    fn outcome(&mut self, took: Duration, settings: &Settings) -> Outcome {
        if let Some(outcome) = self.plan.instead_of_reply.take() {
            return outcome;
        }
        for fault in self.plan.items.iter().filter(|fault| fault.written) {
            self.bulk.fail(fault.position, Failure::new(fault.status, &fault.kind, &*fault.reason));
        }
        let reply = self.shape.apply(if self.is_single {
            single::reply(&self.bulk.items[0])
        } else {
            if self.plan.miscount {
                self.bulk.items.pop();
            }
            Reply::new(200, self.bulk.render(took, settings.flavour))
        });
        if self.plan.cut_off { Outcome::CutOff(reply) } else { Outcome::Reply(reply) }
    }
}
