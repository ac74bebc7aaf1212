//! Every decision about a write: lanes, order, retries, ids, the limit and fairness.
//!
//! The engine has no socket, task or clock. A driver feeds [`Engine`] through `handle_*`, and after
//! each such call drains `poll_batch` and `poll_answer` and sets its timer by `poll_timeout`. Work
//! for each action is done outside [`Engine`], and so outside the driver's lock: by [`IdAssigner`],
//! [`classify`], [`Finished`] and [`Counters`].
#![deny(clippy::disallowed_methods)]

mod batch;
mod capacity;
mod counters;
mod deliveries;
mod finished;
mod ids;
mod progress;
mod requests;
mod retry;
mod scheduler;
mod spooled;
mod verdict;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::batch::{Batch, RequestId};
use self::batch::{BatchId, Terms};
use self::capacity::{Capacity, PoolKey, Repeat};
pub use self::counters::Counters;
use self::finished::End;
pub use self::finished::Finished;
pub use self::ids::{Doubt, Epoch, IdAssigner, Late};
use self::progress::Progress;
pub use self::requests::SETTLE_TIME;
use self::requests::{Request, RequestState, Requests};
pub use self::retry::{Found, Report, TargetFeedback, classify, classify_found};
use self::retry::{Next, RequestResult};
use self::scheduler::{Scheduler, Selection};
use self::verdict::{UnknownCause, Verdict};
use crate::client::Cap;
use crate::config::Limits;
use crate::request::Payload;
use crate::stats::Snapshot;

/// Holds and slow batches are checked in sweeps, so that a request needs no timer of its own.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// Routes events between its three parts. `W` is whatever the driver needs to deliver an answer.
pub struct Engine<W> {
    requests: Requests<W>,
    scheduler: Scheduler,
    capacity: Capacity,
    answers: VecDeque<(W, Finished)>,
    late: Vec<Late>,
    /// Requests that are gone, and progress that has been replaced.
    garbage: (Vec<Request<W>>, Vec<Arc<Progress>>),
    /// As last given out, and whether they have changed since.
    troubled_targets: (Vec<u64>, bool),
    next_sweep: Option<Instant>,
    /// For the jitter of back-offs.
    rng: fastrand::Rng,
}

