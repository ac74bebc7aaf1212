//! The journal, which carries the ids of unacknowledged documents across a restart.
//!
//! Records are appended without fsync, since the page cache outlives the process. A lost strike
//! could lend an acknowledged document's id to its twin. So a journal is not believed after a reboot
//! unless it was closed, and it is destroyed as soon as a write to it fails.

pub mod format;
pub mod replay;
mod segments;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Gauge, gauge};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::{error, info, warn};

use self::format::Frame;
use self::segments::{Contents, Segments};
use super::directory::{Directory, DirectoryError};
use crate::request::{Note, Record};

/// A segment that has grown by this much is compacted.
const SEGMENT_BYTES: usize = 4 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const UP: &str = "bulkweir_journal_up";

#[derive(Clone, Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum JournalStatus {
    On,
    Failed { cause: String },
}

pub struct Journal {
    path: PathBuf,
    max_ids: usize,
    /// Held for all work on the files but appending. `None` while the directory is not open.
    segments: Mutex<Option<Arc<Segments>>>,
    state: Mutex<State>,
    up: Gauge,
}

enum State {
    Open(Writer),
    Failed { cause: String, since: Instant },
}

struct Writer {
    segments: Arc<Segments>,
    file: File,
    number: u64,
    appended_bytes: usize,
    is_closed: bool,
}

impl Journal {
    /// Returns the notes that an earlier process has left, `max_ids` ids at most. It fails only if
    /// another process has the directory, since no other trouble is a reason to stop writes.
    pub fn open(path: &Path, max_ids: usize) -> Result<(Self, Vec<Note>), DirectoryError> {
        metrics::describe_gauge!(UP, "Whether ids are written to the journal");
        let state = State::Failed { cause: String::new(), since: Instant::now() }.into();
        let segments = Mutex::default();
        let journal = Self { path: path.into(), max_ids, segments, state, up: gauge!(UP) };
        let notes = match journal.begin(&mut journal.segments.lock(), true) {
            Ok(notes) => notes,
            Err(DirectoryError::Locked) => return Err(DirectoryError::Locked),
            Err(cause) => {
                journal.fail(&mut journal.state.lock(), &cause);
                Vec::new()
            }
        };
        Ok((journal, notes))
    }

    /// Starts a base. With `keeps_notes` it has what is left in the files, which is returned.
    fn begin(
        &self,
        held: &mut Option<Arc<Segments>>,
        keeps_notes: bool,
    ) -> Result<Vec<Note>, DirectoryError> {
        // The directory may have been replaced, and its old lock would keep this process out.
        *held = None;
        let segments = Arc::new(Segments::new(Directory::open(&self.path)?, self.max_ids));
        *held = Some(segments.clone());
        let last = segments.numbers()?.pop();
        let notes = match last.filter(|_| keeps_notes).map(|last| segments.read(last)) {
            None => Vec::new(),
            Some(Ok(Contents { notes, is_whole: true })) => notes,
            Some(Ok(_)) => self.discard(&"it was not closed before the machine restarted"),
            Some(Err(cause)) => self.discard(&cause),
        };
        if notes.is_empty() {
            // On a full disk, this may be what makes room.
            segments.delete_before(u64::MAX)?;
        }
        let number = last.filter(|_| !notes.is_empty()).map_or(0, |last| last + 1);
        let file = segments.create(number, Some(&notes))?;
        // Or a power cut could bring back the closed journal, whose ids have been lent since.
        segments.sync()?;
        let ids: usize = notes.iter().map(|note| note.ids.len()).sum();
        info!(path = ?self.path, ids, "the journal is open");
        let writer = Writer { segments, file, number, appended_bytes: 0, is_closed: false };
        *self.state.lock() = State::Open(writer);
        self.up.set(1);
        Ok(notes)
    }

    fn discard(&self, cause: &dyn std::fmt::Display) -> Vec<Note> {
        warn!(path = ?self.path, "the old journal is not used, so re-sends can make copies: {cause}");
        Vec::new()
    }

    /// Returns once the records, and all that were taken before them, would survive a kill.
    pub fn append(&self, take_records: impl FnOnce() -> Vec<Record>) {
        let state = &mut *self.state.lock();
        let (records, mut bytes) = (take_records(), Vec::new());
        if let State::Open(writer) = state
            && !records.is_empty()
        {
            records.into_iter().for_each(|record| Frame::Record(record).encode(&mut bytes));
            if let Err(cause) = writer.append(&bytes) {
                self.fail(state, &cause);
            }
        }
    }

    fn fail(&self, state: &mut State, cause: &dyn std::fmt::Display) {
        let cause = cause.to_string();
        // Without its beginning the file is not believed. This needs no room on the disk.
        if let State::Open(writer) = state
            && writer.file.set_len(0).or_else(|_| writer.segments.delete_before(u64::MAX)).is_err()
        {
            error!(path = ?self.path, "cannot destroy the failed journal: delete it before the next start");
        }
        if !matches!(state, State::Failed { cause: known, .. } if *known == cause) {
            warn!(path = ?self.path, "going on without a journal, so a restart can make copies: {cause}");
        }
        *state = State::Failed { cause, since: Instant::now() };
        self.up.set(0);
    }

    /// Compacts the files, or tries to open them again. It blocks, and is due about once a second.
    pub fn maintain(&self) {
        let held = &mut *self.segments.lock();
        let (open, is_retry_due) = match &*self.state.lock() {
            State::Open(it) if it.is_closed => return,
            State::Open(it) => (Some((it.segments.clone(), it.number, it.appended_bytes)), false),
            State::Failed { since, .. } => (None, since.elapsed() >= RETRY_INTERVAL),
        };
        let result = match open {
            Some((segments, number, SEGMENT_BYTES..)) => {
                self.compact(&segments, number).map_err(Into::into)
            }
            // Writes to a file that someone has deleted would go on succeeding.
            Some((segments, number, _)) => segments.check(number).map_err(Into::into),
            None if is_retry_due => self.begin(held, false).map(drop),
            None => Ok(()),
        };
        if let Err(cause) = result {
            self.fail(&mut self.state.lock(), &cause);
        }
    }

    /// Goes on in a new segment, and turns the full one into a base.
    fn compact(&self, segments: &Segments, full: u64) -> io::Result<()> {
        let file = segments.create(full + 1, None)?;
        match &mut *self.state.lock() {
            State::Open(writer) => {
                writer.file = file;
                writer.number = full + 1;
                writer.appended_bytes = 0;
            }
            State::Failed { .. } => return segments.delete_before(u64::MAX),
        }
        segments.create(full, Some(&segments.read(full)?.notes)).map(drop)
    }

    /// Puts the journal on disk, so that it is believed after a reboot too.
    pub fn close(&self) {
        let (_held, state) = (self.segments.lock(), &mut *self.state.lock());
        let State::Open(writer) = state else { return };
        let mut bytes = Vec::new();
        Frame::Closed.encode(&mut bytes);
        writer.is_closed = true;
        if let Err(cause) = writer.segments.sync().and_then(|()| writer.append(&bytes)) {
            self.fail(state, &cause);
        }
    }

    pub fn status(&self) -> JournalStatus {
        match &*self.state.lock() {
            State::Open(_) => JournalStatus::On,
            State::Failed { cause, .. } => JournalStatus::Failed { cause: cause.clone() },
        }
    }
}

impl Writer {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.appended_bytes += bytes.len();
        self.file.write_all(bytes)?;
        // A record that follows the closing must not be lost without it.
        if self.is_closed { self.file.sync_data() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests;
