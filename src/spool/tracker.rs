//! Decides what the answers to a round mean for its queue. Pure.
//!
//! A queue has one round out at a time, and the cursor moves only over actions that are *settled*:
//! stored, or made dead letters. If an action has to be sent again, so have all later ones on its
//! document, even those that were stored. They are all safe to repeat, so the document ends up right.
#![deny(clippy::disallowed_methods)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashSet;

use super::records::MAX_RECORD_ACTIONS;
use super::round::{History, MAX_ROUND_ACTIONS, Part, Round, Slot};
use crate::bulk::{Action, BatchWriter, Digest, Failure};
use crate::request::{Delivery, Payload};
use crate::store::Letter;
use crate::store::spool::{Envelope, Position, QueueKey};

/// After a request has failed as a whole, a round has one record, and each success multiplies that
/// by this (slow start). It finds the record that is to blame, and takes little memory in an outage.
const GROWTH: usize = 8;
/// How often a record alone in its round may meet an error that is not known to pass.
const MAX_STRIKES: u32 = 3;
const DAMAGED: &str = "bulkweir_damaged_record_exception";

pub struct Tracker {
    key: QueueKey,
    pub history: History,
    strikes: u32,
}

/// What has become of one part.
pub struct PartResult {
    pub payload: Arc<Payload>,
    /// One for each slot.
    pub deliveries: Vec<Delivery>,
    /// Otherwise it has failed as a whole, which any one of its records may have caused.
    pub has_items: bool,
}

/// What a round has come to. It counts once its steps have been taken, in order.
pub struct Outcome {
    pub steps: Vec<Step>,
    pub is_complete: bool,
}

/// Letters to make durable, and where the cursor may move after that.
pub struct Step {
    pub letters: Vec<Letter>,
    pub cursor: Option<Position>,
}

/// With the number of its action.
type Numbered = (u64, Letter);

/// One step for each segment, so that on a full disk each makes room for the letters of the next.
/// `ends` are those of the entries that are settled.
fn steps(mut letters: Vec<Numbered>, ends: &[Position]) -> Vec<Step> {
    if letters.is_empty() {
        return vec![Step { letters: Vec::new(), cursor: ends.last().copied() }];
    }
    letters.sort_by_key(|(number, _)| *number);
    let mut letters = letters.into_iter().peekable();
    let cursors = ends.chunk_by(|a, b| a.segment == b.segment).map(|run| run.last().copied());
    let step = |cursor: Option<Position>| {
        let is_before = |(number, _): &Numbered| cursor.is_none_or(|it| *number < it.number);
        Step {
            letters: std::iter::from_fn(|| letters.next_if(is_before)).map(|(_, it)| it).collect(),
            cursor,
        }
    };
    cursors.chain([None]).map(step).collect()
}

/// Numbers begin anew with a queue's files, so it takes the time too to tell actions apart.
fn place(number: u64, time: Duration) -> Vec<u8> {
    [number, time.as_millis() as u64].map(u64::to_le_bytes).concat()
}

impl Tracker {
    /// An earlier process may have sent one round of what it has `left`, without moving the cursor.
    pub fn new(key: QueueKey, left: Range<u64>) -> Self {
        let sent_until = left.end.min(left.start + (MAX_ROUND_ACTIONS + MAX_RECORD_ACTIONS) as u64);
        let history = History { settled: HashSet::default(), sent_until, max_records: usize::MAX };
        Self { key, history, strikes: 0 }
    }

