//! The bounds within which the engine works.

use std::ops::RangeInclusive;

#[derive(Clone, Debug)]
pub struct Limits {
    /// The range in which the limiter seeks the number of batches in flight.
    pub in_flight: RangeInclusive<usize>,
    /// Likewise for the size up to which requests are merged. A larger request still goes whole.
    pub batch_bytes: RangeInclusive<usize>,
    /// For the ids that are remembered for re-sends.
    pub resend_bytes: usize,
}
