//! The `/status` page.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Splits;
use crate::engine::Snapshot;
use crate::targets::{Exposure, Protection, Takes};

#[derive(Serialize)]
pub struct Status {
    limit: usize,
    batches_in_flight: usize,
    waiting_requests: usize,
    oldest_wait_seconds: f64,
    /// How often each has changed between one client's requests.
    splitting_headers: BTreeMap<String, u64>,
    targets: Vec<TargetStatus>,
}

impl Status {
    pub fn new(snapshot: &Snapshot, splits: &Splits, targets: Vec<TargetStatus>) -> Self {
        Self {
            limit: snapshot.limit,
            batches_in_flight: snapshot.batches_in_flight,
            waiting_requests: snapshot.waiting_requests,
            oldest_wait_seconds: snapshot.oldest_wait.as_secs_f64(),
            splitting_headers: splits.headers(),
            targets,
        }
    }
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
