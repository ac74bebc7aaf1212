//! A copy of the engine's state, for the admin port.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use super::account::Account;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The slots for merged batches, and those for requests that do not merge.
    pub limit: usize,
    pub unmerged_limit: usize,
    /// By name.
    pub troubled_targets: BTreeMap<Box<str>, TroubleCause>,
    pub batch_bytes: usize,
    pub last_adjustment: AdjustReason,
    pub last_rejection: Option<Instant>,
    pub batches_in_flight: usize,
    /// Includes those that are kept, after their answer, only for the order of their documents.
    pub open_requests: usize,
    pub unanswered: Vec<Unanswered>,
    pub lanes: usize,
    pub ordered_documents: usize,
    pub remembered_ids: usize,
}

#[derive(Clone, Debug)]
pub struct Unanswered {
    /// That of its first target.
    pub account: Option<Arc<Account>>,
    pub age: Duration,
    pub is_in_flight: bool,
    /// It waits under a cap.
    pub is_capped: bool,
    /// It was under a cap when it arrived.
    pub has_cap: bool,
}

impl Snapshot {
    /// The requests that wait in the proxy, and not for the cluster.
    pub fn waiting(&self) -> impl Iterator<Item = &Unanswered> {
        self.unanswered.iter().filter(|request| !request.is_in_flight)
    }

    pub fn oldest_wait(&self) -> Duration {
        self.waiting().map(|request| request.age).max().unwrap_or_default()
    }
}

/// Why a target's requests are kept apart from the others.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TroubleCause {
    Stalled,
    Rejecting,
    Blocked,
    DeadShard,
}

/// Why the limiter last changed a limit.
#[derive(Clone, Copy, Debug, Default, Eq, IntoStaticStr, PartialEq, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum AdjustReason {
    #[default]
    Start,
    GoodputRose,
    GoodputFlat,
    QueueFull,
    MemoryPressure,
    TooLarge,
    Starving,
}
