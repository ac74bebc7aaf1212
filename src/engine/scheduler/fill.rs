//! Decides whether one more request fits into the batch that is being filled.

use crate::engine::capacity::BatchSize;
use crate::engine::progress::Progress;
use crate::engine::verdict::RetryCause;
use crate::request::Payload;

pub struct Fill {
    size_limit: usize,
    requests: usize,
    bytes: usize,
    /// What the requests so far allow.
    max_requests: usize,
    max_bytes: usize,
    /// With a queue shorter than the shard count, the same shards of every batch are rejected.
    /// Their actions get through only in a batch that has nothing for the other shards.
    is_for_rejected: bool,
}

/// Why a request does not fit.
#[derive(PartialEq)]
pub enum Misfit {
    SizeLimit,
    OtherRequests,
}

impl Fill {
    pub fn new(size_limit: usize) -> Self {
        let (max_requests, max_bytes) = (usize::MAX, size_limit);
        Self { size_limit, requests: 0, bytes: 0, max_requests, max_bytes, is_for_rejected: false }
    }

    /// The first request always fits.
    pub fn add(
        &mut self,
        payload: &Payload,
        progress: Option<&Progress>,
        bytes: usize,
    ) -> Result<(), Misfit> {
        let was_rejected = progress.is_some_and(|it| it.retry_cause == Some(RetryCause::QueueFull));
        let max_requests =
            self.max_requests.min(progress.map_or(usize::MAX, |it| it.max_batch_requests));
        let max_bytes = BatchSize::limit_with(self.max_bytes, payload);
        let (requests, bytes) = (self.requests + 1, self.bytes + bytes);
        if self.requests == 0 {
            self.is_for_rejected = was_rejected;
        } else if bytes > self.size_limit {
            return Err(Misfit::SizeLimit);
        } else if requests > max_requests
            || bytes > max_bytes
            || (self.is_for_rejected && !was_rejected)
        {
            return Err(Misfit::OtherRequests);
        }
        *self = Self { requests, bytes, max_requests, max_bytes, ..*self };
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
