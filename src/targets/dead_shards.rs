//! The shards that have no primary, and since when.
//!
//! The cluster's error for such a shard does not say whether the write reached the primary before
//! that went away. Only a shard that was dead before the write was sent is known not to have it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::id::ALPHABET;
use super::steering::ShardMap;
use crate::bulk::{ID_LEN, Id};

/// A shard counts as dead for this long after the last sign. It could hardly start, take a write
/// and die again within it.
const MEMORY: Duration = Duration::from_secs(10);
/// Further indices, and further names for them, are taken as healthy.
const MAX_ENTRIES: usize = 1024;

/// Since when a shard has had no primary, at least.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum DeadSince {
    /// It has never had one.
    Creation,
    At(Instant),
}

/// An index with at least one dead shard.
#[derive(Clone, Default)]
pub struct RedIndex {
    /// Each with when it was last seen to be dead.
    shards: BTreeMap<u32, (DeadSince, Instant)>,
    pub map: Option<Arc<ShardMap>>,
}

impl RedIndex {
    pub fn is_dead(&self, shard: u32) -> bool {
        self.shards.contains_key(&shard)
    }

    pub fn was_dead_at(&self, shard: u32, time: Instant) -> bool {
        self.shards.get(&shard).is_some_and(|(since, _)| *since <= DeadSince::At(time))
    }

    /// False only if all of its shards are known to be dead.
    pub fn may_have_live_shard(&self) -> bool {
        self.map.as_ref().is_none_or(|map| self.shards.len() < map.shards())
    }

    /// Whether `id` is why a document went to `shard`, and not a routing value.
    pub fn may_be_routed_by(&self, id: &Id, shard: u32) -> bool {
        self.map.as_ref().is_none_or(|map| map.shard_of(id) == shard)
    }

    /// An id with other last characters, for a live shard. Without a map that is left to chance.
    pub fn other_id(&self, id: &Id, random: u64) -> Id {
        let tails = ALPHABET.len() * ALPHABET.len();
        let with_tail = |nth: usize| {
            let (mut id, tail) = (*id, (random as usize % tails + nth) % tails);
            id[ID_LEN - 2] = ALPHABET[tail / ALPHABET.len()];
            id[ID_LEN - 1] = ALPHABET[tail % ALPHABET.len()];
            id
        };
        let is_live = |id: &Id| self.map.as_ref().is_none_or(|map| !self.is_dead(map.shard_of(id)));
        (0..tails).map(with_tail).find(is_live).unwrap_or(*id)
    }
}

#[derive(Clone, Default)]
pub struct DeadShards {
    indices: HashMap<Box<str>, RedIndex>,
    /// The red index that each target writes to, by the target's key.
    targets: HashMap<u64, Box<str>>,
}

impl DeadShards {
    pub fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }

    pub fn index(&self, name: &str) -> Option<&RedIndex> {
        self.indices.get(name)
    }

    /// The name of the red index that the target writes to.
    pub fn name_for(&self, target: u64) -> Option<&str> {
        self.targets.get(&target).map(|name| &**name)
    }

    pub fn of_target(&self, target: u64) -> Option<&RedIndex> {
        self.index(self.name_for(target)?)
    }

    /// A reply has just said that a write to `target` found no primary.
    pub fn note_error(&mut self, now: Instant, target: u64, index: &str, shard: u32) {
        if self.indices.len() < MAX_ENTRIES || self.indices.contains_key(index) {
            let shards = &mut self.indices.entry(index.into()).or_default().shards;
            shards.entry(shard).or_insert((DeadSince::At(now), now)).1 = now;
            if self.targets.len() < MAX_ENTRIES {
                self.targets.insert(target, index.into());
            }
        }
    }

    /// The cluster's routing table shows these as the dead shards of an index that was red. Where it
    /// says since when, that counts: the shard may have been alive since it was first seen dead.
    pub fn note_routing(
        &mut self,
        now: Instant,
        index: &str,
        dead: &[(u32, Option<DeadSince>)],
        map: Option<ShardMap>,
    ) {
        let Some(red) = self.indices.get_mut(index) else { return };
        let update = |&(shard, since): &(u32, Option<DeadSince>)| {
            let known = red.shards.get(&shard).map(|(known, _)| *known);
            let known = known.filter(|it| *it != DeadSince::Creation);
            (shard, (since.or(known).unwrap_or(DeadSince::At(now)), now))
        };
        red.shards = dead.iter().map(update).collect();
        red.map = map.map(Arc::new).or(red.map.take());
        self.expire(now);
    }

    /// The target no longer writes to a red index, as after a rollover.
    pub fn forget_target(&mut self, target: u64) {
        self.targets.remove(&target);
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.indices
            .values()
            .flat_map(|it| it.shards.values())
            .any(|(_, seen)| now >= *seen + MEMORY)
    }

    pub fn expire(&mut self, now: Instant) {
        self.indices.retain(|_, index| {
            index.shards.retain(|_, (_, seen)| now < *seen + MEMORY);
            !index.shards.is_empty()
        });
        self.targets.retain(|_, name| self.indices.contains_key(name));
    }
}
