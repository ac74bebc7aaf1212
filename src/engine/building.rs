//! Fills a batch with whole requests from one lane, and gives their actions ids.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::Request;
use super::RequestState;
use super::batch::{ActionRange, Batch, BatchEntry};
use super::payload::{Minted, Payload};
use super::queue::LaneKey;
use super::retry::{PARSED_WHOLE_BYTES, RetryCause};
use super::{BatchId, Engine, RequestId};
use crate::targets::{ShardMap, ShardSelection};

/// A steered batch takes one more shard for each of these, so that no shard gets a huge part.
const BYTES_PER_SHARD: usize = 1024 * 1024;

/// An id adds 29 bytes to an action, which has at least 16.
const MOST_GROWTH_BY_IDS: usize = 3;

/// The most time that goes into finding out which of a request's own items is whose.
const MAX_MATCHING_TIME: Duration = Duration::from_secs(5);

/// What the requests that have boarded allow of the rest.
struct Room {
    requests: usize,
    bytes: usize,
    max_requests: usize,
    max_bytes: usize,
    /// With a queue shorter than the shard count, the same shards of every batch are rejected.
    /// Their actions get through only in a batch that has nothing for the other shards.
    is_for_rejected: bool,
}

impl Room {
    /// The first request always fits.
    fn admit<W>(&mut self, request: &Request<W>) -> bool {
        let progress = request.progress.as_deref();
        let was_rejected = progress.is_some_and(|it| it.retry_cause == Some(RetryCause::QueueFull));
        let max_requests =
            self.max_requests.min(progress.map_or(usize::MAX, |it| it.max_batch_requests));
        let max_bytes = match request.payload.actions.may_fail_parsing {
            true => self.max_bytes.min(PARSED_WHOLE_BYTES / MOST_GROWTH_BY_IDS),
            false => self.max_bytes,
        };
        let (requests, bytes) = (self.requests + 1, self.bytes + request.bytes());
        if self.requests == 0 {
            self.is_for_rejected = was_rejected;
        } else if requests > max_requests
            || bytes > max_bytes
            || (self.is_for_rejected && !was_rejected)
        {
            return false;
        }
        *self = Self { requests, bytes, max_requests, max_bytes, ..*self };
        true
    }
}

impl<W> Engine<W> {
    /// Returns the requests in the order of their actions, and their size.
    pub fn build_batch(&mut self, now: Instant, lane: LaneKey) -> (Vec<RequestId>, usize) {
        let max_bytes = self.batch_bytes(now);
        let mut room = Room {
            requests: 0,
            bytes: 0,
            max_requests: usize::MAX,
            max_bytes,
            is_for_rejected: false,
        };
        let mut members = Vec::new();
        // A request that waits only for requests on board may follow them in the same batch.
        let mut followers = VecDeque::new();
        let mut awaited_in_batch: HashMap<RequestId, usize> = HashMap::default();
        while let Some(id) = self.next_in_line(lane, &mut followers) {
            if !room.admit(&self.requests[id]) {
                if room.bytes + self.requests[id].bytes() > max_bytes {
                    self.limiter.note_full();
                }
                break;
            }
            self.dequeue(id);
            let request = &mut self.requests[id];
            (request.state, request.was_sent) = (RequestState::InFlight, true);
            members.push(id);
            for follower in self.order.followers(id) {
                let in_batch = awaited_in_batch.entry(follower).or_default();
                *in_batch += 1;
                let request = &self.requests[follower];
                if *in_batch == self.order.awaited(follower)
                    && request.state == RequestState::Blocked
                    && request.lane == lane
                {
                    followers.push_back(follower);
                }
            }
        }
        if let Some(latest) = members.iter().map(|id| self.requests[*id].finish).max() {
            self.queue.note_served(latest);
        }
        (members, room.bytes)
    }

    fn next_in_line(
        &mut self,
        lane: LaneKey,
        followers: &mut VecDeque<RequestId>,
    ) -> Option<RequestId> {
        match (self.queue.lane(lane).first(), followers.front()) {
            (Some(first), Some(follower))
                if self.requests[first].finish < self.requests[*follower].finish =>
            {
                Some(first)
            }
            (first, _) => followers.pop_front().or(first),
        }
    }

    pub fn dispatch(&mut self, now: Instant, id: BatchId, members: &[RequestId]) -> Batch {
        self.mint_ids(now, members);
        let mut entries = Vec::with_capacity(members.len());
        let ranges = members.iter().map(|&id| {
            let request = &mut self.requests[id];
            let action_refs = request.progress.as_ref().map(|progress| progress.next.clone());
            self.counters.retried_actions +=
                action_refs.as_ref().map_or(0, |action_refs| action_refs.len() as u64);
            let patience = (request.payload.client.profile.hold / 4).min(MAX_MATCHING_TIME);
            let is_matching = request.progress.as_ref().is_some_and(|it| it.was_unmatched);
            let is_late =
                is_matching && now >= *request.matching_since.get_or_insert(now) + patience;
            entries.push(BatchEntry { request: id, progress: request.progress.take(), is_late });
            ActionRange { payload: request.payload.clone(), action_refs }
        });
        let batch = Batch { id, ranges: ranges.collect(), entries };
        self.counters.batches += 1;
        self.counters.sent_actions += batch.actions() as u64;
        self.counters.merged_requests += if members.len() > 1 { members.len() as u64 } else { 0 };
        batch
    }

    fn mint_ids(&mut self, now: Instant, members: &[RequestId]) {
        let needs_ids = |payload: &&Payload| {
            !payload.id_policies.is_empty()
                && !payload.is_unbatched()
                && payload.minted.get().is_none()
        };
        let payloads = || members.iter().map(|id| &*self.requests[*id].payload).filter(needs_ids);

        let mut steered: Vec<(&ShardMap, usize)> = Vec::new();
        let mut positions: HashMap<&ShardMap, usize> = HashMap::default();
        for payload in payloads() {
            for map in payload.id_policies.iter().filter_map(|it| it.shards.as_deref()) {
                let state = *positions.entry(map).or_insert(steered.len());
                steered.extend((state == steered.len()).then_some((map, 0)));
                steered[state].1 += payload.body.len() / payload.id_policies.len();
            }
        }
        let selections: Vec<Arc<ShardSelection>> = (steered.iter())
            .map(|(map, bytes)| {
                let spread = self.limiter.spread(map.shards()).max(bytes.div_ceil(BYTES_PER_SHARD));
                self.steering.select(map, *bytes, spread, &mut self.rng).into()
            })
            .collect();

        let since_unix = self.epoch.since_unix + now.duration_since(self.epoch.instant);
        let mut offset = 0;
        for payload in payloads() {
            let select = |map: &ShardMap| selections[positions[map]].clone();
            let id_policies = payload.id_policies.iter().filter(|_| !selections.is_empty());
            let selections = id_policies.map(|it| it.shards.as_deref().map(select)).collect();
            let block =
                self.minter.reserve(since_unix.as_millis() as u64, payload.actions.list.len());
            _ = payload.minted.set(Minted { block, selections, offset });
            offset += payload.actions.list.len();
        }
    }
}
