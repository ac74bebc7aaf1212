//! Which lane sends next, and what becomes of its slot.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::batch::Batch;
use super::judge::Report;
use super::limiter::Signal;
use super::payload::hash;
use super::queue::{Lane, LaneKey};
use super::{Engine, Flight};
use crate::bulk::Digest;

/// A batch is overdue when it has been out this long, and this many times longer than usual.
const OVERDUE_AFTER: Duration = Duration::from_millis(250);
const OVERDUE_FACTOR: u32 = 4;
/// What a lane may have out beyond the limit once its batches are overdue: enough to get past one
/// lost batch, too little to pile onto a stalled index.
const OVERDUE_PER_LANE: usize = 2;
/// How long a target counts as stalled after a lone request was last overdue on it.
const STALL_MEMORY: Duration = Duration::from_secs(5);
/// How long a lane with nothing in flight waits for a slot while the cluster rejects nothing.
const PATIENCE: Duration = Duration::from_millis(250);
/// Slots are opened for such lanes only after this long without a rejection.
const CALM: Duration = Duration::from_secs(30);
/// The express place, being beside the limit, is closed for this long after a rejection.
const EXPRESS_CALM: Duration = Duration::from_secs(2);
/// For this long after a small write, at most this part of a backfill is in flight, unless its
/// batches would be smaller than this.
const EXPRESS_MEMORY: Duration = Duration::from_secs(5);
const BACKFILL_DIVISOR: usize = 6;
const BACKFILL_FLOOR_BYTES: usize = 256 * 1024;

/// On what terms a batch is in flight.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Seat {
    Slot,
    /// The one place beside the limit, on which small requests pass a backfill.
    Express,
    /// Has had to give its place back, or is for a target that stalls.
    Overdue,
    /// A wait for a refresh can last for ever, and is no sign of load.
    Refreshing,
}

#[derive(Default)]
pub(super) struct Seats {
    is_express_taken: bool,
    last_express: Option<Instant>,
    refreshing: usize,
    /// By client.
    overdue: HashMap<Digest, usize>,
    /// Until when, by [`Flight::lone_target`].
    stalled: HashMap<u64, Instant>,
    last_served_target: Option<u64>,
}

impl<W> Engine<W> {
    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch> {
        let (lane, mut seat) = self.choose(now)?;
        let (boarded, bytes) = self.board(now, lane);
        let payload = &self.requests[boarded[0]].payload;
        let client = payload.client.key;
        let is_lone = matches!(lane, LaneKey::Alone(_)) && !payload.actions.targets.is_empty();
        let lone_target = is_lone.then(|| hash((client, payload.actions.targets_hash())));
        // Lone requests have a lane each, so each would keep a slot until it was overdue too.
        if seat == Seat::Slot
            && lone_target.is_some_and(|it| self.seats.stalled.contains_key(&it))
            && !self.was_rejected_within(now, EXPRESS_CALM)
        {
            seat = Seat::Overdue;
            *self.seats.overdue.entry(client).or_default() += 1;
        }
        let ticket = match seat {
            Seat::Slot => self.limiter.take_slot(now, bytes),
            _ => self.limiter.bypass(now, bytes),
        };
        if seat == Seat::Express {
            (self.seats.is_express_taken, self.seats.last_express) = (true, Some(now));
        }
        self.seats.refreshing += usize::from(seat == Seat::Refreshing);
        self.queue.lane(lane).flights += 1;
        let id = self.flights.insert(Flight { lane, ticket, seat, client, lone_target });
        Some(self.depart(now, id, &boarded))
    }

    fn choose(&mut self, now: Instant) -> Option<(LaneKey, Seat)> {
        self.gathering_until = None;
        while let Some(lane) = self.refreshing.pop_front() {
            if self.queue.lane(lane).first().is_some() {
                return Some((lane, Seat::Refreshing));
            }
        }
        if self.queue.is_empty() {
            return None;
        }
        let is_at_most = self.flights.len() - self.seats.refreshing >= *self.limits.in_flight.end();
        if !is_at_most {
            if let Some(lane) = self.lane_for_express(now) {
                return Some((lane, Seat::Express));
            }
            if let Some(lane) = self.lane_for_slot(now) {
                return Some((lane, Seat::Slot));
            }
        }
        self.limiter.note_waiting();
        None
    }

    /// A small write still queues in the cluster behind the batches in flight. So while there are
    /// such writes, most of a backfill waits on our side.
    pub(super) fn batch_bytes(&self, now: Instant) -> usize {
        let limit = self.limiter.batch_bytes(now);
        if self.seats.last_express.is_none_or(|at| now >= at + EXPRESS_MEMORY) {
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
        let is_crowded =
            (self.flights.len() - self.seats.refreshing) * 4 >= *self.limits.in_flight.end() * 3;
        let has_overdue =
            |id| self.seats.overdue.contains_key(&self.requests[id].payload.client.key);
        lane.flights < self.limiter.slots() + OVERDUE_PER_LANE
            && !(is_crowded && lane.first().is_some_and(has_overdue))
    }

    fn lane_for_express(&self, now: Instant) -> Option<LaneKey> {
        if self.seats.is_express_taken
            || !self.queue.has_small_lane_waiting()
            || self.was_rejected_within(now, EXPRESS_CALM)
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
            let Some(until) = lane.gathers_until(now, batch_bytes) else {
                // Letting smaller requests pass one that has no room would starve it.
                let bytes = self.requests[lane.first()?].bytes();
                return self.limiter.has_room_for(now, bytes).then_some(key);
            };
            self.gathering_until = Some(self.gathering_until.map_or(until, |it| it.min(until)));
        }
        None
    }

