//! One call to the cluster: which actions it carries, and its body.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, DATE, SET_COOKIE};

use super::progress::{ActionRef, Progress};
use crate::bulk::{BatchWriter, remove_hop_by_hop};
use crate::request::Payload;

slotmap::new_key_type! {
    pub struct RequestId;
    pub struct BatchId;
}

/// One request's part in a batch.
pub struct BatchEntry {
    pub request: RequestId,
    pub payload: Arc<Payload>,
    /// The actions that are sent. `None` for all of them.
    pub refs: Option<Arc<[ActionRef]>>,
    /// Its client has waited too long for more attempts that only tell items apart.
    pub is_late: bool,
}

impl BatchEntry {
    pub fn len(&self) -> usize {
        self.refs.as_ref().map_or(self.payload.actions.list.len(), |refs| refs.len())
    }

    /// Here `with_id` only allows an id.
    pub fn action_ref(&self, nth: usize) -> ActionRef {
        self.refs.as_ref().map_or(ActionRef { position: nth, with_id: true }, |refs| refs[nth])
    }

    /// Here `with_id` tells whether the action really carries an id of the proxy's.
    pub fn action_refs(&self) -> impl Iterator<Item = ActionRef> {
        let is_real = |it: ActionRef| it.with_id && self.payload.has_id(it.position);
        let refs = (0..self.len()).map(|nth| self.action_ref(nth));
        refs.map(move |it| ActionRef { with_id: is_real(it), ..it })
    }

    pub fn encoded_bytes(&self) -> usize {
        let size = |ActionRef { position, with_id }| {
            let action = &self.payload.actions.list[position];
            action.span().len() + if with_id { action.id_overhead() } else { 0 }
        };
        self.action_refs().map(size).sum()
    }
}

pub struct Batch {
    pub(super) id: BatchId,
    /// Never empty.
    pub(super) entries: Arc<[BatchEntry]>,
    /// For each entry. It travels with the batch, so that a reply is classified outside the lock.
    pub(super) progress: Vec<Option<Box<Progress>>>,
    /// Over how many shards of a steered index its new ids are spread.
    pub(super) spread: usize,
}

impl Batch {
    /// Its first request. The others have the same route and targets.
    pub fn first(&self) -> &Payload {
        &self.entries[0].payload
    }

    pub fn requests(&self) -> usize {
        self.entries.len()
    }

    pub fn actions(&self) -> usize {
        self.entries.iter().map(BatchEntry::len).sum()
    }

    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        self.entries.iter().map(|entry| &*entry.payload)
    }

    /// A reply's headers, less those about its own transfer, and any cookie that is meant for one client.
    pub(super) fn shareable(&self, headers: &HeaderMap) -> HeaderMap {
        let mut headers = headers.clone();
        remove_hop_by_hop(&mut headers);
        for name in [CONTENT_LENGTH, CONTENT_ENCODING, DATE] {
            headers.remove(name);
        }
        if self.requests() > 1 {
            headers.remove(SET_COOKIE);
        }
        headers
    }

    /// Whether the body is byte for byte what one client sent.
    pub fn is_as_received(&self) -> bool {
        let [only] = &*self.entries else { return false };
        only.len() == only.payload.actions.list.len() && only.action_refs().all(|it| !it.with_id)
    }

    /// Whether every action carries an id of the proxy's.
    pub fn has_only_assigned_ids(&self) -> bool {
        self.actions() > 0
            && self.entries.iter().flat_map(BatchEntry::action_refs).all(|it| it.with_id)
    }

    /// The size of the body.
    pub fn bytes(&self) -> usize {
        match self.is_as_received() {
            true => self.entries[0].payload.body.len(),
            false => self.entries.iter().map(BatchEntry::encoded_bytes).sum(),
        }
    }

    /// Returns the size of the body, and a function that yields the body afresh on each call.
    pub fn body(&self) -> (usize, impl Fn() -> BatchBody + use<>) {
        let (bytes, entries, is_as_received) =
            (self.bytes(), self.entries.clone(), self.is_as_received());
        (bytes, move || {
            let mut writer = BatchWriter::new(if is_as_received { 0 } else { bytes });
            if is_as_received {
                writer.share(entries[0].payload.body.clone());
            }
            BatchBody { entries: entries.clone(), writer, entry: is_as_received.into(), nth: 0 }
        })
    }
}

/// Yields a batch's body in pieces, each made when the socket is ready for it.
pub struct BatchBody {
    entries: Arc<[BatchEntry]>,
    writer: BatchWriter,
    /// The next action to write is the `nth` of this entry.
    entry: usize,
    nth: usize,
}

impl Iterator for BatchBody {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        loop {
            if let Some(piece) = self.writer.pop_piece() {
                return Some(piece);
            }
            let Some(entry) = self.entries.get(self.entry) else {
                self.writer.close_piece();
                return self.writer.pop_piece();
            };
            let ActionRef { position, with_id } = entry.action_ref(self.nth);
            let payload = &entry.payload;
            let id = if with_id { payload.id(position) } else { None };
            self.writer.push(&payload.body, &payload.actions.list[position], id.as_ref());
            self.nth += 1;
            if self.nth == entry.len() {
                (self.entry, self.nth) = (self.entry + 1, 0);
            }
        }
    }
}
