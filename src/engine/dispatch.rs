//! Which lane sends next, and what becomes of its slot.

use std::time::{Duration, Instant};

use super::batch::Batch;
use super::judge::Report;
use super::limiter::Signal;
use super::queue::LaneKey;
use super::{Engine, Flight};

/// A batch is overdue when it has been out this long, and this many times longer than usual.
const OVERDUE_AFTER: Duration = Duration::from_millis(250);
const OVERDUE_FACTOR: u32 = 4;
/// How long a lane with nothing in flight waits for a slot while the cluster rejects nothing.
const PATIENCE: Duration = Duration::from_secs(1);

impl<W> Engine<W> {
    pub fn poll_batch(&mut self, now: Instant) -> Option<Batch> {
        let (lane, holds_slot) = match self.next_bypassing() {
            Some(lane) => (lane, false),
            None => (self.choose_lane(now)?, true),
        };
        let (boarded, bytes) = self.board(now, lane);
        let ticket = match holds_slot {
            true => self.limiter.take_slot(now, bytes),
            false => self.limiter.bypass(now, bytes),
        };
        self.queue.lane(lane).flights += 1;
        let id = self.flights.insert(Flight { lane, ticket, holds_slot });
        Some(self.depart(now, id, &boarded))
    }

    fn next_bypassing(&mut self) -> Option<LaneKey> {
        std::iter::from_fn(|| self.bypassing.pop_front())
            .find(|lane| self.queue.lane(*lane).first().is_some())
    }

    fn choose_lane(&mut self, now: Instant) -> Option<LaneKey> {
        self.gathering_until = None;
        if self.queue.is_empty() {
            return None;
        }
        if self.limiter.has_free_slot() {
            let batch_bytes = self.limiter.batch_bytes(now);
            // A lane never has more than the limit out, even when its slots have been reclaimed.
            let lanes =
                self.queue.waiting_lanes().filter(|(_, lane)| lane.flights < self.limiter.slots());
            for (key, lane) in lanes {
                if let Some(until) = lane.gathers_until(now, batch_bytes) {
                    self.gathering_until =
                        Some(self.gathering_until.map_or(until, |it| it.min(until)));
                } else if self.limiter.has_room_for(now, self.requests[lane.first()?].bytes()) {
                    return Some(key);
                } else {
                    // Letting smaller requests pass would starve this one.
                    break;
                }
            }
        }
        self.limiter.note_limited();
        None
    }

    /// Frees the slot of a batch that is back, and tells the limiter how it went.
    pub(super) fn land(&mut self, now: Instant, report: &Report) {
        let Some(flight) = self.flights.remove(report.batch) else { return };
        if flight.holds_slot {
            self.limiter.free_slot(now, &flight.ticket);
            if report.signal == Signal::Served || report.signal.is_rejection() {
                self.limiter.measure(now, &flight.ticket, report.served);
            }
        }
        self.limiter.react(now, &flight.ticket, report.signal);
        let lane = self.queue.lane(flight.lane);
        lane.flights -= 1;
        let answered = report.rulings.iter().filter(|ruling| ruling.outcome.is_some()).count();
        let latency = now.duration_since(flight.ticket.sent_at).min(self.limiter.latency());
        lane.expect_back(now, answered, self.limiter.slots(), latency / 2);
    }

    /// A batch that is out far longer than its peers is on a stalled index. Its slot goes back to
    /// the other lanes.
    pub(super) fn reclaim_overdue_slots(&mut self, now: Instant) {
        let overdue = OVERDUE_AFTER.max(self.limiter.latency() * OVERDUE_FACTOR);
        for flight in self.flights.values_mut() {
            if flight.holds_slot
                && now >= flight.ticket.sent_at + overdue
                && self.queue.waiting_lanes().any(|(key, _)| key != flight.lane)
            {
                flight.holds_slot = false;
                self.limiter.free_slot(now, &flight.ticket);
            }
        }
    }

    /// For work that cannot merge, on a cluster that rejects nothing, the limit only adds delay.
    pub(super) fn let_starving_lanes_pass(&mut self, now: Instant) {
        if self.is_troubled(now) {
            return;
        }
        let has_starved = |first| now >= self.requests[first].arrived + PATIENCE;
        let starving = (self.queue.waiting_lanes())
            .filter(|(_, lane)| lane.flights == 0 && lane.first().is_some_and(has_starved))
            .map(|(key, _)| key);
        let room = self.limits.in_flight.end().saturating_sub(self.flights.len());
        self.bypassing.extend(starving.take(room));
    }
}
