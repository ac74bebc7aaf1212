//! The ids of actions whose success no client has heard of, kept for their re-send.
//!
//! An id is either in here or with one request, never both. So identical documents that are sent
//! on purpose never share one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::payload::Payload;
use crate::bulk::{Digest, Id, Identity};

const LIFETIME: Duration = Duration::from_secs(10 * 60);

/// What one entry takes in both maps, with their slack.
pub const BYTES_PER_ENTRY: usize = 192;

struct Entry {
    fingerprint: Digest,
    target: Arc<str>,
    expires: Instant,
}

/// One client's entries. Serial numbers grow with time.
#[derive(Default)]
struct Book {
    by_age: BTreeMap<u64, Entry>,
    by_fingerprint: BTreeMap<(Digest, u64), Id>,
}

impl Book {
    fn drop_oldest(&mut self) {
        if let Some((serial, entry)) = self.by_age.pop_first() {
            self.by_fingerprint.remove(&(entry.fingerprint, serial));
        }
    }

    fn take(&mut self, fingerprint: Digest) -> Option<Id> {
        let (&key, &id) =
            self.by_fingerprint.range((fingerprint, 0)..=(fingerprint, u64::MAX)).next()?;
        self.by_fingerprint.remove(&key);
        self.by_age.remove(&key.1);
        Some(id)
    }
}

pub(super) struct Resends {
    books: BTreeMap<Digest, Book>,
    capacity: usize,
    next_serial: u64,
}

impl Resends {
    pub fn new(capacity: usize) -> Self {
        Self { books: BTreeMap::new(), capacity, next_serial: 0 }
    }

    pub fn len(&self) -> usize {
        self.books.values().map(|book| book.by_age.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.books.is_empty()
    }

    pub fn expects(&self, payload: &Payload) -> bool {
        payload.actions.has_unnamed && self.books.contains_key(&payload.client.key)
    }

    /// Keeps the ids of the actions at `positions`. Returns how many entries had to make room.
    pub fn remember(
        &mut self,
        now: Instant,
        payload: &Payload,
        positions: impl Iterator<Item = usize>,
    ) -> usize {
        let mut ids =
            positions.filter_map(|position| Some((position, payload.id(position)?))).peekable();
        if ids.peek().is_none() {
            return 0;
        }
        let names: Vec<Arc<str>> =
            payload.actions.targets.iter().map(|it| (*it.name).into()).collect();
        let book = self.books.entry(payload.client.key).or_default();
        for (position, id) in ids {
            let fingerprint = payload.fingerprints()[position];
            let target = names[payload.actions.list[position].target()].clone();
            book.by_age
                .insert(self.next_serial, Entry { fingerprint, target, expires: now + LIFETIME });
            book.by_fingerprint.insert((fingerprint, self.next_serial), id);
            self.next_serial += 1;
        }
        self.evict()
    }

    /// The largest book pays, so that one client's flood cannot push out another's entries.
    fn evict(&mut self) -> usize {
        let excess = self.len().saturating_sub(self.capacity);
        let mut left = excess;
        while left > 0
            && let Some(book) = self.books.values_mut().max_by_key(|book| book.by_age.len())
        {
            let share = left.min(book.by_age.len().div_ceil(2));
            (0..share).for_each(|_| book.drop_oldest());
            left -= share;
        }
        self.drop_empty_books();
        excess
    }

    /// Takes out the ids that an earlier send of the payload's actions used.
    pub fn borrow(&mut self, payload: &Payload) -> Vec<(usize, Id)> {
        if !self.expects(payload) {
            return Vec::new();
        }
        let book = self.books.entry(payload.client.key).or_default();
        let ids = (payload.actions.list.iter().zip(payload.fingerprints()).enumerate())
            .filter(|(_, (action, _))| matches!(action.identity, Identity::Unnamed { .. }))
            .filter_map(|(position, (_, fingerprint))| Some((position, book.take(*fingerprint)?)))
            .collect();
        if book.by_age.is_empty() {
            self.books.remove(&payload.client.key);
        }
        ids
    }

    pub fn expire(&mut self, now: Instant) {
        for book in self.books.values_mut() {
            while book.by_age.first_key_value().is_some_and(|(_, entry)| entry.expires <= now) {
                book.drop_oldest();
            }
        }
        self.drop_empty_books();
    }

    pub fn forget(&mut self, is_gone: impl Fn(&str) -> bool) {
        for book in self.books.values_mut() {
            for (serial, entry) in book.by_age.extract_if(.., |_, entry| is_gone(&entry.target)) {
                book.by_fingerprint.remove(&(entry.fingerprint, serial));
            }
        }
        self.drop_empty_books();
    }

    fn drop_empty_books(&mut self) {
        self.books.retain(|_, book| !book.by_age.is_empty());
    }
}
