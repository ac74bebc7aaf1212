//! The `/status` page.

use std::collections::BTreeMap;

use serde::Serialize;

use super::History;
use super::diagnosis::Diagnosis;
use crate::accounts::Statement;
use crate::targets::{Exposure, Protection, Takes};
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
    pub accounts: Vec<Statement>,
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
        protection: Result<&Protection, &Exposure>,
        unsteered: Option<&Exposure>,
    ) -> Self {
        let (cause, remedy) = match protection {
            Err(exposure) => (Some(exposure.to_string()), Some(exposure.remedy())),
            Ok(Protection { takes: Takes::IdsOnCreate, .. }) => (
                Some("it is append-only, so only `create` actions are protected".into()),
                Some("have the shipper send `create`"),
            ),
            Ok(_) => (unsteered.map(|cause| format!("not steered: {cause}")), None),
        };
        Self {
            name: name.into(),
            pipeline: pipeline.map(Into::into),
            protected: protection.is_ok(),
            steered: protection.is_ok_and(|protection| protection.shards.is_some()),
            cause,
            remedy,
        }
    }
}
