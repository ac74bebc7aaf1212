//! A cache of which targets take ids. It is kept for each credential apart, so that no client is
//! served by what another was allowed to read, or can tell where another has been writing.

mod entry;
mod table;

use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use foldhash::HashSet;
use foldhash::quality::RandomState;
use lru::LruCache;
use metrics::{Counter, counter};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use self::entry::{Entry, Key, PATIENCE};
use self::table::Table;
use super::api::{Api, Miss};
use super::lookup::{Lookup, SharedTemplates};
use super::status::TargetStatus;
use crate::bulk::{Action, Actions, Digest, Identity, Route, Target};
use crate::config::{Ids, Rules};
use crate::stats::RateLimitedLog;
use crate::targets::{AddedRouting, Change, Finding, IdPolicy, UnprotectedReason};
use crate::transport::Transport;

const MAX_TARGETS: usize = 8192;
const MAX_TENANTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_NEWCOMERS: usize = 256;
const NEWCOMER_PERIOD: Duration = Duration::from_secs(30);
const MAX_LOOKUPS_AT_ONCE: usize = 16;
/// No index has a longer name, even in date math, and no pipeline in practice.
const MAX_NAME_BYTES: usize = 512;
/// A limit for each credential, so that one client's new indices do not hold up another's.
const LOOKUPS_PER_TENANT: usize = 4;
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const RECONNECT_LIMIT: Duration = Duration::from_secs(30);

pub struct MetadataCache {
    state: Mutex<State>,
    hasher: RandomState,
    rules: Arc<ArcSwap<Rules>>,
    transport: Arc<Transport>,
    own_templates: SharedTemplates,
    lookups: Semaphore,
    warnings: RateLimitedLog,
    rollover_repeats: Counter,
}

/// The write that needs metadata.
#[derive(Clone, Copy)]
pub struct Write<'a> {
    pub client: Digest,
    pub route: &'a Arc<Route>,
    pub actions: &'a Actions,
}

/// What the look-ups under one credential share.
struct Tenant {
    turns: Semaphore,
    templates: SharedTemplates,
}

struct State {
    entries: Table,
    tenants: LruCache<Digest, Arc<Tenant>>,
    /// For each client, since when it has brought how many new credentials.
    newcomers: LruCache<Digest, (Instant, usize)>,
    templates_changed: Instant,
}

impl State {
    /// Limits how many new credentials a client may bring. A header that changes with each request
    /// would otherwise cost the cluster's master a look-up for every write.
    fn admits(&mut self, now: Instant, write: Write) -> bool {
        if self.tenants.contains(&write.route.credentials) {
            return true;
        }
        let (since, count) = self.newcomers.get_or_insert_mut(write.client, || (now, 0));
        if now >= *since + NEWCOMER_PERIOD {
            (*since, *count) = (now, 0);
        }
        *count += 1;
        *count <= MAX_NEWCOMERS
    }
}

