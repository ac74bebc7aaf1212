//! Counts a reply against the memory budget until its client has read it.

use bytes::Bytes;
use http::Response;

use crate::bulk::abridge_items;
use crate::memory::{ALLOWANCE_PER_ACTION, LongReply, Memory, MemoryPermit, keeping};
use crate::message::Body;
use crate::request::Payload;

/// A reply up to this size is within what its connection is allowed beside the budget.
const SMALL_BYTES: usize = 32 * 1024;

pub(super) struct ReplyMemory<'a> {
    memory: &'a Memory,
    payload: &'a Payload,
    long_reply: Option<LongReply>,
}

impl<'a> ReplyMemory<'a> {
    pub fn new(memory: &'a Memory, payload: &'a Payload) -> Self {
        Self { memory, payload, long_reply: None }
    }

    /// Cuts the texts of errors short if they are far longer than what was reserved for the items,
    /// and other such replies have taken their share. A few slow readers would stop everyone else.
    pub fn fit(&mut self, items: &mut Bytes) {
        let reserved = self.payload.actions.list.len() * ALLOWANCE_PER_ACTION + SMALL_BYTES;
        let Some(excess) = items.len().checked_sub(reserved) else { return };
        self.long_reply = self.memory.admit_long_reply(excess);
        if self.long_reply.is_none() {
            metrics::counter!("bulkweir_abridged_replies_total").increment(1);
            *items = abridge_items(items).into();
        }
    }

    /// Ties the reservation for a reply of `reply_bytes` to its `last` piece. A small reply keeps
    /// its request's. Any other gets one of its own size, in its client's and targets' shares.
    pub fn attach(self, reply_bytes: usize, last: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        if reply_bytes <= SMALL_BYTES {
            return keeping(last, self.payload.body.clone());
        }
        keeping(last, (self.charge(reply_bytes), self.long_reply))
    }

    /// For a reply that is in one piece, and mostly smaller than the cost of keeping its request.
    pub fn attach_if_large(self, response: Response<Body>) -> Response<Body> {
        response.map(|body| match body.pieces() {
            [whole, ..] if whole.len() > SMALL_BYTES => {
                self.attach(whole.len(), whole.clone()).into()
            }
            _ => body,
        })
    }

    fn charge(&self, bytes: usize) -> MemoryPermit {
        self.memory.charge_to(self.payload.client.key, &self.payload.actions.targets, bytes)
    }
}
