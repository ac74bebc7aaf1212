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
struct ClientEntries {
    by_age: BTreeMap<u64, Entry>,
    by_fingerprint: BTreeMap<(Digest, u64), Id>,
}

impl ClientEntries {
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

pub struct Resends {
    clients: BTreeMap<Digest, ClientEntries>,
    capacity: usize,
    next_serial: u64,
}

impl Resends {
    pub fn new(capacity: usize) -> Self {
        Self { clients: BTreeMap::new(), capacity, next_serial: 0 }
    }

    pub fn len(&self) -> usize {
        self.clients.values().map(|entries| entries.by_age.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.clients.is_empty()
    }

    pub fn expects(&self, payload: &Payload) -> bool {
        payload.actions.has_unnamed && self.clients.contains_key(&payload.client.key)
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
        let entries = self.clients.entry(payload.client.key).or_default();
        for (position, id) in ids {
            let fingerprint = payload.fingerprints()[position];
            let target = names[payload.actions.list[position].target()].clone();
            entries
                .by_age
                .insert(self.next_serial, Entry { fingerprint, target, expires: now + LIFETIME });
            entries.by_fingerprint.insert((fingerprint, self.next_serial), id);
            self.next_serial += 1;
        }
        self.evict()
    }

    /// The largest book pays, so that one client's flood cannot push out another's entries.
    fn evict(&mut self) -> usize {
        let excess = self.len().saturating_sub(self.capacity);
        let mut left = excess;
        while left > 0
            && let Some(entries) =
                self.clients.values_mut().max_by_key(|entries| entries.by_age.len())
        {
            let share = left.min(entries.by_age.len().div_ceil(2));
            (0..share).for_each(|_| entries.drop_oldest());
            left -= share;
        }
        self.drop_empty_clients();
        excess
    }

    /// Takes out the ids that an earlier send of the payload's actions used.
    pub fn borrow(&mut self, payload: &Payload) -> Vec<(usize, Id)> {
        if !self.expects(payload) {
            return Vec::new();
        }
        let entries = self.clients.entry(payload.client.key).or_default();
        let ids = (payload.actions.list.iter().zip(payload.fingerprints()).enumerate())
            .filter(|(_, (action, _))| matches!(action.identity, Identity::Unnamed { .. }))
            .filter_map(|(position, (_, fingerprint))| {
                Some((position, entries.take(*fingerprint)?))
            })
            .collect();
        if entries.by_age.is_empty() {
            self.clients.remove(&payload.client.key);
        }
        ids
    }

    pub fn expire(&mut self, now: Instant) {
        for entries in self.clients.values_mut() {
            while entries.by_age.first_key_value().is_some_and(|(_, entry)| entry.expires <= now) {
                entries.drop_oldest();
            }
        }
        self.drop_empty_clients();
    }

    pub fn forget(&mut self, is_gone: impl Fn(&str) -> bool) {
        for entries in self.clients.values_mut() {
            for (serial, entry) in entries.by_age.extract_if(.., |_, entry| is_gone(&entry.target))
            {
                entries.by_fingerprint.remove(&(entry.fingerprint, serial));
            }
        }
        self.drop_empty_clients();
    }

    fn drop_empty_clients(&mut self) {
        self.clients.retain(|_, entries| !entries.by_age.is_empty());
    }
}
