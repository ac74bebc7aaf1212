//! One call to the cluster: which actions it carries, and its body.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, DATE, SET_COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::progress::{ActionRef, Progress};
use crate::bulk::{BatchWriter, Route, remove_hop_by_hop};
use crate::request::Payload;

slotmap::new_key_type! {
    pub struct RequestId;
    pub struct BatchId;
}

/// The actions that one request has in a batch.
pub struct ActionRange {
    pub payload: Arc<Payload>,
    /// `None` for all of them.
    pub refs: Option<Arc<[ActionRef]>>,
}

impl ActionRange {
    pub fn len(&self) -> usize {
        self.refs.as_ref().map_or(self.payload.actions.list.len(), |refs| refs.len())
    }

    /// Here `with_id` only allows an id.
    pub fn action_ref(&self, nth: usize) -> ActionRef {
        self.refs.as_ref().map_or(ActionRef { position: nth, with_id: true }, |refs| refs[nth])
    }

    /// Here `with_id` tells whether the action really carries an id of the proxy's.
    pub fn action_refs(&self) -> impl Iterator<Item = ActionRef> {
        (0..self.len()).map(|nth| self.action_ref(nth)).map(|action_ref| ActionRef {
            with_id: action_ref.with_id && self.payload.has_id(action_ref.position),
            ..action_ref
        })
    }

    pub fn encoded_bytes(&self) -> usize {
        let size = |action_ref: ActionRef| {
            let action = &self.payload.actions.list[action_ref.position];
            action.span().len() + if action_ref.with_id { action.id_overhead() } else { 0 }
        };
        self.action_refs().map(size).sum()
    }
}

/// A request's progress travels with its batch, so that a reply is classified outside the lock.
pub struct BatchEntry {
    pub request: RequestId,
    pub progress: Option<Box<Progress>>,
    /// Its client has waited too long for more attempts that only tell items apart.
    pub is_late: bool,
}

pub struct Batch {
    pub(super) id: BatchId,
    /// Never empty, and in step with `entries`.
    pub(super) ranges: Arc<[ActionRange]>,
    pub(super) entries: Vec<BatchEntry>,
    /// Over how many shards of a steered index its new ids are spread.
    pub(super) spread: usize,
}

impl Batch {
    pub fn route(&self) -> &Route {
        &self.ranges[0].payload.route
    }

    pub fn tracing_headers(&self) -> &[(HeaderName, HeaderValue)] {
        match &*self.ranges {
            [only] => &only.payload.tracing_headers,
            _ => &[],
        }
    }

    pub fn requests(&self) -> usize {
        self.ranges.len()
    }

    pub fn actions(&self) -> usize {
        self.ranges.iter().map(ActionRange::len).sum()
    }

    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        self.ranges.iter().map(|range| &*range.payload)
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
        let [only] = &*self.ranges else { return false };
        only.len() == only.payload.actions.list.len() && only.action_refs().all(|it| !it.with_id)
    }

    /// The size of the body.
    pub fn bytes(&self) -> usize {
        match self.is_as_received() {
            true => self.ranges[0].payload.body.len(),
            false => self.ranges.iter().map(ActionRange::encoded_bytes).sum(),
        }
    }

    /// Returns the size of the body, and a function that yields the body afresh on each call.
    pub fn body(&self) -> (usize, impl Fn() -> BatchBody + use<>) {
        let (bytes, ranges) = (self.bytes(), self.ranges.clone());
        let whole = self.is_as_received().then(|| ranges[0].payload.body.clone());
        (bytes, move || {
            let mut writer = BatchWriter::new(if whole.is_some() { 0 } else { bytes });
            let shared = whole.clone().map(|whole| writer.share(whole));
            BatchBody {
                ranges: ranges.clone(),
                writer,
                range: usize::from(shared.is_some()),
                nth: 0,
            }
        })
    }
}

/// Yields a batch's body in pieces, each made when the socket is ready for it.
pub struct BatchBody {
    ranges: Arc<[ActionRange]>,
    writer: BatchWriter,
    /// The next action to write is the `nth` of this range.
    range: usize,
    nth: usize,
}

impl Iterator for BatchBody {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        loop {
            if let Some(piece) = self.writer.pop_piece() {
                return Some(piece);
            }
            let Some(range) = self.ranges.get(self.range) else {
                self.writer.close_piece();
                return self.writer.pop_piece();
            };
            let ActionRef { position, with_id } = range.action_ref(self.nth);
            let payload = &range.payload;
            let id = if with_id { payload.id(position) } else { None };
            self.writer.push(&payload.body, &payload.actions.list[position], id.as_ref());
            self.nth += 1;
            if self.nth == range.len() {
                (self.range, self.nth) = (self.range + 1, 0);
            }
        }
    }
}
