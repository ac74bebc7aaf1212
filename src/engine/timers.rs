//! What the passing of time does: back-offs end, holds run out, and tables are swept.

use std::time::{Duration, Instant};

use super::RequestState;
use super::retry::Progress;
use super::retry::shape;
use super::{Engine, RequestId};
use crate::bulk::Failure;

/// Holds and slow batches are checked in sweeps, so that a request needs no timer of its own.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// For this long after a rejection, the cluster counts as rejecting.
const TROUBLE_MEMORY: Duration = Duration::from_secs(2);

impl<W> Engine<W> {
    pub fn poll_timeout(&self) -> Option<Instant> {
        let pause = self.paused.first().map(|(until, _)| *until);
        [pause, self.caps.next_opening(), self.linger_until, self.next_sweep]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(until, id)) = self.paused.first()
            && until <= now
        {
            if self.requests[id].waiter.is_some() {
                self.dequeue(id);
                self.enqueue(id);
            } else {
                self.retire(now, id);
            }
        }
        self.open_caps(now);
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.sweep(now);
        }
    }

    /// Clients are waiting for memory, so requests whose hold has run out should make room.
    pub fn handle_memory_shortage(&mut self, now: Instant) {
        self.last_trouble = Some(now);
    }

    /// From `last_call` on, whatever is not in flight is answered without another attempt.
    pub fn handle_drain(&mut self, last_call: Instant) {
        self.last_call = Some(last_call);
    }

    pub fn keep_sweeping(&mut self, now: Instant) {
        let due = now + SWEEP_INTERVAL;
        self.next_sweep = Some(self.next_sweep.map_or(due, |next| next.min(due)));
    }

    pub fn is_troubled(&self, now: Instant) -> bool {
        self.last_trouble.is_some_and(|at| now < at + TROUBLE_MEMORY)
    }

    /// A cluster that is merely slow is no reason to give up.
    pub fn is_out_of_time(&self, now: Instant, id: RequestId) -> bool {
        let request = &self.requests[id];
        let is_pressed = || {
            matches!(request.state, RequestState::Capped(_))
                || self.is_troubled(now)
                || request.progress.as_ref().is_some_and(|it| it.retry_cause.is_some())
        };
        self.last_call.is_some_and(|last_call| now >= last_call)
            || (now >= request.arrived + request.payload.client.profile.hold && is_pressed())
    }

    pub fn give_up(&mut self, now: Instant, id: RequestId) {
        let obstacle = match self.requests[id].state {
            RequestState::Capped(_) => "a `rate` in bulkweir's settings left",
            _ => "the cluster had",
        };
        let request = &mut self.requests[id];
        let why = match self.last_call {
            Some(_) => "not written: bulkweir is shutting down".into(),
            None => format!(
                "not written: {obstacle} no room within this client's hold of {}",
                humantime::format_duration(request.payload.client.profile.hold)
            ),
        };
        let open = Failure::own(429, "bulkweir_overloaded_exception", &why, None);
        let progress = request.progress.get_or_insert_with(|| Progress::new(&request.payload));
        let outcome = shape::choose(&request.payload, progress, Some(open));
        self.answer(now, id, outcome);
    }

    fn sweep(&mut self, now: Instant) {
        let expired: Vec<_> = (self.requests.iter())
            .filter(|(_, request)| {
                request.waiter.is_some() && request.state != RequestState::InFlight
            })
            .filter_map(|(id, _)| self.is_out_of_time(now, id).then_some(id))
            .collect();
        for id in expired {
            self.give_up(now, id);
        }
        self.reclaim_straggler_slots(now);
        self.note_stalled_targets(now);
        self.make_room_for_starving_lanes(now);
        self.queue.sweep();
        self.caps.sweep(now);
        self.resends.expire(now);
        self.offenders.expire(now);
        self.next_sweep = match (self.requests.is_empty(), self.resends.is_empty()) {
            (false, _) => Some(now + SWEEP_INTERVAL),
            (true, false) => Some(now + IDLE_SWEEP_INTERVAL),
            (true, true) => None,
        };
    }
}
