//! Errors in the servers' own shape and words.

use serde_json::Value;

use super::Flavour;
use crate::message::Reply;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: u16,
    kind: String,
    reason: String,
    /// Further JSON members, each with its leading comma.
    details: String,
    cause: Option<Box<Failure>>,
}

pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

impl Failure {
    pub fn new(status: u16, kind: &str, reason: impl Into<String>) -> Self {
        Self {
            status,
            kind: kind.into(),
            reason: reason.into(),
            details: String::new(),
            cause: None,
        }
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.details += &format!(",\"{name}\":{}", value.into());
        self
    }

    pub fn caused_by(mut self, cause: Self) -> Self {
        self.cause = Some(Box::new(cause));
        self
    }

    /// The `error` object of an item.
    pub fn object(&self) -> String {
        format!("{{{}{}}}", self.members(), self.cause_member())
    }

    /// The reply when the whole request fails.
    pub fn reply(&self) -> Reply {
        let (own, cause, status) = (self.members(), self.cause_member(), self.status);
        let body =
            format!(r#"{{"error":{{"root_cause":[{{{own}}}],{own}{cause}}},"status":{status}}}"#);
        Reply::new(status, body)
    }

    fn members(&self) -> String {
        format!(
            r#""type":{},"reason":{}{}"#,
            quoted(&self.kind),
            quoted(&self.reason),
            self.details
        )
    }

    fn cause_member(&self) -> String {
        self.cause
            .as_ref()
            .map(|cause| format!(r#","caused_by":{}"#, cause.object()))
            .unwrap_or_default()
    }

    pub fn argument(reason: impl Into<String>) -> Self {
        Self::new(400, "illegal_argument_exception", reason)
    }

    pub fn no_index(name: &str) -> Self {
        Self::new(404, "index_not_found_exception", format!("no such index [{name}]"))
            .with("index", name)
            .with("resource.id", name)
            .with("resource.type", "index_or_alias")
            .with("index_uuid", "_na_")
    }

    pub fn mapping(flavour: Flavour, reason: impl Into<String>) -> Self {
        match flavour {
            Flavour::Elasticsearch => {
                Self::new(400, "document_parsing_exception", format!("[1:1] {}", reason.into()))
            }
            Flavour::OpenSearch => Self::new(400, "mapper_parsing_exception", reason),
        }
    }

    pub fn queue_full(flavour: Flavour, capacity: usize) -> Self {
        let executor = match flavour {
            Flavour::Elasticsearch => "TaskExecutionTimeTrackingEsThreadPoolExecutor",
            Flavour::OpenSearch => "OpenSearchThreadPoolExecutor",
        };
        Self::rejected(
            flavour,
            format!(
                "rejected execution of primary shard operation on {executor}[name = simulated/write, \
                 queue capacity = {capacity}, [Running, queued tasks = {capacity}]]"
            ),
        )
    }

    pub fn pressure(flavour: Flavour, held: usize, wanted: usize, limit: usize) -> Self {
        let limit_name = match flavour {
            Flavour::Elasticsearch => "max_coordinating_bytes",
            Flavour::OpenSearch => "max_coordinating_and_primary_bytes",
        };
        Self::rejected(
            flavour,
            format!(
                "rejected execution of coordinating operation [coordinating_and_primary_bytes={held}, \
                 replica_bytes=0, all_bytes={held}, coordinating_operation_bytes={wanted}, \
                 {limit_name}={limit}]"
            ),
        )
    }

    fn rejected(flavour: Flavour, reason: String) -> Self {
        match flavour {
            Flavour::Elasticsearch => Self::new(429, "es_rejected_execution_exception", reason),
            Flavour::OpenSearch => Self::new(429, "rejected_execution_exception", reason),
        }
    }

    pub fn flood_stage(index: &str) -> Self {
        let reason = format!(
            "index [{index}] blocked by: [TOO_MANY_REQUESTS/12/disk usage exceeded flood-stage \
             watermark, index has read-only-allow-delete block];"
        );
        Self::new(429, "cluster_block_exception", reason)
    }
}
