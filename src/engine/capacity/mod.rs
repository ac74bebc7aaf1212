//! How much may be in flight: the limiter, a permit for each batch, and the cluster's health.

mod health;
mod limiter;

use std::time::{Duration, Instant};

use foldhash::HashMap;
use metrics::Counter;
use slotmap::SlotMap;

use self::health::Health;
pub use self::limiter::BatchSize;
use self::limiter::{Limiter, Permit};
use super::batch::BatchId;
use super::counters::counter;
use super::retry::Report;
use super::verdict::Verdict;
use crate::bulk::Digest;
use crate::config::Limits;
use crate::request::{Payload, hash};
use crate::stats::Snapshot;

/// A batch is a straggler when it has been out this long, and this many times longer than usual.
const STRAGGLER_AFTER: Duration = Duration::from_millis(250);
const STRAGGLER_FACTOR: u32 = 4;
/// What a lane may have out beyond the limit once its batches are stragglers: enough to get past
/// one lost batch, too little to pile onto a stalled index.
const STRAGGLERS_PER_LANE: usize = 2;
/// Slots are added for starving lanes only after this long without a rejection.
const CALM: Duration = Duration::from_secs(30);
/// For this long after a rejection, nothing new goes beyond the limit.
const PRIORITY_CALM: Duration = Duration::from_secs(2);

/// On what terms a batch is in flight. Only `Slot` counts against the concurrency limit.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PermitKind {
    Slot,
    /// The one extra slot, on which small requests pass a bulk load.
    Priority,
    /// It has been out so long that its slot was taken back, or its target is known to stall.
    Straggler,
    /// It waits for a refresh, which can last for ever and is no sign of load.
    Refreshing,
}

struct InFlightBatch {
    permit: Permit,
    kind: PermitKind,
    /// Of its first request.
    client: Digest,
    credentials: Digest,
    /// The hash of its client and targets, if it is one unbatched request.
    target: Option<u64>,
}

pub struct Capacity {
    limiter: Limiter,
    health: Health,
    rejected_batches: Counter,
    max_in_flight: usize,
    batches: SlotMap<BatchId, InFlightBatch>,
    is_priority_taken: bool,
    refreshing: usize,
    /// By client.
    stragglers: HashMap<Digest, usize>,
}

impl Capacity {
    pub fn new(now: Instant, limits: &Limits) -> Self {
        Self {
            limiter: Limiter::new(now, limits),
            health: Health::default(),
            rejected_batches: counter(
                "bulkweir_rejected_batches_total",
                "Batches that met a 429 for load",
            ),
            max_in_flight: *limits.in_flight.end(),
            batches: SlotMap::with_key(),
            is_priority_taken: false,
            refreshing: 0,
            stragglers: HashMap::default(),
        }
    }

    pub fn limiter(&mut self) -> &mut Limiter {
        &mut self.limiter
    }

    pub fn health(&mut self) -> &mut Health {
        &mut self.health
    }

    /// Whether `max_in_flight` allows another batch.
    pub fn has_room(&self) -> bool {
        self.batches.len() - self.refreshing < self.max_in_flight
    }

    pub fn has_priority_slot(&self, now: Instant) -> bool {
        !self.is_priority_taken && !self.health.was_rejected_within(now, PRIORITY_CALM)
    }

    /// Whether a lane that has `in_flight` batches out may send one more, led by `client`.
    pub fn allows(&self, in_flight: usize, client: Digest) -> bool {
        // Unbatched requests have a lane each, so only their client can bound them.
        let is_crowded = (self.batches.len() - self.refreshing) * 4 >= self.max_in_flight * 3;
        in_flight < self.limiter.slots() + STRAGGLERS_PER_LANE
            && !(is_crowded && self.stragglers.contains_key(&client))
    }

