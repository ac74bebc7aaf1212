//! Chooses the lane that sends next, and fills its batch.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::fill::Fill;
use super::lane::{Group, Lane, LaneKey};
use super::{Member, Scheduler, Selection};
use crate::engine::batch::RequestId;
use crate::engine::capacity::{Capacity, PoolKey};
use crate::engine::requests::{RequestState, Requests};

/// A lane starves when it has nothing in flight and its first request has waited this long.
const STARVING_AFTER: Duration = Duration::from_millis(250);

impl Scheduler {
    /// Takes the requests for the next batch out of the queue, if `capacity` allows one.
    pub fn select<W>(
        &mut self,
        now: Instant,
        requests: &Requests<W>,
        capacity: &mut Capacity,
    ) -> Option<Selection> {
        let (lane, pool) = self.choose_lane(now, capacity)?;
        let (max_requests, max_bytes) = pool.map_or((1, 0), |pool| {
            let slots = capacity.pool(pool).limiter.slots();
            let max_requests = self.queue.lane(lane).max_requests(now, slots);
            (max_requests, self.batch_bytes(now, lane, pool, capacity))
        });
        let mut fill = Fill::new(max_requests, max_bytes);
        let left_out = self.fill(&mut fill, lane, requests);
        if let Some((id, pool)) = left_out.zip(pool)
            && fill.bytes + requests.next_bytes(id) > max_bytes
        {
            capacity.pool_mut(pool).limiter.note_full();
        }
        if lane.is_small() {
            capacity.pool_mut(PoolKey::Merged).limiter.note_small_write(now);
        }
        let finish = fill.requests.iter().map(|id| self.members[*id].finish).max()?;
        self.queue.note_sent(now, lane, finish);
        Some(Selection { fill, pool, lane })
    }

    fn batch_bytes(
        &self,
        now: Instant,
        lane: LaneKey,
        pool: PoolKey,
        capacity: &Capacity,
    ) -> usize {
        match lane {
            LaneKey::Shared { route, .. } => {
                capacity.batch_bytes(now, pool, route, self.queue.bytes())
            }
            LaneKey::Unbatched(_) => 0,
        }
    }

    /// Moves requests from the lane into `fill`. Returns the first that did not fit.
    fn fill<W>(
        &mut self,
        fill: &mut Fill,
        lane: LaneKey,
        requests: &Requests<W>,
    ) -> Option<RequestId> {
        // A request that waits only for requests in the batch may follow them in it.
        let mut followers = VecDeque::new();
        let mut awaited_in_batch: HashMap<RequestId, usize> = HashMap::default();
        loop {
            let first = self.queue.lane(lane).first();
            let finish = |id: RequestId| self.members[id].finish;
            let is_earlier = |id: &mut _| first.is_none_or(|first| finish(*id) < finish(first));
            let follower = followers.pop_front_if(is_earlier);
            let id = follower.or(first)?;
            if follower.is_some() && !fill.takes_follower(requests.payload(id)) {
                continue;
            }
            if !fill.try_add(requests, id, follower.is_some()) {
                return Some(id);
            }
            self.withdraw(id);
            self.members[id].was_sent = true;
            // An earlier attempt that is still out could land after the follower.
            if requests.has_attempts_out(id) {
                continue;
            }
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
    }

    /// The most deserving lane among those whose pool has a slot for them.
    fn choose_lane(
        &mut self,
        now: Instant,
        capacity: &mut Capacity,
    ) -> Option<(LaneKey, Option<PoolKey>)> {
        while let Some(id) = self.refreshing.pop_front() {
            if let Some(Member { lane, queued_bytes: Some(_), .. }) = self.members.get(id) {
                return Some((*lane, None));
            }
        }
        let (mut wake_at, mut best) = (None, None);
        let mut wake = |at: Option<Instant>| {
            wake_at = at.into_iter().chain(wake_at).min();
            at.is_some()
        };
        for (group @ Group { pool, .. }, mut lanes) in self.queue.waiting() {
            if wake(backs_off_until(now, group, capacity)) {
                continue;
            }
            let limiter = &capacity.pool(pool).limiter;
            let may_send = limiter.has_free_slot() && capacity.has_room(pool, group.suspicion);
            let is_ready = |(key, lane): &(LaneKey, &Lane)| {
                let batch_bytes = || self.batch_bytes(now, *key, pool, capacity);
                lane.max_requests(now, limiter.slots()) > 0
                    && !wake(lane.lingers_until(now, batch_bytes))
            };
            let found = may_send.then(|| lanes.find(is_ready)).flatten();
            let first = found.and_then(|(key, lane)| Some((key, &self.members[lane.first()?])));
            // Letting smaller requests pass one that has no room would starve it.
            match first.filter(|(_, it)| limiter.has_room_for(now, it.queued_bytes.unwrap_or(0))) {
                Some((key, first)) => {
                    best = best.into_iter().chain([(first.finish, key, pool)]).min()
                }
                None => capacity.pool_mut(pool).limiter.note_waiting(),
            }
        }
        self.wake_at = wake_at;
        best.map(|(_, lane, pool)| (lane, Some(pool)))
    }

    /// Takes slots back from late batches for lanes that wait, and adds some for those that starve.
    pub(super) fn feed_starving(&mut self, now: Instant, capacity: &mut Capacity) {
        let mut starving_by_pool: BTreeMap<PoolKey, usize> = BTreeMap::new();
        let mut starving = Vec::new();
        for (group, lanes) in self.queue.waiting() {
            if backs_off_until(now, group, capacity).is_some()
                || !capacity.has_room(group.pool, group.suspicion)
            {
                continue;
            }
            let slots = capacity.pool(group.pool).limiter.slots();
            for (key, lane) in lanes.filter(|(_, lane)| lane.max_requests(now, slots) > 0) {
                starving_by_pool.entry(group.pool).or_default();
                let has_waited = |id| now >= self.members[id].entered + STARVING_AFTER;
                if lane.in_flight() == 0 && !group.is_retry && lane.first().is_some_and(has_waited)
                {
                    starving.push(key);
                }
            }
        }
        // They leave the merged pool, whose limit has to stay low for the lanes that do merge.
        for key in starving {
            self.queue.update(key, |lane| lane.is_starving = true);
            *starving_by_pool.entry(self.queue.lane(key).group(key).pool).or_default() += 1;
        }
        for (pool, lanes) in starving_by_pool {
            capacity.reclaim_slots(now, pool);
            if lanes > 0 {
                capacity.pool_mut(pool).add_slots_for(now, lanes);
            }
        }
    }
}

fn backs_off_until(now: Instant, group: Group, capacity: &Capacity) -> Option<Instant> {
    capacity.pool(group.pool).backs_off_until(now).filter(|_| group.is_retry)
}
