//! The size up to which requests are merged. Every bound on it is here.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::bulk::Digest;
use crate::engine::verdict::PARSED_WHOLE_BYTES;
use crate::request::Payload;

/// No bound from a reply takes a batch below this.
const MIN_BYTES: usize = 16 * 1024;
/// How long a 413 bounds the size of batches.
const TOO_LARGE_MEMORY: Duration = Duration::from_secs(10 * 60);
const MAX_LIMITED_ROUTES: usize = 4096;
/// After a rejection for memory, bytes in flight grow by this factor each second.
const REGROWTH: f64 = 1.1;
/// For this long after a small write, at most this part of a bulk load is in flight, unless its
/// batches would be smaller than this.
const SMALL_WRITE_MEMORY: Duration = Duration::from_secs(5);
const BULK_LOAD_DIVISOR: usize = 6;
const BULK_LOAD_FLOOR_BYTES: usize = 256 * 1024;
/// An id adds 29 bytes to an action, which has at least 16.
const MOST_GROWTH_BY_IDS: usize = 3;

#[derive(Default)]
pub struct BatchSize {
    /// The bytes in flight that the last rejection for memory left, and when it was.
    memory_cut: Option<(usize, Instant)>,
    last_small_write: Option<Instant>,
}

impl BatchSize {
    /// `best` is the size with the best goodput so far, and `open_bytes` that of all open requests.
    pub fn limit(&self, now: Instant, best: usize, slots: usize, open_bytes: usize) -> usize {
        let by_memory = self.max_bytes_in_flight(now) / slots;
        // A small write queues in the cluster behind the batches in flight. So while there are
        // such writes, most of a bulk load waits on our side.
        let by_small_writes = match self.last_small_write {
            Some(at) if now < at + SMALL_WRITE_MEMORY => open_bytes / BULK_LOAD_DIVISOR / slots,
            _ => usize::MAX,
        };
        best.min(by_memory.max(MIN_BYTES)).min(by_small_writes.max(BULK_LOAD_FLOOR_BYTES))
    }

    /// The limit for a batch that includes this request. If parsing may fail, the cluster must
    /// parse the whole batch before it writes any of it.
    pub fn limit_with(limit: usize, payload: &Payload) -> usize {
        match payload.actions.may_fail_parsing {
            true => limit.min(PARSED_WHOLE_BYTES / MOST_GROWTH_BY_IDS),
            false => limit,
        }
    }

    pub fn max_bytes_in_flight(&self, now: Instant) -> usize {
        self.memory_cut.map_or(usize::MAX, |(bytes, at)| {
            (bytes as f64 * REGROWTH.powf(now.duration_since(at).as_secs_f64())) as usize
        })
    }

    pub fn note_memory_rejection(&mut self, now: Instant, bytes_in_flight: usize) {
        self.memory_cut = Some(((bytes_in_flight * 6 / 10).max(MIN_BYTES), now));
    }

    pub fn lift_cut(&mut self) {
        self.memory_cut = None;
    }

    pub fn note_small_write(&mut self, now: Instant) {
        self.last_small_write = Some(now);
    }
}

/// For each route that has met a 413: half of that body, and when the bound ends. A gateway may set
/// its size limit by tenant or by path, so the bound holds for that route only.
#[derive(Default)]
pub struct RouteLimits(HashMap<Digest, (usize, Instant)>);

impl RouteLimits {
    pub fn note_too_large(&mut self, now: Instant, route: Digest, bytes: usize) {
        if self.0.len() < MAX_LIMITED_ROUTES || self.0.contains_key(&route) {
            self.0.insert(route, ((bytes / 2).max(MIN_BYTES), now + TOO_LARGE_MEMORY));
        }
    }

    pub fn of(&self, now: Instant, route: Digest) -> usize {
        self.0.get(&route).filter(|(_, until)| now < *until).map_or(usize::MAX, |(bytes, _)| *bytes)
    }

    pub fn smallest(&self, now: Instant) -> usize {
        self.0.keys().map(|route| self.of(now, *route)).min().unwrap_or(usize::MAX)
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (_, until)| now < *until);
    }
}
