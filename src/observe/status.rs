//! The `/status` page.

use std::collections::BTreeMap;

use serde::Serialize;

use super::History;
use super::diagnosis::Diagnosis;
use crate::accounts::AccountStatus;
use crate::targets::{IdPolicy, Takes, UnprotectedReason};
use crate::upstream::NodeLoad;

#[derive(Serialize)]
pub struct Status {
    pub diagnosis: Diagnosis,
    pub limit: usize,
    pub batches_in_flight: usize,
    pub waiting_requests: usize,
    pub oldest_wait_seconds: f64,
    pub memory: MemoryUsage,
    /// How often each has changed between one client's requests.
    pub splitting_headers: BTreeMap<String, u64>,
    pub targets: Vec<TargetStatus>,
    pub accounts: Vec<AccountStatus>,
    pub tasks: TasksStatus,
    pub cluster: ClusterStatus,
    pub history: History,
}

#[derive(Serialize)]
pub struct MemoryUsage {
    pub budget: usize,
    pub used: usize,
    pub waiters: usize,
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

#[derive(Serialize)]
pub struct TasksStatus {
    pub waiting: usize,
    pub running: Vec<TaskStatus>,
}

#[derive(Serialize)]
pub struct TaskStatus {
    pub id: Option<String>,
    pub kind: &'static str,
    pub indices: Vec<String>,
    /// `None` if it was not started through this process.
    pub client: Option<Box<str>>,
    pub guarded: bool,
    pub rate: Option<f64>,
    pub done: u64,
    pub total: u64,
    pub seconds: u64,
}

/// A target that has been sent actions without ids.
#[derive(Serialize)]
pub struct TargetStatus {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pipeline: Option<String>,
    pub(super) protected: bool,
    steered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<&'static str>,
}

impl TargetStatus {
    pub fn new(
        name: &str,
        pipeline: Option<&str>,
        id_policy: Result<&IdPolicy, &UnprotectedReason>,
        unsteered: Option<&UnprotectedReason>,
    ) -> Self {
        let (cause, remedy) = match id_policy {
            Err(reason) => (Some(reason.to_string()), Some(reason.remedy())),
            Ok(IdPolicy { takes: Takes::IdsOnCreate, .. }) => (
                Some("it is append-only, so only `create` actions are protected".into()),
                Some("have the shipper send `create`"),
            ),
            Ok(_) => (unsteered.map(|cause| format!("not steered: {cause}")), None),
        };
        Self {
            name: name.into(),
            pipeline: pipeline.map(Into::into),
            protected: id_policy.is_ok(),
            steered: id_policy.is_ok_and(|id_policy| id_policy.shards.is_some()),
            cause,
            remedy,
        }
    }
}
