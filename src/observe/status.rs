//! The `/status` page.

use std::collections::BTreeMap;

use serde::Serialize;

use super::diagnosis::Diagnosis;
use super::history::History;
use crate::guards::TasksStatus;
use crate::memory::MemoryUsage;
use crate::metadata::{NodeLoad, TargetStatus};
use crate::spool::SpoolStatus;
use crate::stats::{AccountStatus, TroubleCause};
use crate::store::JournalStatus;
use crate::transport::NodeStatus;

#[derive(Serialize)]
pub struct Status {
    pub diagnosis: Diagnosis,
    pub limit: usize,
    pub unmerged_limit: usize,
    /// By name.
    pub troubled_targets: BTreeMap<Box<str>, TroubleCause>,
    pub batches_in_flight: usize,
    pub waiting_requests: usize,
    pub oldest_wait_seconds: f64,
    pub memory: MemoryUsage,
    /// `None` without a data directory.
    pub journal: Option<JournalStatus>,
    /// `None` without a data directory.
    pub spool: Option<SpoolStatus>,
    /// How often each has changed between one client's requests.
    pub splitting_headers: BTreeMap<String, u64>,
    pub targets: Vec<TargetStatus>,
    pub accounts: Vec<AccountStatus>,
    pub tasks: TasksStatus,
    pub cluster: ClusterStatus,
    pub upstream: Vec<NodeStatus>,
    pub history: History,
}

#[derive(Clone, Default, Serialize)]
pub struct ClusterStatus {
    pub polling: Polling,
    pub bypass_share: Option<f64>,
    pub nodes: Vec<NodeLoad>,
    /// Between the last two polls.
    pub newly_rejected: u64,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Polling {
    On,
    #[default]
    Off,
    Forbidden,
    Failing,
}
