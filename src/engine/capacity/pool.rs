//! A pool: one concurrency limit, and the traffic under it.

use std::time::{Duration, Instant};

use super::limiter::{Limiter, Permit};
use crate::config::Limits;
use crate::engine::verdict::{RetryCause, Verdict};

/// A batch is late when it has been out this long, and this many times longer than usual.
const LATE_AFTER: Duration = Duration::from_millis(250);
const LATE_FACTOR: u32 = 4;
/// For this long after a rejection, an outage or a shortage of memory, holds can run out.
pub const PRESSURE_MEMORY: Duration = Duration::from_secs(2);
/// Slots are added for starving lanes only after this long without a rejection.
const CALM: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum PoolKey {
    /// Lanes that gain by waiting, since their requests merge meanwhile. It wants few slots.
    Merged,
    /// Requests with nothing to merge with, and small writes. It wants many slots.
    Unmerged,
    /// The requests that name this target, while it is in trouble.
    Target(u64),
}

pub struct Pool {
    pub limiter: Limiter,
    /// In flight, with or without a slot.
    pub batches: usize,
    last_rejection: Option<Instant>,
    last_outage: Option<Instant>,
    /// Rounds of attempts in a row that its target has turned away, and the end of the back-off.
    backoff: Option<(u32, Instant)>,
}

impl Pool {
    pub fn new(now: Instant, limits: &Limits) -> Self {
        let limiter = Limiter::new(now, limits);
        Self { limiter, batches: 0, last_rejection: None, last_outage: None, backoff: None }
    }

    /// A pool for a target whose batches have been in this one. It starts where this one stands.
    pub fn split_off(&self, now: Instant, limits: &Limits) -> Self {
        let mut pool = Self::new(now, limits);
        pool.limiter.start_from(now, &self.limiter);
        pool
    }

    pub fn late_after(&self) -> Duration {
        LATE_AFTER.max(self.limiter.latency() * LATE_FACTOR)
    }

    /// Cuts the limit after a rejection, or ends the measurement that an outage has spoilt.
    pub fn react(&mut self, now: Instant, permit: &Permit, verdict: Verdict) {
        if verdict.is_rejection() {
            self.last_rejection = Some(now);
        } else if verdict.is_outage() {
            self.last_outage = Some(now);
        }
        self.limiter.react(now, permit, verdict);
    }

    /// The rejections so far were one target's, so the limit may grow back at once.
    pub fn forget_rejections(&mut self, now: Instant) {
        self.last_rejection = None;
        self.limiter.lift_cut(now);
    }

    pub fn is_under_pressure(&self, now: Instant) -> bool {
        self.last_rejection.max(self.last_outage).is_some_and(|at| now < at + PRESSURE_MEMORY)
    }

    /// For work that cannot merge, on a cluster that rejects nothing, the limit only adds delay.
    pub fn add_slots_for(&mut self, now: Instant, starving_lanes: usize) {
        if self.last_rejection.is_none_or(|at| now >= at + CALM) && !self.is_under_pressure(now) {
            self.limiter.widen(now, starving_lanes);
        }
    }

    /// The target has turned away all that a batch sent at `sent_at` had for it.
    pub fn back_off(&mut self, now: Instant, sent_at: Instant, cause: RetryCause) {
        let (failures, until) = self.backoff.unwrap_or((0, sent_at));
        if sent_at >= until {
            self.backoff = Some((failures + 1, now + cause.backoff(failures + 1)));
        }
    }

    pub fn end_backoff(&mut self) {
        self.backoff = None;
    }

    /// Until when retries wait. First attempts do not: they may have actions for other targets.
    pub fn backs_off_until(&self, now: Instant) -> Option<Instant> {
        self.backoff.map(|(_, until)| until).filter(|until| now < *until)
    }
}