    /// `results` has one for each part. `target` and `now` are for the letters about damage.
    pub fn conclude(
        &mut self,
        round: &Round,
        results: &[PartResult],
        target: &str,
        now: Duration,
    ) -> Outcome {
        let mut letters = self.damage_letters(round, target, now);
        let mut settled: Vec<_> = round.damaged.iter().map(|(numbers, _)| numbers.start).collect();
        let is_last_chance = round.records == 1 && self.strikes + 1 >= MAX_STRIKES;
        let (mut first_open, mut open_documents, mut has_suspect) =
            (None, HashSet::default(), false);
        for (part, PartResult { payload, deliveries, has_items }) in round.parts.iter().zip(results)
        {
            for (position, slot) in part.slots.iter().enumerate() {
                let action = &payload.actions.list[position];
                let document = || action.document(slot.marks.id.as_ref());
                let is_behind = first_open.is_some()
                    && document().is_some_and(|it| open_documents.contains(&it));
                let delivery = match &deliveries[position] {
                    _ if is_behind || (!has_items && part.records > 1) => &Delivery::Open,
                    delivery => delivery,
                };
                match delivery {
                    Delivery::Stored => {}
                    Delivery::Refused(failure) => {
                        letters.push(self.letter(part, slot, &payload.body, action, failure))
                    }
                    Delivery::Suspect(failure) if is_last_chance => {
                        letters.push(self.letter(part, slot, &payload.body, action, failure));
                    }
                    Delivery::Suspect(_) | Delivery::Open => {
                        has_suspect |= matches!(delivery, Delivery::Suspect(_));
                        first_open.get_or_insert(slot.number);
                        open_documents.extend(document());
                        continue;
                    }
                }
                settled.push(slot.number);
            }
        }
        let ends = &round.ends
            [..round.ends.partition_point(|end| first_open.is_none_or(|open| end.number <= open))];
        self.note_settled(ends.last().map_or(0, |it| it.number), settled);
        let History { sent_until, max_records, .. } = &mut self.history;
        *sent_until = round.ends.last().map_or(0, |end| end.number).max(*sent_until);
        // Items that wait, as for a shard, must not keep the rest of the queue from being tried.
        let narrows =
            first_open.is_some() && (has_suspect || results.iter().any(|it| !it.has_items));
        *max_records = if narrows { 1 } else { max_records.saturating_mul(GROWTH) };
        self.strikes =
            first_open.map_or(0, |_| self.strikes + u32::from(has_suspect && round.records == 1));
        Outcome { steps: steps(letters, ends), is_complete: first_open.is_none() }
    }

    fn note_settled(&mut self, cursor: u64, numbers: Vec<u64>) {
        let settled = &mut self.history.settled;
        settled.retain(|number| *number >= cursor);
        settled.extend(numbers.into_iter().filter(|number| *number >= cursor));
        settled.shrink_to(2 * settled.len());
    }

    /// Makes a letter of every action of a round that is not going to be sent.
    pub fn give_up(
        &self,
        mut round: Round,
        failure: &Failure,
        target: &str,
        now: Duration,
    ) -> Vec<Step> {
        let mut letters = self.damage_letters(&round, target, now);
        for part in &mut round.parts {
            let (body, actions) = part.take_body()();
            let letter = |(slot, action)| self.letter(part, slot, &body, action, failure);
            letters.extend(part.slots.iter().zip(&actions.list).map(letter));
        }
        steps(letters, &round.ends)
    }

    /// `action` stands for one of this queue's actions, however often that is refused.
    fn letter_id(&self, action: &[u8]) -> Digest {
        Digest::of([&self.key.owner.to_bytes(), &self.key.target.to_bytes(), action])
    }

    fn damage_letters(&self, round: &Round, target: &str, now: Duration) -> Vec<Numbered> {
        let letter = |(numbers, bytes): &(Range<u64>, Vec<u8>)| {
            let reason = format!(
                "about {} spooled actions are damaged or missing on the disk; if bulkweir or its machine \
                 stopped while they were being written, they had not been acknowledged",
                numbers.end - numbers.start
            );
            let (id, failure) = (
                self.letter_id(&place(numbers.start, now)),
                Failure::own(500, DAMAGED, &reason, None),
            );
            let source_text = Some(String::from_utf8_lossy(bytes).into());
            (numbers.start, Letter { source_text, ..Letter::new(id, now, "", target, &failure) })
        };
        round.damaged.iter().map(letter).collect()
    }

    /// Its action has the id that the client was told.
    fn letter(
        &self,
        part: &Part,
        slot: &Slot,
        body: &Bytes,
        action: &Action,
        failure: &Failure,
    ) -> Numbered {
        let mut writer = BatchWriter::new(0);
        writer.push(body, action, slot.marks.id.as_ref().filter(|_| slot.marks.is_promised));
        writer.close_piece();
        let lines = std::iter::from_fn(|| writer.pop_piece()).collect::<Vec<_>>().concat();
        let Envelope { client, user, target, url, .. } = &part.envelope;
        // A re-send has the id of its first send, and is to leave no second letter.
        let id = match &slot.marks.id {
            Some(id) => self.letter_id(id),
            None => self.letter_id(&place(slot.number, slot.time)),
        };
        let letter = Letter::new(id, slot.time, client, target, failure);
        (slot.number, Letter { user: user.clone(), ..letter }.with_action(url, &lines))
    }
}
