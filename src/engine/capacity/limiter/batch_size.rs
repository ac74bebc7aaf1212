//! The size up to which requests are merged. Every bound on it is here.

use std::time::{Duration, Instant};

use crate::engine::verdict::PARSED_WHOLE_BYTES;
use crate::request::Payload;

/// No bound from a reply takes a batch below this.
const MIN_BYTES: usize = 16 * 1024;
/// How long a 413 bounds the size of batches.
const TOO_LARGE_MEMORY: Duration = Duration::from_secs(10 * 60);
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
    /// Half of the last body that was too large, and when it was.
    too_large: Option<(usize, Instant)>,
    last_small_write: Option<Instant>,
}

impl BatchSize {
    /// `best` is the size with the best goodput so far, and `open_bytes` that of all open requests.
    pub fn limit(&self, now: Instant, best: usize, slots: usize, open_bytes: usize) -> usize {
        let by_memory = self.max_bytes_in_flight(now) / slots;
        let by_413 = match self.too_large {
            Some((bytes, at)) if now < at + TOO_LARGE_MEMORY => bytes,
            _ => usize::MAX,
        };
        // A small write queues in the cluster behind the batches in flight. So while there are
        // such writes, most of a bulk load waits on our side.
        let by_small_writes = match self.last_small_write {
            Some(at) if now < at + SMALL_WRITE_MEMORY => open_bytes / BULK_LOAD_DIVISOR / slots,
            _ => usize::MAX,
        };
        best.min(by_memory.min(by_413).max(MIN_BYTES))
            .min(by_small_writes.max(BULK_LOAD_FLOOR_BYTES))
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

    pub fn note_too_large(&mut self, now: Instant, bytes: usize) {
        self.too_large = Some((bytes / 2, now));
    }

    pub fn note_small_write(&mut self, now: Instant) {
        self.last_small_write = Some(now);
    }
}