impl MetadataCache {
    pub fn new(rules: Arc<ArcSwap<Rules>>, transport: Arc<Transport>) -> Arc<Self> {
        // Made with `new`, the tenants would take all of their memory at once.
        let (entries, tenants) = (Table::new(MAX_TARGETS), LruCache::sparse(MAX_TENANTS));
        let newcomers = LruCache::new(MAX_TENANTS);
        let state = State { entries, tenants, newcomers, templates_changed: Instant::now() };
        Arc::new(Self {
            state: state.into(),
            hasher: RandomState::default(),
            rules,
            own_templates: SharedTemplates::default(),
            transport,
            lookups: Semaphore::new(MAX_LOOKUPS_AT_ONCE),
            warnings: RateLimitedLog::default(),
            rollover_repeats: counter!("bulkweir_rollover_repeats_total"),
        })
    }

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
        let (mut waits, mut routing) = (Vec::new(), AddedRouting::None);
        let mut id_policies = vec![IdPolicy::default(); is_asked.len()];
        // Every look-up is started before any is awaited.
        for (at, target) in actions.targets.iter().enumerate().filter(|(at, _)| is_asked[*at]) {
            let wait;
            (id_policies[at], routing, wait) = self.consult(write, target);
            waits.extend(wait.map(|_| at));
        }
        let mut deadline = None;
        for at in waits {
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + patience);
            loop {
                let wait;
                (id_policies[at], routing, wait) = self.consult(write, &actions.targets[at]);
                let Some((mut looking, until)) = wait.filter(|_| Instant::now() < deadline) else {
                    break;
                };
                _ = tokio::time::timeout_at(until.min(deadline).into(), looking.changed()).await;
            }
        }
        (if actions.has_unnamed { id_policies } else { Vec::new() }, routing)
    }

    /// What is known now, and the look-up that is worth waiting for, if any.
    fn consult(
        self: &Arc<Self>,
        write: Write,
        target: &Target,
    ) -> (IdPolicy, AddedRouting, Option<(watch::Receiver<()>, Instant)>) {
        let route = write.route;
        let pipeline = pipeline_of(route, target);
        if target.name.len().max(pipeline.map_or(0, str::len)) > MAX_NAME_BYTES {
            return Default::default();
        }
        let (slot, now) = (self.slot(route, target), Instant::now());
        let is_its = |entry: &&mut Entry| {
            let key = &entry.key;
            key.credentials == route.credentials
                && key.target == target.name
                && key.pipeline.as_deref() == pipeline
        };
        let state = &mut *self.state.lock();
        let entry = match state.entries.get(now, slot).filter(is_its) {
            Some(entry) => entry,
            None => {
                if !state.admits(now, write) {
                    return Default::default();
                }
                let (target, pipeline) = (target.name.clone(), pipeline.map(Into::into));
                let key = Key { credentials: route.credentials, target, pipeline };
                let owner = (route.credentials, write.client);
                state.entries.insert(now, slot, owner, Entry::new(key, now))
            }
        };
        entry.needs_ids |= write.actions.has_unnamed;
        if entry.needs_look(now) {
            let (done, looking) = watch::channel(());
            entry.looking = Some(looking);
            tokio::spawn(self.clone().look_up(slot, entry.key.clone(), route.clone(), done));
        }
        let id_policy = entry.id_policy(now).cloned().unwrap_or_default();
        (id_policy, entry.metadata.routing.clone(), entry.wait(now))
    }

    /// Runs one look-up and stores its result. Dropping `done` wakes the writes that wait.
    async fn look_up(
        self: Arc<Self>,
        slot: u64,
        key: Key,
        route: Arc<Route>,
        done: watch::Sender<()>,
    ) {
        let turns = Semaphore::new(LOOKUPS_PER_TENANT);
        let new_tenant = || Arc::new(Tenant { turns, templates: SharedTemplates::default() });
        let tenant = self.state.lock().tenants.get_or_insert(key.credentials, new_tenant).clone();
        let credentials = route.credential_headers();
        let give_up = Instant::now() + RECONNECT_LIMIT;
        let (started, metadata) = loop {
            let turn = async { (tenant.turns.acquire().await, self.lookups.acquire().await) };
            // Once its entry has been pushed out of the cache, nobody needs the answer.
            let turn = tokio::select! {
                turn = turn => turn,
                () = done.closed() => return,
            };
            let Some(generation) = self.with_entry(slot, &key, |entry| entry.generation) else {
                return;
            };
            let started = (Instant::now(), generation);
            let templates_changed = self.state.lock().templates_changed;
            let has_own_login = self.transport.has_own_login();
            let templates = if has_own_login { &self.own_templates } else { &tenant.templates };
            let api = Api::new(&self.transport, Some(&credentials));
            let lookup = Lookup { api, templates, templates_changed };
            let rules = self.rules.load_full();
            let (ids, is_steered) = (rules.ids(&key.target), |name: &str| rules.is_steered(name));
            let metadata =
                lookup.resolve(&key.target, key.pipeline.as_deref(), ids, is_steered).await;
            drop(turn);
            if !matches!(metadata, Err(Miss::Unreachable)) || Instant::now() >= give_up {
                break (started, metadata.ok());
            }
            // The write could not go either, so waiting costs it nothing.
            self.with_entry(slot, &key, |entry| entry.wait_until = Some(Instant::now() + PATIENCE));
            tokio::time::sleep(RECONNECT_PAUSE).await;
        };
        self.with_entry(slot, &key, |entry| {
            let before = entry.metadata.id_policy.clone().err();
            entry.finish_look(Instant::now(), started, metadata);
            let after = entry.metadata.id_policy.as_ref().err();
            if after != before.as_ref() && after != Some(&UnprotectedReason::SwitchedOff) {
                self.warn_if_unprotected(entry);
            }
        });
    }

    fn with_entry<T>(&self, slot: u64, key: &Key, work: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.state.lock().entries.peek(slot).filter(|entry| entry.key == *key).map(work)
    }

    fn slot(&self, route: &Route, target: &Target) -> u64 {
        self.hasher.hash_one((route.credentials, &target.name, pipeline_of(route, target)))
    }

    pub fn learn(&self, route: &Route, target: &Target, finding: Finding) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let Some(entry) = state.entries.peek(self.slot(route, target)) else { return };
        match finding {
            // With `always`, a pipeline that replaces some ids is the operator's choice.
            Finding::ReplacedId if self.rules.load().ids(&target.name) == Ids::Always => {}
            Finding::ReplacedId | Finding::RefusedId => {
                entry.note_rejection(now);
                self.warn_if_unprotected(entry);
            }
            Finding::WroteTo(index) => entry.note_write(now, index),
            Finding::RepeatCreated { index, minted, count } => {
                entry.note_write(now, index);
                if entry.has_rolled_over_since(SystemTime::UNIX_EPOCH + minted) {
                    self.rollover_repeats.increment(count);
                }
            }
        }
    }

    pub fn note_change(&self, change: &Change) {
        let now = Instant::now();
        let mut state = self.state.lock();
        if change.concerns_all() {
            state.templates_changed = now;
        }
        for entry in state.entries.iter_mut() {
            if change.is_template && !entry.may_depend_on_templates() {
                continue;
            }
            if entry.names().any(|name| change.concerns(name)) {
                entry.redefine(now);
            } else if change.creates_index && entry.may_be_alias() {
                entry.outdate(now);
            }
        }
    }

    /// Has every target looked up again, as after a change of the rules.
    pub fn outdate_all(&self) {
        let now = Instant::now();
        self.state.lock().entries.iter_mut().for_each(|entry| entry.outdate(now));
    }

    /// The targets for which `matches` accepts any of their names.
    pub fn known_as(&self, matches: impl Fn(&str) -> bool) -> HashSet<Box<str>> {
        let state = self.state.lock();
        let found = state.entries.iter().filter(|entry| entry.names().any(&matches));
        found.map(|entry| entry.key.target.clone()).collect()
    }

    /// The most recently used first.
    pub fn targets(&self) -> Vec<TargetStatus> {
        let (now, state) = (Instant::now(), self.state.lock());
        let entries = state.entries.iter();
        entries.filter(|entry| entry.needs_ids).map(|entry| entry.status(now)).collect()
    }

    fn warn_if_unprotected(&self, entry: &Entry) {
        if entry.needs_ids
            && let Err(cause) = entry.id_policy(Instant::now())
            && let Some(targets) = self.warnings.note()
        {
            let (latest, remedy) = (&*entry.key.target, cause.remedy());
            tracing::warn!(
                targets,
                ?latest,
                remedy,
                "a target is unprotected from duplicates: {cause}"
            );
        }
    }
}

fn pipeline_of<'a>(route: &'a Route, target: &'a Target) -> Option<&'a str> {
    target.pipeline.as_deref().or(route.endpoint.pipeline.as_deref())
}
