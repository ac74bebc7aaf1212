//! A request's way through the engine: arrival, the result of each attempt, and its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Request;
use super::RequestState;
use super::answer::{Answer, Outcome};
use super::capacity::Signal;
use super::payload::{Payload, assigned_key};
use super::queue::LaneKey;
use super::retry::{Report, RequestResult, RetryCause};
use super::{Engine, RequestId};
use crate::bulk::Digest;
use crate::client::Cap;

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// How long an attempt that may still be running is given to land. A repeat that came sooner
/// could be answered 409 before the first attempt was on disk.
const LANDING_TIME: Duration = Duration::from_secs(2);

impl<W> Engine<W> {
    /// `arrived` is when the client began to send, which is when its timeout began to run.
    pub fn handle_request(
        &mut self,
        now: Instant,
        arrived: Instant,
        mut payload: Payload,
        waiter: W,
    ) -> RequestId {
        if !payload.is_unbatched() {
            payload.borrowed = self.resends.borrow(&payload);
        }
        self.counters.requests.received += 1;
        self.counters.actions.received += payload.actions.list.len() as u64;
        self.counters.borrowed_ids += payload.borrowed.len() as u64;

        let finish = self.queue.next_finish_time(&payload);
        let is_unbatched = payload.is_unbatched() || self.offenders.contains(now, &payload);
        let lane = if is_unbatched {
            LaneKey::Unbatched(finish)
        } else {
            self.queue.shared_lane(&payload)
        };
        self.queue.enrol(lane);
        let cap = payload.share.cap;
        let id = self.requests.insert(Request {
            waiter: Some(waiter),
            payload: Arc::new(payload),
            lane,
            finish,
            arrived,
            entered: now,
            state: RequestState::Blocked,
            was_sent: false,
            progress: None,
            may_land_until: None,
            matching_since: None,
        });
        self.apply_cap(now, id, cap);
        self.open_caps(now);
        self.keep_sweeping(now);
        id
    }

    /// The operator's rules have changed. `cap_of` gives a request's cap under the new ones.
    pub fn handle_new_rules(&mut self, now: Instant, cap_of: impl Fn(&Payload) -> Option<Cap>) {
        for id in self.caps.waiting() {
            self.dequeue(id);
            self.requests[id].entered = now;
            self.apply_cap(now, id, cap_of(&self.requests[id].payload));
        }
        self.open_caps(now);
    }

    fn apply_cap(&mut self, now: Instant, id: RequestId, cap: Option<Cap>) {
        let Some(cap) = cap else { return self.enter(id) };
        self.requests[id].state = RequestState::Capped(cap);
        self.caps.push(now, cap, self.requests[id].finish, id);
    }

    pub fn open_caps(&mut self, now: Instant) {
        while let Some(id) = self.caps.pop_due(now) {
            self.requests[id].entered = now;
            self.enter(id);
        }
    }

    fn enter(&mut self, id: RequestId) {
        self.order.join(id, self.requests[id].payload.documents());
        self.enqueue(id);
    }

    /// The client has left. Returns false if its answer had been given out already.
    pub fn handle_cancel(&mut self, now: Instant, id: RequestId) -> bool {
        let Some(request) = self.requests.get_mut(id) else { return false };
        if request.waiter.take().is_none() {
            return false;
        }
        let payload = &request.payload;
        let is_in_flight = request.state == RequestState::InFlight;
        let may_be_stored = |position: &usize| {
            is_in_flight
                || request.progress.as_ref().is_some_and(|it| it.states[*position].may_be_stored())
                || payload.borrowed_id(*position).is_some()
        };
        let positions = (0..payload.actions.list.len()).filter(may_be_stored);
        self.counters.evicted_ids += self.resends.remember(now, payload, positions) as u64;
        self.counters.close(payload.actions.list.len(), None);
        if is_in_flight {
            self.guard_assigned_ids(id);
        } else {
            self.retire(now, id);
        }
        true
    }

    /// Must follow every answer, unless it was delivered and [`Answer::is_all_stored`].
    pub fn handle_delivery(&mut self, now: Instant, answer: &Answer, was_delivered: bool) {
        let positions = (0..answer.payload.actions.list.len())
            .filter(|position| answer.is_unacknowledged(*position, was_delivered));
        self.counters.evicted_ids += self.resends.remember(now, &answer.payload, positions) as u64;
        self.keep_sweeping(now);
    }

    pub fn handle_report(&mut self, now: Instant, mut report: Report) {
        report.signal = self.interpret(now, &report);
        self.on_response(now, &report);
        if report.signal.is_rejection() || report.signal == Signal::Unreachable {
            self.last_trouble = Some(now);
        }
        if report.signal.is_rejection() {
            self.last_rejection = Some(now);
            self.counters.rejected_batches += 1;
        }
        // One draw for the batch, so that its requests come back together and merge again.
        let jitter = 0.5 + self.rng.f64() / 2.0;
        for result in report.results {
            let id = result.request;
            if report.may_be_running {
                self.requests[id].may_land_until = Some(now + LANDING_TIME);
            }
            self.apply(now, result, jitter);
        }
    }

    /// A gateway's 429 is about load only if no other credentials are getting through.
    fn interpret(&mut self, now: Instant, report: &Report) -> Signal {
        let credentials = self.requests[report.results[0].request].payload.route.credentials;
        let is_others =
            |(other, at): &(Digest, Instant)| *other != credentials && now < *at + MAX_BACKOFF;
        match report.signal {
            Signal::Throttled if self.served.iter().flatten().any(is_others) => {
                return Signal::Nothing;
            }
            Signal::Throttled => return Signal::QueueFull,
            Signal::Served => {
                let other =
                    self.served.into_iter().flatten().find(|(other, _)| *other != credentials);
                self.served = [Some((credentials, now)), other];
            }
            _ => {}
        }
        report.signal
    }