    /// Frees the place of a batch that is back, and tells the limiter how it went.
    pub(super) fn land(&mut self, now: Instant, report: &Report) {
        let Some(flight) = self.flights.remove(report.batch) else { return };
        let latency = now.duration_since(flight.ticket.sent_at);
        match flight.seat {
            Seat::Slot => self.limiter.free_slot(now, &flight.ticket),
            Seat::Express => self.seats.is_express_taken = false,
            Seat::Refreshing => self.seats.refreshing -= 1,
            Seat::Overdue => {
                self.seats.overdue.entry(flight.client).and_modify(|count| *count -= 1);
                self.seats.overdue.retain(|_, count| *count > 0);
            }
        }
        if report.signal == Signal::Served && matches!(flight.seat, Seat::Slot | Seat::Overdue) {
            // One stalled batch must not make stalls look usual, but a slower cluster has to.
            self.limiter.note_latency(latency.min(self.overdue_after() * 2));
        }
        if flight.seat == Seat::Slot
            && (report.signal == Signal::Served || report.signal.is_rejection())
        {
            self.limiter.measure(now, &flight.ticket, report.served);
        }
        if report.signal == Signal::Served {
            self.seats.last_served_target = flight.lone_target;
            flight.lone_target.map(|target| self.seats.stalled.remove(&target));
        }
        self.limiter.react(now, &flight.ticket, report.signal);
        let lane = self.queue.lane(flight.lane);
        lane.flights -= 1;
        let answered = report.rulings.iter().filter(|ruling| ruling.outcome.is_some()).count();
        lane.expect_back(
            now,
            answered,
            self.limiter.slots(),
            latency.min(self.limiter.latency()) / 2,
        );
    }

    fn overdue_after(&self) -> Duration {
        OVERDUE_AFTER.max(self.limiter.latency() * OVERDUE_FACTOR)
    }

    /// A batch that is out far longer than its peers is on a stalled index, or lost. Its place goes
    /// back to those that wait.
    pub(super) fn reclaim_overdue_slots(&mut self, now: Instant) {
        if !self.queue.waiting_lanes().any(|(_, lane)| self.may_send(lane)) {
            return;
        }
        let overdue_after = self.overdue_after();
        for flight in
            self.flights.values_mut().filter(|it| now >= it.ticket.sent_at + overdue_after)
        {
            match flight.seat {
                Seat::Slot => self.limiter.free_slot(now, &flight.ticket),
                Seat::Express => self.seats.is_express_taken = false,
                Seat::Overdue | Seat::Refreshing => continue,
            }
            flight.seat = Seat::Overdue;
            *self.seats.overdue.entry(flight.client).or_default() += 1;
        }
    }

    /// It is the target that stalls, and not the cluster, if others are served meanwhile.
    pub(super) fn note_stalled_targets(&mut self, now: Instant) {
        self.seats.stalled.retain(|_, until| now < *until);
        let overdue_after = self.overdue_after();
        let Some((_, last_served)) = self.served[0] else { return };
        for flight in self.flights.values().filter(|it| it.seat == Seat::Overdue) {
            if let Some(target) = flight.lone_target
                && self.seats.last_served_target != Some(target)
                && last_served >= flight.ticket.sent_at + overdue_after
            {
                self.seats.stalled.insert(target, now + STALL_MEMORY);
            }
        }
    }

    /// For work that cannot merge, on a cluster that rejects nothing, the limit only adds delay.
    pub(super) fn make_room_for_starving_lanes(&mut self, now: Instant) {
        if self.was_rejected_within(now, CALM) || self.is_troubled(now) {
            return;
        }
        let has_starved = |first| now >= self.requests[first].entered + PATIENCE;
        let starving = (self.queue.waiting_lanes())
            .filter(|(_, lane)| {
                lane.flights == 0 && self.may_send(lane) && lane.first().is_some_and(has_starved)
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
    use crate::engine::{Client, Delivery, Epoch, Limits, Payload, Profile};

    fn update(index: &str, id: usize) -> Payload {
        let request = http::Request::post(format!("/{index}/_update/{id}")).body(());
        let head = request.unwrap().into_parts().0;
        let actions = Single::read(&head.method, &head.uri).unwrap().as_action(b"{}");
        let client = Arc::new(Client::new(index, Profile::default()));
        Payload::new(client, Route::verbatim(&head, Digest::default()).into(), "{}".into(), actions)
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
                engine.handle_report(now, batch.judge(Delivery::Replied(reply)));
                served += 1;
                engine.handle_request(now, now, update("green", served), ());
            }
        }
        assert!(served > 20, "{served}");
    }
}
