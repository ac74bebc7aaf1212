//! Which requests go into the next batch: caps, lanes, the fair queue and lingering.

mod caps;
mod fill;
mod lane;
mod offenders;
mod queue;
mod select;
mod variety;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slotmap::SecondaryMap;

use self::caps::Caps;
use self::fill::Fill;
use self::lane::{FinishTime, LaneKey};
use self::offenders::Offenders;
use self::queue::Queue;
use self::variety::Variety;
use super::batch::{BatchId, RequestId};
use super::capacity::{Capacity, Condition, PoolKey};
use super::requests::Requests;
use super::retry::{Next, Report};
use crate::client::Cap;
use crate::request::Payload;

/// What the scheduler keeps about a request whose client waits.
struct Member {
    lane: LaneKey,
    finish: FinishTime,
    is_small: bool,
    is_unbatched: bool,
    /// There are requests for other targets that it could merge with.
    may_mix: bool,
    /// When it had been read, and had passed any cap.
    entered: Instant,
    /// Set while it waits under a cap.
    cap: Option<Cap>,
    /// Set while it is in its lane's queue: the size of its next attempt.
    queued_bytes: Option<usize>,
    was_sent: bool,
}

/// The requests of the next batch.
pub struct Selection {
    pub fill: Fill,
    /// `None` for a request that waits for a refresh.
    pub pool: Option<PoolKey>,
    lane: LaneKey,
}

#[derive(Default)]
pub struct Scheduler {
    members: SecondaryMap<RequestId, Member>,
    /// The lane of each batch that is out.
    batches: SecondaryMap<BatchId, LaneKey>,
    queue: Queue,
    caps: Caps,
    offenders: Offenders,
    variety: Variety,
    /// Requests that wait for a refresh. They need no slot.
    refreshing: VecDeque<RequestId>,
    /// When a lane stops lingering, or a pool backing off.
    wake_at: Option<Instant>,
}

impl Member {
    /// The lane for the request's next attempt, given the condition of its targets.
    fn choose_lane<W>(
        &self,
        requests: &Requests<W>,
        id: RequestId,
        condition: Condition,
    ) -> LaneKey {
        let (payload, progress) = (requests.payload(id), requests.progress(id));
        let is_repeatable = requests.is_repeatable(id);
        let is_troubled = matches!(condition, Condition::Troubled { .. });
        // It could not be taken out of a batch that hangs on a neighbour's shard.
        let is_at_risk =
            !is_repeatable && matches!(condition, Condition::Troubled { is_partial: true, .. });
        if self.is_unbatched || is_at_risk {
            return LaneKey::Unbatched(self.finish);
        }
        let is_retry = progress.is_some_and(|it| {
            it.waits_for_shards || it.timeouts > 0 || (is_troubled && it.retry_cause.is_some())
        });
        let mixes = self.may_mix
            && condition == Condition::Served
            && is_repeatable
            && !is_retry
            && !requests.has_attempts_out(id);
        let targets = (!mixes).then_some(payload.targets_hash);
        LaneKey::Shared { route: payload.route.key, targets, is_small: self.is_small, is_retry }
    }
}

impl Scheduler {
    /// Gives a request its lane and its finish time. It is not queued yet.
    pub fn add<W>(
        &mut self,
        now: Instant,
        id: RequestId,
        requests: &Requests<W>,
        capacity: &Capacity,
    ) {
        let payload = requests.payload(id);
        let (finish, is_small) = self.queue.charge(payload);
        let mut member = Member {
            lane: LaneKey::Unbatched(finish),
            finish,
            is_small,
            is_unbatched: payload.is_unbatched()
                || payload.may_hang
                || self.offenders.contains(now, payload),
            may_mix: self.variety.note(now, payload) && !payload.has_too_many_targets(),
            entered: now,
            cap: None,
            queued_bytes: None,
            was_sent: false,
        };
        let condition = capacity.condition(payload);
        member.lane = member.choose_lane(requests, id, condition);
        self.queue.update(member.lane, |lane| {
            lane.join();
            lane.condition = condition;
        });
        self.members.insert(id, member);
    }

