//! Decides from the cluster state's version when look-ups have to be made again. Pure.
//!
//! Any change to a pipeline, template or index moves the version, but so do a new field and a
//! moving shard. So the look-ups are repeated in *rounds*: one as soon as the version stands still
//! again, and one every [`ROUND`] while it does not.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::pace::TokenBucket;

pub const VERSION: &str = "/_cluster/state/version";
pub const ROUND: Duration = Duration::from_secs(30);
const EARLY_ROUNDS: u32 = 8;
/// Where the version is hidden, every round is on suspicion, and gets this long for each target.
const HIDDEN_ROUND_PER_TARGET: Duration = Duration::from_secs(1);
/// Up to so many targets, writes wait for the round that follows a change.
const FEW_TARGETS: usize = 64;
/// With more, they use the old answers for this long for each, or all would wait together.
const GRACE_PER_TARGET: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Version {
    version: u64,
    #[serde(default)]
    cluster_uuid: String,
}

pub enum Reading {
    Version(Version),
    /// The credentials may not read it, or the cluster does not offer it.
    Hidden,
    NoAnswer,
}

/// Which answers are still good, by when they were asked for.
#[derive(Clone, Copy, Debug)]
pub struct Freshness {
    /// An older answer is asked for again.
    pub current_from: Instant,
    /// With an older answer, a write waits for the new one.
    pub trusted_from: Instant,
    /// The latest round follows a change on a cluster that is otherwise quiet.
    pub is_quiet: bool,
}

impl Freshness {
    pub fn from(now: Instant) -> Self {
        Self { current_from: now, trusted_from: now, is_quiet: true }
    }
}

pub struct VersionWatch {
    freshness: Freshness,
    seen: Option<Version>,
    /// The version has moved since the latest round began.
    has_moved: bool,
    /// When it was last known that no round was needed.
    confirmed: Instant,
    grace_until: Instant,
    early_rounds: TokenBucket,
    /// False while nothing is written, and so the version is not read.
    is_running: bool,
}

impl VersionWatch {
    pub fn new(now: Instant) -> Self {
        Self {
            freshness: Freshness::from(now),
            seen: None,
            has_moved: false,
            confirmed: now,
            grace_until: now,
            early_rounds: TokenBucket::new(EARLY_ROUNDS, ROUND),
            is_running: false,
        }
    }

    pub fn freshness(&self) -> Freshness {
        self.freshness
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn stop(&mut self) {
        self.is_running = false;
    }

    /// The first reading after a stop. Anything may have happened meanwhile.
    pub fn start(&mut self, now: Instant, reading: Reading) {
        let is_same = matches!(reading, Reading::Version(version) if !self.note(&version));
        if self.has_moved || !is_same {
            self.freshness = Freshness::from(now);
        }
        self.freshness.trusted_from = self.freshness.current_from;
        self.has_moved = false;
        self.confirmed = now;
        self.is_running = true;
    }

    /// `targets` is the number that are being written.
    pub fn handle_reading(&mut self, now: Instant, reading: Reading, targets: usize) {
        let is_still = matches!(&reading, Reading::Version(version) if !self.note(version));
        let period = match reading {
            Reading::Hidden => (HIDDEN_ROUND_PER_TARGET * targets as u32).min(ROUND),
            _ => ROUND,
        };
        if is_still && !self.has_moved {
            self.confirmed = now;
        } else if is_still && self.early_rounds.has_token(now) {
            self.early_rounds.take(now, 1.0);
            let grace = GRACE_PER_TARGET * targets.saturating_sub(FEW_TARGETS) as u32;
            self.begin_round(now, grace.min(ROUND));
            self.freshness.is_quiet = true;
        } else if now >= self.confirmed + period {
            self.begin_round(now, ROUND);
            self.freshness.is_quiet = false;
        }
        if now >= self.grace_until {
            self.freshness.trusted_from = self.freshness.current_from;
        }
    }

    fn begin_round(&mut self, now: Instant, grace: Duration) {
        self.freshness.trusted_from = self.freshness.current_from;
        self.freshness.current_from = now;
        self.has_moved = false;
        self.confirmed = now;
        self.grace_until = now + grace;
    }

    /// Tells whether `version` is news. One node may be a little behind another.
    fn note(&mut self, version: &Version) -> bool {
        let is_known = |seen: &Version| {
            version.version <= seen.version && version.cluster_uuid == seen.cluster_uuid
        };
        let is_news = !self.seen.as_ref().is_some_and(is_known);
        if is_news {
            self.seen = Some(version.clone());
            self.has_moved = true;
        }
        is_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLL: Duration = Duration::from_secs(2);

    fn version(version: u32) -> Reading {
        Reading::Version(Version { version: version.into(), cluster_uuid: "c".into() })
    }

    /// The seconds at which rounds begin in 10 minutes, and whether writes wait for each.
    fn rounds(targets: usize, reading: impl Fn(u32) -> Reading) -> Vec<(u32, bool)> {
        let start = Instant::now();
        let mut watch = VersionWatch::new(start);
        watch.start(start, reading(0));
        let poll = |n| {
            let now = start + POLL * n;
            watch.handle_reading(now, reading(2 * n), targets);
            let Freshness { current_from, trusted_from, .. } = watch.freshness();
            (current_from == now).then_some((2 * n, trusted_from == now))
        };
        (1..=300).filter_map(poll).collect()
    }

    #[test]
    fn a_burst_of_changes_costs_one_round_as_soon_as_it_is_over() {
        let burst = |second: u32| version(second.clamp(100, 106));
        assert_eq!(rounds(10, burst), [(108, true)]);
        assert_eq!(rounds(1000, burst), [(108, false)]);
    }

    #[test]
    fn a_lagging_node_or_a_lost_poll_costs_no_round() {
        assert_eq!(rounds(10, |second| version(if second % 4 == 0 { 7 } else { 6 })), []);
        let lossy = |second| if second % 10 == 2 { Reading::NoAnswer } else { version(7) };
        assert_eq!(rounds(10, lossy), []);
    }

    #[test]
    fn a_busy_cluster_gets_about_one_round_a_period() {
        let busy = rounds(10, version);
        assert_eq!((busy.len(), busy.iter().any(|(_, waits)| *waits)), (20, false));
        assert_eq!(rounds(10, |_| Reading::NoAnswer).len(), 20);
        let fitful = rounds(10, |second| version(second / 6)).len();
        assert!((20..=20 + 2 * EARLY_ROUNDS as usize).contains(&fitful), "{fitful}");
    }

    #[test]
    fn without_a_version_about_one_target_a_second_is_looked_up() {
        let count = |targets| rounds(targets, |_| Reading::Hidden).len();
        assert_eq!([1, 10, 1000].map(count), [300, 60, 20]);
    }

    #[test]
    fn after_a_stop_only_the_same_version_keeps_the_answers() {
        for (reading, keeps) in [(version(1), true), (version(2), false), (Reading::Hidden, false)]
        {
            let start = Instant::now();
            let mut watch = VersionWatch::new(start);
            watch.start(start, version(1));
            watch.stop();
            watch.start(start + ROUND, reading);
            assert_eq!(watch.freshness().trusted_from == start, keeps);
        }
    }
}
