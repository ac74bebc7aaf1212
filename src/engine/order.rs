//! Order per document: a request waits for the earlier requests that touch its documents.
//!
//! The requests on one document form a linked list. Only the last is in the table, and links exist
//! only where two requests really meet, so the usual request costs one entry for each document.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::RequestId;

#[derive(Clone, Copy, Default)]
struct Link {
    before: Option<RequestId>,
    after: Option<RequestId>,
}

#[derive(Default)]
struct Member {
    documents: Vec<u64>,
    links: BTreeMap<u64, Link>,
    /// How many of its documents an earlier request still holds.
    awaited: usize,
}

#[derive(Default)]
pub struct Order {
    last: HashMap<u64, RequestId>,
    members: HashMap<RequestId, Member>,
}

impl Order {
    pub fn join(&mut self, request: RequestId, mut documents: Vec<u64>) {
        if documents.is_empty() {
            return;
        }
        let mut member = self.members.remove(&request).unwrap_or_default();
        documents.retain(|document| {
            if member.links.contains_key(document) {
                return false;
            }
            match self.last.insert(*document, request) {
                Some(before) if before == request => return false,
                Some(before) => {
                    self.link_of(before, *document).after = Some(request);
                    member.links.entry(*document).or_default().before = Some(before);
                    member.awaited += 1;
                }
                None => {}
            }
            true
        });
        member.documents.append(&mut documents);
        self.members.insert(request, member);
    }

    /// Returns the requests that no longer wait for anyone.
    pub fn leave(&mut self, request: RequestId) -> Vec<RequestId> {
        self.release(request, |_| true)
    }

    /// Like [`Self::leave`], for some of the request's documents.
    pub fn release(&mut self, request: RequestId, is_done: impl Fn(u64) -> bool) -> Vec<RequestId> {
        let mut freed = Vec::new();
        let Some(mut member) = self.members.remove(&request) else { return freed };
        for document in member.documents.extract_if(.., |document| is_done(*document)) {
            let Link { before, after } = member.links.remove(&document).unwrap_or_default();
            member.awaited -= usize::from(before.is_some());
            match (before, after) {
                (None, None) => _ = self.last.remove(&document),
                (Some(before), None) => {
                    self.link_of(before, document).after = None;
                    self.last.insert(document, before);
                }
                (Some(before), Some(after)) => {
                    self.link_of(before, document).after = Some(after);
                    self.link_of(after, document).before = Some(before);
                }
                (None, Some(after)) => {
                    self.link_of(after, document).before = None;
                    let next = self.members.entry(after).or_default();
                    next.awaited -= 1;
                    freed.extend((next.awaited == 0).then_some(after));
                }
            }
        }
        if !member.documents.is_empty() {
            self.members.insert(request, member);
        }
        if self.last.is_empty() {
            // One huge request must not leave a huge table behind.
            self.last.shrink_to(4096);
        }
        freed
    }

    /// How many of the request's documents an earlier request still holds.
    pub fn awaited(&self, request: RequestId) -> usize {
        self.members.get(&request).map_or(0, |member| member.awaited)
    }

    /// The request that is next in line, once for each document on which there is one.
    pub fn followers(&self, request: RequestId) -> impl Iterator<Item = RequestId> {
        let links = self.members.get(&request).into_iter().flat_map(|member| member.links.values());
        links.filter_map(|link| link.after)
    }

    pub fn documents(&self) -> usize {
        self.last.len()
    }

    fn link_of(&mut self, request: RequestId, document: u64) -> &mut Link {
        self.members.entry(request).or_default().links.entry(document).or_default()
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
        order.join(first, vec![1, 1]);
        order.join(second, vec![1, 2, 1]);
        order.join(third, vec![2, 1]);
        assert_eq!([first, second, third].map(|id| order.awaited(id)), [0, 1, 2]);

        assert_eq!(order.leave(second), []);
        assert_eq!(order.followers(first).collect::<Vec<_>>(), [third]);
        assert_eq!(order.leave(first), [third]);
        order.leave(third);
        assert_eq!(order.documents(), 0);
    }
}
