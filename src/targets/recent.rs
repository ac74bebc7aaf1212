//! When each target was last written to, so that a search lease can end on a write.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use serde_json::Value;
use wildmatch::WildMatchPattern;

use crate::bulk::read_time_value;

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_NAME_BYTES: usize = 512;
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
    names: Option<Vec<WildMatchPattern<'*', '\0'>>>,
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
            && !recent.any(|(name, _)| scope.has(name))
    }
}

impl Scope {
    /// `state` is the cluster state's part about `searched`, if it could be read.
    pub fn read(asked: Instant, searched: &str, state: Option<&Value>) -> Self {
        let indices = state.and_then(|state| state["metadata"]["indices"].as_object());
        let mut names: Vec<_> = searched.split(',').collect();
        let mut refresh = DEFAULT_REFRESH;
        for (name, index) in indices.into_iter().flatten() {
            let interval = index["settings"]["index"]["refresh_interval"].as_str();
            refresh = refresh.max(interval.and_then(read_time_value).unwrap_or_default());
            names.push(name);
            names.extend(
                index["aliases"].as_array().into_iter().flatten().filter_map(Value::as_str),
            );
        }
        let is_known = state.is_some() && searched != "_all" && !searched.contains('<');
        Self {
            names: is_known.then(|| names.into_iter().map(WildMatchPattern::new).collect()),
            delay: refresh.saturating_add(REFRESH_SLACK),
            asked,
        }
    }

    fn has(&self, written: &str) -> bool {
        let backs_it =
            |index: &str| index.strip_prefix(".ds-").is_some_and(|it| it.starts_with(written));
        self.names.as_ref().is_none_or(|names| {
            names.iter().any(|name| name.matches(written) || backs_it(&name.pattern()))
        })
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_write_by_any_name_is_unseen_until_its_index_has_refreshed() {
        let index =
            json!({"aliases": ["jobs"], "settings": {"index": {"refresh_interval": "30s"}}});
        let state = json!({"metadata": {"indices": {"q-1": index, ".ds-events-000001": {}}}});
        let start = Instant::now();
        let read = start + Duration::from_secs(1);
        let scope = Scope::read(read, "q-*,recent", Some(&state));
        for (name, is_its) in [
            ("q-1", true),
            ("q-2", true),
            ("jobs", true),
            ("events", true),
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
            assert!(!writes.are_all_seen(&Scope::read(read, "q-*", None), start));
            writes.note(read, "new");
            assert!(!writes.are_all_seen(&scope, start + Duration::from_secs(60)));
        }
    }
}
