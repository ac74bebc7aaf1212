//! What is kept about a batch while it is out, and which of its requests go again if it hangs.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::health::{Health, Straggler};
use super::limiter::Permit;
use super::pool::PoolKey;
use crate::engine::batch::{BatchEntry, RequestId, SHORT_TIMEOUT};
use crate::request::Payload;

/// A late batch is overdue from this age on. One that waits for a primary is back sooner.
pub const OVERDUE_AFTER: Duration = SHORT_TIMEOUT.saturating_add(Duration::from_millis(250));
/// The most requests of an overdue batch that are repeated while nothing else is being served.
const MAX_PROBES: usize = 8;

pub struct InFlightBatch {
    pub entries: Arc<[BatchEntry]>,
    /// `None` if it waits for a refresh, which can last for ever and is no sign of load.
    pub pool: Option<PoolKey>,
    pub permit: Permit,
    /// A late batch loses its slot when other work waits for it.
    pub has_slot: bool,
    /// It is merged, and each of its requests can be sent again apart.
    pub is_splittable: bool,
    /// Worked out only once it is late.
    targets: OnceCell<Vec<u64>>,
    probes: OnceCell<Vec<RequestId>>,
}

impl InFlightBatch {
    pub fn new(
        entries: Arc<[BatchEntry]>,
        pool: Option<PoolKey>,
        permit: Permit,
        is_splittable: bool,
    ) -> Self {
        let (has_slot, targets) = (pool.is_some(), OnceCell::new());
        Self { entries, pool, permit, has_slot, is_splittable, targets, probes: OnceCell::new() }
    }

    pub fn first(&self) -> &Payload {
        &self.entries[0].payload
    }

    pub fn name_of(&self, target: u64) -> Box<str> {
        self.entries.iter().find_map(|it| it.payload.name_of(target)).unwrap_or_default()
    }

    /// `None` unless it has been out for `late_after`. Its own pool allows it `usual_limit`.
    pub fn as_straggler(
        &self,
        now: Instant,
        late_after: Duration,
        usual_limit: Duration,
    ) -> Option<Straggler<'_>> {
        let sent_at = self.permit.sent_at;
        let late_at = Some(sent_at + late_after).filter(|at| *at <= now)?;
        let payloads = || self.entries.iter().map(|it| &it.payload);
        let targets = self.targets.get_or_init(|| {
            let mut targets: Vec<_> = payloads().flat_map(|it| it.target_keys()).copied().collect();
            targets.sort_unstable();
            targets.dedup();
            targets
        });
        let is_mixed = payloads().any(|it| it.targets_hash != self.first().targets_hash);
        let is_overdue = now >= sent_at + usual_limit.max(OVERDUE_AFTER);
        Some(Straggler { targets, sent_at, late_at, is_mixed, is_overdue })
    }

    /// The requests to repeat apart, so that they do not wait for a neighbour's target.
    pub fn to_repeat(&self, straggler: &Straggler, health: &Health) -> Vec<RequestId> {
        if !self.is_splittable || !straggler.is_overdue {
            return Vec::new();
        }
        let Straggler { targets, sent_at, late_at, is_mixed, .. } = *straggler;
        if !health.is_anything_served_since(late_at) {
            let probes = is_mixed.then(|| self.probes.get_or_init(|| self.probes(targets)));
            return probes.cloned().unwrap_or_default();
        }
        // If the node is the cause, the first attempt has yet to land. Later writes to a document
        // with the client's id would then wait for it all the same.
        let may_be_a_target =
            is_mixed && targets.iter().any(|it| !health.is_served_since(*it, sent_at));
        let is_of_use = |BatchEntry { payload, .. }: &&BatchEntry| {
            (may_be_a_target || !payload.actions.has_named)
                && !health.would_hang(payload.target_keys(), sent_at)
        };
        self.entries.iter().filter(is_of_use).map(|it| it.request).collect()
    }

    /// Whether a target that `payload` does not name is known to hold up this batch.
    pub fn hangs_on_neighbour(&self, payload: &Payload, health: &Health) -> bool {
        let sent_at = self.permit.sent_at;
        self.targets.get().is_some_and(|targets| health.would_hang(targets, sent_at))
            && !health.would_hang(payload.target_keys(), sent_at)
    }

    /// Every writer may be in a late batch, so that nothing shows whether the cluster is alive.
    /// These few requests have no target in common: if one target hangs, one of them is served.
    fn probes(&self, targets: &[u64]) -> Vec<RequestId> {
        let mut common = targets.to_vec();
        let narrows = |entry: &&BatchEntry| {
            let before = common.len();
            let named: HashSet<_> = entry.payload.target_keys().iter().collect();
            common.retain(|target| named.contains(target));
            common.len() < before
        };
        self.entries.iter().filter(narrows).take(MAX_PROBES).map(|it| it.request).collect()
    }
}
