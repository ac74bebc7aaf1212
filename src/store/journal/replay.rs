//! Works out from a journal's records which ids are left in it. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use crate::bulk::Id;
use crate::request::{Note, Record};

#[derive(Default)]
pub struct Replay {
    notes: BTreeMap<u64, Note>,
    /// For an id that has been borrowed or forgotten, the one note that may still have it.
    holders: HashMap<Id, Option<u64>>,
}

impl Replay {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Note(note) => {
                let borrowed = note.ids.iter().filter(|it| it.is_borrowed);
                self.holders.extend(borrowed.map(|it| (it.id, Some(note.serial))));
                self.notes.insert(note.serial, note);
            }
            Record::Strike(serial) => _ = self.notes.remove(&serial),
            Record::Forget(ids) => self.holders.extend(ids.into_iter().map(|id| (id, None))),
        }
    }

    /// The notes that are left, the oldest first. Of more than `max_ids`, the newest are kept.
    pub fn finish(self, since_unix: Duration, max_ids: usize) -> Vec<Note> {
        let (mut left, mut room) = (Vec::new(), max_ids);
        for (serial, mut note) in self.notes.into_iter().rev() {
            note.ids.retain(|it| self.holders.get(&it.id).is_none_or(|it| *it == Some(serial)));
            note.ids.truncate(if since_unix < note.expires { room } else { 0 });
            room -= note.ids.len();
            left.extend((!note.ids.is_empty()).then_some(note));
        }
        left.reverse();
        left
    }
}
