//! Chooses the shards for a batch's new ids, and keeps track of the shards to avoid.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::IdAssigner;
use super::runs::BYTES_PER_SHARD;
use crate::bulk::Reply;
use crate::engine::batch::Batch;
use crate::engine::finished::Finished;
use crate::engine::retry::missing_primaries;
use crate::request::{Payload, Steered};
use crate::targets::{DeadShards, RedIndex, ShardMap, ShardSelection};

/// What a batch has for one index whose ids are chosen by shard.
struct Load<'a> {
    bytes: usize,
    /// False if its ids only avoid dead shards.
    is_steered: bool,
    red: Option<&'a RedIndex>,
}

impl IdAssigner {
    /// Selects the shards for a batch's new ids, and how long it waits for a dead one. Call it
    /// before the batch's URL and body are made. Returns the red indices that it writes to.
    /// The ids are then fixed, so they are noted for the journal.
    pub fn steer(&self, batch: &mut Batch) -> Vec<Box<str>> {
        for (entry, progress) in batch.entries.iter().zip(&batch.progress) {
            progress.iter().for_each(|it| it.move_ids(&entry.payload));
        }
        let dead = self.dead_shards(batch.terms.sent_at);
        let mut red = Vec::new();
        if !dead.is_empty() {
            let targets = batch.payloads().flat_map(Payload::target_keys);
            red.extend(targets.filter_map(|target| dead.name_for(*target)).map(Box::from));
        }
        batch.terms.sent_since_unix = self.epoch.since_unix_at(batch.terms.sent_at);
        batch.choose_timeout(&dead);
        let payloads = batch.payloads().filter(|it| has_open_ids(it));
        let payloads: Vec<_> =
            payloads.filter(|it| it.needs_steering() || !red.is_empty()).collect();
        select_shards(&payloads, &dead, |map, load| self.select(map, &load, batch.spread));
        if let Some(outbox) = &self.outbox {
            for (entry, progress) in batch.entries.iter().zip(&batch.progress) {
                let has_moved_ids = progress.as_ref().is_some_and(|it| !it.other_ids.is_empty());
                outbox.note_attempt(&entry.payload, has_moved_ids);
            }
        }
        red
    }

    /// Like [`Self::steer`], for a request that goes to the spool.
    pub fn steer_ahead(&self, now: Instant, finished: &Finished) {
        let (payload, dead) = (&*finished.payload, self.dead_shards(now));
        finished.progress.iter().for_each(|it| it.move_ids(payload));
        if has_open_ids(payload) && (payload.needs_steering() || !dead.is_empty()) {
            select_shards(&[payload], &dead, |map, load| {
                let whole_run = Load { bytes: load.bytes.max(BYTES_PER_SHARD), ..load };
                self.runs.lock().extend(now, map, load.bytes, || self.select(map, &whole_run, 1))
            });
        }
        if let Some(outbox) = &self.outbox {
            outbox.note_attempt(payload, finished.progress.is_some());
        }
    }

    fn select(&self, map: &ShardMap, load: &Load, spread: usize) -> Arc<ShardSelection> {
        let (steering, rng) = &mut *self.steering.lock();
        let spread = if load.is_steered {
            spread.max(load.bytes.div_ceil(BYTES_PER_SHARD))
        } else {
            usize::MAX
        };
        let is_dead = |shard| load.red.is_some_and(|red| red.is_dead(shard));
        steering.select(map, load.bytes, spread, is_dead, rng).into()
    }

    pub fn dead_shards(&self, now: Instant) -> Arc<DeadShards> {
        let mut dead = self.dead_shards.lock();
        if dead.has_expired(now) {
            Arc::make_mut(&mut dead).expire(now);
        }
        dead.clone()
    }

    pub fn update_dead_shards(&self, change: impl FnOnce(&mut DeadShards)) {
        change(Arc::make_mut(&mut self.dead_shards.lock()));
    }

    /// Takes in the shards that a reply calls dead. Returns their indices, each with whether all of
    /// its shards in the reply are known to have been dead before the batch was sent.
    pub fn note_reply(&self, now: Instant, batch: &Batch, reply: &Reply) -> BTreeMap<String, bool> {
        let mut indices = BTreeMap::new();
        for (target, index, shard) in missing_primaries(batch, reply) {
            let known = self.dead_shards(now);
            let was_dead =
                known.index(&index).is_some_and(|it| it.was_dead_at(shard, batch.terms.sent_at));
            drop(known);
            self.update_dead_shards(|dead| dead.note_error(now, target, &index, shard));
            *indices.entry(index).or_insert(true) &= was_dead;
        }
        indices
    }

    /// Gives the batch what is known by now, by which its reply is classified.
    pub fn attach_dead_shards(&self, now: Instant, batch: &mut Batch) {
        batch.terms.dead_shards = Some(self.dead_shards(now));
    }
}

fn has_open_ids(payload: &Payload) -> bool {
    payload.ids.block.is_some() && payload.ids.steering.get().is_none()
}

/// Fixes the ids of `payloads`, with one call of `select` for each index.
fn select_shards(
    payloads: &[&Payload],
    dead: &DeadShards,
    select: impl Fn(&ShardMap, Load) -> Arc<ShardSelection>,
) {
    let mut loads: BTreeMap<&ShardMap, Load> = BTreeMap::new();
    for payload in payloads {
        for (target, policy) in payload.id_policies.iter().enumerate() {
            if let Some((map, red)) = map_of(payload, target, dead) {
                let load = Load { bytes: 0, is_steered: policy.shards.is_some(), red };
                loads.entry(map).or_insert(load).bytes +=
                    payload.body.len() / payload.id_policies.len();
            }
        }
    }
    let selected: BTreeMap<_, _> =
        loads.into_iter().map(|(map, load)| (map, select(map, load))).collect();
    let mut offset = 0;
    for payload in payloads {
        let selection = |target| Some(selected[map_of(payload, target, dead)?.0].clone());
        let selections = (0..payload.id_policies.len()).map(selection).collect();
        _ = payload.ids.steering.set(Steered { selections, offset });
        offset += payload.actions.list.len();
    }
}

/// The map by which the ids for a target are chosen, if it is steered or writes to a red index.
fn map_of<'a>(
    payload: &'a Payload,
    target: usize,
    dead: &'a DeadShards,
) -> Option<(&'a ShardMap, Option<&'a RedIndex>)> {
    let red =
        dead.of_target(payload.target_key(target)).filter(|_| !payload.has_too_many_targets());
    let map = red.and_then(|red| red.map.as_deref());
    Some((map.or(payload.id_policies[target].shards.as_deref())?, red))
}
