//! The requests that are ready to go, by lane, under weighted fair queueing between clients.

use std::collections::BTreeMap;
use std::time::Instant;

use foldhash::HashMap;

use super::lane::{FinishTime, Group, Lane, LaneKey};
use crate::bulk::Digest;
use crate::engine::batch::RequestId;
use crate::request::Payload;

/// What a request costs beside its bytes, so that a flood of tiny ones is not free.
const REQUEST_COST_BYTES: u64 = 256;
/// Keeps a heavy weight from rounding a cost away.
const COST_SCALE: u64 = 1024;
/// A request is small beside others that are this many times its size on average.
const SMALL_BESIDE: usize = 16;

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
    /// The lanes that have requests ready, each under the finish time of its first.
    groups: BTreeMap<Group, BTreeMap<FinishTime, LaneKey>>,
    clocks: HashMap<Digest, ClientClock>,
    requests: usize,
    bytes: usize,
    virtual_time: u128,
    next_serial: u64,
}

impl Queue {
    /// Charges a request to its client. Returns its finish time, and whether it is small.
    pub fn charge(&mut self, payload: &Payload) -> (FinishTime, bool) {
        let clock = self.clocks.entry(payload.client.key).or_default();
        clock.requests += 1;
        clock.virtual_finish = clock.virtual_finish.max(self.virtual_time) + cost(payload);
        self.requests += 1;
        self.bytes += payload.body.len();
        self.next_serial += 1;
        let finish = FinishTime { virtual_finish: clock.virtual_finish, serial: self.next_serial };
        (finish, payload.body.len() * SMALL_BESIDE * self.requests <= self.bytes)
    }

    /// Undoes [`Self::charge`]. A request that was never sent is refunded, or a client that times out
    /// and sends again would fall further behind each time.
    pub fn discharge(&mut self, payload: &Payload, was_sent: bool) {
        self.requests -= 1;
        self.bytes -= payload.body.len();
        if let Some(clock) = self.clocks.get_mut(&payload.client.key) {
            clock.requests -= 1;
            let refund = if was_sent { 0 } else { cost(payload) };
            clock.virtual_finish = clock.virtual_finish.saturating_sub(refund);
        }
    }

    /// For a lane that has members or batches.
    pub fn lane(&self, key: LaneKey) -> &Lane {
        &self.lanes[&key]
    }

    /// Changes a lane, and files it where it now belongs.
    pub fn update(&mut self, key: LaneKey, change: impl FnOnce(&mut Lane)) {
        let lane = self.lanes.entry(key).or_default();
        change(lane);
        let place = lane.ready.keys().next().map(|finish| (lane.group(key), *finish));
        let before = std::mem::replace(&mut lane.filed, place);
        if before == place {
            return;
        }
        if let Some((group, finish)) = before {
            self.groups.entry(group).or_default().remove(&finish);
        }
        if let Some((group, finish)) = place {
            self.groups.entry(group).or_default().insert(finish, key);
        }
    }

    pub fn push(&mut self, key: LaneKey, finish: FinishTime, request: RequestId, bytes: usize) {
        self.update(key, |lane| {
            lane.ready.insert(finish, request);
            lane.ready_bytes += bytes;
        });
    }

    pub fn remove(&mut self, key: LaneKey, finish: FinishTime, bytes: usize) {
        self.update(key, |lane| {
            lane.ready.remove(&finish);
            lane.ready_bytes -= bytes;
        });
    }

    /// A batch has left the lane, and `finish` is the latest of its requests. Virtual time advances,
    /// but never past the oldest queued request. One that waits for an unhealthy target does not
    /// count, since new clients would otherwise go before all others for as long as it waits.
    pub fn note_sent(&mut self, now: Instant, key: LaneKey, finish: FinishTime) {
        self.update(key, |lane| lane.on_sent(now));
        let healthy = self.groups.iter().filter(|(group, _)| group.is_healthy());
        let firsts = healthy.filter_map(|(_, lanes)| lanes.keys().next().copied());
        self.virtual_time = self.virtual_time.max(firsts.fold(finish, Ord::min).virtual_finish);
    }

    /// The size of all requests that are not answered yet.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The groups that have something ready, each with its lanes, the most deserving first.
    pub fn waiting(&self) -> impl Iterator<Item = (Group, impl Iterator<Item = (LaneKey, &Lane)>)> {
        let waiting = self.groups.iter().filter(|(_, lanes)| !lanes.is_empty());
        waiting.map(|(group, lanes)| (*group, lanes.values().map(|key| (*key, self.lane(*key)))))
    }

    /// Idle entries are dropped in sweeps, so that a busy lane is not rebuilt for each request.
    pub fn sweep(&mut self, now: Instant) {
        self.lanes.retain(|_, lane| !lane.is_idle(now));
        self.groups.retain(|_, lanes| !lanes.is_empty());
        self.clocks.retain(|_, clock| clock.requests > 0);
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }
}
