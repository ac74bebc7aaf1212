//! Decides how many batches may be in flight and how large they may be, from replies alone.

mod meter;
mod search;
mod trial;

use std::time::{Duration, Instant};

use self::meter::{Meter, Usage};
use self::search::Search;
use self::trial::Parameter;
use crate::config::Limits;
use crate::engine::retry::{RetryCause, UnknownCause, Verdict};
use crate::stats::AdjustReason;

const FIRST_SLOTS: usize = 2;
const FIRST_BATCH_BYTES: usize = 1024 * 1024;
const MAX_SPREAD: usize = 1024;
/// After a full queue, the slot that filled it is not tried for this long, or this many round trips.
const KEEP_AWAY: (Duration, u32) = (Duration::from_secs(2), 100);
const LULL: Duration = Duration::from_millis(50);
/// What comes after a pause this long may be another kind of load.
const NEW_LOAD_AFTER: Duration = Duration::from_secs(2);
const MIN_BYTES: usize = 16 * 1024;
/// How long a 413 bounds the size of batches.
const SIZE_LIMIT_MEMORY: Duration = Duration::from_secs(10 * 60);
/// After a cut, bytes in flight grow by this factor each second.
const BYTES_REGROWTH: f64 = 1.1;

/// What a reply says about the cluster's load.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Signal {
    Served,
    /// The engine decides whether this is a full queue or nothing.
    Throttled,
    QueueFull,
    MemoryPressure,
    TooLarge {
        bytes: usize,
    },
    Unreachable,
    /// The reply is about one request or one index.
    Nothing,
}

impl Signal {
    pub fn of(verdict: Verdict, bytes: usize) -> Self {
        match verdict {
            Verdict::TooLarge => Self::TooLarge { bytes },
            Verdict::NotWritten(RetryCause::QueueFull) => Self::QueueFull,
            Verdict::NotWritten(RetryCause::Throttled) => Self::Throttled,
            Verdict::NotWritten(RetryCause::Memory) => Self::MemoryPressure,
            Verdict::NotWritten(RetryCause::Unavailable)
            | Verdict::Unknown(
                UnknownCause::ReplyLost | UnknownCause::StillRunning | UnknownCause::Failover,
            ) => Self::Unreachable,
            _ => Self::Nothing,
        }
    }

    pub fn is_rejection(self) -> bool {
        matches!(self, Self::Throttled | Self::QueueFull | Self::MemoryPressure)
    }
}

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
    /// The bytes in flight that were left by the last cut, and when it was.
    bytes_cut: Option<(usize, Instant)>,
    /// Half of the last body that was too large, and when that stops counting.
    size_limit: Option<(usize, Instant)>,
    last_cut: Option<Instant>,
    latency: Duration,
    meter: Meter,
    pub last_adjustment: AdjustReason,
}

impl Limiter {
    pub fn new(now: Instant, limits: &Limits) -> Self {
        let bounds = [limits.in_flight.clone(), 1..=MAX_SPREAD, limits.batch_bytes.clone()];
        Self {
            search: Search::new(now, [FIRST_SLOTS, 1, FIRST_BATCH_BYTES], bounds),
            slots_taken: 0,
            bytes_in_flight: 0,
            bytes_cut: None,
            size_limit: None,
            last_cut: None,
            latency: Duration::ZERO,
            meter: Meter::new(now),
            last_adjustment: AdjustReason::Start,
        }
    }

    pub fn slots(&self) -> usize {
        self.search.value(Parameter::Slots)
    }

    /// The shards for a steered batch: one costs least, but more can use idle threads.
    pub fn spread(&mut self, shards: usize) -> usize {
        let spread = self.search.value(Parameter::Spread);
        self.meter.note(
            Parameter::Spread,
            Usage { peak: spread.min(shards), was_limited: spread < shards },
        );
        spread
    }

    /// The usual time that a batch is out.
    pub fn latency(&self) -> Duration {
        self.latency
    }

    pub fn batch_bytes(&self, now: Instant) -> usize {
        let size_limit = self.size_limit.filter(|(_, until)| now < *until).map(|(bytes, _)| bytes);
        let share = self.max_bytes_in_flight(now) / self.slots();
        self.search
            .value(Parameter::BatchBytes)
            .min(share.min(size_limit.unwrap_or(usize::MAX)).max(MIN_BYTES))
    }

    fn max_bytes_in_flight(&self, now: Instant) -> usize {
        self.bytes_cut.map_or(usize::MAX, |(bytes, at)| {
            (bytes as f64 * BYTES_REGROWTH.powf(now.duration_since(at).as_secs_f64())) as usize
        })
    }

    pub fn has_free_slot(&self) -> bool {
        self.slots_taken < self.slots()
    }

    pub fn has_room_for(&self, now: Instant, bytes: usize) -> bool {
        self.slots_taken == 0 || self.bytes_in_flight + bytes <= self.max_bytes_in_flight(now)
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
            self.last_adjustment = AdjustReason::Starving;
            self.meter.restart(now);
        }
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
        self.slots_taken += 1;
        self.meter.note(Parameter::Slots, Usage { peak: self.slots_taken, was_limited: false });
        self.bytes_in_flight += bytes;
        self.meter.set_bytes_in_flight(now, self.bytes_in_flight);
        Permit {
            sent_at: now,
            bytes,
            slots_taken: self.slots_taken,
            bytes_in_flight: self.bytes_in_flight,
        }
    }

    /// A ticket for a batch that goes beside the limit. Its rejection still counts.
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
        self.last_adjustment = self.search.take(now, &reading).unwrap_or(self.last_adjustment);
        if self.search.values() != before {
            self.meter.restart(now);
        }
    }

    pub fn react(&mut self, now: Instant, permit: &Permit, signal: Signal) {
        // One cut for each episode: what was sent before the last cut says nothing new.
        let is_news = self.last_cut.is_none_or(|cut| permit.sent_at >= cut);
        self.last_adjustment = match signal {
            Signal::QueueFull if is_news => {
                let keep_away = KEEP_AWAY.0.max(self.latency * KEEP_AWAY.1);
                self.search.cut(now, permit.slots_taken.max(self.slots_taken + 1), keep_away);
                AdjustReason::QueueFull
            }
            Signal::MemoryPressure if is_news => {
                self.bytes_cut = Some(((permit.bytes_in_flight * 6 / 10).max(MIN_BYTES), now));
                AdjustReason::MemoryPressure
            }
            Signal::TooLarge { bytes } if bytes / 2 < self.batch_bytes(now) => {
                self.size_limit = Some((bytes / 2, now + SIZE_LIMIT_MEMORY));
                AdjustReason::TooLarge
            }
            Signal::Unreachable => {
                self.search.interrupt();
                return self.meter.restart(now);
            }
            _ => return,
        };
        self.last_cut = Some(now);
        self.meter.restart(now);
    }
}
