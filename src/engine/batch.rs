//! One call to the cluster: which actions it carries, and its body.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};

use super::payload::Payload;
use super::progress::{Pick, Progress};
use super::{BatchId, RequestId};
use crate::accounts::Count;
use crate::bulk::{BatchWriter, Route};

/// The actions that one request has in a batch.
pub(super) struct Excerpt {
    pub payload: Arc<Payload>,
    /// `None` for all of them.
    pub picks: Option<Arc<[Pick]>>,
}

impl Excerpt {
    pub fn len(&self) -> usize {
        self.picks.as_ref().map_or(self.payload.actions.list.len(), |picks| picks.len())
    }

    /// Here `with_id` only allows an id.
    pub fn pick(&self, nth: usize) -> Pick {
        self.picks.as_ref().map_or(Pick { position: nth, with_id: true }, |picks| picks[nth])
    }

    /// Here `with_id` tells whether the action really carries an id of the proxy's.
    pub fn picks(&self) -> impl Iterator<Item = Pick> {
        (0..self.len()).map(|nth| self.pick(nth)).map(|pick| Pick {
            with_id: pick.with_id && self.payload.has_id(pick.position),
            ..pick
        })
    }

    pub fn encoded_bytes(&self) -> usize {
        let size = |pick: Pick| {
            let action = &self.payload.actions.list[pick.position];
            action.span().len() + if pick.with_id { action.id_overhead() } else { 0 }
        };
        self.picks().map(size).sum()
    }
}

/// A request's progress travels with its batch, so that a reply is judged outside the lock.
pub(super) struct Passenger {
    pub request: RequestId,
    pub progress: Option<Box<Progress>>,
    /// Its client has waited too long for more attempts that only tell items apart.
    pub is_late: bool,
}

pub struct Batch {
    pub(super) id: BatchId,
    /// Never empty, and in step with `passengers`.
    pub(super) excerpts: Arc<[Excerpt]>,
    pub(super) passengers: Vec<Passenger>,
}

impl Batch {
    pub fn route(&self) -> &Route {
        &self.excerpts[0].payload.route
    }

    pub fn tracing_headers(&self) -> &[(HeaderName, HeaderValue)] {
        match &*self.excerpts {
            [only] => &only.payload.tracing_headers,
            _ => &[],
        }
    }

    pub fn requests(&self) -> usize {
        self.excerpts.len()
    }

    pub fn actions(&self) -> usize {
        self.excerpts.iter().map(Excerpt::len).sum()
    }

    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        self.excerpts.iter().map(|excerpt| &*excerpt.payload)
    }

    pub fn enter_offered(&self) {
        for Excerpt { payload, picks } in &*self.excerpts {
            let offer = |(target, actions)| payload.tab.add(target, Count::Offered, actions);
            match picks {
                None => payload.actions.runs().for_each(offer),
                Some(picks) => picks
                    .iter()
                    .map(|it| (payload.actions.list[it.position].target(), 1))
                    .for_each(offer),
            }
        }
    }

    /// Whether the body is byte for byte what one client sent.
    pub(super) fn is_as_received(&self) -> bool {
        let [only] = &*self.excerpts else { return false };
        only.len() == only.payload.actions.list.len() && only.picks().all(|pick| !pick.with_id)
    }

    pub fn body(&self) -> BatchBody {
        if self.is_as_received() {
            return self.excerpts[0].payload.body.clone().into();
        }
        let remaining_bytes = self.excerpts.iter().map(Excerpt::encoded_bytes).sum();
        let writer = BatchWriter::new(remaining_bytes);
        BatchBody { excerpts: self.excerpts.clone(), writer, excerpt: 0, nth: 0, remaining_bytes }
    }
}

/// Yields a batch's body in pieces, each made when the socket is ready for it.
pub struct BatchBody {
    excerpts: Arc<[Excerpt]>,
    writer: BatchWriter,
    excerpt: usize,
    nth: usize,
    remaining_bytes: usize,
}

impl From<Bytes> for BatchBody {
    fn from(whole: Bytes) -> Self {
        let (mut writer, remaining_bytes) = (BatchWriter::new(0), whole.len());
        writer.share(whole);
        Self { excerpts: Arc::default(), writer, excerpt: 0, nth: 0, remaining_bytes }
    }
}

impl BatchBody {
    pub fn remaining_bytes(&self) -> usize {
        self.remaining_bytes
    }
}

impl Iterator for BatchBody {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let piece = loop {
            if let Some(piece) = self.writer.pop_piece() {
                break piece;
            }
            let Some(excerpt) = self.excerpts.get(self.excerpt) else {
                self.writer.close_piece();
                break self.writer.pop_piece()?;
            };
            let Pick { position, with_id } = excerpt.pick(self.nth);
            let payload = &excerpt.payload;
            let id = if with_id { payload.id(position) } else { None };
            self.writer.push(&payload.body, &payload.actions.list[position], id.as_ref());
            self.nth += 1;
            if self.nth == excerpt.len() {
                (self.excerpt, self.nth) = (self.excerpt + 1, 0);
            }
        };
        self.remaining_bytes -= piece.len();
        Some(piece)
    }
}
