//! Gives ids to actions that have none: new ones, or for a re-send those of its earlier send.
//!
//! This work grows with a request's size, so it has locks of its own and never takes the engine's.

mod resends;
mod shards;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use metrics::Counter;
use parking_lot::Mutex;

use self::resends::{BYTES_PER_ENTRY, ResendTable, fingerprint};
use super::counters::counter;
use super::finished::Finished;
use crate::bulk::{Digest, Identity};
use crate::config::Limits;
use crate::request::{Payload, hash};
use crate::targets::{DeadShards, Minter, ShardMap, Steering};

/// Ties the engine's time to the calendar, which ids are ordered by.
#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    pub instant: Instant,
    pub since_unix: Duration,
}

impl Epoch {
    fn since_unix_at(self, time: Instant) -> Duration {
        self.since_unix + time.duration_since(self.instant)
    }
}

pub struct IdAssigner {
    epoch: Epoch,
    minter: Mutex<Minter>,
    steering: Mutex<(Steering, fastrand::Rng)>,
    /// Copied on change, so that a batch can take what is known with it.
    dead_shards: Mutex<Arc<DeadShards>>,
    /// Can be held for long. Only requests of the clients that are in it wait for it.
    table: Mutex<ResendTable>,
    /// Held only briefly.
    pending: Mutex<Pending>,
    borrowed: Counter,
    evicted: Counter,
}

#[derive(Default)]
struct Pending {
    /// Requests whose ids have yet to go into the table, each with whether its client got items.
    requests: VecDeque<(Arc<Finished>, bool)>,
    /// The clients that the table has ids for, and how many ids it has.
    clients: HashSet<Digest>,
    remembered: usize,
}

impl IdAssigner {
    /// `seed` must be random outside tests: it keeps the ids of replicas apart.
    pub fn new(limits: &Limits, epoch: Epoch, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            epoch,
            minter: Minter::new(rng.u64(..)).into(),
            steering: (Steering::default(), rng).into(),
            dead_shards: Mutex::default(),
            table: ResendTable::new(limits.resend_bytes / BYTES_PER_ENTRY).into(),
            pending: Mutex::default(),
            borrowed: counter(
                "bulkweir_borrowed_ids_total",
                "Re-sent actions that got their earlier id",
            ),
            evicted: counter(
                "bulkweir_evicted_ids_total",
                "Ids forgotten early for lack of memory",
            ),
        }
    }

    /// If the request may be a re-send, the bytes that [`Self::prepare`] would hash to find out.
    pub fn resend_cost(&self, payload: &Payload) -> Option<usize> {
        if !payload.actions.has_unnamed || payload.is_unbatched() {
            return None;
        }
        let (pending, client) = (self.pending.lock(), payload.client.key);
        let payloads = || pending.requests.iter().map(|(finished, _)| &*finished.payload);
        (pending.clients.contains(&client) || payloads().any(|it| it.client.key == client))
            .then(|| payloads().chain([payload]).map(|it| it.body.len()).sum())
    }

    /// Does the hashing for [`Self::assign`] ahead of it. It lends nothing, so it can run on another
    /// thread, and its result can be dropped if the client leaves.
    pub fn prepare(&self, now: Instant, payload: &mut Payload) {
        if payload.ids.fingerprints.is_empty() && self.resend_cost(payload).is_some() {
            self.update(now);
            payload.ids.fingerprints = (payload.actions.list.iter().enumerate())
                .filter(|(_, action)| matches!(action.identity, Identity::Unnamed { .. }))
                .map(|(position, action)| (position, fingerprint(payload, action)))
                .collect();
        }
        if payload.is_repeatable.is_none() {
            payload.is_repeatable = Some(payload.has_repeatable_actions());
        }
        if payload.actions.has_named && payload.order_keys.is_empty() {
            payload.order_keys = payload.named_documents().map(|(_, key)| key).collect();
        }
    }

    /// Gives a request its ids and its order keys. It must then go to the engine without fail, or
    /// the ids that it has borrowed are lost.
    pub fn assign(&self, now: Instant, payload: &mut Payload) {
        self.prepare(now, payload);
        if payload.actions.has_named && payload.is_repeatable == Some(false) {
            let dead = self.dead_shards(now);
            payload.may_hang = payload.target_keys().iter().any(|it| dead.name_for(*it).is_some());
        }
        let fingerprints = std::mem::take(&mut payload.ids.fingerprints);
        if !fingerprints.is_empty() {
            payload.ids.borrowed = self.with_table(now, |table| {
                let take = |(position, it)| Some((position, table.take(payload.client.key, it)?));
                fingerprints.into_iter().filter_map(take).collect()
            });
            self.borrowed.increment(payload.ids.borrowed.len() as u64);
            let borrowed = payload.ids.borrowed.iter().map(|(_, id)| id.order_key);
            payload.order_keys = borrowed.chain(payload.order_keys.iter().copied()).collect();
        }
        if !payload.id_policies.is_empty() && !payload.is_unbatched() {
            let (millis, actions) =
                (self.epoch.since_unix_at(now).as_millis() as u64, payload.actions.list.len());
            let block = self.minter.lock().reserve(millis, actions);
            let order_key = |target| hash((block.id(0), target));
            payload.ids.order_keys = (0..payload.actions.targets.len()).map(order_key).collect();
            payload.ids.steered_shards =
                shard_maps(payload).map(ShardMap::shards).max().unwrap_or(0);
            payload.ids.block = Some(block);
        }
    }

    /// Keeps the ids whose success the client has not heard of, for its re-send. `got_items` tells
    /// whether a response with items reached it. If this returns true, [`Self::update`] is due.
    pub fn remember(&self, finished: &Arc<Finished>, got_items: bool) -> bool {
        let has_any = finished.unacknowledged(got_items).next().is_some();
        if has_any {
            self.pending.lock().requests.push_back((finished.clone(), got_items));
        }
        has_any
    }

    /// Puts pending ids into the table, and drops those that have expired.
    pub fn update(&self, now: Instant) {
        self.with_table(now, |_| ());
    }

    /// Documents of these targets have been deleted, so their ids prove nothing any more. `is_gone`
    /// gets the credentials that an id was used with, and its target.
    pub fn forget(&self, now: Instant, is_gone: impl Fn(Digest, &str) -> bool) {
        self.with_table(now, |table| table.forget(is_gone));
    }

    pub fn remembered(&self) -> usize {
        self.pending.lock().remembered
    }

    fn with_table<T>(&self, now: Instant, work: impl FnOnce(&mut ResendTable) -> T) -> T {
        let mut table = self.table.lock();
        // They stay pending until their clients are listed, so that no re-send slips in between.
        let requests = self.pending.lock().requests.clone();
        for (finished, got_items) in &requests {
            self.evicted.increment(table.remember(now, finished, *got_items) as u64);
        }
        table.expire(now);
        let result = work(&mut table);
        let mut pending = self.pending.lock();
        pending.requests.drain(..requests.len());
        pending.clients.clear();
        pending.clients.extend(table.clients());
        pending.remembered = table.len();
        result
    }
}

fn shard_maps(payload: &Payload) -> impl Iterator<Item = &ShardMap> {
    payload.id_policies.iter().filter_map(|policy| policy.shards.as_deref())
}
