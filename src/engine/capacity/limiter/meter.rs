//! Measures goodput under one setting of the limiter.
//!
//! Counting replies over a short window is crude when a few large batches make up the window. So
//! this uses Little's law: goodput is the mean bytes in flight over their mean latency.

use std::time::{Duration, Instant};

use super::trial::{Parameter, PerParameter};

const MIN_WINDOW: Duration = Duration::from_millis(100);
const MIN_ROUND_TRIPS: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Bytes per second.
    pub goodput: f64,
    pub usage: PerParameter<Usage>,
}

/// How much of one limit the load has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub peak: usize,
    /// Whether the limit held the load back at some point.
    pub was_limited: bool,
}

struct Window {
    start: Instant,
    byte_seconds_in_flight: f64,
    byte_seconds_replied: f64,
    replied_bytes: f64,
    served_bytes: f64,
    usage: PerParameter<Usage>,
}

pub struct Meter {
    /// When the setting last changed. Batches sent earlier are not counted.
    since: Instant,
    /// Batches sent since then that are back. The window opens after one for each slot in use.
    settling: usize,
    peak_slots: usize,
    window: Option<Window>,
    bytes_in_flight: usize,
    last_change: Instant,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            settling: 0,
            peak_slots: 0,
            window: None,
            bytes_in_flight: 0,
            last_change: now,
        }
    }

    pub fn restart(&mut self, now: Instant) {
        (self.since, self.settling, self.peak_slots, self.window) = (now, 0, 0, None);
    }

    /// For how long nothing has been in flight.
    pub fn idle_time(&self, now: Instant) -> Duration {
        if self.bytes_in_flight == 0 {
            now.duration_since(self.last_change)
        } else {
            Duration::ZERO
        }
    }

    pub fn set_bytes_in_flight(&mut self, now: Instant, bytes: usize) {
        if let Some(window) = &mut self.window {
            let seconds = now.duration_since(self.last_change).as_secs_f64();
            window.byte_seconds_in_flight += self.bytes_in_flight as f64 * seconds;
        }
        (self.bytes_in_flight, self.last_change) = (bytes, now);
    }

    pub fn note(&mut self, parameter: Parameter, Usage { peak, was_limited }: Usage) {
        if parameter == Parameter::Slots {
            self.peak_slots = self.peak_slots.max(peak);
        }
        if let Some(window) = &mut self.window {
            let usage = &mut window.usage[parameter as usize];
            *usage =
                Usage { peak: usage.peak.max(peak), was_limited: usage.was_limited || was_limited };
        }
    }

    /// Counts a batch that is back, and returns a reading once the window is `stretch` times the
    /// shortest. `served` is the part that needs no retry. Call [`Self::set_bytes_in_flight`] first.
    pub fn record(
        &mut self,
        now: Instant,
        sent_at: Instant,
        bytes: usize,
        served: f64,
        stretch: u32,
    ) -> Option<Reading> {
        if sent_at < self.since {
            return None;
        }
        let Some(window) = &mut self.window else {
            // Skip the first round trip after a change: it waits in the queue of the old setting.
            self.settling += 1;
            self.window = (self.settling >= self.peak_slots).then(|| Window::new(now));
            return None;
        };
        window.replied_bytes += bytes as f64;
        window.served_bytes += bytes as f64 * served;
        window.byte_seconds_replied += bytes as f64 * now.duration_since(sent_at).as_secs_f64();
        let latency = window.byte_seconds_replied / window.replied_bytes;
        let length = now.duration_since(window.start);
        let shortest = MIN_WINDOW.as_secs_f64().max(MIN_ROUND_TRIPS * latency);
        if !(latency > 0.0 && length.as_secs_f64() >= shortest * f64::from(stretch)) {
            return None;
        }
        let in_flight = window.byte_seconds_in_flight / length.as_secs_f64();
        let goodput = in_flight / latency * window.served_bytes / window.replied_bytes;
        let reading = Reading { goodput, usage: window.usage };
        *window = Window::new(now);
        Some(reading)
    }
}

impl Window {
    fn new(start: Instant) -> Self {
        Self {
            start,
            byte_seconds_in_flight: 0.0,
            byte_seconds_replied: 0.0,
            replied_bytes: 0.0,
            served_bytes: 0.0,
            usage: PerParameter::default(),
        }
    }
}
