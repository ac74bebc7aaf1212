//! The re-send table: the ids of actions whose success no client has heard of.
//!
//! An id is either in the table or with one request, never both. So identical documents that are
//! sent on purpose never share one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bulk::{Action, Digest};
use crate::request::{AssignedId, Payload};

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
    by_fingerprint: BTreeMap<(Digest, u64), AssignedId>,
}

impl ClientEntries {
    fn drop_oldest(&mut self) {
        if let Some((serial, entry)) = self.by_age.pop_first() {
            self.by_fingerprint.remove(&(entry.fingerprint, serial));
        }
    }

    fn take(&mut self, fingerprint: Digest) -> Option<AssignedId> {
        let (&key, &id) =
            self.by_fingerprint.range((fingerprint, 0)..=(fingerprint, u64::MAX)).next()?;
        self.by_fingerprint.remove(&key);
        self.by_age.remove(&key.1);
        Some(id)
    }
}

pub struct ResendTable {
    clients: BTreeMap<Digest, ClientEntries>,
    capacity: usize,
    next_serial: u64,
}

impl ResendTable {
    pub fn new(capacity: usize) -> Self {
        Self { clients: BTreeMap::new(), capacity, next_serial: 0 }
    }

    pub fn len(&self) -> usize {
        self.clients.values().map(|entries| entries.by_age.len()).sum()
    }

    pub fn clients(&self) -> impl Iterator<Item = Digest> {
        self.clients.keys().copied()
    }

    /// Keeps the ids of the actions at `positions`. Returns how many entries had to make room.
    pub fn remember(
        &mut self,
        now: Instant,
        payload: &Payload,
        positions: impl Iterator<Item = usize>,
    ) -> usize {
        let names: Vec<Arc<str>> =
            payload.actions.targets.iter().map(|it| (*it.name).into()).collect();
        let entries = self.clients.entry(payload.client.key).or_default();
        let own_key = payload.own_order_key().unwrap_or_default();
        for (position, id) in
            positions.filter_map(|position| Some((position, payload.id(position)?)))
        {
            let action = &payload.actions.list[position];
            let (fingerprint, target) =
                (fingerprint(payload, action), names[action.target()].clone());
            let id = payload.borrowed_id(position).unwrap_or(AssignedId { id, order_key: own_key });
            entries
                .by_age
                .insert(self.next_serial, Entry { fingerprint, target, expires: now + LIFETIME });
            entries.by_fingerprint.insert((fingerprint, self.next_serial), id);
            self.next_serial += 1;
        }
        self.evict()
    }

    /// The client with the most entries pays, so that one client's flood cannot push out another's entries.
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

    /// Takes out the ids that an earlier send used for these actions, each given with its position.
    pub fn borrow(
        &mut self,
        client: Digest,
        actions: Vec<(usize, Digest)>,
    ) -> Vec<(usize, AssignedId)> {
        let Some(entries) = self.clients.get_mut(&client) else { return Vec::new() };
        let take = |(position, fingerprint)| Some((position, entries.take(fingerprint)?));
        let ids = actions.into_iter().filter_map(take).collect();
        self.drop_empty_clients();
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

/// Identifies an action among one client's requests.
pub fn fingerprint(payload: &Payload, action: &Action) -> Digest {
    Digest::of([&payload.route.key.to_bytes()[..], &payload.body[action.span()]])
}
