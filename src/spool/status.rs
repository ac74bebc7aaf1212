//! What `/status` says about the spool.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

use super::queue::{Queue, Wait};
use super::state::{Spool, since_unix};
use crate::config::SpoolMode;
use crate::metadata::TargetStatus;

/// For so long after a write has found no room, or the disk has failed, the status says so.
const TROUBLE_MEMORY: Duration = Duration::from_secs(10);
const MAX_LISTED_QUEUES: usize = 100;

#[derive(Default, Serialize)]
pub struct SpoolStatus {
    /// Those that have yet to be delivered.
    pub actions: u64,
    pub oldest_seconds: f64,
    /// On the disk, dead letters included.
    pub bytes: u64,
    pub max_bytes: u64,
    pub dead_letter_bytes: u64,
    pub is_full: bool,
    pub disk_failure: Option<String>,
    /// The spooled targets whose id-less documents get no ids, and so may be stored twice.
    pub at_least_once: Vec<String>,
    /// Those with the oldest actions, the oldest first.
    pub queues: Vec<QueueStatus>,
}

#[derive(Serialize)]
pub struct QueueStatus {
    pub index: Box<str>,
    pub user: Option<Box<str>>,
    pub actions: u64,
    pub bytes: u64,
    pub oldest_seconds: f64,
    pub waits: Option<Wait>,
}

impl Spool {
    pub fn status(&self, targets: &[TargetStatus]) -> SpoolStatus {
        let (now, rules) = (since_unix(), self.ingest.rules.load());
        let describe = |queue: &Queue| {
            let (state, backlog) = (queue.state.lock(), queue.log.backlog());
            let (index, user) = state.names.clone().unwrap_or_default();
            let oldest_seconds = now.saturating_sub(state.oldest.unwrap_or(now)).as_secs_f64();
            let (actions, bytes) = (backlog.end - backlog.start, queue.log.bytes());
            QueueStatus { index, user, actions, bytes, oldest_seconds, waits: state.wait.clone() }
        };
        let mut queues: Vec<_> =
            self.all_queues().iter().map(|it| describe(it)).filter(|it| it.actions > 0).collect();
        queues.sort_by(|a, b| b.oldest_seconds.total_cmp(&a.oldest_seconds));
        let actions = queues.iter().map(|it| it.actions).sum();
        queues.truncate(MAX_LISTED_QUEUES);
        let is_exposed = |it: &&TargetStatus| {
            !it.protected && !it.is_unanswered && rules.spool(&it.name) != SpoolMode::Never
        };
        let failure =
            self.last_failure.lock().clone().filter(|(at, _)| at.elapsed() < TROUBLE_MEMORY);
        SpoolStatus {
            actions,
            oldest_seconds: queues.first().map_or(0.0, |it| it.oldest_seconds),
            bytes: self.used_bytes(),
            max_bytes: self.max_bytes,
            dead_letter_bytes: self.letter_bytes.load(Relaxed),
            is_full: self.last_full.lock().is_some_and(|at| at.elapsed() < TROUBLE_MEMORY),
            disk_failure: failure.map(|(_, cause)| cause),
            at_least_once: targets.iter().filter(is_exposed).map(|it| it.name.clone()).collect(),
            queues,
        }
    }
}
