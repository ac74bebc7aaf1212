//! The re-send table: the ids of actions whose success no client has heard of.
//!
//! An id is either in the table or with one request, never both. So identical documents that are
//! sent on purpose never share one.

use std::collections::hash_map::Entry::Occupied;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use lru::LruCache;

use super::fingerprint::{Fingerprinter, tag};
use crate::bulk::{Digest, Id};
use crate::engine::finished::Finished;
use crate::request::{AssignedId, FirstSend, Note, Payload, hash};

/// What one entry takes in all maps, with their slack.
const BYTES_PER_ENTRY: usize = 192;

struct Entry {
    fingerprint: Digest,
    tag: u64,
    id: Id,
    place: Arc<Place>,
}

/// What the ids of one request for one target have in common.
struct Place {
    /// `None` if the ids are from the journal, which holds nothing about passwords.
    credentials: Option<Digest>,
    target: Box<str>,
    expires: Instant,
    first_send: Arc<FirstSend>,
}

/// One sender's entries. Serial numbers grow with time.
#[derive(Default)]
pub struct SenderEntries {
    by_age: BTreeMap<u64, Entry>,
    by_fingerprint: BTreeSet<(Digest, u64)>,
    /// How many entries have each tag.
    tags: HashMap<u64, u32>,
}

impl SenderEntries {
    pub fn has_tag(&self, tag: u64) -> bool {
        self.tags.contains_key(&tag)
    }

    pub fn has(&self, fingerprint: Digest) -> bool {
        self.by_fingerprint.range((fingerprint, 0)..=(fingerprint, u64::MAX)).next().is_some()
    }

    /// Takes out an id that an earlier send of the action used.
    pub fn take(&mut self, fingerprint: Digest) -> Option<AssignedId> {
        let range = (fingerprint, 0)..=(fingerprint, u64::MAX);
        let &(_, serial) = self.by_fingerprint.range(range).next()?;
        let Entry { id, place, .. } = self.remove(serial)?;
        Some(AssignedId { id, first_send: place.first_send.clone() })
    }

    fn insert(&mut self, serial: u64, entry: Entry) {
        self.by_fingerprint.insert((entry.fingerprint, serial));
        *self.tags.entry(entry.tag).or_default() += 1;
        self.by_age.insert(serial, entry);
    }

    fn remove(&mut self, serial: u64) -> Option<Entry> {
        let entry = self.by_age.remove(&serial)?;
        self.by_fingerprint.remove(&(entry.fingerprint, serial));
        if let Occupied(mut count) = self.tags.entry(entry.tag) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some(entry)
    }

    /// Drops the oldest entry if it `is_due`, and returns its id.
    fn drop_oldest(&mut self, is_due: impl Fn(&Entry) -> bool) -> Option<Id> {
        let (&serial, _) = self.by_age.first_key_value().filter(|(_, entry)| is_due(entry))?;
        Some(self.remove(serial)?.id)
    }
}

pub struct ResendTable {
    senders: BTreeMap<Digest, SenderEntries>,
    /// The index in which the cluster has confirmed a document, for targets that can roll over.
    stored: LruCache<Id, Arc<str>>,
    capacity: usize,
    next_serial: u64,
    /// Every action then has a fingerprint anyway, a part of which serves as its tag.
    is_journaled: bool,
}

pub fn capacity(bytes: usize) -> usize {
    bytes / BYTES_PER_ENTRY
}

impl ResendTable {
    pub fn new(capacity: usize, is_journaled: bool) -> Self {
        let stored = LruCache::sparse(NonZeroUsize::new(capacity / 4).unwrap_or(NonZeroUsize::MIN));
        Self { senders: BTreeMap::new(), stored, capacity, next_serial: 0, is_journaled }
    }

    pub fn len(&self) -> usize {
        self.senders.values().map(|entries| entries.by_age.len()).sum()
    }

    /// The senders that have entries. The others are dropped.
    pub fn senders(&mut self) -> impl Iterator<Item = Digest> {
        self.senders.retain(|_, entries| !entries.by_age.is_empty());
        self.senders.keys().copied()
    }

    pub fn of(&mut self, sender: Digest) -> Option<&mut SenderEntries> {
        self.senders.get_mut(&sender)
    }

