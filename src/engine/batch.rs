//! One call to the cluster: which actions it carries, and its body.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, DATE, SET_COOKIE};

use super::progress::{ActionRef, Progress};
use crate::bulk::{BatchWriter, remove_hop_by_hop};
use crate::request::{Payload, Presence};
use crate::targets::DeadShards;

/// The `timeout` on a batch that is safe to repeat. The cluster would otherwise keep all of its
/// reply for a minute when one shard has no primary.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
/// The same for a target that is known to have such a shard.
const DEAD_SHARD_TIMEOUT: Duration = Duration::from_millis(100);
/// A client's own `timeout` of up to this is left as it is.
const KEPT_TIMEOUT: Duration = Duration::from_secs(10);

slotmap::new_key_type! {
    pub struct RequestId;
    pub struct BatchId;
}

/// One request's part in a batch.
pub struct BatchEntry {
    pub request: RequestId,
    pub payload: Arc<Payload>,
    /// The actions that are sent. `None` for all of them.
    pub refs: Option<Arc<[ActionRef]>>,
    /// Its client has waited too long for more attempts that only tell items apart.
    pub is_late: bool,
    /// An earlier attempt at the same actions is overdue, and may still take effect.
    pub is_repeat: bool,
    /// False while that attempt may hang on this request's own shards. Its documents can then be
    /// visible and not yet on disk, so a conflict with them does not show that they are stored.
    pub trusts_conflicts: bool,
}

impl BatchEntry {
    pub fn len(&self) -> usize {
        self.refs.as_ref().map_or(self.payload.actions.list.len(), |refs| refs.len())
    }

    /// Here `with_id` only allows an id.
    pub fn action_ref(&self, nth: usize) -> ActionRef {
        self.refs.as_ref().map_or(ActionRef { position: nth, with_id: true }, |refs| refs[nth])
    }

    /// Here `with_id` tells whether the action really carries an id of the proxy's.
    pub fn action_refs(&self) -> impl Iterator<Item = ActionRef> {
        let is_real = |it: ActionRef| it.with_id && self.payload.has_id(it.position);
        let refs = (0..self.len()).map(|nth| self.action_ref(nth));
        refs.map(move |it| ActionRef { with_id: is_real(it), ..it })
    }

    pub fn encoded_bytes(&self) -> usize {
        let size = |ActionRef { position, with_id }| {
            let action = &self.payload.actions.list[position];
            action.span().len() + if with_id { action.id_overhead() } else { 0 }
        };
        self.action_refs().map(size).sum()
    }
}

pub struct Batch {
    pub(super) id: BatchId,
    /// Never empty.
    pub(super) entries: Arc<[BatchEntry]>,
    /// For each entry. It travels with the batch, so that a reply is classified outside the lock.
    pub(super) progress: Vec<Option<Arc<Progress>>>,
    /// Over how many shards of a steered index its new ids are spread.
    pub(super) spread: usize,
    /// All of it may run twice at no harm.
    pub(super) is_repeatable: bool,
    pub(super) terms: Terms,
}

/// How a batch was sent, and what is known about the shards that it may have missed.
pub struct Terms {
    pub sent_at: Instant,
    /// The same, since the Unix epoch.
    pub sent_since_unix: Duration,
    /// Set if the batch carries a `timeout` of the proxy's.
    pub short_timeout: Option<Duration>,
    pub dead_shards: Option<Arc<DeadShards>>,
    /// No earlier attempt at its actions was found in an index that has rolled over.
    pub has_ruled_out_copies: bool,
}

impl Terms {
    pub fn new(sent_at: Instant) -> Self {
        Self {
            sent_at,
            sent_since_unix: Duration::ZERO,
            short_timeout: None,
            dead_shards: None,
            has_ruled_out_copies: false,
        }
    }
}

impl Batch {
    /// Its first request. The others have the same route.
    pub fn first(&self) -> &Payload {
        &self.entries[0].payload
    }

    /// The URL to send it to.
    pub fn path_and_query(&self) -> String {
        let endpoint = &self.first().route.endpoint;
        match self.terms.short_timeout {
            Some(timeout) => endpoint.with_timeout(timeout),
            None => endpoint.path_and_query.clone(),
        }
    }

