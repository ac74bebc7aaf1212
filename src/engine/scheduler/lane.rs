//! A lane: the requests that may share a batch, and the pool that its next batch belongs in.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::bulk::Digest;
use crate::engine::batch::RequestId;
use crate::engine::capacity::{Condition, OVERDUE_AFTER, PoolKey};

/// What a lane may have out beyond the limit once its batches are late: enough to get past one
/// lost batch, too little to pile onto a stalled index.
const STRAGGLERS_PER_LANE: usize = 2;

/// Requests with the same key may share a batch.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum LaneKey {
    Shared {
        route: Digest,
        /// The hash of its requests' targets. `None` for the lane that takes any targets.
        targets: Option<u64>,
        /// Kept apart from a bulk load, whose batches take long.
        is_small: bool,
        /// Its requests have met their target's trouble. Those for its other shards may not.
        is_retry: bool,
    },
    Unbatched(FinishTime),
}

impl LaneKey {
    pub fn is_small(self) -> bool {
        matches!(self, Self::Shared { is_small: true, .. })
    }
}

/// The sort key of the queue: when the request would be done if every client were served at the same rate.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct FinishTime {
    pub virtual_finish: u128,
    pub serial: u64,
}

/// Lanes that wait for the same things. If a group may not send, none of its lanes is looked at.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Group {
    pub pool: PoolKey,
    /// 0 unless its targets are suspect.
    pub suspicion: u8,
    pub is_retry: bool,
}

impl Group {
    pub fn is_healthy(self) -> bool {
        self.suspicion == 0 && !matches!(self.pool, PoolKey::Target(_))
    }
}

/// Clients that have just been answered usually write again at once. The first of them would take
/// the free slot alone and leave the rest to wait out its round trip, so the lane lingers for them.
#[derive(Clone, Copy)]
struct Linger {
    expected: usize,
    /// A batch of this many requests is its fair part of the lane.
    enough: usize,
    until: Instant,
}

#[derive(Default)]
pub struct Lane {
    pub(super) ready: BTreeMap<FinishTime, RequestId>,
    pub(super) ready_bytes: usize,
    /// Where the queue has filed it, while it has requests ready.
    pub(super) filed: Option<(Group, FinishTime)>,
    /// That of its requests.
    pub condition: Condition,
    /// It has nothing in flight, and has waited too long for a slot among the merged batches.
    pub is_starving: bool,
    /// Its requests that are not answered yet, ready or not.
    members: usize,
    /// It has had several members at once.
    can_merge: bool,
    linger: Option<Linger>,
    in_flight: usize,
    last_sent: Option<Instant>,
}

impl Lane {
    pub fn first(&self) -> Option<RequestId> {
        self.ready.values().next().copied()
    }

    pub fn group(&self, key: LaneKey) -> Group {
        let gains_by_waiting = self.can_merge && !key.is_small() && !self.is_starving;
        let pool = match self.condition {
            Condition::Troubled { target, .. } => PoolKey::Target(target),
            _ if gains_by_waiting || self.in_flight > 0 => PoolKey::Merged,
            _ => PoolKey::Unmerged,
        };
        let is_retry = matches!(key, LaneKey::Shared { is_retry: true, .. });
        let suspicion = if let Condition::Suspect(level) = self.condition { level } else { 0 };
        Group { pool, suspicion, is_retry }
    }

    /// How many requests its next batch may have, in a pool of `slots`. A lane whose batches all
    /// hang still sends one request now and then, which may be for a shard that is alive.
    pub fn max_requests(&self, now: Instant, slots: usize) -> usize {
        match self.condition {
            _ if self.in_flight < slots + STRAGGLERS_PER_LANE => usize::MAX,
            Condition::Troubled { is_partial: true, .. } => usize::MAX,
            _ => self.last_sent.is_some_and(|at| now >= at + OVERDUE_AFTER).into(),
        }
    }

    /// Until when the lane would rather wait than send.
    pub fn lingers_until(&self, now: Instant, batch_bytes: impl Fn() -> usize) -> Option<Instant> {
        let linger = self.linger.filter(|it| now < it.until && it.expected > 0)?;
        (self.ready.len() < linger.enough && self.ready_bytes < batch_bytes())
            .then_some(linger.until)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        self.members == 0 && self.in_flight == 0 && self.linger.is_none_or(|it| now >= it.until)
    }

    pub fn join(&mut self) {
        self.members += 1;
        self.can_merge |= self.members > 1;
        if let Some(linger) = &mut self.linger {
            linger.expected = linger.expected.saturating_sub(1);
        }
    }

    pub fn leave(&mut self) {
        self.members -= 1;
    }

    pub fn on_sent(&mut self, now: Instant) {
        self.in_flight += 1;
        (self.last_sent, self.is_starving) = (Some(now), false);
    }

    /// Call it before the `answered` requests leave the lane.
    pub fn on_response(&mut self, now: Instant, answered: usize, slots: usize, until: Instant) {
        self.in_flight -= 1;
        let earlier = self.linger.filter(|it| now < it.until).map_or(0, |it| it.expected);
        let enough = self.members.div_ceil(slots);
        self.linger = Some(Linger { expected: earlier + answered, enough, until });
    }
}
