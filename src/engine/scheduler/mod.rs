//! Which requests go into the next batch: caps, lanes, the fair queue and lingering.

mod caps;
mod fill;
mod offenders;
mod queue;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use slotmap::SecondaryMap;

use self::caps::Caps;
use self::fill::Fill;
use self::offenders::Offenders;
use self::queue::{FinishTime, Lane, LaneKey, Queue};
use super::batch::RequestId;
use super::capacity::{Capacity, PermitKind};
use super::requests::{RequestState, Requests};
use super::retry::{Next, Report};
use crate::bulk::Digest;
use crate::client::Cap;
use crate::request::Payload;

/// A lane starves when it has nothing in flight and its first request has waited this long.
const STARVING_AFTER: Duration = Duration::from_millis(250);

/// What the scheduler keeps about an open request.
struct Member {
    lane: LaneKey,
    finish: FinishTime,
    client: Digest,
    /// When it had been read, and had passed any cap.
    entered: Instant,
    /// Set while it waits under a cap.
    cap: Option<Cap>,
    /// Set while it is in its lane's queue: the size of its next attempt.
    queued_bytes: Option<usize>,
    was_sent: bool,
}

#[derive(Default)]
pub struct Scheduler {
    members: SecondaryMap<RequestId, Member>,
    queue: Queue,
    caps: Caps,
    offenders: Offenders,
    /// Lanes of one request that waits for a refresh. They need no slot.
    refreshing: VecDeque<LaneKey>,
    linger_until: Option<Instant>,
}

impl Scheduler {
    /// Gives a request its lane and its finish time. It is not queued yet.
    pub fn add(&mut self, now: Instant, id: RequestId, payload: &Payload) {
        let is_unbatched = payload.is_unbatched() || self.offenders.contains(now, payload);
        let (lane, finish) = self.queue.add(payload, is_unbatched);
        let client = payload.client.key;
        let member = Member {
            lane,
            finish,
            client,
            entered: now,
            cap: None,
            queued_bytes: None,
            was_sent: false,
        };
        self.members.insert(id, member);
    }

    pub fn remove(&mut self, id: RequestId, payload: &Payload) {
        self.withdraw(id);
        if let Some(member) = self.members.remove(id) {
            self.queue.discharge(member.lane, payload, member.was_sent);
        }
    }

    /// Puts a request under `cap`, or under none.
    pub fn set_cap(&mut self, now: Instant, id: RequestId, cap: Option<Cap>) {
        self.withdraw(id);
        let member = &mut self.members[id];
        member.entered = now;
        member.cap = cap.inspect(|cap| self.caps.push(now, *cap, member.finish, id));
    }

    /// A request that its cap lets through.
    pub fn poll_uncapped(&mut self, now: Instant) -> Option<RequestId> {
        self.caps.pop_due(now).inspect(|id| self.set_cap(now, *id, None))
    }

    pub fn capped(&self) -> Vec<RequestId> {
        self.caps.waiting()
    }

    pub fn enqueue(&mut self, id: RequestId, payload: &Payload, bytes: usize) {
        let member = &mut self.members[id];
        member.queued_bytes = Some(bytes);
        self.queue.push(member.lane, member.finish, id, bytes);
        if payload.route.endpoint.waits_for_refresh {
            self.refreshing.push_back(member.lane);
        }
    }

    /// Takes a request out of its lane's queue or its cap's, if it is in one.
    pub fn withdraw(&mut self, id: RequestId) {
        let member = &mut self.members[id];
        if let Some(bytes) = member.queued_bytes.take() {
            self.queue.remove(member.lane, member.finish, bytes);
        }
        if let Some(cap) = member.cap.take() {
            self.caps.remove(cap, member.finish, id);
        }
    }

    pub fn note_offence(&mut self, now: Instant, payload: &Payload) {
        self.offenders.strike(now, payload);
    }

