//! A write request: its bytes, its kind and its ids. Its bytes do not change once the engine has it.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::HashSet;
use foldhash::quality::FixedState;
use http::{HeaderName, HeaderValue, Method};

use crate::bulk::{Action, Actions, Digest, ID_LEN, Id, Identity, Op, Route, Target};
use crate::client::{Client, Share};
use crate::stats::RequestStats;
use crate::targets::{AddedRouting, IdBlock, IdPolicy, ShardSelection, WriteIndices};

/// The most targets of one request whose health is kept apart. It bounds the work under the
/// engine's lock.
const MAX_TRACKED_TARGETS: usize = 256;
/// The name for the targets of a passthrough bulk.
pub const UNREAD_TARGET: &str = "(not read)";

pub struct Payload {
    pub client: Arc<Client>,
    pub route: Arc<Route>,
    pub kind: Kind,
    /// Owns the request's memory permit, so the permit lasts exactly as long as the bytes.
    pub body: Bytes,
    pub actions: Actions,
    /// The same for requests that name the same targets.
    pub targets_hash: u64,
    /// Empty where `targets_hash` stands for them.
    target_keys: Box<[u64]>,
    /// Set when it gets its ids: whether running it twice leaves the same documents.
    pub is_repeatable: Option<bool>,
    /// It is not repeatable, and its own ids may lead to a shard that was dead when it arrived.
    pub may_hang: bool,
    /// If its hold runs out, what is still open goes to the spool.
    pub has_fallback: bool,
    /// One for each target. Empty if no action is to get an id.
    pub id_policies: Vec<IdPolicy>,
    pub share: Share,
    pub stats: RequestStats,
    /// Sent along when no other request shares the batch.
    pub tracing_headers: Vec<(HeaderName, HeaderValue)>,
    /// It came compressed, and `body` is its plain form.
    pub was_inflated: bool,
    pub presence: SharedPresence,
    pub ids: AssignedIds,
    /// One for each document on which the request must wait for earlier requests.
    pub order_keys: Arc<[u64]>,
}

/// Whether anyone still waits for a request. It only moves down this list.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Presence {
    Waiting,
    Answered,
    /// Its client has given up, or one whose write had to wait for this request has.
    Left,
}

/// The engine sets it, and a call that is under way reads it.
#[derive(Default)]
pub struct SharedPresence(AtomicU8);

impl SharedPresence {
    pub fn set(&self, presence: Presence) {
        self.0.fetch_max(presence as u8, Relaxed);
    }

    pub fn is(&self, presence: Presence) -> bool {
        self.0.load(Relaxed) == presence as u8
    }
}

/// A passthrough request is sent as it came, and its client gets the cluster's reply as it comes.
pub enum Kind {
    Bulk,
    /// A single-document call, rewritten as a bulk of one action.
    Single(Original),
    /// A bulk that the proxy could not read. It has no actions.
    PassthroughBulk,
    /// A single-document call that no bulk can stand in for. Its one action spans its body.
    PassthroughSingle,
}

/// What it takes to turn a rewritten single-document call back into the client's.
pub struct Original {
    pub method: Method,
    pub path_and_query: Box<str>,
    /// Where its body starts in the bulk's.
    pub source_start: usize,
    pub added_routing: AddedRouting,
}

/// The ids that the proxy gives to actions that have none.
#[derive(Default)]
pub struct AssignedIds {
    /// Those that an earlier send of the same actions used, sorted by the action's position.
    pub borrowed: Vec<(usize, AssignedId)>,
    /// New ids for the other actions.
    pub block: Option<IdBlock>,
    /// The [`FirstSend::order_key`] of the new ids, for each target.
    pub order_keys: Arc<[u64]>,
    /// The hashes by which its actions are looked for among earlier sends, with their positions.
    /// Without a journal, only those that may well be found have one.
    pub fingerprints: Vec<(usize, Digest)>,
    /// For each action, if some target has `ids = "content"`.
    pub from_content: Box<[Id]>,
    /// For each action of a request that was read from the spool, the id that it got there.
    pub from_spool: Box<[Option<Id>]>,
    /// [`FirstSend::hides_leaving`] holds for one of the borrowed ids.
    pub hides_leaving: bool,
    /// The most [`FirstSend::interruptions`] among them.
    pub interruptions: u8,
    /// The serial number of its note in the journal.
    pub note: AtomicU64,
    /// Its ids have been put aside for a re-send, which must not happen twice.
    pub is_remembered: AtomicBool,
    /// The most shards that a steered target has, or 0 if none is steered.
    pub steered_shards: usize,
    /// Steering sets an id's last two characters once the first batch is known. Whoever needs an
    /// id before that fixes it as not steered, so an id does not change.
    pub steering: OnceLock<Steered>,
    /// For each action, the last two characters that its id got when it was moved off a dead shard,
    /// or 0. Only an id that is known not to be written is moved.
    moved: OnceLock<Box<[AtomicU16]>>,
}

pub struct AssignedId {
    pub id: Id,
    pub first_send: Arc<FirstSend>,
}

