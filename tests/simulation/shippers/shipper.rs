//! One modelled shipper, delivering one batch.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use bulkweir_loadtest::message::Request;
use bulkweir_loadtest::node::{PIPELINE_DROP_MARK, PIPELINE_FAIL_MARK};
use http::Method;

use super::models::{Model, Reaction, Sends};
use super::paths::Heard;
use crate::actions::{Flaw, Tag};
use crate::told::Item;

#[derive(Clone, Debug)]
pub struct Document {
    pub tag: Tag,
    pub index: &'static str,
    pub text_bytes: usize,
    /// What a pipeline does with it, if anything.
    pub flaw: Option<Flaw>,
}

impl Document {
    fn source(&self) -> String {
        let text = match self.flaw {
            Some(Flaw::Dropped) => PIPELINE_DROP_MARK.into(),
            Some(_) => PIPELINE_FAIL_MARK.into(),
            None => "x".repeat(self.text_bytes),
        };
        format!(r#"{{"retry_on_conflict":{},"text":"{text}"}}"#, self.tag)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    SendsAt(Instant),
    /// Until its timeout, if it has one.
    Waits(Option<Instant>),
    Done,
}

#[derive(Clone)]
pub struct Shipper {
    pub model: Model,
    pub documents: Vec<Document>,
    pub state: State,
    /// The documents of this round, and the requests of it that are still to be answered.
    round: Vec<Document>,
    requests: VecDeque<Vec<Document>>,
    next_round: Vec<Document>,
    retries: u32,
    /// Each success that it was told of.
    pub successes: Vec<(Tag, Item)>,
    /// It ran out of retries, or met a passing error that it does not retry.
    pub gave_up: bool,
    pub log: Vec<String>,
}

impl Shipper {
    pub fn new(now: Instant, model: Model, documents: Vec<Document>) -> Self {
        let mut shipper = Self {
            model,
            documents: documents.clone(),
            state: State::Done,
            round: Vec::new(),
            requests: VecDeque::new(),
            next_round: Vec::new(),
            retries: 0,
            successes: Vec::new(),
            gave_up: false,
            log: Vec::new(),
        };
        shipper.start_round(now, documents);
        shipper
    }

    fn start_round(&mut self, at: Instant, documents: Vec<Document>) {
        let mut parts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for document in &documents {
            let part =
                (self.model.sends == Sends::BulkPerIndex).then_some(super::is_second(document.tag));
            parts.entry(part).or_default().push(document.clone());
        }
        self.requests = parts.into_values().collect();
        self.round = documents;
        self.next_round.clear();
        self.state = State::SendsAt(at);
    }

    pub fn send(&mut self, now: Instant) -> Request {
        self.state = State::Waits(self.model.timeout.map(|timeout| now + timeout));
        let Model { op, has_own_ids, .. } = self.model;
        let action = |document: &Document| {
            let Document { index, tag, .. } = document;
            let id = if has_own_ids { format!(r#","_id":"{tag}""#) } else { String::new() };
            format!("{{\"{op}\":{{\"_index\":\"{index}\"{id}}}}}\n{}\n", document.source())
        };
        let documents = &self.requests[0];
        let request = match self.model.sends {
            Sends::SingleDocument => Request::new(
                Method::POST,
                format!("/{}/_doc", documents[0].index),
                documents[0].source(),
            ),
            sends => {
                let target =
                    if sends == Sends::UnusualBulk { "/_bulk?format=json" } else { "/_bulk" };
                Request::new(Method::POST, target, documents.iter().map(action).collect::<String>())
            }
        };
        request.with_header("user-agent", self.model.user_agent)
    }

    pub fn hear(&mut self, now: Instant, heard: Heard) {
        let documents = self.requests.pop_front().unwrap();
        self.log.push(match &heard {
            Heard::Items(items) => {
                format!("{:?}", items.iter().map(|it| it.status).collect::<Vec<_>>())
            }
            other => format!("{other:?}"),
        });
        let is_retried = match heard {
            Heard::Closed => self.model.retries_closed,
            Heard::TimedOut => self.model.retries_timeout,
            Heard::Status(status) => (self.model.retries_status)(status),
            Heard::Items(items) => {
                assert_eq!(items.len(), documents.len());
                let reaction = (self.model.on_items)(&items);
                if let Reaction::Resend(positions) = &reaction {
                    let is_final = |item: &Item| {
                        item.status < 300
                            || item.status == 409
                            || item.error.as_deref() == Some("fail_processor_exception")
                    };
                    self.gave_up |= (0..items.len())
                        .any(|at| !is_final(&items[at]) && !positions.contains(&at));
                }
                let told = documents.iter().map(|document| document.tag).zip(items);
                self.successes.extend(told.filter(|(_, item)| item.error.is_none()));
                if let Reaction::Resend(positions) = reaction {
                    return self.move_on(now, positions.iter().map(|at| documents[*at].clone()));
                }
                true
            }
        };
        match is_retried {
            true => self.retry(now, self.round.clone()),
            false => (self.gave_up, self.state) = (true, State::Done),
        }
    }

    fn move_on(&mut self, now: Instant, failed: impl Iterator<Item = Document>) {
        // What a pipeline fails, it fails every time, and the run has to end.
        self.next_round.extend(failed.filter(|document| document.flaw.is_none()));
        match (self.requests.is_empty(), self.next_round.is_empty()) {
            (false, _) => self.state = State::SendsAt(now),
            (true, false) => self.retry(now, self.next_round.clone()),
            (true, true) => self.state = State::Done,
        }
    }

    fn retry(&mut self, now: Instant, documents: Vec<Document>) {
        if self.retries == self.model.retries {
            (self.gave_up, self.state) = (true, State::Done);
            return;
        }
        self.retries += 1;
        self.start_round(now + self.model.pause, documents);
    }
}
