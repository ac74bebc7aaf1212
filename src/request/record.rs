//! What the journal is told, so that a restarted proxy knows the ids that no client has heard of.
//!
//! An id is *noted* before it is sent and *struck* before its success is delivered. So an id that
//! is left in the journal belongs to no acknowledged document, and may be lent to a re-send.

use std::time::Duration;

use crate::bulk::{Digest, Id};
use crate::targets::WriteIndices;

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Note(Note),
    /// Ends the note with this serial number.
    Strike(u64),
    /// Ends these ids, whichever notes have them.
    Forget(Vec<Id>),
}

/// Some ids of one request.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    /// Grows from 1.
    pub serial: u64,
    /// See [`crate::client::Client::sender`].
    pub sender: Digest,
    /// Since the Unix epoch.
    pub expires: Duration,
    pub targets: Vec<(Box<str>, WriteIndices)>,
    pub ids: Vec<NotedId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NotedId {
    /// A hash of the action and its target.
    pub fingerprint: Digest,
    pub id: Id,
    /// A position in the note's targets.
    pub target: u32,
    /// An earlier note has it too, and loses it to this one.
    pub is_borrowed: bool,
}
