//! A cache of which targets take ids.
//!
//! The answer is the same for every client, so all credentials that the cluster accepts share it.
//! But a look-up is made only with the credentials of a client that writes to that target, or with
//! the proxy's own.

mod entry;
mod polling;
mod readers;
mod refresh;
mod state;
mod table;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashSet;
use http::HeaderMap;
use tokio::time::{timeout, timeout_at};

use self::entry::{Entry, Key, PATIENCE, Wait};
pub use self::state::MetadataCache;
use self::state::{Caller, State};
use super::api::Api;
use super::lookup::{Lookup, TargetMetadata, expand};
use super::status::TargetStatus;
use crate::bulk::{Action, Actions, Digest, Identity, Route, Target};
use crate::config::Ids;
use crate::targets::{AddedRouting, Change, Finding, IdPolicy, UnprotectedReason, WriteIndices};

/// No index has a longer name, even in date math, and no pipeline in practice.
const MAX_NAME_BYTES: usize = 512;
/// How many of one request's look-ups are under way together.
const WINDOW: usize = 256;
const MAX_LOOKUPS_PER_REQUEST: usize = 4096;
/// The most that the reply to a forwarded change waits for the indices behind its names.
const EXPAND_TIMEOUT: Duration = Duration::from_secs(1);

/// The write that needs metadata.
#[derive(Clone, Copy)]
pub struct Write<'a> {
    pub client: Digest,
    pub route: &'a Arc<Route>,
    pub actions: &'a Actions,
}

/// What is known about a target now, and the call that is worth waiting for, if any.
type Consulted = (IdPolicy, AddedRouting, Option<Wait>);

impl MetadataCache {
    /// The id policy of each target that has actions without ids, or none if there are no such
    /// actions. With `needs_routing`, also the routing that the cluster adds on the one target.
    /// Waits for look-ups, up to `patience`.
    pub async fn resolve(
        self: &Arc<Self>,
        write: Write<'_>,
        needs_routing: bool,
        patience: Duration,
    ) -> (Vec<IdPolicy>, AddedRouting) {
        let actions = write.actions;
        if !(actions.has_unnamed || needs_routing) {
            return Default::default();
        }
        let mut is_asked = vec![!actions.has_named || needs_routing; actions.targets.len()];
        if actions.has_named {
            let unnamed = |action: &&Action| matches!(action.identity, Identity::Unnamed { .. });
            actions.list.iter().filter(unnamed).for_each(|it| is_asked[it.target()] = true);
        }
        let mut routing = AddedRouting::None;
        let mut id_policies = vec![IdPolicy::default(); is_asked.len()];
        let (mut allowance, mut began) = (MAX_LOOKUPS_PER_REQUEST, None);
        for start in (0..is_asked.len()).step_by(WINDOW) {
            if start > 0 {
                tokio::task::yield_now().await;
            }
            if began.is_some_and(|began: Instant| began.elapsed() >= PATIENCE.min(patience)) {
                allowance = 0;
            }
            let mut consult = |at: usize| {
                let wait;
                (id_policies[at], routing, wait) =
                    self.consult(write, &actions.targets[at], &mut allowance);
                wait.map(|wait| (at, wait))
            };
            // Every look-up is started before any is awaited.
            let window = (start..is_asked.len().min(start + WINDOW)).filter(|at| is_asked[*at]);
            let mut waits: Vec<_> = window.filter_map(&mut consult).collect();
            while !waits.is_empty() {
                let deadline = *began.get_or_insert_with(Instant::now) + patience;
                for (_, (call, until)) in &mut waits {
                    _ = timeout_at(deadline.min(*until).into(), call.changed()).await;
                }
                waits = waits.into_iter().filter_map(|(at, _)| consult(at)).collect();
                waits.retain(|_| Instant::now() < deadline);
            }
        }
        (if actions.has_unnamed { id_policies } else { Vec::new() }, routing)
    }

