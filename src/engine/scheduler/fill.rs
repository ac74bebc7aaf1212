//! Decides whether one more request fits into the batch that is being filled.

use crate::engine::batch::RequestId;
use crate::engine::capacity::BatchSize;
use crate::engine::requests::Requests;
use crate::engine::verdict::RetryCause;

pub struct Fill {
    /// In the order of their actions.
    pub requests: Vec<RequestId>,
    pub bytes: usize,
    /// What the requests so far allow.
    max_requests: usize,
    max_bytes: usize,
    /// With a queue shorter than the shard count, the same shards of every batch are rejected.
    /// Their actions get through only in a batch that has nothing for the other shards.
    is_for_rejected: bool,
}

impl Fill {
    pub fn new(max_bytes: usize) -> Self {
        let max_requests = usize::MAX;
        Self { requests: Vec::new(), bytes: 0, max_requests, max_bytes, is_for_rejected: false }
    }

    /// Adds the request if it fits, as the first always does.
    pub fn try_add<W>(&mut self, requests: &Requests<W>, id: RequestId) -> bool {
        let progress = requests.progress(id);
        let was_rejected = progress.is_some_and(|it| it.retry_cause == Some(RetryCause::QueueFull));
        let max_requests = progress.and_then(|it| it.max_batch_requests).unwrap_or(usize::MAX);
        self.max_requests = self.max_requests.min(max_requests);
        self.max_bytes = BatchSize::limit_with(self.max_bytes, requests.payload(id));
        let bytes = self.bytes + requests.next_bytes(id);
        if self.requests.is_empty() {
            self.is_for_rejected = was_rejected;
        } else if self.requests.len() >= self.max_requests
            || bytes > self.max_bytes
            || (self.is_for_rejected && !was_rejected)
        {
            return false;
        }
        self.requests.push(id);
        self.bytes = bytes;
        true
    }
}
