//! Runs the look-up of one entry, in its turn, and stores the result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit, watch};

use super::entry::{Entry, Key};
use super::state::{Caller, MetadataCache};
use crate::metadata::api::{Api, Miss};
use crate::metadata::lookup::{Lookup, TargetMetadata};
use crate::targets::UnprotectedReason;

/// A limit for each credential, so that one client's new indices do not hold up another's.
const LOOKUPS_PER_TENANT: usize = 4;
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const RECONNECT_LIMIT: Duration = Duration::from_secs(30);

impl MetadataCache {
    /// Dropping `done` wakes the writes that wait.
    pub(super) async fn refresh(
        self: Arc<Self>,
        slot: u64,
        key: Key,
        caller: Caller,
        done: watch::Sender<()>,
    ) {
        let new_turns = || Arc::new(Semaphore::new(LOOKUPS_PER_TENANT));
        let credentials = caller.route.credentials;
        let turns = self.state.lock().turns.get_or_insert(credentials, new_turns).clone();
        let give_up = Instant::now() + RECONNECT_LIMIT;
        let (started, metadata) = loop {
            let turn = async { (turns.acquire().await, self.lookups.acquire().await) };
            // Once its entry has been pushed out of the cache, nobody needs the answer.
            let (own_turn, turn) = tokio::select! {
                turn = turn => turn,
                () = done.closed() => return,
            };
            let Some(generation) = self.with_entry(slot, &key, |entry| entry.generation) else {
                return;
            };
            let started = (Instant::now(), generation);
            // Boxed, so that the thousands that may be waiting for a turn are small.
            let metadata = Box::pin(self.look_up(&key, &caller, turn.ok())).await;
            drop(own_turn);
            if !matches!(metadata, Err(Miss::Unreachable)) || Instant::now() >= give_up {
                break (started, metadata.ok());
            }
            // The write could not go either, so waiting costs it nothing.
            self.with_entry(slot, &key, |entry| entry.prolong_wait(Instant::now()));
            tokio::time::sleep(RECONNECT_PAUSE).await;
        };
        let (now, state) = (Instant::now(), &mut *self.state.lock());
        if metadata.as_ref().is_some_and(|it| it.is_missing || !it.is_refusal()) {
            state.readers.note_answer(caller.reader);
        }
        if let Some(Err(cause)) = metadata.as_ref().map(|it| &it.id_policy)
            && cause.may_be_about_caller()
        {
            state.readers.note_refusal(now, caller.reader, slot, cause.clone());
        }
        if let Some(entry) = state.entries.peek(slot).filter(|entry| entry.key == key) {
            let before = entry.metadata.id_policy.clone().err();
            entry.finish_look(now, state.version.freshness(), started, metadata);
            let after = entry.metadata.id_policy.as_ref().err();
            if after != before.as_ref() && after != Some(&UnprotectedReason::SwitchedOff) {
                self.warn_if_unprotected(entry);
            }
        }
    }

    async fn look_up(
        &self,
        key: &Key,
        caller: &Caller,
        turn: Option<SemaphorePermit<'_>>,
    ) -> Result<TargetMetadata, Miss> {
        let (freshness, templates_changed) = {
            let state = self.state.lock();
            (state.version.freshness(), state.templates_changed)
        };
        let credentials = caller.route.credential_headers();
        let api = Api::new(&self.transport, Some(&credentials));
        let lookup = Lookup::since(api, &self.sources, freshness, templates_changed).in_turn(turn);
        let rules = self.rules.load_full();
        let (ids, is_steered) = (rules.ids(&key.target), |name: &str| rules.is_steered(name));
        lookup.resolve(&key.target, key.pipeline.as_deref(), ids, is_steered).await
    }

    fn with_entry<T>(&self, slot: u64, key: &Key, work: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.state.lock().entries.peek(slot).filter(|entry| entry.key == *key).map(work)
    }
}
