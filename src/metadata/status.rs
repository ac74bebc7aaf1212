//! What `/status` shows about a target.

use serde::Serialize;

/// A target that has been sent actions without ids.
#[derive(Serialize)]
pub struct TargetStatus {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) pipeline: Option<String>,
    pub protected: bool,
    #[serde(skip)]
    pub is_unanswered: bool,
    pub(super) steered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) remedy: Option<&'static str>,
}
