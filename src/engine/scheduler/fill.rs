//! Decides whether one more request fits into the batch that is being filled.

use crate::engine::batch::RequestId;
use crate::engine::capacity::BatchSize;
use crate::engine::requests::Requests;
use crate::engine::verdict::RetryCause;
use crate::request::Payload;

pub struct Fill {
    /// In the order of their actions.
    pub requests: Vec<RequestId>,
    pub bytes: usize,
    /// Each of its requests is safe to repeat, and no two write to one document.
    pub is_repeatable: bool,
    /// The hash of its requests' targets, while they all have the same.
    targets: Option<u64>,
    has_follower: bool,
    /// What the requests so far allow.
    max_requests: usize,
    max_bytes: usize,
    /// With a queue shorter than the shard count, the same shards of every batch are rejected.
    /// Their actions get through only in a batch that has nothing for the other shards.
    is_for_rejected: bool,
}

impl Fill {
    pub fn new(max_requests: usize, max_bytes: usize) -> Self {
        Self {
            requests: Vec::new(),
            bytes: 0,
            is_repeatable: true,
            targets: None,
            has_follower: false,
            max_requests,
            max_bytes,
            is_for_rejected: false,
        }
    }

    /// Whether the request may join behind one that writes to its documents. Such a batch cannot
    /// be split if it hangs, so all of its requests must have the same targets.
    pub fn takes_follower(&self, payload: &Payload) -> bool {
        self.targets == Some(payload.targets_hash)
    }

    /// Adds the request if it fits, as the first always does.
    pub fn try_add<W>(&mut self, requests: &Requests<W>, id: RequestId, is_follower: bool) -> bool {
        let targets = Some(requests.payload(id).targets_hash);
        let progress = requests.progress(id);
        let was_rejected = progress.is_some_and(|it| it.retry_cause == Some(RetryCause::QueueFull));
        let max_requests = progress.and_then(|it| it.max_batch_requests).unwrap_or(usize::MAX);
        self.max_requests = self.max_requests.min(max_requests);
        self.max_bytes = BatchSize::limit_with(self.max_bytes, requests.payload(id));
        let bytes = self.bytes + requests.next_bytes(id);
        if self.requests.is_empty() {
            (self.is_for_rejected, self.targets) = (was_rejected, targets);
        } else if self.requests.len() >= self.max_requests
            || bytes > self.max_bytes
            || (self.is_for_rejected && !was_rejected)
            || (self.has_follower && self.targets != targets)
        {
            return false;
        }
        self.requests.push(id);
        self.bytes = bytes;
        self.targets = targets.filter(|_| self.targets == targets);
        self.has_follower |= is_follower;
        self.is_repeatable &= !is_follower && requests.is_repeatable(id);
        true
    }
}
