//! Gives ids to actions that have none: new ones, or for a re-send those of its earlier send.
//!
//! This work grows with a request's size, so it has locks of its own and never takes the engine's.

mod doubts;
mod fingerprint;
mod outbox;
mod overdue;
mod resends;
mod runs;
mod shards;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use metrics::Counter;
use parking_lot::Mutex;

pub use self::doubts::Doubt;
use self::fingerprint::{Fingerprinter, candidates, tag};
use self::outbox::{Outbox, STRIKES_TOGETHER};
use self::overdue::{OverdueTable, repeated_by};
use self::resends::ResendTable;
use self::runs::Runs;
use super::batch::{Batch, RequestId};
use super::finished::Finished;
use super::retry::Report;
use crate::bulk::{Action, Digest, Id};
use crate::config::Limits;
use crate::request::{Note, Payload, Record, hash};
use crate::stats::counter;
use crate::targets::{DeadShards, Minter, ShardMap, Steering, content_id};

/// Hashing a byte with BLAKE3, in pieces as short as actions, takes about as long as scanning this many.
const HASH_WORK: usize = 2;

/// What the engine has found out about a request that its client may no longer wait for.
pub enum Late {
    /// It is open, and has outlived its hold.
    Request(RequestId, Arc<Payload>),
    /// An attempt has come back after the request had ended.
    Outcome(Finished),
}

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
    /// For [`Self::steer_ahead`].
    runs: Mutex<Runs>,
    /// Copied on change, so that a batch can take what is known with it.
    dead_shards: Mutex<Arc<DeadShards>>,
    /// Can be held for long. Only requests of the clients that are in it wait for it.
    table: Mutex<ResendTable>,
    /// Held only briefly.
    pending: Mutex<Pending>,
    /// Present if there is a journal.
    outbox: Option<Outbox>,
    borrowed: Counter,
    evicted: Counter,
}

#[derive(Default)]
struct Pending {
    /// Requests whose ids have yet to go into the table, each with whether its client got items.
    requests: VecDeque<(Arc<Finished>, bool)>,
    /// Likewise, attempts whose results nobody has heard.
    outcomes: VecDeque<Arc<Finished>>,
    overdue: OverdueTable,
    /// The senders that the table has ids for, and how many ids it has.
    senders: HashSet<Digest>,
    remembered: usize,
}

impl IdAssigner {
    /// How many ids can be remembered.
    pub fn capacity(limits: &Limits) -> usize {
        resends::capacity(limits.resend_bytes)
    }