    /// Gives a permit to a batch of `bytes` whose first request is `first`.
    pub fn acquire(
        &mut self,
        now: Instant,
        mut kind: PermitKind,
        first: &Payload,
        is_unbatched: bool,
        bytes: usize,
    ) -> BatchId {
        let (client, credentials) = (first.client.key, first.route.credentials);
        let target = (is_unbatched && !first.actions.targets.is_empty())
            .then(|| hash((client, first.targets_hash)));
        // Otherwise each unbatched request to a stalled target would keep a slot for a while.
        if kind == PermitKind::Slot
            && target.is_some_and(|it| self.health.is_stalled(it))
            && !self.health.was_rejected_within(now, PRIORITY_CALM)
        {
            kind = PermitKind::Straggler;
        }
        let permit = match kind {
            PermitKind::Slot => self.limiter.take_slot(now, bytes),
            _ => self.limiter.bypass(now, bytes),
        };
        match kind {
            PermitKind::Slot => {}
            PermitKind::Priority => {
                self.is_priority_taken = true;
                self.limiter.note_small_write(now);
            }
            PermitKind::Straggler => *self.stragglers.entry(client).or_default() += 1,
            PermitKind::Refreshing => self.refreshing += 1,
        }
        self.batches.insert(InFlightBatch { permit, kind, client, credentials, target })
    }

    /// Frees the permit of a batch that is back, and learns from how it went. Returns how long its
    /// lane may linger: half a round trip.
    pub fn on_response(&mut self, now: Instant, report: &Report) -> Duration {
        let Some(batch) = self.batches.remove(report.batch) else { return Duration::ZERO };
        let InFlightBatch { permit, kind, client, credentials, target } = batch;
        let latency = now.duration_since(permit.sent_at);
        match kind {
            PermitKind::Slot => self.limiter.free_slot(now, &permit),
            PermitKind::Priority => self.is_priority_taken = false,
            PermitKind::Refreshing => self.refreshing -= 1,
            PermitKind::Straggler => {
                self.stragglers.entry(client).and_modify(|count| *count -= 1);
                self.stragglers.retain(|_, count| *count > 0);
            }
        }
        if let Some(verdict) =
            report.verdict.and_then(|it| self.health.record(now, credentials, target, it))
        {
            self.rejected_batches.increment(verdict.is_rejection().into());
            let is_served = verdict == Verdict::Stored;
            if is_served && matches!(kind, PermitKind::Slot | PermitKind::Straggler) {
                // One stalled batch must not make stalls look usual, but a slower cluster has to.
                self.limiter.note_latency(latency.min(self.straggler_after() * 2));
            }
            if kind == PermitKind::Slot && (is_served || verdict.is_rejection()) {
                self.limiter.measure(now, &permit, report.served);
            }
            self.limiter.react(now, &permit, verdict, report.sent_bytes);
        }
        latency.min(self.limiter.latency()) / 2
    }

    fn straggler_after(&self) -> Duration {
        STRAGGLER_AFTER.max(self.limiter.latency() * STRAGGLER_FACTOR)
    }

    /// A batch that is out far longer than its peers is on a stalled index, or lost. If
    /// `is_work_waiting`, its slot is taken back.
    pub fn find_stragglers(&mut self, now: Instant, is_work_waiting: bool) {
        let after = self.straggler_after();
        let is_late =
            |batch: &&mut InFlightBatch| is_work_waiting && now >= batch.permit.sent_at + after;
        for batch in self.batches.values_mut().filter(is_late) {
            match batch.kind {
                PermitKind::Slot => self.limiter.free_slot(now, &batch.permit),
                PermitKind::Priority => self.is_priority_taken = false,
                PermitKind::Straggler | PermitKind::Refreshing => continue,
            }
            batch.kind = PermitKind::Straggler;
            *self.stragglers.entry(batch.client).or_default() += 1;
        }
        let stragglers = self.batches.values().filter(|it| it.kind == PermitKind::Straggler);
        let since = |it: &InFlightBatch| Some((it.target?, it.permit.sent_at + after));
        self.health.note_stragglers(now, stragglers.filter_map(since));
    }

    /// For work that cannot merge, on a cluster that rejects nothing, the limit only adds delay.
    pub fn add_slots_for(&mut self, now: Instant, starving_lanes: usize) {
        let is_calm = !self.health.was_rejected_within(now, CALM) && !self.health.is_troubled(now);
        if starving_lanes > 0 && is_calm {
            self.limiter.widen(now, starving_lanes);
        }
    }

    /// Fills in the fields that are about capacity.
    pub fn snapshot(&self, now: Instant) -> Snapshot {
        Snapshot {
            limit: self.limiter.slots(),
            batch_bytes: self.limiter.batch_bytes(now, usize::MAX),
            last_adjustment: self.limiter.last_adjustment(),
            last_rejection: self.health.last_rejection(),
            batches_in_flight: self.batches.len(),
            ..Snapshot::default()
        }
    }
}
