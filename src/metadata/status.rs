//! What `/status` shows about a target.

use serde::Serialize;

use crate::targets::{IdPolicy, Takes, UnprotectedReason};

/// A target that has been sent actions without ids.
#[derive(Serialize)]
pub struct TargetStatus {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pipeline: Option<String>,
    pub protected: bool,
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
