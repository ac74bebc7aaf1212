//! An error for a client: the cluster's, or one in the proxy's words.

use std::sync::Arc;

use super::render::error_object;
use super::reply::ErrorDetail;

pub const UNKNOWN_OUTCOME: &str = "bulkweir_unknown_outcome_exception";
const UNKNOWN_REASON: &str =
    "the write may have happened: the cluster did not confirm or refuse it";
const INCOMPLETE_REASON: &str =
    "some of the writes may have happened, and others have not: send the request again";
const BRIEF_REASON_CHARS: usize = 120;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: u16,
    /// JSON.
    pub error: Arc<str>,
    /// The same without causes. An error that is copied into every item of a large request would
    /// otherwise take many times the memory that was reserved for them.
    pub brief: Arc<str>,
}

impl Failure {
    pub fn relayed(status: u16, error: &str) -> Self {
        let detail: ErrorDetail = serde_json::from_str(error).unwrap_or_default();
        let reason: String =
            detail.reason.unwrap_or_default().chars().take(BRIEF_REASON_CHARS).collect();
        Self {
            status,
            error: error.into(),
            brief: error_object(&detail.kind, &reason, None).into(),
        }
    }

    pub fn own(status: u16, kind: &str, reason: &str, cause: Option<&Self>) -> Self {
        let error = error_object(kind, reason, cause.map(|cause| &*cause.error));
        Self { status, error: error.into(), brief: error_object(kind, reason, None).into() }
    }

    pub fn unknown(cause: Option<&Self>) -> Self {
        Self::own(500, UNKNOWN_OUTCOME, UNKNOWN_REASON, cause)
    }

    /// For a request that is refused whole although a part of it may be stored.
    pub fn incomplete(cause: Option<&Self>) -> Self {
        Self::own(429, UNKNOWN_OUTCOME, INCOMPLETE_REASON, cause)
    }
}
