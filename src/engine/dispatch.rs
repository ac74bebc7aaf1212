//! Which lane sends next, and what becomes of its slot.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::Engine;
use super::InFlightBatch;
use super::batch::Batch;
use super::capacity::Signal;
use super::payload::hash;
use super::queue::{Lane, LaneKey};
use super::retry::Report;
use crate::bulk::Digest;

/// A batch is overdue when it has been out this long, and this many times longer than usual.
const STRAGGLER_AFTER: Duration = Duration::from_millis(250);
const STRAGGLER_FACTOR: u32 = 4;
/// What a lane may have out beyond the limit once its batches are overdue: enough to get past one
/// lost batch, too little to pile onto a stalled index.
const STRAGGLERS_PER_LANE: usize = 2;
/// How long a target counts as stalled after a lone request was last overdue on it.
const STALL_MEMORY: Duration = Duration::from_secs(5);
/// How long a lane with nothing in flight waits for a slot while the cluster rejects nothing.
const PATIENCE: Duration = Duration::from_millis(250);
/// Slots are opened for such lanes only after this long without a rejection.
const CALM: Duration = Duration::from_secs(30);
/// The express place, being beside the limit, is closed for this long after a rejection.
const PRIORITY_CALM: Duration = Duration::from_secs(2);
/// For this long after a small write, at most this part of a backfill is in flight, unless its
/// batches would be smaller than this.
const PRIORITY_MEMORY: Duration = Duration::from_secs(5);
const BACKFILL_DIVISOR: usize = 6;
const BACKFILL_FLOOR_BYTES: usize = 256 * 1024;

/// On what terms a batch is in flight.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PermitKind {
    Slot,
    /// The one place beside the limit, on which small requests pass a backfill.
    Priority,
    /// Has had to give its place back, or is for a target that stalls.
    Straggler,
    /// A wait for a refresh can last for ever, and is no sign of load.
    Refreshing,
}

#[derive(Default)]
pub struct Permits {
    is_priority_taken: bool,
    last_priority: Option<Instant>,
    refreshing: usize,
    /// By client.
    stragglers: HashMap<Digest, usize>,
    /// Until when, by [`InFlightBatch::unbatched_target`].
    stalled: HashMap<u64, Instant>,
    last_served_target: Option<u64>,
}

impl<W> Engine<W> {
    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch> {
        let (lane, mut kind) = self.choose(now)?;
        let (members, bytes) = self.build_batch(now, lane);
        let payload = &self.requests[members[0]].payload;
        let client = payload.client.key;
        let is_unbatched =
            matches!(lane, LaneKey::Unbatched(_)) && !payload.actions.targets.is_empty();
        let unbatched_target = is_unbatched.then(|| hash((client, payload.actions.targets_hash())));
        // Lone requests have a lane each, so each would keep a slot until it was overdue too.
        if kind == PermitKind::Slot
            && unbatched_target.is_some_and(|it| self.permits.stalled.contains_key(&it))
            && !self.was_rejected_within(now, PRIORITY_CALM)
        {
            kind = PermitKind::Straggler;
            *self.permits.stragglers.entry(client).or_default() += 1;
        }
        let permit = match kind {
            PermitKind::Slot => self.limiter.take_slot(now, bytes),
            _ => self.limiter.bypass(now, bytes),
        };
        if kind == PermitKind::Priority {
            (self.permits.is_priority_taken, self.permits.last_priority) = (true, Some(now));
        }
        self.permits.refreshing += usize::from(kind == PermitKind::Refreshing);
        self.queue.lane(lane).in_flight += 1;
        let id =
            self.in_flight.insert(InFlightBatch { lane, permit, kind, client, unbatched_target });
        Some(self.dispatch(now, id, &members))
    }

    fn choose(&mut self, now: Instant) -> Option<(LaneKey, PermitKind)> {
        self.linger_until = None;
        while let Some(lane) = self.refreshing.pop_front() {
            if self.queue.lane(lane).first().is_some() {
                return Some((lane, PermitKind::Refreshing));
            }
        }
        if self.queue.is_empty() {
            return None;
        }
        let is_at_most =
            self.in_flight.len() - self.permits.refreshing >= *self.limits.in_flight.end();
        if !is_at_most {
            if let Some(lane) = self.lane_for_priority(now) {
                return Some((lane, PermitKind::Priority));
            }
            if let Some(lane) = self.lane_for_slot(now) {
                return Some((lane, PermitKind::Slot));
            }
        }
        self.limiter.note_waiting();
        None
    }

