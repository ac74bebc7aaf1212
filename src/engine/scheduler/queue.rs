//! The requests that are ready to go, by lane, under weighted fair queueing between clients.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use foldhash::HashMap;

use crate::bulk::Digest;
use crate::engine::batch::RequestId;
use crate::request::Payload;

/// What a request costs beside its bytes, so that a flood of tiny ones is not free.
const REQUEST_COST_BYTES: u64 = 256;
/// Keeps a heavy weight from rounding a cost away.
const COST_SCALE: u64 = 1024;
/// A request is small beside others that are this many times its size on average.
const SMALL_BESIDE: usize = 16;

/// Requests with the same key may share a batch.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum LaneKey {
    Shared {
        route: Digest,
        /// The saving is per shard, and a reply waits for its slowest shard. So a request merges
        /// only with those that name the same targets, and never waits for an index of another's.
        targets: u64,
        /// Kept apart from a bulk load, whose batches take long.
        is_small: bool,
    },
    Unbatched(FinishTime),
}

impl LaneKey {
    pub fn is_unbatched(self) -> bool {
        matches!(self, Self::Unbatched(_))
    }

    pub fn is_small(self) -> bool {
        matches!(self, Self::Shared { is_small: true, .. })
    }
}

/// The sort key of the queue: when the request would be done if every client were served at the same rate.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct FinishTime {
    virtual_finish: u128,
    serial: u64,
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
    ready: BTreeMap<FinishTime, RequestId>,
    ready_bytes: usize,
    /// Its requests that are not answered yet, ready or not.
    members: usize,
    linger: Option<Linger>,
    in_flight: usize,
}

impl Lane {
    pub fn first(&self) -> Option<RequestId> {
        self.ready.values().next().copied()
    }

    /// Until when the lane would rather wait than send.
    pub fn lingers_until(&self, now: Instant, batch_bytes: usize) -> Option<Instant> {
        let linger = self.linger.filter(|it| now < it.until && it.expected > 0)?;
        (self.ready.len() < linger.enough && self.ready_bytes < batch_bytes).then_some(linger.until)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Call it before the `answered` requests leave the lane.
    pub fn on_response(&mut self, now: Instant, answered: usize, slots: usize, until: Instant) {
        self.in_flight -= 1;
        let earlier = self.linger.filter(|it| now < it.until).map_or(0, |it| it.expected);
        let enough = self.members.div_ceil(slots);
        self.linger = Some(Linger { expected: earlier + answered, enough, until });
    }
}

/// How far a client has got in virtual time.
#[derive(Default)]
struct ClientClock {
    virtual_finish: u128,
    requests: usize,
}

fn cost(payload: &Payload) -> u128 {
    ((payload.body.len() as u64 + REQUEST_COST_BYTES) * COST_SCALE
        / u64::from(payload.share.weight))
    .into()
}

#[derive(Default)]
pub struct Queue {
    lanes: HashMap<LaneKey, Lane>,
    /// The first ready request of each lane.
    heads: BTreeSet<(FinishTime, LaneKey)>,
    clocks: HashMap<Digest, ClientClock>,
    requests: usize,
    bytes: usize,
    small_lanes_waiting: usize,
    virtual_time: u128,
    next_serial: u64,
}

impl Queue {
    /// Charges a request to its client, and makes it a member of a lane.
    pub fn add(&mut self, payload: &Payload, is_unbatched: bool) -> (LaneKey, FinishTime) {
        let clock = self.clocks.entry(payload.client.key).or_default();
        clock.requests += 1;
        clock.virtual_finish = clock.virtual_finish.max(self.virtual_time) + cost(payload);
        self.requests += 1;
        self.bytes += payload.body.len();
        self.next_serial += 1;
        let finish = FinishTime { virtual_finish: clock.virtual_finish, serial: self.next_serial };

        let is_small = payload.body.len() * SMALL_BESIDE * self.requests <= self.bytes;
        let (route, targets) = (payload.route.key, payload.targets_hash);
        let shared = LaneKey::Shared { route, targets, is_small };
        let key = if is_unbatched { LaneKey::Unbatched(finish) } else { shared };
        let lane = self.lane(key);
        lane.members += 1;
        if let Some(linger) = &mut lane.linger {
            linger.expected = linger.expected.saturating_sub(1);
        }
        (key, finish)
    }

    /// Undoes [`Self::add`]. A request that was never sent is refunded, or a client that times out
    /// and sends again would fall further behind each time.
    pub fn discharge(&mut self, key: LaneKey, payload: &Payload, was_sent: bool) {
        self.lane(key).members -= 1;
        self.requests -= 1;
        self.bytes -= payload.body.len();
        if let Some(clock) = self.clocks.get_mut(&payload.client.key) {
            clock.requests -= 1;
            let refund = if was_sent { 0 } else { cost(payload) };
            clock.virtual_finish = clock.virtual_finish.saturating_sub(refund);
        }
    }

    pub fn lane(&mut self, key: LaneKey) -> &mut Lane {
        self.lanes.entry(key).or_default()
    }

    pub fn push(&mut self, key: LaneKey, finish: FinishTime, request: RequestId, bytes: usize) {
        let lane = self.lanes.entry(key).or_default();
        let head = lane.ready.keys().next().copied();
        lane.ready.insert(finish, request);
        lane.ready_bytes += bytes;
        self.small_lanes_waiting += usize::from(key.is_small() && head.is_none());
        if head.is_none_or(|head| finish < head) {
            head.map(|head| self.heads.remove(&(head, key)));
            self.heads.insert((finish, key));
        }
    }

    pub fn remove(&mut self, key: LaneKey, finish: FinishTime, bytes: usize) {
        let lane = self.lanes.entry(key).or_default();
        lane.ready.remove(&finish);
        lane.ready_bytes -= bytes;
        self.small_lanes_waiting -= usize::from(key.is_small() && lane.ready.is_empty());
        if self.heads.remove(&(finish, key))
            && let Some(head) = lane.ready.keys().next()
        {
            self.heads.insert((*head, key));
        }
    }

    /// A batch has left the lane, and `finish` is the latest of its requests. Virtual time advances,
    /// but never past the oldest queued request.
    pub fn note_sent(&mut self, key: LaneKey, finish: FinishTime) {
        self.lane(key).in_flight += 1;
        let finish = self.heads.first().map_or(finish, |(first, _)| finish.min(*first));
        self.virtual_time = self.virtual_time.max(finish.virtual_finish);
    }

    /// The size of all requests that are not answered yet.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    pub fn has_small_lane_waiting(&self) -> bool {
        self.small_lanes_waiting > 0
    }

    /// The lanes that have something ready, the most deserving first.
    pub fn waiting_lanes(&self) -> impl Iterator<Item = (LaneKey, &Lane)> {
        self.heads.iter().filter_map(|(_, key)| Some((*key, self.lanes.get(key)?)))
    }

    /// Idle entries are dropped in sweeps, so that a busy lane is not rebuilt for each request.
    pub fn sweep(&mut self) {
        self.lanes.retain(|_, lane| lane.members > 0 || lane.in_flight > 0);
        self.clocks.retain(|_, clock| clock.requests > 0);
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }
}
