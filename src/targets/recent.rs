//! When each target was last written to, so that a search lease can end on a write.

use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use lru::LruCache;
use wildmatch::WildMatchPattern;

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_NAME_BYTES: usize = 512;
/// A scope with more wildcards, or more other names, takes any write for its own.
const MAX_PATTERNS: usize = 16;
const MAX_HASHES: usize = 8192;
const DEFAULT_REFRESH: Duration = Duration::from_secs(1);
/// Added to the refresh interval: a refresh takes time, and replicas refresh on their own schedule.
const REFRESH_SLACK: Duration = Duration::from_secs(2);

pub struct RecentWrites {
    by_name: LruCache<Box<str>, Instant>,
    /// The last write that may have gone to any index.
    anywhere: Option<Instant>,
    /// The last write to a new name, which a template may have put behind any alias.
    new_name: Option<Instant>,
}

/// The indices that a search reads, by all of their names.
#[derive(Debug)]
pub struct Scope {
    /// `None` if they are not known, so that any write may be to one of them.
    names: Option<Names>,
    /// How long a write may take to become searchable. It may be too long to add to a clock.
    delay: Duration,
    pub asked: Instant,
}

impl Default for RecentWrites {
    fn default() -> Self {
        Self { by_name: LruCache::new(MAX_NAMES), anywhere: None, new_name: None }
    }
}

impl RecentWrites {
    pub fn note(&mut self, now: Instant, name: &str) {
        if name.contains(['*', '<']) || name.len() > MAX_NAME_BYTES {
            self.note_anywhere(now);
        } else if let Some(last) = self.by_name.get_mut(name) {
            *last = now;
        } else {
            let forgotten = self.by_name.push(name.into(), now).map(|(_, written)| written);
            (self.anywhere, self.new_name) = (self.anywhere.max(forgotten), Some(now));
        }
    }

    pub fn note_anywhere(&mut self, now: Instant) {
        self.anywhere = Some(now);
    }

    /// Records a change after which any name may resolve to other indices.
    pub fn note_redefinition(&mut self, now: Instant) {
        self.by_name.clear();
        (self.anywhere, self.new_name) = (Some(now), Some(now));
    }

    pub fn may_have_outgrown(&self, scope: &Scope) -> bool {
        self.new_name.is_some_and(|written| written >= scope.asked)
    }

    /// Whether a search that began at `asked` has seen every write so far.
    pub fn are_all_seen(&self, scope: &Scope, asked: Instant) -> bool {
        let may_be_unseen =
            |written: Instant| asked.saturating_duration_since(written) <= scope.delay;
        let mut recent = self.by_name.iter().take_while(|(_, written)| may_be_unseen(**written));
        !self.may_have_outgrown(scope)
            && !self.anywhere.is_some_and(may_be_unseen)
            && !recent.any(|(name, _)| scope.names.as_ref().is_none_or(|names| names.has(name)))
    }
}

impl Scope {
    /// `found` has the names of the indices and aliases behind `searched`, if they are known, and
    /// `refresh` the longest interval that any of them sets.
    pub fn new(
        asked: Instant,
        searched: &str,
        found: Option<&[Box<str>]>,
        refresh: Duration,
    ) -> Self {
        let found = found.filter(|_| searched != "_all" && !searched.contains('<'));
        Self {
            names: found.and_then(|found| Names::new(searched, found)),
            delay: refresh.max(DEFAULT_REFRESH).saturating_add(REFRESH_SLACK),
            asked,
        }
    }
}

/// A set of names, in which a look-up costs little however many indices a search reads.
#[derive(Debug)]
struct Names {
    patterns: Vec<WildMatchPattern<'*', '\0'>>,
    /// Of the names that no pattern matches, sorted. A collision only ends a lease early.
    hashes: Box<[u64]>,
}

impl Names {
    /// `None` if the set would be too large.
    fn new(searched: &str, found: &[Box<str>]) -> Option<Self> {
        let (patterns, exact): (Vec<_>, Vec<_>) =
            searched.split(',').partition(|name| name.contains('*'));
        if patterns.len() > MAX_PATTERNS {
            return None;
        }
        let patterns: Vec<_> = patterns.into_iter().map(WildMatchPattern::new).collect();
        let names = exact.into_iter().chain(found.iter().map(|name| &**name));
        let mut hashes: Vec<_> = names
            .flat_map(|name| possible_streams(name).chain([name]))
            .filter(|name| !patterns.iter().any(|pattern| pattern.matches(name)))
            .map(hash)
            .collect();
        hashes.sort_unstable();
        hashes.dedup();
        (hashes.len() <= MAX_HASHES).then(|| Self { patterns, hashes: hashes.into() })
    }

    fn has(&self, written: &str) -> bool {
        self.hashes.binary_search(&hash(written)).is_ok()
            || self.patterns.iter().any(|pattern| pattern.matches(written))
    }
}

/// The data streams that `index` may back. Their name is followed by a date, a generation or both.
fn possible_streams(index: &str) -> impl Iterator<Item = &str> {
    let rest = index.strip_prefix(".ds-").unwrap_or_default();
    rest.match_indices('-').map(|(end, _)| &rest[..end])
}

fn hash(name: &str) -> u64 {
    FixedState::default().hash_one(name)
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    #[test]
    fn a_write_by_any_name_is_unseen_until_its_index_has_refreshed() {
        let found =
            ["q-1", "jobs", ".ds-events-000001", ".ds-logs-a-2027.01.02-000001"].map(Box::from);
        let start = Instant::now();
        let read = start + Duration::from_secs(1);
        let scope = Scope::new(read, "q-*,recent", Some(&found), Duration::from_secs(30));
        for (name, is_its) in [
            ("q-1", true),
            ("q-2", true),
            ("jobs", true),
            ("events", true),
            ("logs-a", true),
            ("recent", true),
            ("<q{now/d}>", true),
            ("other", false),
        ] {
            let mut writes = RecentWrites::default();
            writes.note(start, name);
            assert_eq!(
                writes.are_all_seen(&scope, start + Duration::from_secs(31)),
                !is_its,
                "{name}"
            );
            assert!(writes.are_all_seen(&scope, start + Duration::from_secs(33)));
            assert!(!writes.are_all_seen(&Scope::new(read, "q-*", None, Duration::ZERO), start));
            writes.note(read, "new");
            assert!(!writes.are_all_seen(&scope, start + Duration::from_secs(60)));
        }
    }

    #[test]
    fn a_scope_keeps_only_what_its_patterns_miss_and_else_takes_any_write_for_its_own() {
        let found: Vec<_> = (0..=MAX_HASHES).map(|n| format!("q-{n}").into()).collect();
        let kept = |searched: &str| Names::new(searched, &found).map(|names| names.hashes.len());
        assert_eq!(kept("q-*,other"), Some(1));
        assert_eq!(kept("alias"), None);
        assert_eq!(kept(&["q-*"; MAX_PATTERNS + 1].join(",")), None);
    }
}
