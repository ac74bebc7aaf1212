//! How much may be in flight: a limit for each pool, and the health that sorts requests into pools.

mod health;
mod in_flight;
mod limiter;
mod pool;
mod responses;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use metrics::Counter;
use slotmap::SlotMap;

pub use self::health::Condition;
use self::health::{Health, MAX_SUSPICION, Straggler};
use self::in_flight::InFlightBatch;
pub use self::in_flight::OVERDUE_AFTER;
pub use self::limiter::BatchSize;
use self::limiter::RouteLimits;
use self::pool::PRESSURE_MEMORY;
pub use self::pool::{Pool, PoolKey};
use super::batch::{BatchEntry, BatchId, RequestId};
use crate::bulk::Digest;
use crate::config::Limits;
use crate::request::Payload;
use crate::stats::{Snapshot, TroubleCause, counter};

const SHARED: [PoolKey; 2] = [PoolKey::Merged, PoolKey::Unmerged];
/// This part of `max_in_flight` is kept for healthy targets.
const RESERVE_DIVISOR: usize = 4;

/// A request to send again while its batch is still out.
pub struct Repeat {
    pub request: RequestId,
    pub batch: BatchId,
    /// The batch's requests differ in their targets.
    pub is_mixed: bool,
}

pub struct Capacity {
    limits: Limits,
    /// The two shared pools, and one for each target in trouble.
    pools: BTreeMap<PoolKey, Pool>,
    health: Health,
    route_limits: RouteLimits,
    batches: SlotMap<BatchId, InFlightBatch>,
    /// How many of them were late at the last sweep.
    stragglers: usize,
    /// The batches that are in no pool.
    refreshing: usize,
    /// The last two credentials that had a batch served, and when.
    served_credentials: [Option<(Digest, Instant)>; 2],
    /// The target whose rejections have cut the shared limits, if it was the only one in use.
    cut_for: Option<u64>,
    last_rejection: Option<Instant>,
    /// When any upload last waited for memory, and when one for a healthy target did.
    last_shortage: Option<Instant>,
    last_general_shortage: Option<Instant>,
    rejected_batches: Counter,
}

impl Capacity {
    pub fn new(now: Instant, limits: &Limits) -> Self {
        // Its slots can all be taken for one target before that is known to stall.
        let (least, most) = limits.in_flight.clone().into_inner();
        let in_flight = least..=least.max(most - most / RESERVE_DIVISOR);
        let unmerged = Pool::new(now, &Limits { in_flight, ..limits.clone() });
        Self {
            limits: limits.clone(),
            pools: [(PoolKey::Merged, Pool::new(now, limits)), (PoolKey::Unmerged, unmerged)]
                .into(),
            health: Health::default(),
            route_limits: RouteLimits::default(),
            batches: SlotMap::with_key(),
            stragglers: 0,
            refreshing: 0,
            served_credentials: [None; 2],
            cut_for: None,
            last_rejection: None,
            last_shortage: None,
            last_general_shortage: None,
            rejected_batches: counter(
                "bulkweir_rejected_batches_total",
                "Batches that met a 429 for load",
            ),
        }
    }

    pub fn condition(&self, payload: &Payload) -> Condition {
        self.health.condition(payload.target_keys())
    }

