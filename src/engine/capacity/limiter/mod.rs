//! Decides how many batches may be in flight and how large they may be, from replies alone.

mod batch_size;
mod meter;
mod search;
mod trial;

use std::time::{Duration, Instant};

pub use self::batch_size::{BatchSize, RouteLimits};
use self::meter::{Meter, Usage};
use self::search::Search;
use self::trial::Parameter;
use crate::config::Limits;
use crate::engine::verdict::{RetryCause, Verdict};
use crate::stats::AdjustReason;

const FIRST_SLOTS: usize = 2;
const FIRST_BATCH_BYTES: usize = 1024 * 1024;
const MAX_SPREAD: usize = 1024;
/// After a full queue, the slot that filled it is not tried for this long, or this many round trips.
const KEEP_AWAY: (Duration, u32) = (Duration::from_secs(2), 100);
const LULL: Duration = Duration::from_millis(50);
/// What comes after a pause this long may be another kind of load.
const NEW_LOAD_AFTER: Duration = Duration::from_secs(2);

/// What the limiter needs to know about a batch once it is back.
#[derive(Clone, Copy, Debug)]
pub struct Permit {
    pub sent_at: Instant,
    bytes: usize,
    /// With this batch.
    slots_taken: usize,
    bytes_in_flight: usize,
}

pub struct Limiter {
    search: Search,
    slots_taken: usize,
    bytes_in_flight: usize,
    batch_size: BatchSize,
    last_cut: Option<Instant>,
    latency: Duration,
    meter: Meter,
    last_adjustment: (Instant, AdjustReason),
}

impl Limiter {
    pub fn new(now: Instant, limits: &Limits) -> Self {
        let bounds = [limits.in_flight.clone(), 1..=MAX_SPREAD, limits.batch_bytes.clone()];
        Self {
            search: Search::new(now, [FIRST_SLOTS, 1, FIRST_BATCH_BYTES], bounds),
            slots_taken: 0,
            bytes_in_flight: 0,
            batch_size: BatchSize::default(),
            last_cut: None,
            latency: Duration::ZERO,
            meter: Meter::new(now),
            last_adjustment: (now, AdjustReason::Start),
        }
    }

    /// Takes over the slots and the usual latency that `other` has found.
    pub fn start_from(&mut self, now: Instant, other: &Self) {
        self.search.set_slots(now, other.slots());
        self.latency = other.latency;
    }

    pub fn slots(&self) -> usize {
        self.search.value(Parameter::Slots)
    }

    /// The shards for a steered batch: one costs least, but more can use idle threads.
    pub fn spread(&mut self, shards: usize) -> usize {
        let spread = self.search.value(Parameter::Spread);
        let usage = Usage { peak: spread.min(shards), was_limited: spread < shards };
        self.meter.note(Parameter::Spread, usage);
        spread
    }

    /// The usual time that a batch is out.
    pub fn latency(&self) -> Duration {
        self.latency
    }

    /// `open_bytes` is the size of all open requests.
    pub fn batch_bytes(&self, now: Instant, open_bytes: usize) -> usize {
        let best = self.search.value(Parameter::BatchBytes);
        self.batch_size.limit(now, best, self.slots(), open_bytes)
    }

    pub fn note_small_write(&mut self, now: Instant) {
        self.batch_size.note_small_write(now);
    }

    pub fn last_adjustment(&self) -> (Instant, AdjustReason) {
        self.last_adjustment
    }

    pub fn has_free_slot(&self) -> bool {
        self.slots_taken < self.slots()
    }

    pub fn has_room_for(&self, now: Instant, bytes: usize) -> bool {
        self.slots_taken == 0
            || self.bytes_in_flight + bytes <= self.batch_size.max_bytes_in_flight(now)
    }

    /// Work is waiting that a higher limit would have sent.
    pub fn note_waiting(&mut self) {
        self.meter.note(Parameter::Slots, Usage { peak: self.slots_taken, was_limited: true });
    }

    /// A batch has left a request behind for its size.
    pub fn note_full(&mut self) {
        let peak = self.search.value(Parameter::BatchBytes);
        self.meter.note(Parameter::BatchBytes, Usage { peak, was_limited: true });
    }

