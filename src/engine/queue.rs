//! The requests that are ready to go, by lane, in an order that is fair between clients.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::RequestId;
use super::payload::{Payload, hash};
use crate::bulk::Digest;

/// What a request costs beside its bytes, so that a flood of tiny ones is not free.
const REQUEST_COST_BYTES: u64 = 256;

/// Requests with the same key may share a batch.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct LaneKey {
    route: Digest,
    company: Company,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
enum Company {
    /// The saving is per shard and a reply waits for its slowest, so one target keeps to itself.
    Target(u64),
    SeveralTargets {
        names_pipeline: bool,
    },
    Alone(u64),
}

impl LaneKey {
    pub fn shared(payload: &Payload) -> Self {
        let names_pipeline = payload.actions.names_pipeline;
        let company = match &*payload.actions.targets {
            [first, rest @ ..] if rest.iter().all(|target| target.name == first.name) => {
                Company::Target(hash((&first.name, names_pipeline)))
            }
            _ => Company::SeveralTargets { names_pipeline },
        };
        Self { route: payload.route.key, company }
    }

    pub fn alone(turn: Turn) -> Self {
        Self { route: Digest::default(), company: Company::Alone(turn.serial) }
    }
}

/// A place in line: when the request would be done if every client were served at the same rate.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Turn {
    virtual_finish: u64,
    serial: u64,
}

/// Clients that have just been answered usually write again at once. The first of them would take
/// the free slot alone and leave the rest to wait out its round trip, so the lane lets them gather.
#[derive(Clone, Copy)]
struct Gathering {
    expected: usize,
    /// A batch of this many requests is its fair part of the lane.
    enough: usize,
    until: Instant,
}

#[derive(Default)]
pub(super) struct Lane {
    ready: BTreeMap<Turn, RequestId>,
    ready_bytes: usize,
    /// Its requests that are not answered yet, ready or not.
    members: usize,
    gathering: Option<Gathering>,
    pub flights: usize,
}

impl Lane {
    pub fn first(&self) -> Option<RequestId> {
        self.ready.values().next().copied()
    }

    /// Until when the lane would rather wait than send.
    pub fn gathers_until(&self, now: Instant, batch_bytes: usize) -> Option<Instant> {
        let gathering = self.gathering.filter(|it| now < it.until && it.expected > 0)?;
        (self.ready.len() < gathering.enough && self.ready_bytes < batch_bytes)
            .then_some(gathering.until)
    }

    /// Call it before the `answered` requests leave the lane.
    pub fn expect_back(&mut self, now: Instant, answered: usize, slots: usize, patience: Duration) {
        let earlier = self.gathering.filter(|it| now < it.until).map_or(0, |it| it.expected);
        let enough = self.members.div_ceil(slots);
        self.gathering =
            Some(Gathering { expected: earlier + answered, enough, until: now + patience });
    }
}

struct Share {
    virtual_finish: u64,
    requests: usize,
}

#[derive(Default)]
pub(super) struct Queue {
    lanes: HashMap<LaneKey, Lane>,
    /// The first ready request of each lane.
    heads: BTreeSet<(Turn, LaneKey)>,
    shares: HashMap<Digest, Share>,
    virtual_time: u64,
    next_serial: u64,
}

impl Queue {
    pub fn take_turn(&mut self, payload: &Payload) -> Turn {
        let idle = Share { virtual_finish: 0, requests: 0 };
        let share = self.shares.entry(payload.client.key).or_insert(idle);
        share.requests += 1;
        share.virtual_finish = share.virtual_finish.max(self.virtual_time)
            + payload.body.len() as u64
            + REQUEST_COST_BYTES;
        self.next_serial += 1;
        Turn { virtual_finish: share.virtual_finish, serial: self.next_serial }
    }

    pub fn enrol(&mut self, key: LaneKey) {
        let lane = self.lane(key);
        lane.members += 1;
        if let Some(gathering) = &mut lane.gathering {
            gathering.expected = gathering.expected.saturating_sub(1);
        }
    }

    /// Undoes [`Self::take_turn`] and [`Self::enrol`].
    pub fn discharge(&mut self, key: LaneKey, client: Digest) {
        self.lane(key).members -= 1;
        if let Some(share) = self.shares.get_mut(&client) {
            share.requests -= 1;
        }
    }

    pub fn lane(&mut self, key: LaneKey) -> &mut Lane {
        self.lanes.entry(key).or_default()
    }

    pub fn push(&mut self, key: LaneKey, turn: Turn, request: RequestId, bytes: usize) {
        let lane = self.lanes.entry(key).or_default();
        let head = lane.ready.keys().next().copied();
        lane.ready.insert(turn, request);
        lane.ready_bytes += bytes;
        if head.is_none_or(|head| turn < head) {
            head.map(|head| self.heads.remove(&(head, key)));
            self.heads.insert((turn, key));
        }
    }

    pub fn remove(&mut self, key: LaneKey, turn: Turn, bytes: usize) {
        let lane = self.lanes.entry(key).or_default();
        if lane.ready.remove(&turn).is_none() {
            return;
        }
        lane.ready_bytes -= bytes;
        if self.heads.remove(&(turn, key))
            && let Some(head) = lane.ready.keys().next()
        {
            self.heads.insert((*head, key));
        }
    }

    pub fn note_served(&mut self, turn: Turn) {
        self.virtual_time = self.virtual_time.max(turn.virtual_finish);
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    /// The lanes that have something ready, the most deserving first.
    pub fn waiting_lanes(&self) -> impl Iterator<Item = (LaneKey, &Lane)> {
        self.heads.iter().filter_map(|(_, key)| Some((*key, self.lanes.get(key)?)))
    }

    /// Idle entries are dropped in sweeps, so that a busy lane is not rebuilt for each request.
    pub fn sweep(&mut self) {
        self.lanes.retain(|_, lane| lane.members > 0 || lane.flights > 0);
        self.shares.retain(|_, share| share.requests > 0);
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }
}