    /// Starts what calls are due. A new entry or a look-up is paid from `allowance`.
    fn consult(
        self: &Arc<Self>,
        write: Write,
        target: &Target,
        allowance: &mut usize,
    ) -> Consulted {
        let route = write.route;
        let pipeline = pipeline_of(route, target);
        if target.name.len().max(pipeline.map_or(0, str::len)) > MAX_NAME_BYTES {
            return Default::default();
        }
        let (slot, now) = (self.slot(route, target), Instant::now());
        let is_its = |entry: &&mut Entry| {
            entry.key.target == target.name && entry.key.pipeline.as_deref() == pipeline
        };
        let ids = || self.rules.load().ids(&target.name);
        let unknown = |cause| TargetMetadata::unknown(ids(), cause);
        let unasked = || policy_of(unknown(UnprotectedReason::NoAnswer).id_policy.as_ref());
        let State { entries, readers, version, latest_writer, .. } = &mut *self.state.lock();
        let (entry, is_paid) = match entries.get(now, slot).filter(is_its) {
            Some(entry) => (entry, false),
            None if *allowance == 0 => return (unasked(), AddedRouting::None, None),
            None => {
                *allowance -= 1;
                let key = Key { target: target.name.clone(), pipeline: pipeline.map(Into::into) };
                let owner = (route.credentials, write.client);
                (entries.insert(now, slot, owner, Entry::new(key, ids())), true)
            }
        };
        entry.needs_ids |= write.actions.has_unnamed;
        if entry.is_outdated() && !self.needs_cluster(&target.name) {
            entry.metadata = unknown(UnprotectedReason::NoAnswer);
            entry.is_fixed = true;
        }
        let known = |entry: &Entry, wait| {
            (policy_of(entry.id_policy(now)), entry.metadata.routing.clone(), wait)
        };
        if entry.is_fixed {
            return known(entry, None);
        }

        let key = self.reader_key(|| readers.key(now, route.credentials, write.client));
        let caller = || Caller { reader: key, route: route.clone() };
        let reader = readers.get(key);
        if let Some(done) = reader.begin_check(now, !version.is_running()) {
            tokio::spawn(self.clone().check(caller(), done));
        }
        if let Some(cause) = reader.hopeless(now)
            && entry.metadata.id_policy.as_ref().err() == Some(&UnprotectedReason::NoAnswer)
        {
            entry.metadata = unknown(cause.clone());
            self.warn_if_unprotected(entry);
        }
        // A login of the proxy's that is rejected says nothing against the client.
        if reader.is_rejected() && !self.transport.has_own_login() {
            return (unasked(), AddedRouting::None, reader.wait(now));
        }
        if let Some(wait) = reader.wait(now) {
            return known(entry, Some(wait));
        }
        let is_other = |writer: &Caller| writer.reader != key && reader.reads_version();
        if latest_writer.as_ref().is_none_or(is_other) {
            *latest_writer = Some(caller());
        }

        let freshness = version.freshness();
        let is_due = entry.needs_look(now, freshness, || readers.is_refused(now, key, slot));
        if is_due && (is_paid || *allowance > 0) {
            *allowance -= usize::from(!is_paid);
            let done = entry.begin_look();
            tokio::spawn(self.clone().refresh(slot, entry.key.clone(), caller(), done));
        }
        let wait = entry.wait(now, freshness);
        known(entry, wait)
    }

    /// With `always`, only steering has a use for a look-up.
    fn needs_cluster(&self, target: &str) -> bool {
        let rules = self.rules.load();
        match rules.ids(target) {
            Ids::Auto | Ids::Content => true,
            Ids::Always => rules.is_steered(target),
            Ids::Never => false,
        }
    }

    /// The proxy's own login is the one reader for all clients.
    fn reader_key(&self, of_client: impl FnOnce() -> Digest) -> Digest {
        if self.transport.has_own_login() { Digest::default() } else { of_client() }
    }

    fn slot(&self, route: &Route, target: &Target) -> u64 {
        self.hasher.hash_one((&target.name, pipeline_of(route, target)))
    }

