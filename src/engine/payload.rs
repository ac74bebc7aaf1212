//! The part of a request that never changes, shared by the engine and the batch that carries it.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::quality::FixedState;
use http::{HeaderName, HeaderValue, Method};

use crate::bulk::{Action, Actions, Digest, Id, Identity, Route, Target};
use crate::client::{Client, Share};
use crate::stats::RequestStats;
use crate::targets::{AddedRouting, IdBlock, IdPolicy, ShardSelection};

pub struct Payload {
    pub client: Arc<Client>,
    pub route: Arc<Route>,
    /// Owns the request's memory permit, which so lasts exactly as long as the bytes do.
    pub body: Bytes,
    /// An opaque bulk has none, and an opaque single-document call has one, which spans its body.
    pub actions: Actions,
    /// One for each target. Empty if no action is to get an id.
    pub id_policies: Vec<IdPolicy>,
    pub share: Share,
    pub stats: RequestStats,
    /// Sent along when no other request shares the batch.
    pub tracing_headers: Vec<(HeaderName, HeaderValue)>,
    /// It came compressed, and `body` is its plain form.
    pub was_inflated: bool,
    /// For a single-document call that has been put as a bulk.
    pub original: Option<Original>,
    /// Ids that an earlier send of the same actions used, sorted by position.
    pub borrowed: Vec<(usize, Id)>,
    /// Set at the first send. From then on an id never changes.
    pub minted: OnceLock<Minted>,
    fingerprints: OnceLock<Vec<Digest>>,
}

pub struct Original {
    pub method: Method,
    pub path_and_query: Box<str>,
    /// Where its body starts in the bulk's.
    pub source_start: usize,
    pub added_routing: AddedRouting,
}

pub struct Minted {
    pub block: IdBlock,
    /// One for each target. Empty if none is steered.
    pub selections: Vec<Option<Arc<ShardSelection>>>,
    /// Staggers small requests over the shards of an aim.
    pub offset: usize,
}

impl Payload {
    pub fn new(client: Arc<Client>, route: Arc<Route>, body: Bytes, actions: Actions) -> Self {
        Self {
            client,
            route,
            body,
            actions,
            id_policies: Vec::new(),
            share: Share::default(),
            stats: RequestStats::default(),
            tracing_headers: Vec::new(),
            was_inflated: false,
            original: None,
            borrowed: Vec::new(),
            minted: OnceLock::new(),
            fingerprints: OnceLock::new(),
        }
    }

    /// Such a request is forwarded as it came, and gets the cluster's reply as it comes.
    pub fn is_passthrough(&self) -> bool {
        self.route.is_passthrough
    }

    /// Whether it is a single-document call that goes as it came.
    pub fn is_passthrough_single(&self) -> bool {
        self.is_passthrough() && !self.actions.list.is_empty()
    }

    /// The single-document call as its client made it.
    pub fn to_original(&self) -> Option<Self> {
        let Original { method, path_and_query, source_start, .. } = self.original.as_ref()?;
        let route = self.route.back_to_single(method.clone(), path_and_query);
        let body = self.body.slice(*source_start..(self.body.len() - 1).max(*source_start));
        let actions = self.actions.without_action_line(body.len());
        let (share, tracing_headers) = (self.share, self.tracing_headers.clone());
        Some(Self {
            share,
            tracing_headers,
            stats: self.stats.clone(),
            was_inflated: self.was_inflated,
            ..Self::new(self.client.clone(), route.into(), body, actions)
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

    /// Hashes each action, to recognise a re-send. The result is kept, so a driver can do this
    /// before it takes the engine's lock.
    pub fn fingerprints(&self) -> &[Digest] {
        self.fingerprints.get_or_init(|| {
            let route = self.route.key.to_bytes();
            let fingerprint = |action: &Action| Digest::of([&route[..], &self.body[action.span()]]);
            self.actions.list.iter().map(fingerprint).collect()
        })
    }

    pub fn target_of(&self, action: &Action) -> &Target {
        &self.actions.targets[action.target()]
    }

    pub fn borrowed_id(&self, position: usize) -> Option<Id> {
        let found = self.borrowed.binary_search_by_key(&position, |(position, _)| *position);
        found.ok().map(|found| self.borrowed[found].1)
    }

    /// Whether [`Self::id`] has an id for this action, without the cost of making it.
    pub fn has_id(&self, position: usize) -> bool {
        self.is_minted(&self.actions.list[position]) || self.borrowed_id(position).is_some()
    }

    fn is_minted(&self, action: &Action) -> bool {
        matches!(action.identity, Identity::Unnamed { .. })
            && self.minted.get().is_some()
            && self.id_policies.get(action.target()).is_some_and(|it| it.allows_id(action.op))
    }

    /// The id that the proxy has given to the action at `position`.
    pub fn id(&self, position: usize) -> Option<Id> {
        let action = &self.actions.list[position];
        self.borrowed_id(position).or_else(|| {
            let minted = self.minted.get().filter(|_| self.is_minted(action))?;
            let mut id = minted.block.id(position);
            if let Some(Some(select)) = minted.selections.get(action.target()) {
                select.bend(&mut id, minted.offset + position);
            }
            Some(id)
        })
    }

    /// The documents on which this request has to wait its turn. Keys are per credential, so
    /// that nobody can hold up a document that they could not write.
    pub fn documents(&self) -> Vec<u64> {
        let borrowed = self.borrowed.iter().map(|(_, id)| assigned_key(id));
        borrowed.chain(self.named_documents().map(|(_, key)| key)).collect()
    }

    /// The position and the order key of each action that has the client's own id.
    pub fn named_documents(&self) -> impl Iterator<Item = (usize, u64)> {
        // A wait for a refresh may never end, and would keep its documents from everyone.
        let is_ordered = self.actions.has_named && !self.route.endpoint.waits_for_refresh;
        let actions = if is_ordered { &*self.actions.list } else { &[] };
        actions.iter().enumerate().filter_map(|(position, action)| match action.identity {
            Identity::Named(id) => {
                Some((position, hash((self.route.credentials, &self.target_of(action).name, id))))
            }
            Identity::Unnamed { .. } => None,
        })
    }
}

/// The order key of an id that the proxy assigned.
pub fn assigned_key(id: &Id) -> u64 {
    hash(id)
}

/// For keys where a collision costs a wait or a retry, never data.
pub fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}
