//! What is counted while a load runs, and the figures made of it.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::shipper::{Api, Errors, Fate, add_errors};

const TICK: Duration = Duration::from_millis(100);
/// Ticks are joined until a timeline has no more points than this.
const MOMENTS: usize = 40;
/// With fewer, the gaps between requests would look like stalls.
const REQUESTS_PER_MOMENT: usize = 10;
const PERCENTILES: [f64; 11] = [0.0, 25.0, 50.0, 75.0, 90.0, 95.0, 98.0, 99.0, 99.5, 99.9, 99.99];

/// Counts are of documents, or of searches, unless named otherwise.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures {
    pub title: String,
    /// What is counted: `documents` or `searches`.
    pub unit: &'static str,
    pub seconds: f64,
    pub documents_per_second: f64,
    /// Not counting retries.
    pub requests: u64,
    pub acknowledged: u64,
    /// Refused, and known not to be written.
    pub failed: u64,
    /// Never acknowledged, but possibly written.
    pub unknown: u64,
    /// Due in an open loop, but no writer came free before the end.
    pub unsent: u64,
    /// To the end of a request's last attempt, from its first or, in an open loop, from when it was due.
    pub latency_ms: Latency,
    /// Pairs of a percentile and its latency, as far as there were requests enough to tell.
    pub percentiles_ms: Vec<(f64, f64)>,
    pub timeline: Vec<Moment>,
    pub errors: Errors,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

/// The stretch of a run that ends at `second`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Moment {
    pub second: f64,
    pub documents_per_second: f64,
}

#[derive(Clone)]
pub(crate) struct Tally {
    pub elapsed: Duration,
    pub requests: u64,
    pub acknowledged: u64,
    pub failed: u64,
    pub unknown: u64,
    pub unsent: u64,
    pub errors: Errors,
    /// In microseconds.
    latency: Histogram<u64>,
    /// Documents acknowledged in each [`TICK`].
    ticks: Vec<u64>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            elapsed: Duration::ZERO,
            requests: 0,
            acknowledged: 0,
            failed: 0,
            unknown: 0,
            unsent: 0,
            errors: Errors::new(),
            latency: Histogram::new_with_max(100_000_000_000, 3).expect("valid bounds"),
            ticks: Vec::new(),
        }
    }
}

impl Tally {
    /// A request that ended `at` that time since the start.
    pub fn record(&mut self, at: Duration, latency: Duration, fates: &[Fate]) {
        let count = |wanted| fates.iter().filter(|fate| **fate == wanted).count() as u64;
        let acknowledged = count(Fate::Acknowledged);
        self.requests += 1;
        self.acknowledged += acknowledged;
        self.failed += count(Fate::NotWritten);
        self.unknown += count(Fate::Unknown);
        self.record_wait(latency, 1);
        self.add_to_tick((at.as_millis() / TICK.as_millis()) as usize, acknowledged);
    }

    pub fn record_wait(&mut self, latency: Duration, requests: u64) {
        self.latency.saturating_record_n(latency.as_micros() as u64, requests);
    }

    fn add_to_tick(&mut self, tick: usize, acknowledged: u64) {
        self.ticks.resize(self.ticks.len().max(tick + 1), 0);
        self.ticks[tick] += acknowledged;
    }

    /// Documents whose request is over.
    pub fn ended(&self) -> u64 {
        self.acknowledged + self.failed + self.unknown
    }

    /// Takes in a load that ran at the same time.
    pub fn add(&mut self, other: &Self) {
        self.elapsed = self.elapsed.max(other.elapsed);
        self.requests += other.requests;
        self.acknowledged += other.acknowledged;
        self.failed += other.failed;
        self.unknown += other.unknown;
        self.unsent += other.unsent;
        add_errors(&mut self.errors, other.errors.clone());
        self.latency.add(&other.latency).expect("the same bounds");
        other.ticks.iter().enumerate().for_each(|(tick, count)| self.add_to_tick(tick, *count));
    }

    pub fn figures(&self, title: String, api: Api) -> Figures {
        let millis = |percentile| self.latency.value_at_percentile(percentile) as f64 / 1e3;
        let seconds = self.elapsed.as_secs_f64();
        Figures {
            title,
            unit: if api == Api::Search { "searches" } else { "documents" },
            seconds,
            documents_per_second: self.acknowledged as f64 / seconds,
            requests: self.requests,
            acknowledged: self.acknowledged,
            failed: self.failed,
            unknown: self.unknown,
            unsent: self.unsent,
            latency_ms: Latency {
                p50: millis(50.0),
                p90: millis(90.0),
                p99: millis(99.0),
                max: millis(100.0),
            },
            percentiles_ms: (PERCENTILES.into_iter())
                .filter(|percentile| {
                    *percentile <= 50.0 || (100.0 - percentile) * self.latency.len() as f64 >= 100.0
                })
                .map(|percentile| (percentile, millis(percentile)))
                .collect(),
            timeline: self.timeline(),
            errors: self.errors.clone(),
        }
    }

    /// The last stretch takes the remainder, since a short one would show as a spike or a dip.
    fn timeline(&self) -> Vec<Moment> {
        let ticks = self.elapsed.div_duration_f64(TICK) as usize;
        let most = (self.requests as usize / REQUESTS_PER_MOMENT).clamp(1, MOMENTS);
        let width = ticks.div_ceil(most).max(1);
        let (moments, step) = ((ticks / width).max(1), TICK.as_secs_f64() * width as f64);
        let moment = |number: usize| {
            let rest = self.ticks.iter().skip(number * width);
            let (second, acknowledged): (f64, u64) = match number + 1 == moments {
                true => (self.elapsed.as_secs_f64(), rest.sum()),
                false => (step * (number + 1) as f64, rest.take(width).sum()),
            };
            let length = second - step * number as f64;
            Moment { second, documents_per_second: acknowledged as f64 / length }
        };
        (0..moments).map(moment).collect()
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { title, unit, seconds, requests, acknowledged, failed, unknown, unsent, .. } =
            self;
        let (rate, Latency { p50, p90, p99, max }) = (self.documents_per_second, self.latency_ms);
        writeln!(out, "{title}")?;
        writeln!(out, "  throughput  {rate:.0} {unit}/s, {requests} requests in {seconds:.1} s")?;
        writeln!(
            out,
            "  latency     p50 {p50:.2} ms, p90 {p90:.2} ms, p99 {p99:.2} ms, max {max:.2} ms"
        )?;
        writeln!(
            out,
            "  {unit:<12}{acknowledged} acknowledged, {failed} failed, {unknown} unknown"
        )?;
        if *unsent > 0 {
            writeln!(out, "  behind      {unsent} {unit} fell due and were never sent")?;
        }
        self.errors
            .iter()
            .try_for_each(|(error, count)| writeln!(out, "  error       {count} × {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_load_has_a_flat_timeline_to_its_end() {
        let mut tally = Tally { elapsed: Duration::from_millis(10_050), ..Tally::default() };
        for step in 0..1005 {
            tally.record(
                Duration::from_millis(step * 10),
                TICK,
                &[Fate::Acknowledged, Fate::Unknown],
            );
        }
        let timeline = tally.timeline();
        assert_eq!((timeline.len(), timeline[32].second), (33, 10.05));
        assert!(timeline.iter().all(|moment| moment.documents_per_second.round() == 100.0));
    }
}
