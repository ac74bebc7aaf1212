//! One look-up, from its turn to its entry in the catalog.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, watch};

use super::MetadataCache;
use super::entry::{Entry, Key, PATIENCE};
use crate::bulk::Route;
use crate::metadata::lookup::{Lookup, Miss, SharedTemplates};
use crate::targets::UnprotectedReason;

/// So that one client's thousand new indices do not hold up another's first.
const LOOKUPS_PER_TENANT: usize = 4;
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const RECONNECT_LIMIT: Duration = Duration::from_secs(30);

/// What the look-ups under one credential share.
pub struct Tenant {
    turns: Semaphore,
    templates: SharedTemplates,
}

impl MetadataCache {
    /// Dropping `done` wakes the writes that wait.
    pub async fn look_up(
        self: Arc<Self>,
        slot: u64,
        key: Key,
        route: Arc<Route>,
        done: watch::Sender<()>,
    ) {
        let new_tenant = || {
            Arc::new(Tenant {
                turns: Semaphore::new(LOOKUPS_PER_TENANT),
                templates: SharedTemplates::default(),
            })
        };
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
            let lookup = Lookup {
                upstream: &self.upstream,
                credentials: Some(&credentials),
                templates: if self.upstream.has_own_login() {
                    &self.own_templates
                } else {
                    &tenant.templates
                },
                templates_changed,
            };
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
            let before = entry.metadata().id_policy.clone().err();
            entry.finish_look(Instant::now(), started, metadata);
            let after = entry.metadata().id_policy.as_ref().err();
            if after != before.as_ref() && after != Some(&UnprotectedReason::SwitchedOff) {
                self.warn_if_unprotected(entry);
            }
        });
    }

    fn with_entry<T>(&self, slot: u64, key: &Key, work: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.state.lock().entries.peek_mut(&slot).filter(|entry| entry.key == *key).map(work)
    }
}
