//! Order per document: a request waits for the earlier requests that touch its documents.
//!
//! The requests on one document form a linked list. Only the last is in the table, and links exist
//! only where two requests meet, so the usual request costs one entry for each document.
//!
//! Joining and leaving take time for each document. So they are queued, and carried out in order
//! in steps of a bounded size, between which the engine's lock is free.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use crate::engine::batch::RequestId;

const KEYS_PER_STEP: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Link {
    before: Option<RequestId>,
    after: Option<RequestId>,
}

#[derive(Default)]
struct Member {
    /// What it has joined with. Empty once it is leaving.
    keys: Vec<Arc<[u64]>>,
    links: BTreeMap<u64, Link>,
    /// The requests that are next in line, each with the number of documents on which it is.
    followers: BTreeMap<RequestId, usize>,
    /// How many of its documents an earlier request still holds.
    awaited: usize,
    queued_changes: usize,
}

struct Change {
    request: RequestId,
    keys: Arc<[u64]>,
    /// How many of the keys have been dealt with.
    done: usize,
    is_join: bool,
}

#[derive(Default)]
pub struct Order {
    last: HashMap<u64, RequestId>,
    members: HashMap<RequestId, Member>,
    changes: VecDeque<Change>,
}

impl Order {
    pub fn join(&mut self, request: RequestId, keys: Arc<[u64]>) {
        if !keys.is_empty() {
            self.member(request).keys.push(keys.clone());
            self.queue(Change { request, keys, done: 0, is_join: true });
        }
    }

    /// Gives up some of the request's documents.
    pub fn release(&mut self, request: RequestId, keys: Arc<[u64]>) {
        if !keys.is_empty() {
            self.queue(Change { request, keys, done: 0, is_join: false });
        }
    }

    pub fn leave(&mut self, request: RequestId) {
        let joined = self.members.get_mut(&request).map(|member| std::mem::take(&mut member.keys));
        joined.into_iter().flatten().for_each(|keys| self.release(request, keys));
    }

    fn queue(&mut self, change: Change) {
        self.member(change.request).queued_changes += 1;
        self.changes.push_back(change);
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Carries out some of the queued changes. Returns the requests that may no longer wait.
    pub fn step(&mut self) -> Vec<RequestId> {
        let (mut freed, mut budget) = (Vec::new(), KEYS_PER_STEP);
        while budget > 0
            && let Some(change) = self.changes.pop_front()
        {
            let (request, end) = (change.request, change.keys.len().min(change.done + budget));
            for &key in &change.keys[change.done..end] {
                match change.is_join {
                    true => self.link(request, key),
                    false => freed.extend(self.unlink(request, key)),
                }
            }
            budget -= end - change.done;
            if end < change.keys.len() {
                self.changes.push_front(Change { done: end, ..change });
                break;
            }
            let member = self.member(request);
            member.queued_changes -= 1;
            if member.queued_changes == 0 && member.keys.is_empty() {
                self.members.remove(&request);
            } else {
                freed.push(request);
            }
            if self.last.is_empty() {
                // One huge request must not leave a huge table behind.
                self.last.shrink_to(KEYS_PER_STEP);
            }
        }
        freed
    }

    fn link(&mut self, request: RequestId, key: u64) {
        let before = *self.last.entry(key).or_insert(request);
        if before != request && !self.member(request).links.contains_key(&key) {
            self.last.insert(key, request);
            self.set_after(before, key, Some(request));
            let member = self.member(request);
            member.links.insert(key, Link { before: Some(before), after: None });
            member.awaited += 1;
        }
    }

    /// Returns the request behind it, if that no longer waits for any document.
    fn unlink(&mut self, request: RequestId, key: u64) -> Option<RequestId> {
        let Some(Link { before, after }) = self.member(request).links.get(&key).copied() else {
            // A key can come twice, or have been released already.
            if self.last.get(&key) == Some(&request) {
                self.last.remove(&key);
            }
            return None;
        };
        self.set_after(request, key, None);
        self.member(request).links.remove(&key);
        if let Some(before) = before {
            self.member(request).awaited -= 1;
            self.set_after(before, key, after);
        }
        let Some(after) = after else {
            match before {
                Some(before) => self.last.insert(key, before),
                None => self.last.remove(&key),
            };
            return None;
        };
        let next = self.member(after);
        next.links.entry(key).or_default().before = before;
        next.awaited -= usize::from(before.is_none());
        (next.awaited == 0).then_some(after)
    }

    fn set_after(&mut self, request: RequestId, key: u64, after: Option<RequestId>) {
        let Member { links, followers, .. } = self.member(request);
        if let Some(old) = std::mem::replace(&mut links.entry(key).or_default().after, after)
            && *followers.entry(old).and_modify(|count| *count -= 1).or_default() == 0
        {
            followers.remove(&old);
        }
        if let Some(after) = after {
            *followers.entry(after).or_default() += 1;
        }
    }

    fn member(&mut self, request: RequestId) -> &mut Member {
        self.members.entry(request).or_default()
    }

    /// How many documents the request waits for. A change that is still queued counts as one.
    pub fn awaited(&self, request: RequestId) -> usize {
        self.members.get(&request).map_or(0, |member| member.awaited + member.queued_changes)
    }

    /// The requests that are next in line, each with the number of documents on which it is.
    pub fn followers(&self, request: RequestId) -> impl Iterator<Item = (RequestId, usize)> {
        let followers = self.members.get(&request).into_iter().flat_map(|it| &it.followers);
        followers.map(|(follower, documents)| (*follower, *documents))
    }

    /// Requests that it waits for, from its first few documents.
    pub fn leaders(&self, request: RequestId) -> impl Iterator<Item = RequestId> {
        let links = self.members.get(&request).into_iter().flat_map(|it| it.links.values());
        links.take(KEYS_PER_STEP).filter_map(|link| link.before)
    }

    pub fn documents(&self) -> usize {
        self.last.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_leaves_the_middle_hands_on_its_wait() {
        let mut ids = slotmap::SlotMap::with_key();
        let [first, second, third]: [RequestId; 3] = [(); 3].map(|()| ids.insert(()));
        let mut order = Order::default();
        order.join(first, [1, 1].into());
        order.join(second, [1, 2, 1].into());
        order.join(third, [2, 1].into());
        order.step();
        assert_eq!([first, second, third].map(|id| order.awaited(id)), [0, 1, 2]);

        order.leave(second);
        assert_eq!(order.step(), []);
        assert_eq!(order.followers(first).collect::<Vec<_>>(), [(third, 1)]);
        order.leave(first);
        assert_eq!(order.step(), [third]);
        order.leave(third);
        order.step();
        assert_eq!((order.documents(), order.members.len()), (0, 0));
    }

    #[test]
    fn a_large_request_joins_and_leaves_in_steps_and_is_not_overtaken() {
        let mut ids = slotmap::SlotMap::with_key();
        let [large, small]: [RequestId; 2] = [(); 2].map(|()| ids.insert(()));
        let (mut order, keys) = (Order::default(), 3 * KEYS_PER_STEP as u64);
        order.join(large, (0..keys).collect());
        order.join(small, [keys - 1].into());
        order.leave(large);
        let mut documents = Vec::new();
        while order.awaited(small) > 0 {
            order.step();
            documents.push(order.documents());
        }
        let step = KEYS_PER_STEP;
        assert_eq!(documents, [step, 2 * step, 3 * step, 2 * step + 1, step + 1, 1, 1]);
    }
}
