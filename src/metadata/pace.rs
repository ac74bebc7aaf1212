//! Two ways to space out calls to the cluster. Pure.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// Exponential back-off with jitter, after failures in a row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failures: u32,
    until: Option<Instant>,
}

impl Backoff {
    pub fn until(until: Instant) -> Self {
        Self { failures: 0, until: Some(until) }
    }

    pub fn fail(&mut self, now: Instant, longest: Duration) {
        let pause = (FIRST_PAUSE * (1 << self.failures.min(16))).min(longest);
        self.failures += 1;
        self.until = Some(now + pause.mul_f64(1.0 - fastrand::f64() / 2.0));
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.until.is_none_or(|until| now >= until)
    }
}

/// A token bucket that starts full.
#[derive(Debug)]
pub struct TokenBucket {
    capacity: u32,
    /// The time for one token to come back.
    refill: Duration,
    full_at: Option<Instant>,
}

impl TokenBucket {
    pub const fn new(capacity: u32, refill: Duration) -> Self {
        Self { capacity, refill, full_at: None }
    }

    pub fn has_token(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at <= now + self.refill * (self.capacity - 1))
    }

    /// Takes `share` of a token, from 0 to 1. Does nothing if there is none.
    pub fn take(&mut self, now: Instant, share: f64) {
        if self.has_token(now) {
            let from = self.full_at.map_or(now, |full_at| full_at.max(now));
            self.full_at = Some(from + self.refill.mul_f64(share));
        }
    }
}
