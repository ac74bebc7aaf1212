//! What the parts of the cache share.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use foldhash::quality::RandomState;
use lru::LruCache;
use metrics::{Counter, counter};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::entry::Entry;
use super::readers::Readers;
use super::table::Table;
use crate::bulk::{Digest, Route};
use crate::config::Rules;
use crate::metadata::lookup::Sources;
use crate::metadata::version::VersionWatch;
use crate::stats::RateLimitedLog;
use crate::transport::Transport;

const MAX_TARGETS: usize = 16_384;
const MAX_TENANTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_LOOKUPS_AT_ONCE: usize = 16;

pub struct MetadataCache {
    pub(super) state: Mutex<State>,
    pub(super) hasher: RandomState,
    pub(super) rules: Arc<ArcSwap<Rules>>,
    pub(super) transport: Arc<Transport>,
    pub(super) sources: Sources,
    pub(super) lookups: Semaphore,
    pub(super) warnings: RateLimitedLog,
    pub(super) rollover_repeats: Counter,
}

/// In whose name a call is made.
pub struct Caller {
    pub reader: Digest,
    pub route: Arc<Route>,
}

pub struct State {
    pub entries: Table,
    pub readers: Readers,
    pub version: VersionWatch,
    /// Since the latest poll. Its credentials make the next one.
    pub latest_writer: Option<Caller>,
    /// Each credential's share of the look-ups.
    pub turns: LruCache<Digest, Arc<Semaphore>>,
    pub templates_changed: Instant,
}

impl MetadataCache {
    pub fn new(rules: Arc<ArcSwap<Rules>>, transport: Arc<Transport>) -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            entries: Table::new(MAX_TARGETS),
            readers: Readers::default(),
            version: VersionWatch::new(now),
            latest_writer: None,
            turns: LruCache::sparse(MAX_TENANTS),
            templates_changed: now,
        };
        Arc::new(Self {
            state: state.into(),
            hasher: RandomState::default(),
            rules,
            transport,
            sources: Sources::default(),
            lookups: Semaphore::new(MAX_LOOKUPS_AT_ONCE),
            warnings: RateLimitedLog::default(),
            rollover_repeats: counter!("bulkweir_rollover_repeats_total"),
        })
    }

    pub(super) fn warn_if_unprotected(&self, entry: &Entry) {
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
