//! Where each action of a request stands. A request whose first attempt goes well never has one.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderMap;

use super::payload::Payload;
use super::verdict::Pressure;
use crate::bulk::{Document, Summary, error_object, write_failed};

const UNKNOWN_REASON: &str =
    "the write may have happened: the cluster did not confirm or refuse it";

/// How an action ends.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Ending {
    Stored,
    Refused,
    NotWritten,
    Unknown,
}

#[derive(Clone, Default)]
pub(super) struct Standing {
    /// With the item for the client.
    pub ending: Option<(Ending, Box<[u8]>)>,
    /// Some attempt's outcome is unknown. From then on the action ends only as stored or unknown.
    pub maybe_written: bool,
    /// The target refused the id that the proxy gave.
    pub without_id: bool,
}

impl Standing {
    pub fn is_stored(&self) -> bool {
        matches!(self.ending, Some((Ending::Stored, _)))
    }

    pub fn may_be_stored(&self) -> bool {
        self.maybe_written || self.is_stored()
    }
}

/// An error, as JSON, and the status that came with it.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: u16,
    pub error: Arc<str>,
}

impl Failure {
    pub(super) fn own(status: u16, kind: &str, reason: &str, cause: Option<&Self>) -> Self {
        let error = error_object(kind, reason, cause.map(|cause| &*cause.error));
        Self { status, error: error.into() }
    }

    pub(super) fn unknown(cause: Option<&Self>) -> Self {
        Self::own(500, "bulkweir_unknown_outcome_exception", UNKNOWN_REASON, cause)
    }
}

/// One action of an attempt.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    pub position: usize,
    pub with_id: bool,
}

pub(super) struct Progress {
    pub standings: Vec<Standing>,
    pub summary: Summary,
    pub headers: Arc<HeaderMap>,
    /// The latest setback for each target, for the answer if the hold runs out.
    pub setbacks: BTreeMap<usize, Failure>,
    /// What the latest attempt ran into.
    pub pressure: Option<Pressure>,
    /// Attempts in a row that met pressure or doubt. Sets the back-off.
    pub failures: u32,
    /// Attempts that ended in an error that may come every time.
    pub server_errors: u32,
    /// The most requests that may be in its next batch, itself included.
    pub max_company: usize,
    /// Set once the cluster has refused the request for its size.
    pub max_bytes: Option<usize>,
    pub next: Arc<[Pick]>,
    pub next_bytes: usize,
}

impl Progress {
    pub fn new(payload: &Payload) -> Box<Self> {
        Box::new(Self {
            standings: vec![Standing::default(); payload.actions.list.len()],
            summary: Summary::default(),
            headers: Arc::default(),
            setbacks: BTreeMap::new(),
            pressure: None,
            failures: 0,
            server_errors: 0,
            max_company: usize::MAX,
            max_bytes: None,
            next: Arc::default(),
            next_bytes: payload.body.len(),
        })
    }

    /// No action has been answered for, and none may have been written.
    pub fn is_untouched(&self) -> bool {
        self.standings.iter().all(|standing| standing.ending.is_none() && !standing.maybe_written)
    }

    pub fn end(&mut self, position: usize, ending: Ending, item: Box<[u8]>) {
        self.summary.errors |= ending != Ending::Stored;
        self.standings[position].ending = Some((ending, item));
    }

    /// Ends an action with an item in the proxy's words.
    pub fn fail(&mut self, payload: &Payload, position: usize, ending: Ending, failure: &Failure) {
        let standing = &self.standings[position];
        let (ending, failure) = match standing.maybe_written {
            true => (Ending::Unknown, &Failure::unknown(Some(failure))),
            false => (ending, failure),
        };
        let action = &payload.actions.list[position];
        let assigned =
            payload.id(position).filter(|_| standing.maybe_written && !standing.without_id);
        let id = match &assigned {
            Some(id) => Some(String::from_utf8_lossy(id)),
            None => Document::of(&payload.body[action.span()]).map(|document| document.id),
        };
        let mut item = Vec::new();
        let document = (&*payload.target_of(action).name, id.as_deref());
        write_failed(&mut item, action.op, document, failure.status, &failure.error);
        self.end(position, ending, item.into());
    }

    /// Ends every action that is still open.
    pub fn give_up(&mut self, payload: &Payload, otherwise: &Failure) {
        for (position, action) in payload.actions.list.iter().enumerate() {
            if self.standings[position].ending.is_none() {
                let failure = self.setbacks.get(&action.target()).unwrap_or(otherwise).clone();
                self.fail(payload, position, Ending::NotWritten, &failure);
            }
        }
    }

    /// Chooses the actions of the next attempt, and tells whether there are any. They are always
    /// the first that are open, so the parts of a cut request keep their order.
    pub fn plan_next(&mut self, payload: &Payload) -> bool {
        let mut picks = Vec::new();
        let mut bytes = 0;
        for (position, standing) in self.standings.iter().enumerate() {
            if standing.ending.is_some() {
                continue;
            }
            let size = payload.actions.list[position].span().len();
            if !picks.is_empty() && self.max_bytes.is_some_and(|max| bytes + size > max) {
                break;
            }
            bytes += size;
            picks.push(Pick { position, with_id: !standing.without_id });
        }
        (self.next, self.next_bytes) = (picks.into(), bytes);
        !self.next.is_empty()
    }
}
