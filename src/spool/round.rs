//! Decides what is read from a queue and sent together, which is a *round*, and what its answers
//! mean for the queue. Pure.
//!
//! A queue has one round out at a time, and the cursor moves only over actions that are *settled*:
//! stored, or made dead letters. If an action has to be sent again, so have all later ones on its
//! document, even those that were stored. They are all safe to repeat, so the last word is the right one.
#![deny(clippy::disallowed_methods)]

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashSet;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::records::MAX_RECORD_ACTIONS;
use crate::bulk::{
    Action, Actions, BatchWriter, CallKind, Digest, Failure, Identity, Route, read_actions,
};
use crate::config::Rules;
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::request::{Delivery, Payload};
use crate::store::Letter;
use crate::store::spool::{Content, Entry, Envelope, Marks, Position, QueueKey, Record};

const MAX_ROUND_ACTIONS: usize = 64 * 1024;
/// Records are joined into requests of about this size, which the engine merges further.
const PART_BYTES: usize = 512 * 1024;
const ALLOWANCE_PER_PART: usize = 2048;
/// Under a cap a round is this part of a second's documents, so that the cluster gets no bursts.
const CAPPED_ROUNDS_PER_SECOND: usize = 4;
/// After a failure a round has one record, and each success multiplies that by this (slow start).
/// It finds the record that is to blame, and a queue that is stuck holds little memory.
const GROWTH: usize = 8;
/// How often a record alone in its round may meet an error that is not known to pass.
const MAX_STRIKES: u32 = 3;
const DAMAGED: &str = "bulkweir_damaged_record_exception";

/// What is known about a queue beyond its cursor.
pub struct Tracker {
    key: QueueKey,
    /// The numbers of the actions that are settled.
    settled: HashSet<u64>,
    /// The actions before this number may have been sent.
    sent_until: u64,
    max_records: usize,
    strikes: u32,
}

/// One action of a round.
pub struct Slot {
    number: u64,
    time: Duration,
    pub marks: Marks,
}

/// Consecutive records that go to the engine as one request.
pub struct Part {
    pub envelope: Envelope,
    pub route: Arc<Route>,
    body: Vec<u8>,
    pub slots: Vec<Slot>,
    records: usize,
}

#[derive(Default)]
pub struct Round {
    pub parts: Vec<Part>,
    /// About the memory that it takes until it is settled.
    pub cost: usize,
    /// The queue had more than it could take.
    pub is_full: bool,
    /// Where each of its entries ends.
    ends: Vec<Position>,
    /// With their numbers.
    damaged: Vec<(u64, Letter)>,
    records: usize,
    actions: usize,
    /// The cap on its first part, in documents per second.
    rate: Option<usize>,
}

/// What a round is filled by.
pub struct Terms<'a> {
    pub rules: &'a Rules,
    pub authorization: Option<&'a HeaderValue>,
    /// It is passed only by a round of one record.
    pub max_cost: usize,
    /// Since the Unix epoch.
    pub now: Duration,
}

/// The engine's answer to one part.
pub struct Answer {
    pub payload: Arc<Payload>,
    pub deliveries: Vec<Delivery>,
    /// The cluster has refused it as a whole, which any one of its records may have caused.
    pub is_whole: bool,
}

/// What a round has come to. It counts once its letters and its cursor are durable.
#[derive(Default)]
pub struct Outcome {
    pub letters: Vec<Letter>,
    pub cursor: Option<Position>,
    pub is_complete: bool,
    settled: Vec<u64>,
    end: u64,
    has_strike: bool,
}

impl Tracker {
    /// An earlier process may have sent one round of the `backlog` without moving the cursor.
    pub fn new(key: QueueKey, backlog: std::ops::Range<u64>) -> Self {
        let sent_until =
            backlog.end.min(backlog.start + (MAX_ROUND_ACTIONS + MAX_RECORD_ACTIONS) as u64);
        Self { key, settled: HashSet::default(), sent_until, max_records: usize::MAX, strikes: 0 }
    }