    pub fn learn(&self, route: &Route, target: &Target, finding: Finding) {
        let (now, slot) = (Instant::now(), self.slot(route, target));
        let State { entries, readers, .. } = &mut *self.state.lock();
        let Some(entry) = entries.peek(slot) else { return };
        match finding {
            // With `always` or `content`, a pipeline that replaces some ids is the operator's choice.
            Finding::ReplacedId if self.rules.load().ids(&target.name) != Ids::Auto => {}
            Finding::ReplacedId | Finding::RefusedId => {
                entry.note_rejection(now);
                self.warn_if_unprotected(entry);
            }
            Finding::WroteTo(index) => {
                if entry.note_write(index) {
                    readers.forget_refusal(self.reader_key(|| route.credentials), slot);
                }
            }
            Finding::RepeatCreated { index, minted, count } => {
                entry.note_write(index);
                if entry.has_rolled_over_since(SystemTime::UNIX_EPOCH + minted) {
                    self.rollover_repeats.increment(count);
                }
            }
        }
    }

    /// Where writes to a target land as far as is known now.
    pub fn write_indices(&self, route: &Route, target: &Target) -> WriteIndices {
        let mut state = self.state.lock();
        let metadata = state.entries.peek(self.slot(route, target)).map(|entry| &entry.metadata);
        let id_policy = metadata.and_then(|it| it.id_policy.as_ref().ok());
        id_policy.map_or(WriteIndices::UNKNOWN, |it| it.write_indices.clone())
    }

    pub fn has_no_pipelines(&self, route: &Route, target: &Target) -> bool {
        self.state
            .lock()
            .entries
            .peek(self.slot(route, target))
            .is_some_and(|it| it.metadata.has_no_pipelines)
    }

    /// Asks the cluster afresh whether `target` has moved on from `index`, which still exists.
    pub async fn has_rolled_over(&self, api: Api<'_>, target: &str, index: &str) -> bool {
        Lookup::new(api, &self.sources).has_rolled_over(target, index).await
    }

    /// Adds the indices behind the aliases that `change` may name. `credentials` are those that made it.
    pub async fn expand(&self, change: &mut Change, credentials: &HeaderMap) {
        let Some(names) = change.names().filter(|_| change.takes_aliases) else { return };
        let names = names.collect::<Vec<_>>().join(",");
        if self.state.lock().entries.iter().any(|entry| !entry.metadata.indices.is_empty()) {
            let api = Api::new(&self.transport, Some(credentials));
            change.set_indices(timeout(EXPAND_TIMEOUT, expand(api, &names)).await.ok().flatten());
        }
    }

    pub fn note_change(&self, change: &Change) {
        let mut state = self.state.lock();
        if change.changes_templates {
            state.templates_changed = Instant::now();
        }
        state.entries.iter_mut().for_each(|entry| entry.note_change(change));
    }

    /// Has every target looked up again, as after a change of the rules or of the proxy's login.
    pub fn outdate_all(&self) {
        self.sources.forget_refusals();
        let mut state = self.state.lock();
        state.readers.forget_refusals();
        state.entries.iter_mut().for_each(Entry::outdate);
    }

    /// The targets for which `matches` accepts any of their names.
    pub fn known_as(&self, matches: impl Fn(&str) -> bool) -> HashSet<Box<str>> {
        let state = self.state.lock();
        let found = state.entries.iter().filter(|entry| entry.is_named(&matches));
        found.map(|entry| entry.key.target.clone()).collect()
    }

    /// The most recently used first.
    pub fn targets(&self) -> Vec<TargetStatus> {
        let (now, state) = (Instant::now(), self.state.lock());
        let entries = state.entries.iter();
        entries.filter(|entry| entry.needs_ids).map(|entry| entry.status(now)).collect()
    }
}

fn policy_of(found: Result<&IdPolicy, &UnprotectedReason>) -> IdPolicy {
    let is_unanswered = matches!(found, Err(UnprotectedReason::NoAnswer));
    found.map_or_else(|_| IdPolicy { is_unanswered, ..IdPolicy::default() }, Clone::clone)
}

fn pipeline_of<'a>(route: &'a Route, target: &'a Target) -> Option<&'a str> {
    target.pipeline.as_deref().or(route.endpoint.pipeline.as_deref())
}
