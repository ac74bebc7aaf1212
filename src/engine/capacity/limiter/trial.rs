//! An A/B test of one parameter: is a neighbouring value better than the settled one?
//!
//! Readings under the settled value and under the changed one alternate, so that a drift in the
//! load or in the cluster hits both alike. A clear difference decides at once; an unclear one is
//! measured again, for longer.

const MAX_PAIRS: u32 = 3;
/// With more noise than this, a single pair of readings cannot accept a value.
const QUIET: f64 = 0.08;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Parameter {
    Slots,
    /// The shards that a steered batch is spread over.
    Spread,
    BatchBytes,
}

/// One value for each [`Parameter`].
pub type PerParameter<T> = [T; 3];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Direction {
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Step {
    Small,
    /// Follows a step that gained much.
    Large,
    /// Follows a step that gained too little to keep. Where the round trip dominates, small gains
    /// add up, so a far larger value can still be worth it.
    Max,
}

#[derive(Debug, PartialEq)]
pub enum Conclusion {
    Unclear,
    /// With the mean gain, as the natural logarithm of a ratio of goodputs.
    Keep(f64),
    Drop(f64),
}

#[derive(Debug)]
pub struct Trial {
    pub parameter: Parameter,
    pub direction: Direction,
    pub step: Step,
    pairs: u32,
    has_seen_outlier: bool,
    /// The sum of the gains, each weighted by the length of its readings.
    weighted_gain: f64,
    weight: f64,
}

impl Trial {
    pub fn new(parameter: Parameter, direction: Direction, step: Step) -> Self {
        Self {
            parameter,
            direction,
            step,
            pairs: 0,
            has_seen_outlier: false,
            weighted_gain: 0.0,
            weight: 0.0,
        }
    }

    pub fn factor(&self) -> f64 {
        match self.step {
            Step::Small => 1.5,
            Step::Large => 2.5,
            Step::Max => 4.0,
        }
    }

    /// How many times longer than the shortest its next readings should be.
    pub fn length(&self) -> u32 {
        self.pairs + 1
    }

    fn needed_gain(&self) -> f64 {
        match (self.parameter, self.direction, self.step) {
            // Neither direction is preferred, so the size stays unless another is better.
            (Parameter::BatchBytes, ..) => 0.02,
            // Growth has to pay for its queueing, or proxies on one cluster would outbid each other.
            (_, Direction::Up, Step::Max) => 0.06,
            (_, Direction::Up, _) => 0.04,
            (_, Direction::Down, _) => -0.015,
        }
    }

    /// Adds one pair of readings. `change` is the ratio of the tried value to the settled one.
    /// `noise` is the usual difference between two of the shortest readings of one setting.
    pub fn weigh(&mut self, gain: f64, change: f64, noise: f64) -> Conclusion {
        // A gain well above the change in the setting is probably an outlier: measure again.
        let most = change.ln().abs();
        if gain > most * 1.5 && !std::mem::replace(&mut self.has_seen_outlier, true) {
            return Conclusion::Unclear;
        }
        let gain = gain.clamp(-most, most);
        self.weighted_gain += gain * f64::from(self.length());
        self.weight += f64::from(self.length());
        self.pairs += 1;
        let gain = self.weighted_gain / self.weight;
        let lead = gain - self.needed_gain();
        let margin = 2.0 * noise / self.weight.sqrt();
        // Growth must win by a margin, or noise would ratchet the settings up.
        let bar = if self.needed_gain() > 0.0 { margin / 2.0 } else { 0.0 };
        match lead {
            _ if self.pairs == 1 && noise > QUIET && lead > 0.0 => Conclusion::Unclear,
            _ if lead.abs() < margin && self.pairs < MAX_PAIRS => Conclusion::Unclear,
            _ if lead >= bar => Conclusion::Keep(gain),
            _ => Conclusion::Drop(gain),
        }
    }
}
