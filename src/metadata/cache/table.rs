//! The bounded table of entries. Whoever has added the most makes room for a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use lru::LruCache;

use super::entry::Entry;
use crate::bulk::Digest;

/// An entry that has not been used for this long goes first, whoever added it.
const IDLE: Duration = Duration::from_secs(10 * 60);

/// The credentials and the client.
pub type Owner = (Digest, Digest);

struct Row {
    entry: Entry,
    owner: Owner,
    serial: u64,
    used: Instant,
}

pub struct Table {
    capacity: usize,
    /// By the hash of the key, so that a write can find its entry without allocating.
    rows: LruCache<u64, Row>,
    /// Each owner's slots, the oldest first.
    slots: HashMap<Owner, BTreeMap<u64, u64>>,
    by_count: BTreeSet<(usize, Owner)>,
    next_serial: u64,
}

impl Table {
    pub fn new(capacity: usize) -> Self {
        let (rows, slots) = (LruCache::unbounded(), HashMap::default());
        Self { capacity, rows, slots, by_count: BTreeSet::new(), next_serial: 0 }
    }

    /// Counts as a use.
    pub fn get(&mut self, now: Instant, slot: u64) -> Option<&mut Entry> {
        let row = self.rows.get_mut(&slot)?;
        row.used = now;
        Some(&mut row.entry)
    }

    pub fn peek(&mut self, slot: u64) -> Option<&mut Entry> {
        self.rows.peek_mut(&slot).map(|row| &mut row.entry)
    }

    /// The most recently used first.
    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.rows.iter().map(|(_, row)| &row.entry)
    }

    /// How many entries that need look-ups have been used in the latest `span`.
    pub fn used_within(&self, now: Instant, span: Duration) -> usize {
        let recent = self.rows.iter().take_while(|(_, row)| now < row.used + span);
        recent.filter(|(_, row)| !row.entry.is_fixed).count()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.rows.iter_mut().map(|(_, row)| &mut row.entry)
    }

    pub fn insert(&mut self, now: Instant, slot: u64, owner: Owner, entry: Entry) -> &mut Entry {
        self.remove(slot);
        if self.rows.len() >= self.capacity
            && let Some(victim) = self.victim(now)
        {
            self.remove(victim);
        }
        self.next_serial += 1;
        let serial = self.next_serial;
        self.change_slots(owner, |slots| _ = slots.insert(serial, slot));
        &mut self.rows.get_or_insert_mut(slot, || Row { entry, owner, serial, used: now }).entry
    }

    fn victim(&self, now: Instant) -> Option<u64> {
        let idle = self.rows.peek_lru().filter(|(_, row)| now >= row.used + IDLE);
        let of_largest = || self.slots[&self.by_count.last()?.1].values().next();
        idle.map(|(slot, _)| slot).or_else(of_largest).copied()
    }

    fn remove(&mut self, slot: u64) {
        if let Some(Row { owner, serial, .. }) = self.rows.pop(&slot) {
            self.change_slots(owner, |slots| _ = slots.remove(&serial));
        }
    }

    fn change_slots(&mut self, owner: Owner, change: impl FnOnce(&mut BTreeMap<u64, u64>)) {
        let slots = self.slots.entry(owner).or_default();
        self.by_count.remove(&(slots.len(), owner));
        change(slots);
        if slots.is_empty() {
            self.slots.remove(&owner);
        } else {
            self.by_count.insert((slots.len(), owner));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::entry::Key;
    use super::*;
    use crate::config::Ids;

    #[test]
    fn idle_entries_go_first_and_then_those_of_the_largest_owner() {
        let (mut table, start) = (Table::new(4), Instant::now());
        let mut add = |now, client: &str, slots: std::ops::Range<u64>| {
            let owner = (Digest::default(), Digest::of([client.as_bytes()]));
            for slot in slots {
                let key = Key { target: slot.to_string().into(), pipeline: None };
                table.insert(now, slot, owner, Entry::new(key, Ids::Auto));
            }
            table.iter().map(|entry| &*entry.key.target).collect::<Vec<_>>().join(" ")
        };
        add(start, "modest", 0..1);
        assert_eq!(add(start, "flood", 1..100), "99 98 97 0");
        assert_eq!(add(start, "new", 100..101), "100 99 98 0");
        assert_eq!(add(start + IDLE, "flood", 101..102), "101 100 99 98");
    }
}