    /// Decides how long the cluster may wait for a primary. Giving up early helps a request that
    /// shares its batch, one whose documents can go to another shard under other ids, and whoever
    /// writes next to its documents in other targets.
    pub(super) fn choose_timeout(&mut self, dead: &DeadShards) {
        let is_red = |target: &u64| dead.name_for(*target).is_some();
        let targets = || self.payloads().flat_map(Payload::target_keys);
        let has_dead_shard = !dead.is_empty() && targets().any(is_red);
        let is_idless = |it: &Payload| !it.is_unbatched() && !it.actions.has_named;
        let has_ids = self.first().ids.block.is_some();
        let helps = (self.is_repeatable
            && (self.requests() > 1 || has_ids || targets().count() > 1))
            || (has_dead_shard && targets().all(is_red) && self.payloads().all(is_idless));
        let endpoint = &self.first().route.endpoint;
        let is_allowed = !endpoint.refreshes
            && endpoint.timeout.is_none_or(|it| it > KEPT_TIMEOUT)
            && !self.progress.iter().flatten().any(|it| it.waits_for_shards);
        let timeout = if has_dead_shard { DEAD_SHARD_TIMEOUT } else { SHORT_TIMEOUT };
        self.terms.short_timeout = (helps && is_allowed).then_some(timeout);
    }

    pub fn rule_out_copies(&mut self) {
        self.terms.has_ruled_out_copies = true;
    }

    pub fn id(&self) -> BatchId {
        self.id
    }

    pub fn requests(&self) -> usize {
        self.entries.len()
    }

    pub fn actions(&self) -> usize {
        self.entries.iter().map(BatchEntry::len).sum()
    }

    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        self.entries.iter().map(|entry| &*entry.payload)
    }

    /// The same, for keeping beyond the batch.
    pub fn shared_payloads(&self) -> Vec<Arc<Payload>> {
        self.entries.iter().map(|entry| entry.payload.clone()).collect()
    }

    /// A reply's headers, less those about its own transfer, and any cookie that is meant for one client.
    pub(super) fn shareable(&self, headers: &HeaderMap) -> HeaderMap {
        let mut headers = headers.clone();
        remove_hop_by_hop(&mut headers);
        for name in [CONTENT_LENGTH, CONTENT_ENCODING, DATE] {
            headers.remove(name);
        }
        if self.requests() > 1 {
            headers.remove(SET_COOKIE);
        }
        headers
    }

    /// Whether the body is byte for byte what one client sent.
    pub fn is_as_received(&self) -> bool {
        let [only] = &*self.entries else { return false };
        only.len() == only.payload.actions.list.len() && only.action_refs().all(|it| !it.with_id)
    }

    /// Returns a function that tells whether the batch may be given up on a node that has gone
    /// silent, although it can then land at any later time. That is harmless for the proxy's ids. It
    /// could undo a later write to a document with the client's id. So it then waits until no such
    /// client waits for it, and one has given up, which direct leaves the same attempt behind.
    pub fn may_land_late(&self) -> impl Fn() -> bool + use<> {
        let entries = self.entries.clone();
        move || {
            let is_harmless =
                |it: &BatchEntry| it.len() > 0 && it.action_refs().all(|it| it.with_id);
            let others: Vec<_> = entries.iter().filter(|it| !is_harmless(it)).collect();
            let any = |presence| others.iter().any(|it| it.payload.presence.is(presence));
            others.is_empty() || (any(Presence::Left) && !any(Presence::Waiting))
        }
    }

    /// The size of the body.
    pub fn bytes(&self) -> usize {
        match self.is_as_received() {
            true => self.entries[0].payload.body.len(),
            false => self.entries.iter().map(BatchEntry::encoded_bytes).sum(),
        }
    }

    /// Returns the size of the body, and a function that yields the body afresh on each call.
    pub fn body(&self) -> (usize, impl Fn() -> BatchBody + use<>) {
        let (bytes, entries, is_as_received) =
            (self.bytes(), self.entries.clone(), self.is_as_received());
        (bytes, move || {
            let mut writer = BatchWriter::new(if is_as_received { 0 } else { bytes });
            if is_as_received {
                writer.share(entries[0].payload.body.clone());
            }
            BatchBody { entries: entries.clone(), writer, entry: is_as_received.into(), nth: 0 }
        })
    }
}

/// Yields a batch's body in pieces, each made when the socket is ready for it.
pub struct BatchBody {
    entries: Arc<[BatchEntry]>,
    writer: BatchWriter,
    /// The next action to write is the `nth` of this entry.
    entry: usize,
    nth: usize,
}

impl Iterator for BatchBody {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        loop {
            if let Some(piece) = self.writer.pop_piece() {
                return Some(piece);
            }
            let Some(entry) = self.entries.get(self.entry) else {
                self.writer.close_piece();
                return self.writer.pop_piece();
            };
            let ActionRef { position, with_id } = entry.action_ref(self.nth);
            let payload = &entry.payload;
            let id = if with_id { payload.id(position) } else { None };
            self.writer.push(&payload.body, &payload.actions.list[position], id.as_ref());
            self.nth += 1;
            if self.nth == entry.len() {
                (self.entry, self.nth) = (self.entry + 1, 0);
            }
        }
    }
}
