//! Turns what came back for a batch into a ruling on each of its requests. It needs nothing from
//! the engine's state, so a driver runs it outside the lock.

mod attempt;
mod decisions;
mod itemised;
mod matching;
mod progress;
pub mod shape;
mod verdict;
mod whole;

use std::sync::Arc;

use foldhash::HashSet;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, DATE, SET_COOKIE};
use http::{HeaderMap, StatusCode};

pub use self::progress::{ActionOutcome, ActionRef, Progress};
pub use self::verdict::{PARSED_WHOLE_BYTES, RetryCause, UnknownCause, Verdict};
use super::answer::Outcome;
use super::batch::{ActionRange, Batch, BatchEntry};
use super::capacity::Signal;
use super::payload::Payload;
use super::{BatchId, RequestId};
use crate::bulk::{FastPath, Item, Items, Reply, remove_hop_by_hop, split_fast_path};
use crate::targets::Finding;

/// What is known about a batch's trip. The text is for people.
#[derive(Debug)]
pub enum Delivery {
    NeverSent(String),
    MaybeSent(UnknownCause, String),
    Replied(Reply),
}

pub struct Report {
    pub batch: BatchId,
    pub results: Vec<RequestResult>,
    pub signal: Signal,
    /// The part of the batch's actions that needs no other attempt, from 0 to 1.
    pub served: f64,
    /// The cluster may still be working on this batch.
    pub may_be_running: bool,
    pub target_feedback: Vec<TargetFeedback>,
}

pub struct RequestResult {
    pub request: RequestId,
    pub progress: Option<Box<Progress>>,
    /// `None` if the request needs another attempt.
    pub outcome: Option<Outcome>,
    /// The documents that its next attempt will not touch.
    pub done_with: HashSet<u64>,
}

/// Something that a reply showed about a target of an id-less action.
pub struct TargetFeedback {
    pub payload: Arc<Payload>,
    /// A position in the payload's targets.
    pub target: usize,
    pub finding: Finding,
}

impl Batch {
    pub fn classify(self, delivery: Delivery) -> Report {
        let reply = match delivery {
            Delivery::Replied(reply) if reply.status == StatusCode::OK => reply,
            failed => return whole::classify(self, failed),
        };
        if self.ranges[0].payload.is_passthrough() {
            return whole::classify(self, Delivery::Replied(reply));
        }
        if let Some(fast_path) = self.split(&reply) {
            return self.all_stored(&reply, fast_path);
        }
        match Items::read(&reply.body, self.actions()) {
            Some(items) => itemised::classify(self, &reply, &items),
            None => {
                let cause = "the cluster's reply was cut off or had the wrong number of items";
                whole::classify(self, Delivery::MaybeSent(UnknownCause::ReplyLost, cause.into()))
            }
        }
    }

    fn split<'a>(&self, reply: &'a Reply) -> Option<FastPath<'a>> {
        let is_first_attempt = |(entry, range): (&BatchEntry, &ActionRange)| {
            entry.progress.is_none() && range.payload.borrowed.is_empty()
        };
        if !self.entries.iter().zip(&*self.ranges).all(is_first_attempt) {
            return None;
        }
        split_fast_path(&reply.body, self.ranges.iter().map(ActionRange::len))
    }

    /// The fast path: no work for each action beyond finding where its item ends.
    fn all_stored(self, reply: &Reply, FastPath { summary, runs, last }: FastPath) -> Report {
        let headers = Arc::new(self.shareable(&reply.headers));
        let mut report = Report::new(&self, Signal::Served);
        report.learn_from_last(&self, &last);
        report.results.extend(self.entries.into_iter().zip(runs).map(|(entry, run)| {
            let items = reply.body.slice(run);
            let outcome = Outcome::AllStored { summary, items, headers: headers.clone() };
            RequestResult {
                request: entry.request,
                progress: None,
                outcome: Some(outcome),
                done_with: HashSet::default(),
            }
        }));
        report
    }

    /// A reply's headers, less those about its own trip, and any cookie that is meant for one client.
    fn shareable(&self, headers: &HeaderMap) -> HeaderMap {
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
}

impl Report {
    fn new(batch: &Batch, signal: Signal) -> Self {
        Self {
            batch: batch.id,
            results: Vec::with_capacity(batch.requests()),
            signal,
            served: 1.0,
            may_be_running: false,
            target_feedback: Vec::new(),
        }
    }

    /// One item a batch is enough to notice a rollover, or a pipeline that replaces ids.
    fn learn_from_last(&mut self, batch: &Batch, item: &Item) {
        let Some(range) = batch.ranges.last().filter(|it| !it.payload.id_policies.is_empty())
        else {
            return;
        };
        let (payload, action_ref) = (&range.payload, range.action_ref(range.len() - 1));
        let id = payload.id(action_ref.position).filter(|_| action_ref.with_id);
        let finding = match item.index_name() {
            _ if item.error.is_some() || item.result == Some("noop") => return,
            // The record of a failure has an index and an id of its own.
            _ if item.failure_store == Some("used") => return,
            _ if id.is_some_and(|id| !item.has_id(&id)) => Finding::ReplacedId,
            Some(index) => Finding::WroteTo(index),
            None => return,
        };
        let target = payload.actions.list[action_ref.position].target();
        self.target_feedback.push(TargetFeedback { payload: payload.clone(), target, finding });
    }

    pub fn signal(&self) -> Signal {
        self.signal
    }
}