    /// `seed` must be random outside tests: it keeps the ids of replicas apart. If there is a
    /// journal, `notes` are those that an earlier process has left in it.
    pub fn new(limits: &Limits, epoch: Epoch, seed: u64, notes: Option<Vec<Note>>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut table = ResendTable::new(Self::capacity(limits), notes.is_some());
        let last_serial = |notes: &Vec<Note>| notes.iter().map(|it| it.serial).max().unwrap_or(0);
        let outbox = notes.as_ref().map(last_serial).map(Outbox::new);
        for note in notes.into_iter().flatten() {
            let expires = epoch.instant + note.expires.saturating_sub(epoch.since_unix);
            table.restore(note, expires);
        }
        let evicted = table.evict();
        if let Some(outbox) = &outbox {
            outbox.forget(evicted);
        }
        let (senders, remembered) = (table.senders().collect(), table.len());
        Self {
            epoch,
            minter: Minter::new(rng.u64(..)).into(),
            steering: (Steering::default(), rng).into(),
            runs: Mutex::default(),
            dead_shards: Mutex::default(),
            table: table.into(),
            pending: Pending { senders, remembered, ..Pending::default() }.into(),
            outbox,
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

    pub fn note_late(&self, late: Vec<Late>) {
        for late in late {
            match late {
                Late::Request(id, payload) => self.pending.lock().overdue.insert(id, &payload),
                Late::Outcome(it) if it.payload.may_roll_over() => {
                    self.pending.lock().outcomes.push_back(it.into());
                }
                Late::Outcome(_) => {}
            }
        }
    }

    /// If the sender has overdue requests, the bytes that [`Self::find_overdue`] may have to hash.
    pub fn overdue_cost(&self, payload: &Payload) -> Option<usize> {
        let pending = may_get_ids(payload).then(|| self.pending.lock())?;
        let overdue = pending.overdue.of(payload.client.sender);
        (!overdue.is_empty())
            .then(|| payload.body.len() + overdue.iter().map(|it| it.bytes).sum::<usize>())
    }

    /// The overdue requests that a new one repeats. Each is for [`super::Engine::handle_resend`].
    pub fn find_overdue(&self, now: Instant, payload: &Payload) -> Vec<RequestId> {
        let sender = payload.client.sender;
        let overdue = self.pending.lock().overdue.of(sender).to_vec();
        let mut remembered = self.fingerprints(now, payload);
        match self.table.lock().of(sender) {
            Some(entries) => remembered.retain(|(_, fingerprint)| entries.has(*fingerprint)),
            None => remembered.clear(),
        }
        let is_remembered =
            |position| remembered.binary_search_by_key(&position, |it| it.0).is_ok();
        repeated_by(payload, &overdue, is_remembered)
    }

    /// If there are ids that the request could borrow, the bytes of those that have yet to be hashed.
    pub fn backlog_for(&self, payload: &Payload) -> Option<usize> {
        let (pending, sender) =
            (may_get_ids(payload).then(|| self.pending.lock())?, payload.client.sender);
        let payloads = || pending.requests.iter().map(|(finished, _)| &*finished.payload);
        (pending.senders.contains(&sender) || payloads().any(|it| it.client.sender == sender))
            .then(|| payloads().map(|it| it.body.len()).sum())
    }

    /// The work of [`Self::prepare`], in bytes that could be scanned in the time.
    pub fn cost(&self, payload: &Payload) -> usize {
        let backlog = self.backlog_for(payload);
        let has_content_ids = payload.id_policies.iter().any(|it| it.is_from_content);
        let is_hashed = backlog.is_some() || self.outbox.is_some() || has_content_ids;
        (backlog.unwrap_or(0) + if is_hashed { payload.body.len() } else { 0 }) * HASH_WORK
    }

    /// The fingerprints of all actions for the journal, or else of those whose tags are in the table.
    fn fingerprints(&self, now: Instant, payload: &Payload) -> Vec<(usize, Digest)> {
        let backlog = self.backlog_for(payload);
        if backlog.is_some_and(|bytes| bytes > 0) {
            self.update(now);
        }
        let with_fingerprints = |positions: &mut dyn Iterator<Item = usize>| {
            let mut fingerprinter = Fingerprinter::new(payload);
            positions.map(|position| (position, fingerprinter.of(position))).collect()
        };
        if self.outbox.is_some() && may_get_ids(payload) {
            return with_fingerprints(&mut candidates(payload));
        }
        let mut likely = Vec::new();
        if backlog.is_some()
            && let Some(entries) = self.table.lock().of(payload.client.sender)
        {
            likely.extend(candidates(payload).filter(|it| entries.has_tag(tag(payload, *it))));
        }
        if likely.is_empty() { Vec::new() } else { with_fingerprints(&mut likely.into_iter()) }
    }

    /// Does the hashing that [`Self::assign`] needs. It lends nothing, so it can run on another
    /// thread, and its result can be dropped if the client leaves.
    pub fn prepare(&self, now: Instant, payload: &mut Payload) {
        payload.ids.fingerprints = self.fingerprints(now, payload);
        if payload.id_policies.iter().any(|it| it.is_from_content) {
            let id = |action: &Action| match payload.has_content_id(action) {
                true => content_id(action.source(&payload.body)),
                false => Default::default(),
            };
            payload.ids.from_content = payload.actions.list.iter().map(id).collect();
        }
        payload.is_repeatable = Some(payload.has_repeatable_actions());
        if payload.actions.has_named {
            payload.order_keys = payload.named_documents().map(|(_, key)| key).collect();
        }
    }

    /// Gives a request its ids and its order keys. It must then go to the engine without fail, or
    /// the ids that it has borrowed are lost.
    pub fn assign(&self, now: Instant, payload: &mut Payload) {
        if payload.is_repeatable.is_none() {
            self.prepare(now, payload);
        }
        if payload.actions.has_named && payload.is_repeatable == Some(false) {
            let dead = self.dead_shards(now);
            payload.may_hang = payload.target_keys().iter().any(|it| dead.name_for(*it).is_some());
        }
        if !payload.ids.fingerprints.is_empty() && self.backlog_for(payload).is_some() {
            self.borrow(now, payload);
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

    fn borrow(&self, now: Instant, payload: &mut Payload) {
        let (sender, fingerprints) = (payload.client.sender, &payload.ids.fingerprints);
        let has_tags = self.outbox.is_some();
        let is_likely = |table: &mut ResendTable| {
            let entries = table.of(sender);
            entries.is_some_and(|it| fingerprints.iter().any(|(_, print)| it.has_tag(print.tag())))
        };
        if has_tags && self.backlog_for(payload) == Some(0) && !is_likely(&mut self.table.lock()) {
            return;
        }
        payload.ids.borrowed = self.with_table(now, |table| {
            let Some(entries) = table.of(sender) else { return Vec::new() };
            let take = |&(position, it)| Some((position, entries.take(it)?));
            fingerprints.iter().filter_map(take).collect()
        });
        self.borrowed.increment(payload.ids.borrowed.len() as u64);
        let first_sends = || payload.ids.borrowed.iter().map(|(_, id)| &id.first_send);
        let order_keys = first_sends().map(|it| it.order_key);
        payload.order_keys = order_keys.chain(payload.order_keys.iter().copied()).collect();
        let interruptions = first_sends().map(|it| it.interruptions).max();
        payload.ids.hides_leaving = first_sends().any(|it| it.hides_leaving);
        payload.ids.interruptions = interruptions.unwrap_or(0);
    }

    /// Keeps the ids whose success the client has not heard of, for its re-send. `got_items` tells
    /// whether a response with items is about to reach it. If this returns true, [`Self::update`] is due.
    pub fn remember(&self, finished: &Arc<Finished>, got_items: bool) -> bool {
        let payload = &finished.payload;
        finished.progress.iter().for_each(|it| it.move_ids(payload));
        if let Some(outbox) = &self.outbox {
            let left = finished.unacknowledged(got_items);
            outbox.note_end(payload, left);
        }
        if finished.unacknowledged(got_items).next().is_none() && !finished.was_overdue {
            return false;
        }
        let pending = &mut *self.pending.lock();
        pending.overdue.remove(payload);
        let is_first = !payload.ids.is_remembered.swap(true, Relaxed);
        pending.requests.extend(is_first.then(|| (finished.clone(), got_items)));
        is_first
    }

    /// The requests of a batch that is large enough for [`Self::note_report`] to be of use.
    pub fn to_strike_together(&self, batch: &Batch) -> Vec<Arc<Payload>> {
        let is_large = self.outbox.is_some() && batch.requests() > STRIKES_TOGETHER;
        if is_large { batch.shared_payloads() } else { Vec::new() }
    }

    /// Lets those of `payloads` that have succeeded at once share their writes to the journal.
    pub fn note_report(&self, payloads: &[Arc<Payload>], report: &Report) {
        if let Some(outbox) = self.outbox.as_ref().filter(|_| !payloads.is_empty()) {
            let succeeded =
                payloads.iter().zip(&report.results).filter(|it| it.1.progress.is_none());
            outbox.note_succeeded(succeeded.map(|(payload, _)| Arc::downgrade(payload)));
        }
    }

    /// The actions of a batch whose first copies have to be looked for before it is sent.
    pub fn doubts(&self, now: Instant, batch: &Batch) -> Vec<Doubt> {
        let mut doubts = doubts::find(batch);
        if doubts.iter().any(|it| it.payload.borrowed_id(it.position).is_some()) {
            self.with_table(now, |table| {
                doubts.iter_mut().for_each(|it| it.stored_in = table.stored_in(&it.id));
            });
        }
        doubts
    }

    /// What the journal has yet to be told. Those of [`Self::steer`] must be written before the batch
    /// is sent, and those of [`Self::remember`] before the client is answered.
    ///
    /// `since_unix` is the time by the calendar, which a later process will go by.
    pub fn take_records(&self, since_unix: Duration) -> Vec<Record> {
        self.outbox.as_ref().map(|outbox| outbox.take(since_unix)).unwrap_or_default()
    }

    /// Puts pending ids into the table, and drops those that have expired.
    pub fn update(&self, now: Instant) {
        self.with_table(now, |_| ());
    }

    /// Documents of these targets have been deleted, so their ids prove nothing any more. `is_gone`
    /// gets the credentials that an id was used with, if they are known, and its target.
    pub fn forget(&self, now: Instant, is_gone: impl Fn(Option<Digest>, &str) -> bool) {
        self.with_table(now, |table| self.strike(table.forget(is_gone)));
    }

    /// Drops what the cluster has confirmed about the indices that `may_have_lost_documents`.
    pub fn forget_outcomes(&self, now: Instant, may_have_lost_documents: impl Fn(&str) -> bool) {
        self.with_table(now, |table| table.forget_outcomes(may_have_lost_documents));
    }

    fn strike(&self, ids: Vec<Id>) {
        if let Some(outbox) = &self.outbox {
            outbox.forget(ids);
        }
    }

    pub fn remembered(&self) -> usize {
        self.pending.lock().remembered
    }

    /// Whether [`Self::update`] has results to take in, whose requests keep their memory until then.
    pub fn has_outcomes(&self) -> bool {
        !self.pending.lock().outcomes.is_empty()
    }

    fn with_table<T>(&self, now: Instant, work: impl FnOnce(&mut ResendTable) -> T) -> T {
        let mut table = self.table.lock();
        // They stay pending until their senders are listed, so that no re-send slips in between.
        let (requests, outcomes) = {
            let pending = &mut *self.pending.lock();
            (pending.requests.clone(), std::mem::take(&mut pending.outcomes))
        };
        for (finished, got_items) in &requests {
            let evicted = table.remember(now, finished, *got_items);
            self.evicted.increment(evicted.len() as u64);
            self.strike(evicted);
        }
        let unheard = requests.iter().filter(|(it, got_items)| !got_items || it.is_given_up());
        unheard.map(|(it, _)| it).chain(&outcomes).for_each(|it| table.note_stored(it));
        table.expire(now);
        let result = work(&mut table);
        let mut pending = self.pending.lock();
        pending.requests.drain(..requests.len());
        pending.overdue.drop_ended();
        pending.senders.clear();
        pending.senders.extend(table.senders());
        pending.remembered = table.len();
        result
    }
}

fn may_get_ids(payload: &Payload) -> bool {
    payload.actions.has_unnamed && !payload.is_unbatched()
}

fn shard_maps(payload: &Payload) -> impl Iterator<Item = &ShardMap> {
    payload.id_policies.iter().filter_map(|policy| policy.shards.as_deref())
}