    /// Keeps the ids that the client has not heard of. Returns those that had to make room.
    pub fn remember(&mut self, now: Instant, finished: &Finished, got_items: bool) -> Vec<Id> {
        let payload @ Payload { actions, client, .. } = &*finished.payload;
        let entries = self.senders.entry(client.sender).or_default();
        let mut fingerprints = Fingerprinter::new(payload);
        let mut places: BTreeMap<_, Arc<Place>> = BTreeMap::new();
        for position in finished.unacknowledged(got_items) {
            let Some(id) = payload.id(position) else { continue };
            let (target, borrowed) =
                (actions.list[position].target(), payload.borrowed_id(position));
            let own_key = || payload.ids.order_keys[target];
            let order_key = borrowed.map_or_else(own_key, |it| it.first_send.order_key);
            let place = places.entry((target, order_key)).or_insert_with(|| {
                let first = borrowed.map(|it| &*it.first_send);
                let first_send = FirstSend {
                    order_key,
                    indices: payload.write_indices(position),
                    credentials: first.map_or(Some(payload.route.credentials), |it| it.credentials),
                    hides_leaving: finished.is_given_up()
                        || first.is_some_and(|it| it.hides_leaving),
                    interruptions: first
                        .map_or(0, |it| it.interruptions)
                        .saturating_add(finished.was_interrupted().into()),
                };
                Arc::new(Place {
                    credentials: Some(payload.route.credentials),
                    target: actions.targets[target].name.clone(),
                    expires: now + client.profile.resend_window,
                    first_send: first_send.into(),
                })
            });
            let (fingerprint, place) = (fingerprints.of(position), place.clone());
            let tag = if self.is_journaled { fingerprint.tag() } else { tag(payload, position) };
            entries.insert(self.next_serial, Entry { fingerprint, tag, id, place });
            self.next_serial += 1;
        }
        self.evict()
    }

    /// Takes in a note that an earlier process has left.
    pub fn restore(&mut self, note: Note, expires: Instant) {
        let place = |(target, indices)| {
            let order_key = hash((note.serial, &target));
            let (credentials, hides_leaving, interruptions) = Default::default();
            let first_send =
                FirstSend { order_key, indices, credentials, hides_leaving, interruptions }.into();
            Arc::new(Place { credentials: None, target, expires, first_send })
        };
        let places: Vec<_> = note.targets.into_iter().map(place).collect();
        let entries = self.senders.entry(note.sender).or_default();
        for noted in note.ids {
            let (fingerprint, place) = (noted.fingerprint, places[noted.target as usize].clone());
            let entry = Entry { fingerprint, tag: fingerprint.tag(), id: noted.id, place };
            entries.insert(self.next_serial, entry);
            self.next_serial += 1;
        }
    }

    pub fn note_stored(&mut self, finished: &Finished) {
        let mut last: Option<Arc<str>> = None;
        for (id, index) in finished.stored_behind_rolling_targets() {
            let index = last.take().filter(|last| **last == *index).unwrap_or_else(|| index.into());
            self.stored.put(id, last.insert(index).clone());
        }
    }

    pub fn stored_in(&self, id: &Id) -> Option<Arc<str>> {
        self.stored.peek(id).cloned()
    }

    /// The sender with the most entries pays, so that one's flood cannot push out another's.
    pub fn evict(&mut self) -> Vec<Id> {
        let (excess, mut evicted) = (self.len().saturating_sub(self.capacity), Vec::new());
        while evicted.len() < excess
            && let Some(entries) =
                self.senders.values_mut().max_by_key(|entries| entries.by_age.len())
        {
            let share = (excess - evicted.len()).min(entries.by_age.len().div_ceil(2));
            evicted.extend((0..share).filter_map(|_| entries.drop_oldest(|_| true)));
            entries.tags.shrink_to(2 * entries.tags.len());
        }
        evicted
    }

    pub fn expire(&mut self, now: Instant) {
        for entries in self.senders.values_mut() {
            while entries.drop_oldest(|entry| entry.place.expires <= now).is_some() {}
            entries.tags.shrink_to(4 * entries.tags.len());
        }
    }

    /// Even where an id stays, its document may have been deleted.
    pub fn forget_outcomes(&mut self, may_have_lost_documents: impl Fn(&str) -> bool) {
        let doubtful = self.stored.iter().filter(|(_, index)| may_have_lost_documents(index));
        for id in doubtful.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.stored.pop(&id);
        }
    }

    /// Returns the ids that it has dropped.
    pub fn forget(&mut self, is_gone: impl Fn(Option<Digest>, &str) -> bool) -> Vec<Id> {
        let mut ids = Vec::new();
        for entries in self.senders.values_mut() {
            let is_gone = |(_, it): &(_, &Entry)| is_gone(it.place.credentials, &it.place.target);
            let serials: Vec<_> = entries.by_age.iter().filter(is_gone).map(|it| *it.0).collect();
            ids.extend(serials.into_iter().filter_map(|it| entries.remove(it)).map(|it| it.id));
        }
        ids
    }
}
