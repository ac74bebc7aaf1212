//! Which AWS credentials to sign with, and when to load new ones. Pure.
#![deny(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

/// Amazon offers the next credentials of a role at least this long before the old ones expire.
const LEAD: Duration = Duration::from_secs(5 * 60);
/// Credentials with no expiry may still be replaced in their file.
const UNDATED_REFRESH: Duration = Duration::from_secs(5 * 60);
/// A call takes a while to arrive, and clocks differ.
const MARGIN: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(10);
/// Keeps a far expiry from overflowing the clock.
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Cache<C> {
    /// The credentials, or why there are none.
    current: Result<C, String>,
    usable_until: Option<Instant>,
    load_at: Instant,
    back_off: Duration,
}

impl<C: Clone + PartialEq> Cache<C> {
    pub fn new(now: Instant) -> Self {
        let current = Err("none were loaded yet".into());
        Self { current, usable_until: None, load_at: now, back_off: FIRST_RETRY }
    }

    pub fn get(&self, now: Instant) -> Result<C, String> {
        match &self.current {
            Ok(_) if self.usable_until.is_some_and(|until| now >= until) => {
                Err("those that were found have expired".into())
            }
            current => current.clone(),
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.load_at
    }

    /// `life` is how long they have left, if they expire.
    pub fn handle_loaded(&mut self, now: Instant, credentials: C, life: Option<Duration>) {
        let life = life.map(|life| life.min(LONGEST_LIFE).saturating_sub(MARGIN));
        let wait = life.map_or(UNDATED_REFRESH, |life| life.saturating_sub(LEAD).max(life / 2));
        self.current = Ok(credentials);
        self.usable_until = life.map(|life| now + life);
        self.load_at = now + wait.max(FIRST_RETRY);
        self.back_off = FIRST_RETRY;
    }

    /// Credentials that are still good stay in use.
    pub fn handle_failure(&mut self, now: Instant, cause: String) {
        if self.get(now).is_err() {
            self.current = Err(cause);
        }
        self.load_at = now + self.back_off;
        self.back_off = (self.back_off * 2).min(LAST_RETRY);
    }

    /// Amazon has said that `credentials` have expired. Newer ones are not affected.
    pub fn handle_expired(&mut self, now: Instant, credentials: &C) {
        if self.current.as_ref() == Ok(credentials) {
            self.usable_until = Some(now);
            self.load_at = self.load_at.min(now + FIRST_RETRY);
        }
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    /// A cache that has loaded `a` at second 0, and the time at a given second.
    fn loaded(life: Option<u64>) -> (Cache<char>, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let mut cache = Cache::new(start);
        assert!(cache.is_due(start) && cache.get(start).is_err());
        cache.handle_loaded(start, 'a', life.map(Duration::from_secs));
        (cache, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn new_ones_are_due_while_the_old_ones_still_serve() {
        for (life, due) in [(Some(3600), 3290), (Some(70), 30), (None, 300)] {
            let (cache, at) = loaded(life);
            assert!(!cache.is_due(at(due - 1)) && cache.is_due(at(due)), "{life:?}");
            assert_eq!(cache.get(at(due)), Ok('a'));
        }
    }

    #[test]
    fn a_failure_backs_off_and_shows_only_once_the_old_ones_have_expired() {
        let (mut cache, at) = loaded(Some(3600));
        for (now, due) in [(3300, 3301), (3301, 3303), (3303, 3307), (3307, 3315), (3315, 3325)] {
            cache.handle_failure(at(now), "down".into());
            assert!(!cache.is_due(at(due - 1)) && cache.is_due(at(due)), "{now}");
        }
        assert_eq!(cache.get(at(3589)), Ok('a'));
        assert!(cache.get(at(3590)).is_err());
        cache.handle_failure(at(3590), "down".into());
        assert_eq!(cache.get(at(3590)), Err("down".into()));
    }

    #[test]
    fn amazons_word_ends_only_the_credentials_that_it_is_about() {
        let (mut cache, at) = loaded(None);
        cache.handle_expired(at(5), &'z');
        assert_eq!((cache.get(at(6)), cache.is_due(at(6))), (Ok('a'), false));
        cache.handle_expired(at(5), &'a');
        assert!(cache.get(at(5)).is_err() && cache.is_due(at(6)));
    }
}