    fn apply(
        &mut self,
        now: Instant,
        RequestResult { request: id, progress, outcome, done_with }: RequestResult,
        jitter: f64,
    ) {
        let request = &mut self.requests[id];
        request.progress = progress;
        request.state = RequestState::Blocked;
        if request.waiter.is_none() {
            return self.retire(now, id);
        }
        if let Some(outcome) = outcome {
            let broke_the_server = request.progress.as_ref().is_some_and(|it| it.server_errors > 0);
            if (broke_the_server || matches!(outcome, Outcome::Relayed(_)))
                && !request.payload.is_unbatched()
            {
                self.offenders.strike(now, &request.payload);
            }
            if outcome.lacks_original_error(&request.payload, request.progress.as_deref())
                && let Some(original) = request.payload.to_original()
            {
                return self.restart_unbatched(id, original);
            }
            return self.answer(now, id, outcome);
        }
        let setback = request.progress.as_ref().and_then(|it| Some((it.retry_cause?, it.failures)));
        let may_land_until = request.may_land_until.filter(|until| now < *until);
        if !done_with.is_empty() {
            let freed = self.order.release(id, |document| done_with.contains(&document));
            self.enqueue_freed(freed);
        }
        match setback {
            // The rest of a cut request must not overtake a part that may still land.
            None if let Some(until) = may_land_until => self.pause(id, until),
            None => self.enqueue(id),
            Some(_) if self.is_out_of_time(now, id) => self.give_up(now, id),
            Some((retry_cause, failures)) => {
                let until = now + backoff(retry_cause, failures).mul_f64(jitter);
                self.pause(id, until.max(may_land_until.unwrap_or(now)));
            }
        }
    }

    /// The request keeps its place in the order of its documents.
    fn restart_unbatched(&mut self, id: RequestId, payload: Payload) {
        let request = &mut self.requests[id];
        self.queue.discharge(request.lane, &request.payload);
        request.finish = self.queue.next_finish_time(&payload);
        request.lane = LaneKey::Unbatched(request.finish);
        self.queue.enrol(request.lane);
        (request.payload, request.progress) = (Arc::new(payload), None);
        self.enqueue(id);
    }

    /// Puts a request into its lane's queue, unless it has to wait for a document.
    pub fn enqueue(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        if self.order.awaited(id) > 0 {
            request.state = RequestState::Blocked;
            return;
        }
        request.state = RequestState::Queued;
        self.queue.push(request.lane, request.finish, id, request.bytes());
        if request.payload.route.endpoint.waits_for_refresh {
            self.refreshing.push_back(request.lane);
        }
    }

    pub fn pause(&mut self, id: RequestId, until: Instant) {
        self.requests[id].state = RequestState::Paused { until };
        self.paused.insert((until, id));
    }

    /// Takes a request out of the queue or the timer that it is in.
    pub fn dequeue(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        match request.state {
            RequestState::Queued => {
                self.queue.remove(request.lane, request.finish, request.bytes())
            }
            RequestState::Paused { until } => _ = self.paused.remove(&(until, id)),
            RequestState::Capped(cap) => self.caps.remove(cap, request.finish, id),
            RequestState::Blocked | RequestState::InFlight => {}
        }
        request.state = RequestState::Blocked;
    }

    pub fn answer(&mut self, now: Instant, id: RequestId, outcome: Outcome) {
        self.dequeue(id);
        let request = &mut self.requests[id];
        let answer =
            Answer { payload: request.payload.clone(), progress: request.progress.take(), outcome };
        self.counters.close(answer.payload.actions.list.len(), Some(&answer));
        self.answers.extend(request.waiter.take().map(|waiter| (waiter, answer)));
        self.retire(now, id);
    }

    /// Drops a request that has no client any more, once nothing of it can still land.
    pub fn retire(&mut self, now: Instant, id: RequestId) {
        self.dequeue(id);
        if let Some(until) = self.requests[id].may_land_until.filter(|until| now < *until) {
            self.guard_assigned_ids(id);
            return self.pause(id, until);
        }
        if let Some(request) = self.requests.remove(id) {
            self.queue.discharge(request.lane, &request.payload);
            if !request.was_sent {
                self.queue.refund(&request.payload);
            }
        }
        let freed = self.order.leave(id);
        self.enqueue_freed(freed);
    }

    fn enqueue_freed(&mut self, freed: Vec<RequestId>) {
        for freed in freed {
            let request = &self.requests[freed];
            // One whose own report is still to be applied is in flight, and is lined up then.
            if request.state == RequestState::Blocked && request.waiter.is_some() {
                self.enqueue(freed);
            }
        }
    }

    /// Makes whoever borrows this request's ids wait until its own attempt is over.
    fn guard_assigned_ids(&mut self, id: RequestId) {
        let payload = &self.requests[id].payload;
        let ids = (0..payload.actions.list.len()).filter_map(|position| payload.id(position));
        self.order.join(id, ids.map(|id| assigned_key(&id)).collect());
    }
}

fn backoff(retry_cause: RetryCause, failures: u32) -> Duration {
    let first = match retry_cause {
        RetryCause::QueueFull | RetryCause::Memory | RetryCause::Throttled => FIRST_BACKOFF,
        RetryCause::Unavailable => FIRST_BACKOFF * 2,
        // A full disk does not go away in a hurry.
        RetryCause::IndexBlocked => MAX_BACKOFF / 4,
    };
    first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(MAX_BACKOFF)
}