    /// Makes room for `more` lanes that have waited too long.
    pub fn widen(&mut self, now: Instant, more: usize) {
        let wanted = self.slots_taken + more;
        if wanted > self.slots() {
            self.search.set_slots(now, wanted);
            self.note_change(now, AdjustReason::Starving);
        }
    }

    /// A limit has changed, so the reading under way no longer compares.
    pub fn note_change(&mut self, now: Instant, reason: AdjustReason) {
        self.last_adjustment = (now, reason);
        self.meter.restart(now);
    }

    /// Lets the limits grow as if nothing had been rejected.
    pub fn lift_cut(&mut self, now: Instant) {
        self.search.lift_cut(now);
        self.batch_size.lift_cut();
    }

    pub fn take_slot(&mut self, now: Instant, bytes: usize) -> Permit {
        // A reading that spans a lull would measure the clients, not the cluster.
        let idle_time = self.meter.idle_time(now);
        if idle_time > NEW_LOAD_AFTER {
            self.search.reconsider(now);
        }
        if idle_time > LULL.max(self.latency * 2) {
            self.search.interrupt();
            self.meter.restart(now);
        }
        let permit = self.bypass(now, bytes);
        self.slots_taken += 1;
        self.meter.note(Parameter::Slots, Usage { peak: self.slots_taken, was_limited: false });
        self.bytes_in_flight += bytes;
        self.meter.set_bytes_in_flight(now, self.bytes_in_flight);
        permit
    }

    /// A permit for a batch that goes beyond the limit. Its rejection still counts.
    pub fn bypass(&self, now: Instant, bytes: usize) -> Permit {
        let bytes_in_flight = self.bytes_in_flight + bytes;
        Permit { sent_at: now, bytes, slots_taken: self.slots_taken + 1, bytes_in_flight }
    }

    pub fn free_slot(&mut self, now: Instant, permit: &Permit) {
        self.slots_taken -= 1;
        self.bytes_in_flight -= permit.bytes;
        self.meter.set_bytes_in_flight(now, self.bytes_in_flight);
    }

    pub fn note_latency(&mut self, latency: Duration) {
        self.latency =
            if self.latency.is_zero() { latency } else { (self.latency * 7 + latency) / 8 };
    }

    /// For a batch that held its slot to the end. `served` is the part that needs no retry.
    pub fn measure(&mut self, now: Instant, permit: &Permit, served: f64) {
        let length = self.search.reading_length();
        let Some(reading) = self.meter.record(now, permit.sent_at, permit.bytes, served, length)
        else {
            return;
        };
        let before = self.search.values();
        if let Some(reason) = self.search.take(now, &reading) {
            self.last_adjustment = (now, reason);
        }
        if self.search.values() != before {
            self.meter.restart(now);
        }
    }

    /// Cuts the limits if the verdict on a batch calls for that.
    pub fn react(&mut self, now: Instant, permit: &Permit, verdict: Verdict) {
        // One cut for each episode: what was sent before the last cut says nothing new.
        let is_news = self.last_cut.is_none_or(|cut| permit.sent_at >= cut);
        let reason = match verdict {
            // Only the pool of its own target hears of a model's rejection.
            Verdict::NotWritten(
                RetryCause::QueueFull | RetryCause::Throttled | RetryCause::Inference,
            ) if is_news => {
                let keep_away = KEEP_AWAY.0.max(self.latency * KEEP_AWAY.1);
                self.search.cut(now, permit.slots_taken.max(self.slots_taken + 1), keep_away);
                AdjustReason::QueueFull
            }
            Verdict::NotWritten(RetryCause::Memory) if is_news => {
                self.batch_size.note_memory_rejection(now, permit.bytes_in_flight);
                AdjustReason::MemoryPressure
            }
            _ if verdict.is_outage() => {
                self.search.interrupt();
                return self.meter.restart(now);
            }
            _ => return,
        };
        self.last_cut = Some(now);
        self.note_change(now, reason);
    }
}