    /// Adds the next entry to a round. Returns false if that is full instead.
    pub fn fill(&self, round: &mut Round, terms: &Terms, entry: Entry) -> bool {
        let (Entry { first, end, .. }, start) = (&entry, round.ends.first().map(|it| it.number));
        let (first, end) = (*first, *end);
        round.is_full = start.is_some_and(|start| end.number - start > MAX_ROUND_ACTIONS as u64);
        let damaged = match entry.content {
            _ if round.is_full => None,
            Content::Damaged(bytes) => Some(bytes),
            Content::Record(record, time) => {
                self.add_record(round, terms, first, time, record).err()
            }
        };
        if let Some(bytes) = damaged.filter(|_| !self.settled.contains(&first)) {
            round.cost += bytes.len();
            round.damaged.push((first, self.damage_letter(first..end.number, terms.now, &bytes)));
        }
        round.ends.extend((!round.is_full).then_some(end));
        round.is_full |= round.cost >= terms.max_cost;
        !round.is_full
    }

    /// Fails with the record's bytes if they cannot be made a request.
    fn add_record(
        &self,
        round: &mut Round,
        terms: &Terms,
        first: u64,
        time: Duration,
        record: Record,
    ) -> Result<(), Vec<u8>> {
        let Record { envelope, marks, body } = record;
        let actions = read_actions(&body, Some(&envelope.target))
            .ok()
            .filter(|it| it.list.len() == marks.len());
        let Some(Actions { list, .. }) = actions else { return Err(body) };
        let numbered = (first..).zip(list.iter().zip(marks));
        let open: Vec<_> = numbered.filter(|(number, _)| !self.settled.contains(number)).collect();
        if open.is_empty() {
            return Ok(());
        }
        let joins = round
            .parts
            .last()
            .is_some_and(|it| it.envelope == envelope && it.body.len() < PART_BYTES);
        let rate =
            if joins { round.rate } else { terms.rules.rate(&envelope.client, &envelope.target) };
        let cost = body.len()
            + open.len() * ALLOWANCE_PER_ACTION
            + usize::from(!joins) * ALLOWANCE_PER_PART;
        // A request under a cap can be overtaken, so it has a round to itself.
        let breaks_cap = rate.or(round.rate).is_some_and(|rate| {
            !joins || round.actions + open.len() > rate / CAPPED_ROUNDS_PER_SECOND
        });
        round.is_full = round.records > 0
            && (round.records >= self.max_records
                || round.cost + cost > terms.max_cost
                || breaks_cap);
        if round.is_full {
            return Ok(());
        }
        if !joins {
            let Some(route) = route_of(&envelope, terms) else { return Err(body) };
            let (body, slots) = Default::default();
            round.parts.push(Part { envelope, route: route.into(), body, slots, records: 0 });
        }
        round.rate = rate;
        round.cost += cost;
        round.records += 1;
        round.actions += open.len();
        let Some(part) = round.parts.last_mut() else { return Ok(()) };
        part.records += 1;
        for (number, (action, mut marks)) in open {
            marks.may_be_stored |= number < self.sent_until;
            part.body.extend_from_slice(&body[action.span()]);
            part.slots.push(Slot { number, time, marks });
        }
        Ok(())
    }

    fn letter_id(&self, number: u64, time: Duration) -> Digest {
        let QueueKey { owner, target } = self.key;
        Digest::of([
            &owner.to_bytes()[..],
            &target.to_bytes(),
            &number.to_le_bytes(),
            &time.as_millis().to_le_bytes(),
        ])
    }

    fn damage_letter(&self, numbers: std::ops::Range<u64>, now: Duration, bytes: &[u8]) -> Letter {
        let reason = format!(
            "about {} spooled actions are damaged or missing on the disk; if bulkweir or its machine \
             stopped while they were being written, they had not been acknowledged",
            numbers.end - numbers.start
        );
        let letter = Letter::new(
            self.letter_id(numbers.start, now),
            now,
            "",
            "",
            &Failure::own(500, DAMAGED, &reason, None),
        );
        Letter { source_text: Some(String::from_utf8_lossy(bytes).into()), ..letter }
    }

    /// The letter for an action of a part. It has the id that its client was told.
    fn letter(
        &self,
        part: &Part,
        slot: &Slot,
        body: &Bytes,
        action: &Action,
        failure: &Failure,
    ) -> Letter {
        let mut writer = BatchWriter::new(0);
        writer.push(body, action, slot.marks.id.as_ref().filter(|_| slot.marks.is_promised));
        writer.close_piece();
        let lines = std::iter::from_fn(|| writer.pop_piece()).collect::<Vec<_>>().concat();
        let Envelope { client, target, url, .. } = &part.envelope;
        Letter::new(self.letter_id(slot.number, slot.time), slot.time, client, target, failure)
            .with_action(url, &lines)
    }

