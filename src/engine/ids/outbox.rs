//! Decides what the journal is told and in which order. The driver takes the records and writes them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::fingerprint::Fingerprinter;
use crate::bulk::Id;
use crate::request::{Note, NotedId, Payload, Record};

/// In place of a serial number, for a request that has no note.
const NONE: u64 = 0;
/// The same, for one that has ended. A late attempt must not note ids that have been acknowledged.
const ENDED: u64 = u64::MAX;

/// How many requests of a large batch are struck with one write to the journal. Their answers follow
/// within microseconds, and a write for each would cost more than the answer.
pub const STRIKES_TOGETHER: usize = 16;

pub struct Outbox(Mutex<State>);

#[derive(Default)]
struct State {
    records: Vec<Record>,
    last_serial: u64,
    /// Requests that have succeeded together, in the order in which they are about to be answered.
    succeeded: VecDeque<Weak<Payload>>,
}

impl Outbox {
    pub fn new(last_serial: u64) -> Self {
        Self(State { last_serial, ..State::default() }.into())
    }

    pub fn note_succeeded(&self, payloads: impl Iterator<Item = Weak<Payload>>) {
        self.0.lock().succeeded.extend(payloads);
    }

    /// Notes all ids of a request that is about to be sent, unless they are as they were last time.
    pub fn note_attempt(&self, payload: &Payload, has_moved_ids: bool) {
        if has_moved_ids || payload.ids.note.load(Relaxed) == NONE {
            let positions = payload.ids.fingerprints.iter().map(|(position, _)| *position);
            self.replace(payload, note(payload, positions), false);
        }
    }

    /// Leaves only the ids at `positions` of a request that has ended.
    pub fn note_end(&self, payload: &Payload, positions: impl Iterator<Item = usize>) {
        self.replace(payload, note(payload, positions), true);
    }

    fn replace(&self, payload: &Payload, note: Option<Note>, has_ended: bool) {
        let State { records, last_serial, succeeded } = &mut *self.0.lock();
        let old = payload.ids.note.load(Relaxed);
        if old == ENDED {
            return;
        }
        // The strike goes first, so that no part of the journal has an id in both notes.
        records.extend((old != NONE).then_some(Record::Strike(old)));
        let mut new = NONE;
        if let Some(note) = note {
            *last_serial += 1;
            new = *last_serial;
            records.push(Record::Note(Note { serial: new, ..note }));
        }
        payload.ids.note.store(if has_ended { ENDED } else { new }, Relaxed);
        if has_ended && old != NONE {
            // One that is not delivered after all is noted again when it ends.
            let next = std::iter::from_fn(|| succeeded.pop_front()).filter_map(|it| it.upgrade());
            let noted = next.filter(|it| !matches!(it.ids.note.load(Relaxed), NONE | ENDED));
            let strike = |it: Arc<Payload>| Record::Strike(it.ids.note.swap(NONE, Relaxed));
            records.extend(noted.take(STRIKES_TOGETHER - 1).map(strike));
        }
    }

    pub fn forget(&self, ids: Vec<Id>) {
        self.0.lock().records.extend((!ids.is_empty()).then_some(Record::Forget(ids)));
    }

    pub fn take(&self, since_unix: Duration) -> Vec<Record> {
        let mut records = std::mem::take(&mut self.0.lock().records);
        for record in &mut records {
            if let Record::Note(note) = record {
                note.expires += since_unix;
            }
        }
        records
    }
}

/// Until it is taken, its `expires` counts from zero.
fn note(payload: &Payload, positions: impl Iterator<Item = usize>) -> Option<Note> {
    let (mut targets, mut places, mut fingerprints) = (Vec::new(), BTreeMap::new(), None);
    let noted = |position| {
        let (id, action) = (payload.id(position)?, &payload.actions.list[position]);
        let lender = payload.borrowed_id(position).map(|it| it.first_send.order_key);
        let target = *places.entry((action.target(), lender)).or_insert_with(|| {
            targets.push((payload.target_of(action).name.clone(), payload.write_indices(position)));
            targets.len() as u32 - 1
        });
        let fingerprints = fingerprints.get_or_insert_with(|| Fingerprinter::new(payload));
        let fingerprint = fingerprints.of(position);
        Some(NotedId { fingerprint, id, target, is_borrowed: lender.is_some() })
    };
    let ids: Vec<_> = positions.filter_map(noted).collect();
    let (sender, expires) = (payload.client.sender, payload.client.profile.resend_window);
    (!ids.is_empty()).then_some(Note { serial: NONE, sender, expires, targets, ids })
}