    /// A small write still queues in the cluster behind the batches in flight. So while there are
    /// such writes, most of a backfill waits on our side.
    pub fn batch_bytes(&self, now: Instant) -> usize {
        let limit = self.limiter.batch_bytes(now);
        if self.permits.last_priority.is_none_or(|at| now >= at + PRIORITY_MEMORY) {
            return limit;
        }
        limit.min(
            (self.queue.bytes() / BACKFILL_DIVISOR / self.limiter.slots())
                .max(BACKFILL_FLOOR_BYTES),
        )
    }

    fn was_rejected_within(&self, now: Instant, span: Duration) -> bool {
        self.last_rejection.is_some_and(|at| now < at + span)
    }

    fn may_send(&self, lane: &Lane) -> bool {
        // Requests that go alone have a lane each, so only their client can bound them.
        let is_crowded = (self.in_flight.len() - self.permits.refreshing) * 4
            >= *self.limits.in_flight.end() * 3;
        let has_stragglers =
            |id| self.permits.stragglers.contains_key(&self.requests[id].payload.client.key);
        lane.in_flight < self.limiter.slots() + STRAGGLERS_PER_LANE
            && !(is_crowded && lane.first().is_some_and(has_stragglers))
    }

    fn lane_for_priority(&self, now: Instant) -> Option<LaneKey> {
        if self.permits.is_priority_taken
            || !self.queue.has_small_lane_waiting()
            || self.was_rejected_within(now, PRIORITY_CALM)
        {
            return None;
        }
        let mut lanes = self.queue.waiting_lanes();
        lanes.find(|(key, lane)| key.is_small() && self.may_send(lane)).map(|(key, _)| key)
    }

    fn lane_for_slot(&mut self, now: Instant) -> Option<LaneKey> {
        if !self.limiter.has_free_slot() {
            return None;
        }
        let batch_bytes = self.batch_bytes(now);
        for (key, lane) in self.queue.waiting_lanes() {
            if !self.may_send(lane) {
                continue;
            }
            let Some(until) = lane.lingers_until(now, batch_bytes) else {
                // Letting smaller requests pass one that has no room would starve it.
                let bytes = self.requests[lane.first()?].bytes();
                return self.limiter.has_room_for(now, bytes).then_some(key);
            };
            self.linger_until = Some(self.linger_until.map_or(until, |it| it.min(until)));
        }
        None
    }

    /// Frees the place of a batch that is back, and tells the limiter how it went.
    pub fn on_response(&mut self, now: Instant, report: &Report) {
        let Some(batch) = self.in_flight.remove(report.batch) else { return };
        let latency = now.duration_since(batch.permit.sent_at);
        match batch.kind {
            PermitKind::Slot => self.limiter.free_slot(now, &batch.permit),
            PermitKind::Priority => self.permits.is_priority_taken = false,
            PermitKind::Refreshing => self.permits.refreshing -= 1,
            PermitKind::Straggler => {
                self.permits.stragglers.entry(batch.client).and_modify(|count| *count -= 1);
                self.permits.stragglers.retain(|_, count| *count > 0);
            }
        }
        if report.signal == Signal::Served
            && matches!(batch.kind, PermitKind::Slot | PermitKind::Straggler)
        {
            // One stalled batch must not make stalls look usual, but a slower cluster has to.
            self.limiter.note_latency(latency.min(self.straggler_after() * 2));
        }
        if batch.kind == PermitKind::Slot
            && (report.signal == Signal::Served || report.signal.is_rejection())
        {
            self.limiter.measure(now, &batch.permit, report.served);
        }
        if report.signal == Signal::Served {
            self.permits.last_served_target = batch.unbatched_target;
            batch.unbatched_target.map(|target| self.permits.stalled.remove(&target));
        }
        self.limiter.react(now, &batch.permit, report.signal);
        let lane = self.queue.lane(batch.lane);
        lane.in_flight -= 1;
        let answered = report.results.iter().filter(|result| result.outcome.is_some()).count();
        lane.expect_back(
            now,
            answered,
            self.limiter.slots(),
            latency.min(self.limiter.latency()) / 2,
        );
    }

