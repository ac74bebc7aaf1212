//! Keeps an event that can happen thousands of times a second to one log line in ten seconds.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct RateLimitedLog(Mutex<(u64, Option<Instant>)>);

impl RateLimitedLog {
    /// Counts one event. If a line is due, returns how many there were since the last.
    pub fn note(&self) -> Option<u64> {
        let now = Instant::now();
        let (count, quiet_until) = &mut *self.0.lock();
        *count += 1;
        if quiet_until.is_some_and(|until| now < until) {
            return None;
        }
        *quiet_until = Some(now + INTERVAL);
        Some(std::mem::take(count))
    }
}