/// What a re-send needs to know of the earlier sends of its action.
pub struct FirstSend {
    /// Stands for the request that first had the id, and the target. A re-send waits on it.
    pub order_key: u64,
    pub indices: WriteIndices,
    /// `None` if the id is from the journal, which holds nothing about passwords.
    pub credentials: Option<Digest>,
    /// The client has re-sent while its first connection seemed open, so its leaving cannot be seen.
    pub hides_leaving: bool,
    /// How many of its sends were given up while they were in flight.
    pub interruptions: u8,
}

#[derive(Default)]
pub struct Steered {
    /// One for each target.
    pub selections: Vec<Option<Arc<ShardSelection>>>,
    /// Staggers small requests over the selected shards.
    pub offset: usize,
}

impl Payload {
    pub fn new(
        client: Arc<Client>,
        route: Arc<Route>,
        kind: Kind,
        body: Bytes,
        actions: Actions,
    ) -> Self {
        let (targets_hash, target_keys) = match actions.targets.len() {
            // A bulk that was not read may name any, so its client stands for them.
            0 => (hash((client.key, route.credentials)), Box::default()),
            2..=MAX_TRACKED_TARGETS => {
                (actions.targets_hash(), actions.targets.iter().map(Target::key).collect())
            }
            _ => (actions.targets_hash(), Box::default()),
        };
        Self {
            client,
            route,
            kind,
            body,
            targets_hash,
            target_keys,
            is_repeatable: None,
            may_hang: false,
            has_fallback: false,
            actions,
            id_policies: Vec::new(),
            share: Share::default(),
            stats: RequestStats::default(),
            tracing_headers: Vec::new(),
            was_inflated: false,
            presence: SharedPresence::default(),
            ids: AssignedIds::default(),
            order_keys: Arc::default(),
        }
    }

    pub fn is_passthrough(&self) -> bool {
        matches!(self.kind, Kind::PassthroughBulk | Kind::PassthroughSingle)
    }

    pub fn is_passthrough_single(&self) -> bool {
        matches!(self.kind, Kind::PassthroughSingle)
    }

    pub fn original(&self) -> Option<&Original> {
        match &self.kind {
            Kind::Single(original) => Some(original),
            _ => None,
        }
    }

    /// The single-document call as its client made it.
    pub fn to_original(&self) -> Option<Self> {
        let Original { method, path_and_query, source_start, .. } = self.original()?;
        let route = self.route.back_to_single(method.clone(), path_and_query);
        let body = self.body.slice(*source_start..(self.body.len() - 1).max(*source_start));
        let actions = self.actions.without_action_line(body.len());
        let (share, tracing_headers) = (self.share, self.tracing_headers.clone());
        Some(Self {
            share,
            tracing_headers,
            stats: self.stats.clone(),
            was_inflated: self.was_inflated,
            ids: AssignedIds { note: self.ids.note.load(Relaxed).into(), ..Default::default() },
            ..Self::new(self.client.clone(), route.into(), Kind::PassthroughSingle, body, actions)
        })
    }

    /// Such a request is never merged, and its actions get no ids.
    pub fn is_unbatched(&self) -> bool {
        let endpoint = &self.route.endpoint;
        self.is_passthrough()
            || endpoint.waits_for_refresh
            || endpoint.returns_source
            || self.actions.returns_source
    }

    /// The keys under which the health of its targets is kept. Too many of them count as one.
    pub fn target_keys(&self) -> &[u64] {
        match &*self.target_keys {
            [] => std::slice::from_ref(&self.targets_hash),
            keys => keys,
        }
    }

    /// The one of [`Self::target_keys`] for a position in its targets.
    pub fn target_key(&self, target: usize) -> u64 {
        self.target_keys.get(target).copied().unwrap_or(self.targets_hash)
    }

    pub fn has_too_many_targets(&self) -> bool {
        self.actions.targets.len() > MAX_TRACKED_TARGETS
    }

    /// What to call one of [`Self::target_keys`].
    pub fn name_of(&self, key: u64) -> Option<Box<str>> {
        let position = self.target_keys().iter().position(|it| *it == key)?;
        Some(match self.actions.targets.get(position) {
            None => UNREAD_TARGET.into(),
            Some(first) if self.has_too_many_targets() => {
                format!("{} and others", first.name).into()
            }
            Some(target) => target.name.clone(),
        })
    }

    /// Whether each action would leave the same document if it ran twice. A second delete would
    /// too, but its answer would be that there was nothing to delete.
    pub fn has_repeatable_actions(&self) -> bool {
        let mut ids = HashSet::default();
        let is_repeatable = |(position, action): (usize, &Action)| match action.identity {
            Identity::Named(id) => {
                action.effect.is_repeatable() && action.op != Op::Delete && ids.insert(id)
            }
            Identity::Unnamed { .. } => {
                self.ids.from_spool.get(position).map_or(self.allows_id(action), Option::is_some)
            }
        };
        !self.is_unbatched() && self.actions.list.iter().enumerate().all(is_repeatable)
    }

    pub fn allows_id(&self, action: &Action) -> bool {
        self.id_policies.get(action.target()).is_some_and(|it| it.allows_id(action.op))
    }