impl<W> Engine<W> {
    pub fn new(now: Instant, limits: &Limits, seed: u64) -> Self {
        Self {
            requests: Requests::new(),
            scheduler: Scheduler::default(),
            capacity: Capacity::new(now, limits),
            answers: VecDeque::new(),
            late: Vec::new(),
            garbage: Default::default(),
            troubled_targets: Default::default(),
            next_sweep: None,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// `payload` has been through [`IdAssigner::assign`]. `arrived` is when the client began to
    /// send, which is when its timeout began to run.
    pub fn handle_request(
        &mut self,
        now: Instant,
        arrived: Instant,
        payload: Payload,
        waiter: W,
    ) -> RequestId {
        let cap = payload.share.cap;
        let id = self.requests.insert(arrived, payload, waiter);
        self.scheduler.add(now, id, &self.requests, &self.capacity);
        self.handle_caps(now, [(id, cap)]);
        self.next_sweep.get_or_insert(now + SWEEP_INTERVAL);
        id
    }

    /// The requests that wait under a cap. When the rules change, each needs its new cap.
    pub fn capped(&self) -> Vec<(RequestId, Arc<Payload>)> {
        let capped = self.scheduler.capped().into_iter();
        capped.map(|id| (id, self.requests.payload(id).clone())).collect()
    }

    /// Sets the caps of requests that have not passed one yet, and admits those that are due.
    pub fn handle_caps(
        &mut self,
        now: Instant,
        caps: impl IntoIterator<Item = (RequestId, Option<Cap>)>,
    ) {
        for (id, cap) in caps {
            if self.requests.state(id) == Some(RequestState::Capped) {
                self.scheduler.set_cap(now, id, cap);
                if cap.is_none() {
                    self.admit(id);
                }
            }
        }
        while let Some(id) = self.scheduler.poll_uncapped(now) {
            self.admit(id);
        }
    }

    /// A single-document call can become one while it is open.
    pub fn is_passthrough(&self, id: RequestId) -> bool {
        self.requests.state(id).is_some() && self.requests.payload(id).is_passthrough()
    }

    /// The client has left. Returns `None` if its answer had been given out already.
    pub fn handle_cancel(&mut self, now: Instant, id: RequestId) -> Option<Finished> {
        self.requests.cancel(id).inspect(|_| self.remove(now, id))
    }

    /// A new request repeats actions of an overdue one, whose client may thus have left unseen. The
    /// old one is refused, and returned so that its ids can be remembered at once.
    pub fn handle_resend(&mut self, now: Instant, id: RequestId) -> Option<Finished> {
        let (waiter, finished) = self.requests.give_up(now, id)?;
        self.answers.push_back((waiter, finished.clone()));
        self.remove(now, id);
        Some(finished)
    }

    /// A batch has its reply, and it will take a while to make a report of that.
    pub fn handle_reply(&mut self, batch: BatchId) {
        self.capacity.note_reply(batch);
    }

    /// A batch is back.
    pub fn handle_report(&mut self, now: Instant, report: Report) {
        let (linger, slots) = self.capacity.on_response(now, &report);
        self.scheduler.on_response(now, &report, linger, slots);
        // One draw for the batch, so that its requests come back together and merge again.
        let jitter = 0.5 + self.rng.f64() / 2.0;
        for (id, documents) in report.repeated_documents {
            self.requests.hold(id, documents);
        }
        for RequestResult { request: id, progress, next, is_offence } in report.results {
            let is_latest = self.requests.end_attempt(id, report.batch);
            if report.verdict == Some(Verdict::Unknown(UnknownCause::StillRunning)) {
                self.requests.note_unsettled(now, id);
            }
            // Once a request has been repeated, its earlier attempt counts only if it stored all.
            if self.requests.state(id).is_none() || (!is_latest && progress.is_some()) {
                self.garbage.1.extend(progress.clone());
                if self.requests.state(id).is_none() {
                    let payload = self.requests.payload(id).clone();
                    let end = match next {
                        Next::Answer(response) => End::Answered(response),
                        _ => End::Cancelled { was_in_flight: false },
                    };
                    self.late.push(Late::Outcome(Finished {
                        payload,
                        progress,
                        end,
                        was_overdue: false,
                    }));
                    self.remove(now, id);
                }
                continue;
            }
            self.garbage.1.extend(self.requests.set_progress(id, progress));
            // A repeat that has not left yet is no longer needed.
            self.scheduler.withdraw(id);
            if is_offence {
                self.scheduler.note_offence(now, self.requests.payload(id));
            }
            match next {
                Next::Answer(response) => self.answer(now, id, End::Answered(response)),
                Next::Retry { backoff, done_with } => {
                    self.requests.release(id, done_with);
                    self.retry(now, id, backoff.map(|it| it.mul_f64(jitter)));
                }
                Next::Restart(payload) => {
                    self.scheduler.remove(id, self.requests.payload(id));
                    self.requests.replace(id, *payload);
                    self.scheduler.add(now, id, &self.requests, &self.capacity);
                    self.enqueue(id);
                }
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(id) = self.requests.poll_resumed(now) {
            match self.requests.state(id) {
                Some(_) => self.enqueue(id),
                None => self.remove(now, id),
            }
        }
        self.handle_caps(now, []);
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.sweep(now);
        }
    }

    fn sweep(&mut self, now: Instant) {
        for id in self.requests.ids().collect::<Vec<_>>() {
            // Early, so that a re-send which comes at the very end of the hold finds it.
            if self.requests.take_overdue(now, id, 2 * SWEEP_INTERVAL) {
                self.late.push(Late::Request(id, self.requests.payload(id).clone()));
            }
            // Its success would count as delivered, even if the client had left by then. One that
            // is being served is left to finish, or a slow request might never.
            if self.requests.state(id) == Some(RequestState::Blocked)
                && self.requests.payload(id).ids.hides_leaving
                && self.handle_resend(now, id).is_some()
            {
                continue;
            }
            self.try_expire(now, id);
        }
        for Repeat { request: id, batch, is_mixed } in self.capacity.find_stalls(now) {
            if self.requests.waits_for(id, batch) {
                self.scheduler.repeat(id, is_mixed, &self.requests, &self.capacity);
            }
        }
        if self.capacity.take_changed() {
            self.scheduler.reassign_all(&self.requests, &self.capacity);
            let targets = self.capacity.troubled_targets();
            if targets != self.troubled_targets.0 {
                self.troubled_targets = (targets, true);
            }
        }
        self.capacity.close_pools(now);
        self.scheduler.sweep(now, &mut self.capacity);
        let is_idle =
            self.requests.len() + self.scheduler.lanes() + self.troubled_targets.0.len() == 0;
        self.next_sweep = (!is_idle).then(|| now + SWEEP_INTERVAL);
    }

    /// The keys of the targets that are in trouble, whenever they have changed.
    pub fn poll_troubled_targets(&mut self) -> Option<&[u64]> {
        let (targets, have_changed) = &mut self.troubled_targets;
        std::mem::take(have_changed).then_some(targets)
    }

    /// Clients are waiting for memory, so requests whose hold has run out should make room.
    /// Unless that `is_general`, they wait only for the share of the unhealthy targets.
    pub fn handle_memory_shortage(&mut self, now: Instant, is_general: bool) {
        self.capacity.note_memory_shortage(now, is_general);
    }

    /// From `last_call` on, whatever is not in flight is answered without another attempt.
    pub fn handle_drain(&mut self, last_call: Instant) {
        self.requests.drain_by(last_call);
    }

    /// The batch needs [`IdAssigner::steer`] before it is sent.
    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch> {
        for id in self.requests.step_order(now) {
            if self.requests.state(id) == Some(RequestState::Blocked) {
                self.enqueue(id);
            }
        }
        let selection = self.scheduler.select(now, &self.requests, &mut self.capacity)?;
        let Selection { fill, pool, .. } = &selection;
        let is_splittable = fill.is_repeatable && fill.requests.len() > 1;
        let is_explained =
            |batch, payload: &Payload| self.capacity.hangs_on_neighbour(batch, payload);
        let start =
            |id: &RequestId| self.requests.start_attempt(now, *id, is_splittable, is_explained);
        let (entries, progress): (Vec<_>, _) = fill.requests.iter().map(start).unzip();
        let entries: Arc<[_]> = entries.into();
        let id = self.capacity.acquire(now, *pool, entries.clone(), fill.bytes, is_splittable);
        self.scheduler.note_dispatched(id, &selection);
        fill.requests.iter().for_each(|request| self.requests.set_batch(*request, id));
        let steered = entries.iter().map(|entry| &entry.payload).filter(|it| it.needs_steering());
        let shards = steered.map(|payload| payload.ids.steered_shards).max();
        let limiter = &mut self.capacity.pool_mut(pool.unwrap_or(PoolKey::Unmerged)).limiter;
        let spread = shards.map_or(1, |shards| limiter.spread(shards));
        let terms = Terms::new(now);
        Some(Batch { id, entries, progress, spread, is_repeatable: fill.is_repeatable, terms })
    }

    pub fn poll_answer(&mut self) -> Option<(W, Finished)> {
        self.answers.pop_front()
    }

    /// For [`IdAssigner::note_late`], which must have them before the next batch is sent.
    pub fn poll_late(&mut self) -> Vec<Late> {
        std::mem::take(&mut self.late)
    }

    /// What the engine has done with. Freeing it takes time for each action, so the driver drops
    /// it outside its lock.
    pub fn take_garbage(&mut self) -> impl Sized + use<W> {
        std::mem::take(&mut self.garbage)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let parts = [self.requests.poll_timeout(), self.scheduler.poll_timeout()];
        parts.into_iter().flatten().chain(self.next_sweep).min()
    }

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        Snapshot {
            open_requests: self.requests.len(),
            unanswered: self.requests.unanswered(now),
            ordered_documents: self.requests.order().documents(),
            lanes: self.scheduler.lanes(),
            ..self.capacity.snapshot(now)
        }
    }

    /// A request joins the order of its documents only after its cap, so that a slow maintenance
    /// pass holds up nobody else's writes to them.
    fn admit(&mut self, id: RequestId) {
        self.requests.join_order(id);
        self.enqueue(id);
    }

    fn enqueue(&mut self, id: RequestId) {
        if self.requests.try_queue(id) {
            self.scheduler.enqueue(id, &self.requests, &self.capacity);
        }
    }

    fn retry(&mut self, now: Instant, id: RequestId, backoff: Option<Duration>) {
        let is_expired = backoff.is_some() && self.try_expire(now, id);
        if !is_expired && !self.requests.pause(now, id, backoff) {
            self.enqueue(id);
        }
    }

    /// Answers the request if its hold has run out, and tells whether it has.
    fn try_expire(&mut self, now: Instant, id: RequestId) -> bool {
        let failure = self.requests.expiry(now, id, |it| self.capacity.is_under_pressure(now, it));
        failure.map(|failure| self.answer(now, id, End::Expired(failure))).is_some()
    }

    fn answer(&mut self, now: Instant, id: RequestId, end: End) {
        self.answers.extend(self.requests.finish(id, end));
        self.remove(now, id);
    }

    /// For a request that has no client any more. It stays while an attempt may take effect.
    fn remove(&mut self, now: Instant, id: RequestId) {
        self.scheduler.remove(id, self.requests.payload(id));
        self.garbage.0.extend(self.requests.try_remove(now, id));
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;
    use crate::bulk::{Digest, Reply, Route, Single};
    use crate::client::{Client, Profile};
    use crate::request::Kind;

    fn update(index: &str, id: usize) -> Payload {
        let request = http::Request::post(format!("/{index}/_update/{id}")).body(());
        let head = request.unwrap().into_parts().0;
        let actions = Single::read(&head.method, &head.uri).unwrap().as_action(b"{}");
        let client = Arc::new(Client::new(index, Profile::default()));
        let route = Route::passthrough(&head, Digest::default()).into();
        Payload::new(client, route, Kind::PassthroughSingle, "{}".into(), actions)
    }

    #[test]
    fn unbatched_calls_to_a_stalled_index_leave_the_slot_to_others() {
        let mut now = Instant::now();
        let limits = Limits { in_flight: 1..=512, batch_bytes: 1024..=1024, resend_bytes: 1 << 20 };
        let mut engine = Engine::new(now, &limits, 1);
        for id in 0..100 {
            engine.handle_request(now, now, update("red", id), ());
        }
        engine.handle_request(now, now, update("green", 0), ());
        let mut served = 0;
        for _ in 0..90 {
            now += Duration::from_millis(10);
            engine.handle_timeout(now);
            let batches: Vec<_> = std::iter::from_fn(|| engine.poll_batch(now)).collect();
            for batch in batches
                .into_iter()
                .filter(|it| it.first().route.endpoint.path_and_query.contains("green"))
            {
                let reply = Reply {
                    status: http::StatusCode::OK,
                    headers: Default::default(),
                    body: "{}".into(),
                };
                engine.handle_report(now, classify(batch, Ok(reply)));
                served += 1;
                engine.handle_request(now, now, update("green", served), ());
            }
        }
        assert!(served > 20, "{served}");
    }
}