    /// Moves a request to the lane that its progress and its targets' health call for.
    fn reassign<W>(&mut self, id: RequestId, requests: &Requests<W>, capacity: &Capacity) {
        let (member, condition) = (&mut self.members[id], capacity.condition(requests.payload(id)));
        let new = member.choose_lane(requests, id, condition);
        let old = std::mem::replace(&mut member.lane, new);
        if new != old {
            if let Some(bytes) = member.queued_bytes {
                self.queue.remove(old, member.finish, bytes);
                self.queue.push(new, member.finish, id, bytes);
            }
            self.queue.update(old, |lane| lane.leave());
            self.queue.update(new, |lane| lane.join());
        }
        self.queue.update(new, |lane| lane.condition = condition);
    }

    /// For when the health of targets has changed.
    pub fn reassign_all<W>(&mut self, requests: &Requests<W>, capacity: &Capacity) {
        let is_waiting =
            |(id, it): &(_, &Member)| it.queued_bytes.is_some() || !requests.is_in_flight(*id);
        for id in self.members.iter().filter(is_waiting).map(|(id, _)| id).collect::<Vec<_>>() {
            self.reassign(id, requests, capacity);
        }
    }

    /// Does nothing for a request that has been removed already.
    pub fn remove(&mut self, id: RequestId, payload: &Payload) {
        self.withdraw(id);
        if let Some(member) = self.members.remove(id) {
            self.queue.update(member.lane, |lane| lane.leave());
            self.queue.discharge(payload, member.was_sent);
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

    /// Queues a request whose batch hangs. If that batch `is_mixed`, it may merge again with the
    /// requests that have its targets. If not, a neighbour's shard is the cause, and it goes alone.
    pub fn repeat<W>(
        &mut self,
        id: RequestId,
        is_mixed: bool,
        requests: &Requests<W>,
        capacity: &Capacity,
    ) {
        if self.members[id].queued_bytes.is_none() {
            self.members[id].is_unbatched |= !is_mixed;
            self.enqueue(id, requests, capacity);
        }
    }

    pub fn enqueue<W>(&mut self, id: RequestId, requests: &Requests<W>, capacity: &Capacity) {
        if self.members[id].was_sent {
            self.reassign(id, requests, capacity);
        }
        let (member, bytes) = (&mut self.members[id], requests.next_bytes(id));
        member.queued_bytes = Some(bytes);
        self.queue.push(member.lane, member.finish, id, bytes);
        if requests.payload(id).route.endpoint.waits_for_refresh {
            self.refreshing.push_back(id);
        }
    }

    /// Takes a request out of its lane's queue or its cap's, if it is in one.
    pub fn withdraw(&mut self, id: RequestId) {
        let Some(member) = self.members.get_mut(id) else { return };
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

    pub fn note_dispatched(&mut self, batch: BatchId, selection: &Selection) {
        self.batches.insert(batch, selection.lane);
    }

    /// A batch is back. Call it before the batch's requests are removed. Its lane lingers for up to
    /// `linger` for the next requests of the clients that are now answered.
    pub fn on_response(&mut self, now: Instant, report: &Report, linger: Duration, slots: usize) {
        let Some(lane) = self.batches.remove(report.batch) else { return };
        let answered =
            report.results.iter().filter(|it| !matches!(it.next, Next::Retry { .. })).count();
        self.queue.update(lane, |lane| lane.on_response(now, answered, slots, now + linger));
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.wake_at.into_iter().chain(self.caps.next_opening()).min()
    }

    /// Finds slots for the lanes that wait, and drops idle entries.
    pub fn sweep(&mut self, now: Instant, capacity: &mut Capacity) {
        self.feed_starving(now, capacity);
        self.queue.sweep(now);
        self.caps.sweep(now);
        self.offenders.expire(now);
        self.variety.expire(now);
    }

    pub fn lanes(&self) -> usize {
        self.queue.lanes()
    }
}
