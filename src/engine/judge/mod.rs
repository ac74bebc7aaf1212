//! Turns what came back for a batch into a ruling on each of its requests. It needs nothing from
//! the engine's state, so a driver runs it outside the lock.

mod attempt;
mod fates;
mod itemised;
mod matching;
mod whole;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, DATE, SET_COOKIE};
use http::{HeaderMap, StatusCode};

use super::answer::Outcome;
use super::batch::{Batch, Excerpt, Passenger};
use super::limiter::Signal;
use super::payload::Payload;
use super::progress::Progress;
use super::verdict::Doubt;
use super::{BatchId, RequestId};
use crate::bulk::{Flawless, Item, Items, Reply, remove_hop_by_hop, split_flawless};

/// What is known about a batch's trip. The text is for people.
#[derive(Debug)]
pub enum Delivery {
    NeverSent(String),
    MaybeSent(Doubt, String),
    Replied(Reply),
}

pub struct Report {
    pub(super) batch: BatchId,
    pub(super) rulings: Vec<Ruling>,
    pub(super) signal: Signal,
    /// The part of the batch's actions that needs no other attempt, from 0 to 1.
    pub(super) served: f64,
    /// The cluster may still be working on this batch.
    pub(super) may_be_running: bool,
    pub lessons: Vec<Lesson>,
}

pub(super) struct Ruling {
    pub request: RequestId,
    pub progress: Option<Box<Progress>>,
    /// `None` if the request needs another attempt.
    pub outcome: Option<Outcome>,
    /// The documents that its next attempt will not touch.
    pub done_with: HashSet<u64>,
}

/// Something that a reply showed about a target of an id-less action.
pub struct Lesson {
    pub payload: Arc<Payload>,
    /// A position in the payload's targets.
    pub target: usize,
    pub finding: Finding,
}

#[derive(Debug, Eq, PartialEq)]
pub enum Finding {
    /// The concrete index that a document went to.
    WroteTo(String),
    /// Repeats that did not meet an earlier attempt, which a rollover would explain.
    RepeatCreated {
        index: String,
        minted: Duration,
        count: u64,
    },
    RefusedId,
    /// A pipeline stored the document under another id than the proxy's.
    ReplacedId,
}

impl Batch {
    pub fn judge(self, delivery: Delivery) -> Report {
        let reply = match delivery {
            Delivery::Replied(reply) if reply.status == StatusCode::OK => reply,
            failed => return whole::judge(self, failed),
        };
        if self.excerpts[0].payload.is_opaque() {
            return whole::judge(self, Delivery::Replied(reply));
        }
        if let Some(flawless) = self.split(&reply) {
            return self.all_stored(&reply, flawless);
        }
        match Items::read(&reply.body, self.actions()) {
            Some(items) => itemised::judge(self, &reply, &items),
            None => {
                let cause = "the cluster's reply was cut off or had the wrong number of items";
                whole::judge(self, Delivery::MaybeSent(Doubt::ReplyLost, cause.into()))
            }
        }
    }

    fn split<'a>(&self, reply: &'a Reply) -> Option<Flawless<'a>> {
        let is_first_attempt = |(passenger, excerpt): (&Passenger, &Excerpt)| {
            passenger.progress.is_none() && excerpt.payload.borrowed.is_empty()
        };
        if !self.passengers.iter().zip(&*self.excerpts).all(is_first_attempt) {
            return None;
        }
        split_flawless(&reply.body, self.excerpts.iter().map(Excerpt::len))
    }

    /// The fast path: no work for each action beyond finding where its item ends.
    fn all_stored(self, reply: &Reply, Flawless { summary, runs, last }: Flawless) -> Report {
        let headers = Arc::new(self.shareable(&reply.headers));
        let mut report = Report::new(&self, Signal::Served);
        report.learn_from_last(&self, &last);
        report.rulings.extend(self.passengers.into_iter().zip(runs).map(|(passenger, run)| {
            let items = reply.body.slice(run);
            let outcome = Outcome::AllStored { summary, items, headers: headers.clone() };
            Ruling {
                request: passenger.request,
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
            rulings: Vec::with_capacity(batch.requests()),
            signal,
            served: 1.0,
            may_be_running: false,
            lessons: Vec::new(),
        }
    }

    /// One item a batch is enough to notice a rollover, or a pipeline that replaces ids.
    fn learn_from_last(&mut self, batch: &Batch, item: &Item) {
        let Some(excerpt) = batch.excerpts.last().filter(|it| !it.payload.protections.is_empty())
        else {
            return;
        };
        let (payload, pick) = (&excerpt.payload, excerpt.pick(excerpt.len() - 1));
        let id = payload.id(pick.position).filter(|_| pick.with_id);
        let finding = match item.index_name() {
            _ if item.error.is_some() || item.result == Some("noop") => return,
            // The record of a failure has an index and an id of its own.
            _ if item.failure_store == Some("used") => return,
            _ if id.is_some_and(|id| !item.has_id(&id)) => Finding::ReplacedId,
            Some(index) => Finding::WroteTo(index),
            None => return,
        };
        let target = payload.actions.list[pick.position].target();
        self.lessons.push(Lesson { payload: payload.clone(), target, finding });
    }

    pub fn signal(&self) -> Signal {
        self.signal
    }
}
