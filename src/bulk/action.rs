//! What is known about a request's actions. They are offsets into its body, never copies.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::quality::FixedState;
use serde::Deserialize;
use strum::IntoStaticStr;

pub const ID_LEN: usize = 20;

/// An id assigned by the proxy, as base64url text.
pub type Id = [u8; ID_LEN];

#[derive(Clone, Copy, Debug, Default, Eq, Hash, IntoStaticStr, PartialEq)]
#[strum(serialize_all = "lowercase")]
pub enum Op {
    #[default]
    Index,
    Create,
    Update,
    Delete,
}

impl Op {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// An object whose only key is an op: an action line, or an item of a reply.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Keyed<T> {
    Index(T),
    Create(T),
    Update(T),
    Delete(T),
}

impl<T> Keyed<T> {
    pub fn into_parts(self) -> (Op, T) {
        match self {
            Self::Index(value) => (Op::Index, value),
            Self::Create(value) => (Op::Create, value),
            Self::Update(value) => (Op::Update, value),
            Self::Delete(value) => (Op::Delete, value),
        }
    }
}

/// What an action does to a document that may already be there.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Effect {
    /// A plain index or delete: what came before no longer matters.
    Replaces,
    /// A partial `doc`: a second run changes nothing more.
    Merges,
    /// A script, a `create`, or an `upsert` beside a `doc`: a second run has another result.
    Depends,
    /// Carries a version or a compare-and-set, so the cluster decides which write wins.
    Versioned,
}

impl Effect {
    pub fn is_repeatable(self) -> bool {
        matches!(self, Self::Replaces | Self::Merges)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Identity {
    /// The client gave an id. This is its hash, which is good for ordering but proves nothing.
    Named(u64),
    /// No id. One would go `at` bytes into the action line.
    Unnamed { at: u32, gap: Gap },
}

impl Identity {
    pub(super) fn named(id: &str) -> Self {
        Self::Named(Self::hash_of(id))
    }

    pub fn hash_of(id: &str) -> u64 {
        FixedState::default().hash_one(id)
    }

    /// The hash that a later action has if it names a document with this id of the proxy's.
    pub fn hash_of_assigned(id: &Id) -> u64 {
        Self::hash_of(&String::from_utf8_lossy(id))
    }
}

/// What stands where an id would go.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Gap {
    /// `"_id":null`, as Logstash sends. A second `_id` would be a duplicate key.
    Null,
    EmptyObject,
    BeforeOtherKeys,
}

impl Gap {
    /// What goes before and after an id, and how many of the client's bytes it replaces.
    pub(super) fn filling(self) -> (&'static [u8], &'static [u8], usize) {
        match self {
            Self::Null => (b"\"", b"\"", "null".len()),
            Self::EmptyObject => (b"\"_id\":\"", b"\"", 0),
            Self::BeforeOtherKeys => (b"\"_id\":\"", b"\",", 0),
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Action {
    pub(super) start: u32,
    pub(super) end: u32,
    pub(super) target: u32,
    pub op: Op,
    pub effect: Effect,
    pub identity: Identity,
}

impl Action {
    /// The action line and its source line, with their newlines.
    pub fn span(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// Its source line in `body`, with the newline.
    pub fn source<'a>(&self, body: &'a [u8]) -> &'a [u8] {
        let action = &body[self.span()];
        memchr::memchr(b'\n', action).map_or(&[], |end| &action[end + 1..])
    }

    /// A position in [`Actions::targets`].
    pub fn target(&self) -> usize {
        self.target as usize
    }

    /// The hash of its document's id. `assigned` is the proxy's id for it, if it came without one.
    pub fn document(&self, assigned: Option<&Id>) -> Option<u64> {
        match self.identity {
            Identity::Named(id) => Some(id),
            Identity::Unnamed { .. } => assigned.map(Identity::hash_of_assigned),
        }
    }

    /// The bytes that an id adds to this action.
    pub fn id_overhead(&self) -> usize {
        match self.identity {
            Identity::Named(_) => 0,
            Identity::Unnamed { gap, .. } => {
                let (before, after, replaced) = gap.filling();
                before.len() + ID_LEN + after.len() - replaced
            }
        }
    }
}

/// An index, alias or data stream as the client named it, and the pipeline it asked for.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Target {
    pub name: Box<str>,
    pub pipeline: Option<Box<str>>,
}

impl Target {
    pub fn key(&self) -> u64 {
        FixedState::default().hash_one(self)
    }
}

#[derive(Debug, Default)]
pub struct Actions {
    pub list: Vec<Action>,
    pub targets: Vec<Target>,
    /// Some action has no id.
    pub has_unnamed: bool,
    /// Some action has the client's own id.
    pub has_named: bool,
    /// Some update asks for its document back, so the reply may be of any size.
    pub returns_source: bool,
    /// Holds update bodies or keys that only some servers know, so parsing may still fail.
    pub may_fail_parsing: bool,
}

impl Actions {
    pub(super) fn of_one(action: Action, target: Target) -> Self {
        let has_named = matches!(action.identity, Identity::Named(_));
        let (list, targets) = (vec![action], vec![target]);
        Self { list, targets, has_named, has_unnamed: !has_named, ..Self::default() }
    }

    /// The first action, for a body of `bytes` that is its source alone.
    pub fn without_action_line(&self, bytes: usize) -> Self {
        Self::of_one(
            Action { start: 0, end: bytes as u32, ..self.list[0] },
            self.targets[0].clone(),
        )
    }

    /// The target of each run of actions that have the same, and the run's length.
    pub fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.list.chunk_by(|a, b| a.target == b.target).map(|run| (run[0].target(), run.len()))
    }

    /// A key for the set of targets, whatever their order.
    pub fn targets_hash(&self) -> u64 {
        self.targets.iter().fold(0, |sum, target| sum.wrapping_add(target.key()))
    }
}
