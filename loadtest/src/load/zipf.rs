//! Zipf's distribution, which is roughly how a shipper's events fall on its indices.

/// Draws the nth of its values, counted from 1, with a chance in proportion to 1/n.
pub struct Zipf {
    cumulative: Vec<f64>,
}

impl Zipf {
    pub fn new(values: usize) -> Self {
        let add = |sum: &mut f64, rank: usize| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        };
        Self { cumulative: (1..=values).scan(0.0, add).collect() }
    }

    /// A position among the values. The same seed gives the same one.
    pub fn draw(&self, seed: u64) -> usize {
        let total = self.cumulative[self.cumulative.len() - 1];
        let point = fastrand::Rng::with_seed(seed).f64() * total;
        self.cumulative.partition_point(|sum| *sum < point)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_seeds_give_each_rank_its_share() {
        let (zipf, mut counts) = (Zipf::new(4), [0; 4]);
        (0..25_000).for_each(|seed| counts[zipf.draw(seed)] += 1);
        for (count, expected) in counts.into_iter().zip([12_000, 6_000, 4_000, 3_000]) {
            assert!(i32::abs(count - expected) < 300, "{counts:?}");
        }
    }
}
