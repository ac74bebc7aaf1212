//! The re-send table: the ids of actions whose success no client has heard of.
//!
//! An id is either in the table or with one request, never both. So identical documents that are
//! sent on purpose never share one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bulk::{Action, Digest, Target};
use crate::engine::finished::Finished;
use crate::request::{AssignedId, Payload};

const LIFETIME: Duration = Duration::from_secs(10 * 60);

/// What one entry takes in both maps, with their slack.
pub const BYTES_PER_ENTRY: usize = 192;

struct Entry {
    fingerprint: Digest,
    /// The credentials and the target.
    place: Arc<(Digest, Box<str>)>,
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

    /// The clients that have entries. The others are dropped.
    pub fn clients(&mut self) -> impl Iterator<Item = Digest> {
        self.clients.retain(|_, entries| !entries.by_age.is_empty());
        self.clients.keys().copied()
    }

    /// Keeps the ids that the client has not heard of. Returns how many entries had to make room.
    pub fn remember(&mut self, now: Instant, finished: &Finished, got_items: bool) -> usize {
        let payload @ Payload { actions, client, .. } = &*finished.payload;
        let place = |target: &Target| Arc::new((payload.route.credentials, target.name.clone()));
        let places: Vec<_> = actions.targets.iter().map(place).collect();
        let entries = self.clients.entry(client.key).or_default();
        let expires = now + LIFETIME;
        finished.progress.iter().for_each(|it| it.move_ids(payload));
        for position in finished.unacknowledged(got_items) {
            let Some(id) = payload.id(position) else { continue };
            let action = &actions.list[position];
            let own_key = || payload.ids.order_keys[action.target()];
            let order_key = payload.borrowed_id(position).map_or_else(own_key, |it| it.order_key);
            let id = AssignedId { id, order_key };
            let fingerprint = fingerprint(payload, action);
            let place = places[action.target()].clone();
            entries.by_age.insert(self.next_serial, Entry { fingerprint, place, expires });
            entries.by_fingerprint.insert((fingerprint, self.next_serial), id);
            self.next_serial += 1;
        }
        self.evict()
    }

    /// The client with the most entries pays, so that one's flood cannot push out another's.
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
        excess
    }

    /// Takes out an id that an earlier send of the action used.
    pub fn take(&mut self, client: Digest, fingerprint: Digest) -> Option<AssignedId> {
        let ClientEntries { by_age, by_fingerprint } = self.clients.get_mut(&client)?;
        let (&key, &id) =
            by_fingerprint.range((fingerprint, 0)..=(fingerprint, u64::MAX)).next()?;
        by_fingerprint.remove(&key);
        by_age.remove(&key.1);
        Some(id)
    }

    pub fn expire(&mut self, now: Instant) {
        for entries in self.clients.values_mut() {
            while entries.by_age.first_key_value().is_some_and(|(_, entry)| entry.expires <= now) {
                entries.drop_oldest();
            }
        }
    }

    pub fn forget(&mut self, is_gone: impl Fn(Digest, &str) -> bool) {
        for entries in self.clients.values_mut() {
            for (serial, entry) in
                entries.by_age.extract_if(.., |_, entry| is_gone(entry.place.0, &entry.place.1))
            {
                entries.by_fingerprint.remove(&(entry.fingerprint, serial));
            }
        }
    }
}

/// Identifies an action among one client's requests.
pub fn fingerprint(payload: &Payload, action: &Action) -> Digest {
    Digest::of([&payload.route.key.to_bytes()[..], &payload.body[action.span()]])
}