    /// `answers` has one for each part.
    pub fn conclude(&self, round: Round, answers: &[Answer]) -> Outcome {
        let mut outcome = Outcome::default();
        (outcome.settled, outcome.letters) = round.damaged.into_iter().unzip();
        let is_last_chance = round.records == 1 && self.strikes + 1 >= MAX_STRIKES;
        let (mut first_open, mut open_documents) = (None, HashSet::default());
        for (part, Answer { payload, deliveries, is_whole }) in round.parts.iter().zip(answers) {
            for ((slot, action), delivery) in
                part.slots.iter().zip(&payload.actions.list).zip(deliveries)
            {
                let document = || match action.identity {
                    Identity::Named(id) => Some(id),
                    Identity::Unnamed { .. } => {
                        slot.marks.id.as_ref().map(Identity::hash_of_assigned)
                    }
                };
                let is_behind = first_open.is_some()
                    && document().is_some_and(|it| open_documents.contains(&it));
                let refusal = match delivery {
                    _ if is_behind || (*is_whole && part.records > 1) => None,
                    Delivery::Stored => Some(None),
                    Delivery::Refused(failure) => Some(Some(failure)),
                    Delivery::Suspect(failure) => {
                        outcome.has_strike = round.records == 1;
                        is_last_chance.then_some(Some(failure))
                    }
                    Delivery::Open => None,
                };
                let Some(refusal) = refusal else {
                    first_open.get_or_insert(slot.number);
                    open_documents.extend(document());
                    continue;
                };
                outcome.settled.push(slot.number);
                outcome
                    .letters
                    .extend(refusal.map(|it| self.letter(part, slot, &payload.body, action, it)));
            }
        }
        let is_settled = |end: &&Position| first_open.is_none_or(|open| end.number <= open);
        outcome.cursor = round.ends.iter().take_while(is_settled).last().copied();
        outcome.end = round.ends.last().map_or(0, |end| end.number);
        outcome.is_complete = first_open.is_none();
        outcome
    }

    /// Makes a letter of every action of a round that is not going to be sent.
    pub fn give_up(&self, mut round: Round, failure: &Failure) -> Outcome {
        let mut letters: Vec<_> = round.damaged.into_iter().map(|(_, letter)| letter).collect();
        for part in &mut round.parts {
            let (body, actions) = part.take_body();
            let letter = |(slot, action)| self.letter(part, slot, &body, action, failure);
            letters.extend(part.slots.iter().zip(&actions.list).map(letter));
        }
        Outcome { letters, cursor: round.ends.pop(), ..Outcome::default() }
    }

    pub fn apply(&mut self, outcome: &Outcome) {
        let cursor = outcome.cursor.map_or(0, |it| it.number);
        self.settled.retain(|number| *number >= cursor);
        self.settled.extend(outcome.settled.iter().filter(|number| **number >= cursor));
        self.settled.shrink_to(2 * self.settled.len());
        self.sent_until = self.sent_until.max(outcome.end);
        self.strikes =
            if outcome.is_complete { 0 } else { self.strikes + u32::from(outcome.has_strike) };
        self.max_records =
            if outcome.is_complete { self.max_records.saturating_mul(GROWTH) } else { 1 };
    }
}

impl Part {
    pub fn take_body(&mut self) -> (Bytes, Actions) {
        let body = Bytes::from(std::mem::take(&mut self.body).into_boxed_slice());
        // Each of its records has been read in the same way.
        let actions = read_actions(&body, Some(&self.envelope.target)).unwrap_or_default();
        (body, actions)
    }
}

impl Round {
    /// When its first action was spooled, since the Unix epoch.
    pub fn oldest(&self) -> Option<Duration> {
        Some(self.parts.first()?.slots.first()?.time)
    }

    /// Says of its damaged entries which target they were for.
    pub fn name_damage(&mut self, target: &str) {
        self.damaged.iter_mut().for_each(|(_, letter)| letter.index = target.into());
    }

    pub fn damaged_entries(&self) -> usize {
        self.damaged.len()
    }
}

fn route_of(envelope: &Envelope, terms: &Terms) -> Option<Route> {
    let header = |(name, value): &(Box<str>, Box<str>)| {
        Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))
    };
    let mut headers: HeaderMap = envelope.headers.iter().map(header).collect::<Option<_>>()?;
    headers.extend(terms.authorization.map(|it| (AUTHORIZATION, it.clone())));
    let CallKind::Bulk(endpoint, _) = CallKind::read(&Method::POST, &envelope.url.parse().ok()?)
    else {
        return None;
    };
    Route::new(endpoint, &headers, &terms.rules.harmless)
}