    pub fn target_of(&self, action: &Action) -> &Target {
        &self.actions.targets[action.target()]
    }

    pub fn borrowed_id(&self, position: usize) -> Option<&AssignedId> {
        let found = self.ids.borrowed.binary_search_by_key(&position, |(position, _)| *position);
        found.ok().map(|found| &self.ids.borrowed[found].1)
    }

    /// Whether [`Self::id`] has an id for this action, without the cost of making it.
    pub fn has_id(&self, position: usize) -> bool {
        self.takes_new_id(&self.actions.list[position])
            || self.borrowed_id(position).is_some()
            || self.ids.from_spool.get(position).is_some_and(Option::is_some)
    }

    /// Whether the id of this action, if it gets one, is a hash of its source.
    pub fn has_content_id(&self, action: &Action) -> bool {
        self.id_policies.get(action.target()).is_some_and(|it| it.is_from_content)
    }

    /// Whether the id of this action can neither be changed nor lent to a re-send.
    pub fn has_fixed_id(&self, action: &Action) -> bool {
        !self.ids.from_spool.is_empty() || self.has_content_id(action)
    }

    /// Whether any target that takes ids can change its write index.
    pub fn may_roll_over(&self) -> bool {
        self.id_policies.iter().any(|it| it.write_indices.may_roll_over())
    }

    /// Where this request's attempts at an action, and those of its earlier sends, may land.
    pub fn write_indices(&self, position: usize) -> WriteIndices {
        let policy = self.id_policies.get(self.actions.list[position].target());
        let unknown = WriteIndices::UNKNOWN;
        let own = policy.map_or(&unknown, |it| &it.write_indices);
        self.borrowed_id(position).map_or_else(|| own.clone(), |it| it.first_send.indices.and(own))
    }

    fn takes_new_id(&self, action: &Action) -> bool {
        matches!(action.identity, Identity::Unnamed { .. })
            && self.ids.block.is_some()
            && self.allows_id(action)
    }

    /// The id that the proxy has given to the action at `position`.
    pub fn id(&self, position: usize) -> Option<Id> {
        let mut id = self.first_id(position)?;
        match self.ids.moved.get().map_or(0, |moved| moved[position].load(Relaxed)) {
            0 => {}
            tail => id[ID_LEN - 2..].copy_from_slice(&tail.to_be_bytes()),
        }
        Some(id)
    }

    /// The same, if the target is known to take it. The client of a spooled write is told no other.
    pub fn promised_id(&self, position: usize) -> Option<Id> {
        let policy = self.id_policies.get(self.actions.list[position].target());
        self.id(position).filter(|_| policy.is_some_and(|it| !it.is_unanswered))
    }

    /// An id for an action that came without one, in case its target takes ids later.
    pub fn reserved_id(&self, position: usize) -> Option<Id> {
        let is_unnamed = matches!(self.actions.list[position].identity, Identity::Unnamed { .. });
        self.id(position).or_else(|| Some(self.ids.block.filter(|_| is_unnamed)?.id(position)))
    }

    /// Gives an action `id`, which differs from the one that it had in the last two characters.
    pub fn move_id(&self, position: usize, id: &Id) {
        let unmoved = || self.actions.list.iter().map(|_| AtomicU16::new(0)).collect();
        let tail = u16::from_be_bytes([id[ID_LEN - 2], id[ID_LEN - 1]]);
        self.ids.moved.get_or_init(unmoved)[position].store(tail, Relaxed);
    }

    fn first_id(&self, position: usize) -> Option<Id> {
        if let Some(id) = self.ids.from_spool.get(position) {
            return *id;
        }
        let action = &self.actions.list[position];
        self.borrowed_id(position).map(|it| it.id).or_else(|| {
            let block = self.ids.block.as_ref().filter(|_| self.takes_new_id(action))?;
            if self.has_content_id(action) {
                return Some(self.ids.from_content[position]);
            }
            let mut id = block.id(position);
            let Steered { selections, offset } = self.ids.steering.get_or_init(Steered::default);
            if let Some(Some(selection)) = selections.get(action.target()) {
                selection.bend(&mut id, offset + position);
            }
            Some(id)
        })
    }

    pub fn needs_steering(&self) -> bool {
        self.ids.steered_shards > 0 && self.ids.steering.get().is_none()
    }

    /// `id` is the hash from [`Identity::Named`].
    pub fn order_key(&self, index: &str, id: u64) -> u64 {
        hash((self.route.credentials, index, id))
    }

    /// The position and the order key of each action that has the client's own id. Keys are per
    /// credential, so that nobody can hold up a document that they could not write.
    pub fn named_documents(&self) -> impl Iterator<Item = (usize, u64)> {
        let actions = if self.actions.has_named { &*self.actions.list } else { &[] };
        actions.iter().enumerate().filter_map(|(position, action)| match action.identity {
            Identity::Named(id) => {
                Some((position, self.order_key(&self.target_of(action).name, id)))
            }
            Identity::Unnamed { .. } => None,
        })
    }
}

/// For keys where a collision costs a wait or a retry, never data.
pub fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}
