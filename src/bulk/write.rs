//! Writes the body of a batch, a piece at a time, so that a large one is never held twice.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;

use super::action::{Action, Id, Identity};

/// Shorter slices are copied, which is cheaper than one more piece for the socket.
const SHARE_FROM_BYTES: usize = 32 * 1024;
const PIECE_BYTES: usize = 128 * 1024;

pub struct BatchWriter {
    open: Vec<u8>,
    pieces: VecDeque<Bytes>,
    unwritten_bytes: usize,
}

impl BatchWriter {
    pub fn new(total_bytes: usize) -> Self {
        Self { open: Vec::new(), pieces: VecDeque::new(), unwritten_bytes: total_bytes }
    }

    /// Adds one action of `body`, with `id` set into its action line.
    pub fn push(&mut self, body: &Bytes, action: &Action, id: Option<&Id>) {
        let mut rest = &body[action.span()];
        if let (Some(id), Identity::Unnamed { at, gap }) = (id, action.identity) {
            let (before, after, replaced) = gap.filling();
            for part in [&rest[..at as usize], before, id, after] {
                self.copy(part);
            }
            rest = &rest[at as usize + replaced..];
        }
        if rest.len() >= SHARE_FROM_BYTES {
            self.share(body.slice_ref(rest));
        } else {
            self.copy(rest);
            if self.open.len() >= PIECE_BYTES {
                self.close_piece();
            }
        }
    }

    /// Adds bytes without copying them.
    pub fn share(&mut self, bytes: Bytes) {
        self.close_piece();
        self.unwritten_bytes = self.unwritten_bytes.saturating_sub(bytes.len());
        self.pieces.push_back(bytes);
    }

    fn copy(&mut self, bytes: &[u8]) {
        if self.open.capacity() == 0 {
            self.open.reserve_exact(self.unwritten_bytes.min(PIECE_BYTES + SHARE_FROM_BYTES));
        }
        self.open.extend_from_slice(bytes);
    }

    pub fn close_piece(&mut self) {
        if !self.open.is_empty() {
            self.unwritten_bytes = self.unwritten_bytes.saturating_sub(self.open.len());
            self.pieces.push_back(mem::take(&mut self.open).into());
        }
    }

    pub fn pop_piece(&mut self) -> Option<Bytes> {
        self.pieces.pop_front()
    }
}
