//! Seeks the smallest settings that give the best goodput, by trying their neighbours.
//!
//! Readings under the settled values and under one changed value alternate, so that a drift in the
//! load or in the cluster hits both alike. A clear difference decides at once; an unclear one is
//! measured again.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::Move;
use super::meter::Reading;

/// As natural logarithms of a ratio of goodputs. Growth has to pay for the queueing that it adds,
/// or proxies that share a cluster would outbid one another.
const GAIN_TO_GROW: f64 = 0.04;
const LOSS_TO_SHRINK: f64 = 0.015;
const MAX_PAIRS: u32 = 4;
const SMALL_STEP: f64 = 1.5;
const LARGEST_STEP: f64 = 4.0;
const REST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Dial {
    Slots,
    /// The shards that a steered batch is spread over.
    Spread,
    BatchBytes,
}

/// One value for each [`Dial`].
pub(super) type PerDial<T> = [T; 3];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Direction {
    Up,
    Down,
}

const TRIALS: [(Dial, Direction); 6] = [
    (Dial::Slots, Direction::Up),
    (Dial::Spread, Direction::Up),
    (Dial::BatchBytes, Direction::Up),
    (Dial::Slots, Direction::Down),
    (Dial::Spread, Direction::Down),
    (Dial::BatchBytes, Direction::Down),
];

#[derive(Clone, Copy)]
struct Probe {
    value: usize,
    baseline: f64,
}

struct Trial {
    /// A position in [`TRIALS`].
    kind: usize,
    step: f64,
    pairs: u32,
    total_gain: f64,
    probe: Option<Probe>,
}

impl Trial {
    fn new(kind: usize, step: f64) -> Self {
        Self { kind: kind % TRIALS.len(), step, pairs: 0, total_gain: 0.0, probe: None }
    }
}

pub(super) struct Search {
    bounds: PerDial<RangeInclusive<usize>>,
    settled: PerDial<usize>,
    trial: Trial,
    /// The trials that have failed in a row.
    failures: usize,
    rest_until: Option<Instant>,
    /// The usual difference between two readings of the same settings.
    noise: f64,
    last_baseline: Option<f64>,
    /// Slots from which the cluster has rejected, and until when they are not tried again.
    ceiling: Option<(usize, Instant)>,
}

impl Search {
    pub fn new(start: PerDial<usize>, bounds: PerDial<RangeInclusive<usize>>) -> Self {
        Self {
            settled: std::array::from_fn(|at| {
                start[at].clamp(*bounds[at].start(), *bounds[at].end())
            }),
            bounds,
            trial: Trial::new(0, SMALL_STEP),
            failures: 0,
            rest_until: None,
            noise: 0.05,
            last_baseline: None,
            ceiling: None,
        }
    }

    pub fn value(&self, dial: Dial) -> usize {
        let probe = self.trial.probe.filter(|_| TRIALS[self.trial.kind].0 == dial);
        probe.map_or(self.settled[dial as usize], |probe| probe.value)
    }

    pub fn values(&self) -> PerDial<usize> {
        [Dial::Slots, Dial::Spread, Dial::BatchBytes].map(|dial| self.value(dial))
    }

    /// Moves a dial for a reason other than goodput.
    pub fn set(&mut self, dial: Dial, value: usize) {
        let bounds = &self.bounds[dial as usize];
        self.settled[dial as usize] = value.clamp(*bounds.start(), *bounds.end());
        (self.trial, self.last_baseline) = (Trial::new(self.trial.kind, SMALL_STEP), None);
    }

    /// The cluster's queue was full with `in_flight` batches of ours.
    pub fn cut(&mut self, now: Instant, in_flight: usize, keep_away: Duration) {
        let settled = self.settled[Dial::Slots as usize];
        let probe_is_to_blame =
            self.values().iter().zip(self.settled).any(|(value, settled)| *value > settled);
        self.set(
            Dial::Slots,
            if probe_is_to_blame { settled } else { settled.min(in_flight) * 7 / 10 },
        );
        self.trial = Trial::new(self.trial.kind + usize::from(probe_is_to_blame), SMALL_STEP);
        self.ceiling = Some((in_flight, now + keep_away));
    }