    /// Takes the requests for the next batch out of the queue, if `capacity` allows one.
    pub fn select<W>(
        &mut self,
        now: Instant,
        requests: &Requests<W>,
        capacity: &mut Capacity,
    ) -> Option<(Fill, LaneKey, PermitKind)> {
        let (lane, kind) = self.choose_lane(now, capacity)?;
        let max_bytes = capacity.limiter().batch_bytes(now, self.queue.bytes());
        let mut fill = Fill::new(max_bytes);
        // A request that waits only for requests in the batch may follow them in it.
        let mut followers = VecDeque::new();
        let mut awaited_in_batch: HashMap<RequestId, usize> = HashMap::default();
        loop {
            let first = self.queue.lane(lane).first();
            let finish = |id: RequestId| self.members[id].finish;
            let is_earlier = |id: &mut _| first.is_none_or(|first| finish(*id) < finish(first));
            let Some(id) = followers.pop_front_if(is_earlier).or(first) else { break };
            if !fill.try_add(requests, id) {
                if fill.bytes + requests.next_bytes(id) > max_bytes {
                    capacity.limiter().note_full();
                }
                break;
            }
            self.withdraw(id);
            self.members[id].was_sent = true;
            for (follower, documents) in requests.order().followers(id) {
                let in_batch = awaited_in_batch.entry(follower).or_default();
                *in_batch += documents;
                if *in_batch == requests.order().awaited(follower)
                    && requests.state(follower) == Some(RequestState::Blocked)
                    && self.members[follower].lane == lane
                {
                    followers.push_back(follower);
                }
            }
        }
        self.queue.note_sent(lane, fill.requests.iter().map(|id| self.members[*id].finish).max()?);
        Some((fill, lane, kind))
    }

    fn choose_lane(
        &mut self,
        now: Instant,
        capacity: &mut Capacity,
    ) -> Option<(LaneKey, PermitKind)> {
        self.linger_until = None;
        while let Some(lane) = self.refreshing.pop_front() {
            if self.queue.lane(lane).first().is_some() {
                return Some((lane, PermitKind::Refreshing));
            }
        }
        if self.queue.is_empty() {
            return None;
        }
        if capacity.has_room() {
            if self.queue.has_small_lane_waiting()
                && capacity.has_priority_slot(now)
                && let Some((lane, ..)) =
                    self.ready_lanes(capacity).find(|(key, ..)| key.is_small())
            {
                return Some((lane, PermitKind::Priority));
            }
            if let Some(lane) = self.lane_for_slot(now, capacity) {
                return Some((lane, PermitKind::Slot));
            }
        }
        capacity.limiter().note_waiting();
        None
    }

    fn lane_for_slot(&mut self, now: Instant, capacity: &mut Capacity) -> Option<LaneKey> {
        if !capacity.limiter().has_free_slot() {
            return None;
        }
        let batch_bytes = capacity.limiter().batch_bytes(now, self.queue.bytes());
        let mut linger_until = None;
        let chosen = self.ready_lanes(capacity).find_map(|(key, lane, first)| {
            let until = lane.lingers_until(now, batch_bytes);
            linger_until = until.into_iter().chain(linger_until).min();
            until.is_none().then_some((key, first.queued_bytes?))
        });
        self.linger_until = linger_until;
        // Letting smaller requests pass one that has no room would starve it.
        chosen.filter(|(_, bytes)| capacity.limiter().has_room_for(now, *bytes)).map(|(key, _)| key)
    }

    /// The lanes that have work and may send, each with its first request, the most deserving first.
    fn ready_lanes(&self, capacity: &Capacity) -> impl Iterator<Item = (LaneKey, &Lane, &Member)> {
        self.queue.waiting_lanes().filter_map(|(key, lane)| {
            let first = &self.members[lane.first()?];
            capacity.allows(lane.in_flight(), first.client).then_some((key, lane, first))
        })
    }

    /// A batch is back. Call it before the batch's requests are removed. Its lane lingers up to
    /// `until` for the next requests of the clients that are now answered.
    pub fn on_response(&mut self, report: &Report, now: Instant, until: Instant, slots: usize) {
        let answered =
            report.results.iter().filter(|it| !matches!(it.next, Next::Retry { .. })).count();
        let lane = self.members[report.results[0].request].lane;
        self.queue.lane(lane).on_response(now, answered, slots, until);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.linger_until.into_iter().chain(self.caps.next_opening()).min()
    }

    /// Finds slots for the lanes that wait, and drops idle entries.
    pub fn sweep(&mut self, now: Instant, capacity: &mut Capacity) {
        let is_work_waiting = self.ready_lanes(capacity).next().is_some();
        capacity.find_stragglers(now, is_work_waiting);
        let starving = (self.ready_lanes(capacity))
            .filter(|(_, lane, first)| {
                lane.in_flight() == 0 && now >= first.entered + STARVING_AFTER
            })
            .count();
        capacity.add_slots_for(now, starving);
        self.queue.sweep();
        self.caps.sweep(now);
        self.offenders.expire(now);
    }

    pub fn lanes(&self) -> usize {
        self.queue.lanes()
    }
}