    fn straggler_after(&self) -> Duration {
        STRAGGLER_AFTER.max(self.limiter.latency() * STRAGGLER_FACTOR)
    }

    /// A batch that is out far longer than its peers is on a stalled index, or lost. Its place goes
    /// back to those that wait.
    pub fn reclaim_straggler_slots(&mut self, now: Instant) {
        if !self.queue.waiting_lanes().any(|(_, lane)| self.may_send(lane)) {
            return;
        }
        let straggler_after = self.straggler_after();
        for batch in
            self.in_flight.values_mut().filter(|it| now >= it.permit.sent_at + straggler_after)
        {
            match batch.kind {
                PermitKind::Slot => self.limiter.free_slot(now, &batch.permit),
                PermitKind::Priority => self.permits.is_priority_taken = false,
                PermitKind::Straggler | PermitKind::Refreshing => continue,
            }
            batch.kind = PermitKind::Straggler;
            *self.permits.stragglers.entry(batch.client).or_default() += 1;
        }
    }

    /// It is the target that stalls, and not the cluster, if others are served meanwhile.
    pub fn note_stalled_targets(&mut self, now: Instant) {
        self.permits.stalled.retain(|_, until| now < *until);
        let straggler_after = self.straggler_after();
        let Some((_, last_served)) = self.served[0] else { return };
        for batch in self.in_flight.values().filter(|it| it.kind == PermitKind::Straggler) {
            if let Some(target) = batch.unbatched_target
                && self.permits.last_served_target != Some(target)
                && last_served >= batch.permit.sent_at + straggler_after
            {
                self.permits.stalled.insert(target, now + STALL_MEMORY);
            }
        }
    }

    /// For work that cannot merge, on a cluster that rejects nothing, the limit only adds delay.
    pub fn make_room_for_starving_lanes(&mut self, now: Instant) {
        if self.was_rejected_within(now, CALM) || self.is_troubled(now) {
            return;
        }
        let has_starved = |first| now >= self.requests[first].entered + PATIENCE;
        let starving = (self.queue.waiting_lanes())
            .filter(|(_, lane)| {
                lane.in_flight == 0 && self.may_send(lane) && lane.first().is_some_and(has_starved)
            })
            .count();
        if starving > 0 {
            self.limiter.widen(now, starving);
        }
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::bulk::{Reply, Route, Single};
    use crate::client::{Client, Profile};
    use crate::config::Limits;
    use crate::engine::{Delivery, Epoch, Payload};

    fn update(index: &str, id: usize) -> Payload {
        let request = http::Request::post(format!("/{index}/_update/{id}")).body(());
        let head = request.unwrap().into_parts().0;
        let actions = Single::read(&head.method, &head.uri).unwrap().as_action(b"{}");
        let client = Arc::new(Client::new(index, Profile::default()));
        Payload::new(
            client,
            Route::passthrough(&head, Digest::default()).into(),
            "{}".into(),
            actions,
        )
    }

    #[test]
    fn lone_calls_to_a_stalled_index_leave_the_slot_to_others() {
        let mut now = Instant::now();
        let limits = Limits { in_flight: 1..=512, batch_bytes: 1024..=1024, resend_bytes: 1 << 20 };
        let mut engine = Engine::new(limits, Epoch { instant: now, since_unix: Duration::ZERO }, 1);
        for id in 0..100 {
            engine.handle_request(now, now, update("red", id), ());
        }
        engine.handle_request(now, now, update("green", 0), ());
        let mut served = 0;
        for _ in 0..90 {
            now += Duration::from_millis(10);
            // In trouble, no slots are opened for lanes that wait.
            engine.handle_memory_shortage(now);
            engine.handle_timeout(now);
            let batches: Vec<_> = std::iter::from_fn(|| engine.poll_batch(now)).collect();
            for batch in batches
                .into_iter()
                .filter(|it| it.route().endpoint.path_and_query.contains("green"))
            {
                let reply = Reply {
                    status: http::StatusCode::OK,
                    headers: Default::default(),
                    body: "{}".into(),
                };
                engine.handle_report(now, batch.classify(Delivery::Replied(reply)));
                served += 1;
                engine.handle_request(now, now, update("green", served), ());
            }
        }
        assert!(served > 20, "{served}");
    }
}
