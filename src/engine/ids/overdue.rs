//! The open requests that have outlived their hold, and which of them a new request repeats.
//!
//! A load balancer can keep a connection open after its client has left. Such a client's re-send is
//! then the only sign that it has.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashSet;

use super::fingerprint::{candidates, tag};
use crate::bulk::Digest;
use crate::engine::batch::RequestId;
use crate::request::Payload;

pub struct Overdue {
    request: RequestId,
    payload: Weak<Payload>,
    pub bytes: usize,
    tags: OnceLock<Box<[u64]>>,
}

/// By sender, the oldest first.
#[derive(Default)]
pub struct OverdueTable(BTreeMap<Digest, Vec<Arc<Overdue>>>);

impl OverdueTable {
    pub fn insert(&mut self, request: RequestId, payload: &Arc<Payload>) {
        let (weak, bytes) = (Arc::downgrade(payload), payload.body.len());
        let overdue = Overdue { request, payload: weak, bytes, tags: OnceLock::new() };
        self.0.entry(payload.client.sender).or_default().push(overdue.into());
    }

    pub fn of(&self, sender: Digest) -> &[Arc<Overdue>] {
        self.0.get(&sender).map_or(&[], Vec::as_slice)
    }

    pub fn remove(&mut self, payload: &Arc<Payload>) {
        if let Some(overdue) = self.0.get_mut(&payload.client.sender) {
            overdue.retain(|it| it.payload.as_ptr() != Arc::as_ptr(payload));
        }
    }

    pub fn drop_ended(&mut self) {
        self.0.retain(|_, overdue| {
            overdue.retain(|it| it.payload.strong_count() > 0);
            !overdue.is_empty()
        });
    }
}

/// Those of `overdue` that `payload` repeats. For each action that is only the oldest, and none if
/// the action `is_remembered`. A request may share a line with another by chance, so the shared
/// actions must be most of either one.
///
/// A false match would refuse a request that may be refused anyway, so tags are proof enough.
pub fn repeated_by(
    payload: &Payload,
    overdue: &[Arc<Overdue>],
    is_remembered: impl Fn(usize) -> bool,
) -> Vec<RequestId> {
    let place = |payload: &Payload, position: usize| {
        tag(payload, position) ^ payload.target_of(&payload.actions.list[position]).key()
    };
    let own: HashSet<_> = candidates(payload).map(|it| place(payload, it)).collect();
    let mut unmatched = own.clone();
    for position in candidates(payload).filter(|it| is_remembered(*it)) {
        unmatched.remove(&place(payload, position));
    }
    let mut matches = Vec::new();
    for it in overdue {
        let Some(earlier) = it.payload.upgrade() else { continue };
        let with_ids = || candidates(&earlier).filter(|position| earlier.has_id(*position));
        let tags = it.tags.get_or_init(|| with_ids().map(|it| place(&earlier, it)).collect());
        if tags.iter().filter(|tag| unmatched.remove(tag)).count() > 0 {
            let shared = tags.iter().filter(|tag| own.contains(tag)).count();
            matches.push((it.request, 2 * shared > tags.len()));
        }
        if unmatched.is_empty() {
            break;
        }
    }
    let is_mostly_resent = 2 * unmatched.len() < own.len();
    matches.retain(|(_, is_mostly_repeated)| is_mostly_resent || *is_mostly_repeated);
    matches.into_iter().map(|(request, _)| request).collect()
}
