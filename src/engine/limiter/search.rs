//! Seeks the smallest setting that gives the best goodput, by trying its neighbours.
//!
//! Readings under the setting and under a neighbour alternate, so that a drift in the load or in
//! the cluster hits both alike. A clear difference decides at once; an unclear one is tried again.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::Move;
use super::meter::Reading;

/// As natural logarithms of a ratio of goodputs.
const GAIN_TO_GROW: f64 = 0.05;
const LOSS_TO_SHRINK: f64 = 0.02;
const MAX_PAIRS: u32 = 4;
const REST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Direction {
    Up,
    Down,
}

enum Phase {
    Resting { until: Instant },
    Baseline,
    Probing { baseline: f64 },
}

pub(super) struct Search {
    bounds: RangeInclusive<usize>,
    settled: usize,
    phase: Phase,
    direction: Direction,
    /// The other direction has been tried since the last move.
    is_second_try: bool,
    pairs: u32,
    total_gain: f64,
    /// The usual difference between two readings of one setting.
    noise: f64,
    last_baseline: Option<f64>,
}

impl Search {
    pub fn new(start: usize, bounds: RangeInclusive<usize>) -> Self {
        Self {
            settled: start.clamp(*bounds.start(), *bounds.end()),
            bounds,
            phase: Phase::Baseline,
            direction: Direction::Up,
            is_second_try: false,
            pairs: 0,
            total_gain: 0.0,
            noise: 0.1,
            last_baseline: None,
        }
    }

    pub fn value(&self) -> usize {
        if matches!(self.phase, Phase::Probing { .. }) { self.neighbour() } else { self.settled }
    }

    fn neighbour(&self) -> usize {
        let value = match self.direction {
            Direction::Up => (self.settled * 3).div_ceil(2),
            Direction::Down => self.settled * 2 / 3,
        };
        value.clamp(*self.bounds.start(), *self.bounds.end())
    }

    /// The cluster has rejected work at `in_flight`.
    pub fn cut(&mut self, now: Instant, in_flight: usize) {
        let probe_is_to_blame = self.value() > self.settled && in_flight > self.settled;
        if !probe_is_to_blame {
            self.settled = (self.settled.min(in_flight) * 7 / 10).max(*self.bounds.start());
        }
        self.begin(Direction::Up);
        self.phase = Phase::Resting { until: now + REST };
    }

    pub fn take(&mut self, now: Instant, reading: Reading) -> Option<Move> {
        if let Phase::Probing { baseline } = self.phase {
            self.phase = Phase::Baseline;
            return self.weigh(now, (reading.goodput.max(1.0) / baseline).ln());
        }
        let baseline = reading.goodput.max(1.0);
        if let Some(last) = self.last_baseline.replace(baseline) {
            self.noise += ((baseline / last).ln().abs().min(0.5) - self.noise) / 8.0;
        }
        let is_resting = matches!(self.phase, Phase::Resting { until } if now < until);
        // A limit that nothing reaches says nothing about a higher one.
        if !is_resting && reading.was_limited {
            if self.neighbour() == self.settled {
                self.turn(now);
            } else {
                self.phase = Phase::Probing { baseline };
            }
        }
        None
    }

    fn weigh(&mut self, now: Instant, gain: f64) -> Option<Move> {
        self.pairs += 1;
        self.total_gain += gain;
        let (needed, step) = match self.direction {
            Direction::Up => (GAIN_TO_GROW, Move::GoodputRose),
            Direction::Down => (-LOSS_TO_SHRINK, Move::GoodputFlat),
        };
        let lead = self.total_gain / f64::from(self.pairs) - needed;
        let margin = 2.0 * self.noise / f64::from(self.pairs).sqrt();
        if lead.abs() < margin && self.pairs < MAX_PAIRS {
            return None;
        }
        if lead < 0.0 {
            self.turn(now);
            return None;
        }
        self.settled = self.neighbour();
        self.begin(self.direction);
        // The way back has just been measured.
        self.is_second_try = true;
        Some(step)
    }

    fn turn(&mut self, now: Instant) {
        let has_tried_both = self.is_second_try;
        self.begin(if self.direction == Direction::Up { Direction::Down } else { Direction::Up });
        self.is_second_try = !has_tried_both;
        if has_tried_both {
            self.phase = Phase::Resting { until: now + REST };
        }
    }

    fn begin(&mut self, direction: Direction) {
        (self.direction, self.phase) = (direction, Phase::Baseline);
        (self.pairs, self.total_gain) = (0, 0.0);
        (self.is_second_try, self.last_baseline) = (false, None);
    }
}