    /// Whether any target's condition has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.health.has_changed)
    }

    pub fn troubled_targets(&self) -> Vec<u64> {
        self.health.troubled()
    }

    /// A target's pool exists from the start of its trouble until that and its batches are over.
    pub fn pool(&self, key: PoolKey) -> &Pool {
        &self.pools[&key]
    }

    pub fn pool_mut(&mut self, key: PoolKey) -> &mut Pool {
        self.pools.get_mut(&key).expect("a pool outlives the lanes and batches that are in it")
    }

    /// Whether `max_in_flight` allows `pool` another batch, for targets under this `suspicion`.
    pub fn has_room(&self, pool: PoolKey, suspicion: u8) -> bool {
        let (most, taken) = (*self.limits.in_flight.end(), self.batches.len() - self.refreshing);
        let reserve = most / RESERVE_DIVISOR;
        // Healthy batches that fill the limit soon make room, so they keep nobody from a turn.
        let has_turn = || {
            let troubled = self.pools.range(PoolKey::Target(0)..).map(|(_, pool)| pool.batches);
            taken < most && self.stragglers + troubled.sum::<usize>() < reserve
        };
        let is_within_share = match pool {
            PoolKey::Target(_) => match self.pool(pool).batches {
                // One batch finds out when the trouble is over.
                0 => taken + reserve / 2 < most,
                // It holds no more than it leaves free, so that other troubled targets find room.
                held => taken + reserve + held < most,
            },
            // The less suspect get further into the reserve, where being served clears their targets.
            _ => taken + reserve * usize::from(suspicion) / usize::from(MAX_SUSPICION) < most,
        };
        is_within_share || has_turn()
    }

    /// The size up to which requests are merged. `open_bytes` is the size of all open requests.
    pub fn batch_bytes(
        &self,
        now: Instant,
        pool: PoolKey,
        route: Digest,
        open_bytes: usize,
    ) -> usize {
        self.pool(pool).limiter.batch_bytes(now, open_bytes).min(self.route_limits.of(now, route))
    }

    /// Counts a batch of `bytes` as in flight, on a slot of its pool if it has one.
    pub fn acquire(
        &mut self,
        now: Instant,
        pool: Option<PoolKey>,
        entries: Arc<[BatchEntry]>,
        bytes: usize,
        is_splittable: bool,
    ) -> BatchId {
        let permit = match pool {
            Some(pool) => {
                self.pool_mut(pool).batches += 1;
                self.pool_mut(pool).limiter.take_slot(now, bytes)
            }
            None => {
                self.refreshing += 1;
                self.pool(PoolKey::Unmerged).limiter.bypass(now, bytes)
            }
        };
        self.batches.insert(InFlightBatch::new(entries, pool, permit, is_splittable))
    }

    /// Finds the targets that hold up late batches. Returns the requests to repeat apart.
    pub fn find_stalls(&mut self, now: Instant) -> Vec<Repeat> {
        self.health.expire(now);
        // A slow target stays in its own pool while it is slow beside the others.
        let shared = self.pool(PoolKey::Merged).late_after();
        let shared = shared.max(self.pool(PoolKey::Unmerged).late_after());
        let (ids, stragglers): (Vec<_>, Vec<_>) = (self.batches.iter())
            .filter_map(|(id, batch)| {
                let usual_limit = self.pools[&batch.pool?].late_after();
                Some((id, batch.as_straggler(now, usual_limit.min(shared), usual_limit)?))
            })
            .unzip();
        self.stragglers = stragglers.len();
        for (at, target) in self.health.blame(&stragglers) {
            let batch = &self.batches[ids[at]];
            if self
                .health
                .note_trouble(now, target, TroubleCause::Stalled, || batch.name_of(target))
            {
                open_pool(&mut self.pools, now, &self.limits, target, batch);
            }
        }
        let to_repeat = |(id, straggler): (BatchId, &Straggler)| {
            let requests = self.batches[id].to_repeat(straggler, &self.health);
            let is_mixed = straggler.is_mixed;
            requests.into_iter().map(move |request| Repeat { request, batch: id, is_mixed })
        };
        ids.into_iter().zip(&stragglers).flat_map(to_repeat).collect()
    }

    /// The batch's reply has come, so none of its requests needs to be repeated any more.
    pub fn note_reply(&mut self, batch: BatchId) {
        self.batches[batch].is_splittable = false;
    }

    /// Whether `batch` is known to hang on a target that `payload` does not name.
    pub fn hangs_on_neighbour(&self, batch: BatchId, payload: &Payload) -> bool {
        self.batches.get(batch).is_some_and(|it| it.hangs_on_neighbour(payload, &self.health))
    }

    /// Takes back the slots of the pool's late batches, for work that waits.
    pub fn reclaim_slots(&mut self, now: Instant, key: PoolKey) {
        let Some(pool) = self.pools.get_mut(&key) else { return };
        let after = pool.late_after();
        for batch in self.batches.values_mut() {
            if batch.pool == Some(key) && batch.has_slot && now >= batch.permit.sent_at + after {
                batch.has_slot = false;
                pool.limiter.free_slot(now, &batch.permit);
            }
        }
    }

    /// Drops the pools of targets that have recovered. No lane may have requests queued in them.
    pub fn close_pools(&mut self, now: Instant) {
        self.pools.retain(|key, pool| match key {
            PoolKey::Target(target) => pool.batches > 0 || self.health.is_troubled(*target),
            _ => true,
        });
        self.route_limits.expire(now);
    }

    /// Uploads wait for memory. `is_general` unless all of them are for unhealthy targets.
    pub fn note_memory_shortage(&mut self, now: Instant, is_general: bool) {
        self.last_shortage = Some(now);
        if is_general {
            self.last_general_shortage = Some(now);
        }
    }

    /// Whether the request waits for a cluster, or a target, that has no room and is not just slow.
    pub fn is_under_pressure(&self, now: Instant, payload: &Payload) -> bool {
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| now < at + PRESSURE_MEMORY);
        is_recent(self.last_general_shortage)
            || SHARED.iter().any(|pool| self.pool(*pool).is_under_pressure(now))
            || self.health.has_rejected(payload.target_keys(), |at| is_recent(Some(at)))
            || match self.condition(payload) {
                Condition::Served | Condition::Untried => false,
                Condition::Suspect(_) => is_recent(self.last_shortage),
                Condition::Troubled { target, .. } => {
                    is_recent(self.last_shortage)
                        || self.pool(PoolKey::Target(target)).is_under_pressure(now)
                }
            }
    }

    /// Fills in the fields that are about capacity.
    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let [merged, unmerged] = SHARED.map(|pool| &self.pool(pool).limiter);
        let adjustments = [unmerged.last_adjustment(), merged.last_adjustment()];
        Snapshot {
            limit: merged.slots(),
            unmerged_limit: unmerged.slots(),
            batch_bytes: merged.batch_bytes(now, usize::MAX).min(self.route_limits.smallest(now)),
            last_adjustment: adjustments[usize::from(adjustments[1].0 >= adjustments[0].0)].1,
            last_rejection: self.last_rejection,
            batches_in_flight: self.batches.len(),
            troubled_targets: self.health.troubles(now).collect(),
            ..Snapshot::default()
        }
    }
}

/// The pool of a target whose trouble has shown in `batch`. It is made if there is none yet.
fn open_pool<'a>(
    pools: &'a mut BTreeMap<PoolKey, Pool>,
    now: Instant,
    limits: &Limits,
    target: u64,
    batch: &InFlightBatch,
) -> &'a mut Pool {
    let key = PoolKey::Target(target);
    let pool = pools.remove(&key);
    let pool = pool
        .unwrap_or_else(|| pools[&batch.pool.unwrap_or(PoolKey::Unmerged)].split_off(now, limits));
    pools.entry(key).or_insert(pool)
}