    pub fn take(&mut self, now: Instant, reading: &Reading) -> Option<Move> {
        let goodput = reading.goodput.max(1.0);
        let Some(probe) = self.trial.probe.take() else {
            if let Some(last) = self.last_baseline.replace(goodput) {
                self.noise += ((goodput / last).ln().abs().min(0.5) - self.noise) / 6.0;
            }
            self.start_probe(now, reading);
            return None;
        };
        let (dial, direction) = TRIALS[self.trial.kind];
        self.trial.pairs += 1;
        self.trial.total_gain += (goodput / probe.baseline).ln();
        let gain = self.trial.total_gain / f64::from(self.trial.pairs);
        let lead = gain - if direction == Direction::Up { GAIN_TO_GROW } else { -LOSS_TO_SHRINK };
        let margin = 2.0 * self.noise / f64::from(self.trial.pairs).sqrt();
        if lead.abs() < margin && self.trial.pairs < MAX_PAIRS {
            return None;
        }
        if lead < 0.0 {
            self.fail(now);
            return None;
        }
        // Where goodput follows the setting closely, the best one is still far away.
        let is_far = gain > self.trial.step.ln() / 2.0;
        let step = if is_far { self.trial.step.powi(2).min(LARGEST_STEP) } else { SMALL_STEP };
        self.settled[dial as usize] = probe.value;
        (self.trial, self.failures, self.last_baseline) =
            (Trial::new(self.trial.kind, step), 0, None);
        if is_far {
            self.start_probe(now, reading);
        }
        Some(if gain > GAIN_TO_GROW { Move::GoodputRose } else { Move::GoodputFlat })
    }

    fn start_probe(&mut self, now: Instant, reading: &Reading) {
        while self.rest_until.is_none_or(|until| now >= until) {
            if let Some(value) = self.neighbour(now, reading) {
                self.trial.probe = Some(Probe { value, baseline: reading.goodput.max(1.0) });
                return;
            }
            self.fail(now);
        }
    }

    /// `None` where a change could make no difference.
    fn neighbour(&self, now: Instant, reading: &Reading) -> Option<usize> {
        let (dial, direction) = TRIALS[self.trial.kind];
        let (settled, bounds) = (self.settled[dial as usize], &self.bounds[dial as usize]);
        let usage = reading.usage[dial as usize];
        let mut value = match direction {
            // A limit that nothing reaches says nothing about a higher one.
            Direction::Up if !usage.was_limited => return None,
            Direction::Up => (settled as f64 * self.trial.step).ceil() as usize,
            // Size is left alone until it is what ends a batch: a lower limit would gain nothing.
            Direction::Down
                if usage.peak == 0 || (dial == Dial::BatchBytes && !usage.was_limited) =>
            {
                return None;
            }
            Direction::Down => (settled.min(usage.peak) as f64 / self.trial.step) as usize,
        };
        if let Some((ceiling, _)) = self.ceiling.filter(|(_, until)| now < *until)
            && direction == Direction::Up
        {
            // Both of these add to the cluster's queue.
            value = match dial {
                Dial::Slots => value.min(settled.midpoint(ceiling).max(settled)),
                Dial::Spread => settled,
                Dial::BatchBytes => value,
            };
        }
        Some(value.clamp(*bounds.start(), *bounds.end())).filter(|value| *value != settled)
    }

    fn fail(&mut self, now: Instant) {
        if self.trial.step > SMALL_STEP {
            self.trial = Trial::new(self.trial.kind, SMALL_STEP);
            return;
        }
        self.trial = Trial::new(self.trial.kind + 1, SMALL_STEP);
        self.failures += 1;
        if self.failures == TRIALS.len() {
            (self.failures, self.rest_until) = (0, Some(now + REST));
        }
    }
}
