//! The retry rules: from an error of the cluster's to a verdict.
//!
//! A status alone is not enough: a 429 can be a full disk or a document that will never fit, and
//! a 500 can be a pipeline's considered opinion.

use http::StatusCode;

use crate::bulk::{CallError, ErrorDetail, Item, Reply, is_throttled};
use crate::engine::verdict::{PARSED_WHOLE_BYTES, RetryCause, UnknownCause, Verdict};

/// For one item of a bulk reply.
pub fn classify_item(item: &Item) -> Verdict {
    let Some(error) = item.error else {
        return match (item.status, item.result) {
            (200..300, _) | (404, Some("not_found")) => Verdict::Stored,
            _ => Verdict::Unknown(UnknownCause::Unexplained),
        };
    };
    let error = ErrorDetail::read(error).unwrap_or_default();
    match item.status {
        429 => classify_rejection(&error),
        400 if error.is(&["action_request_validation_exception"]) => Verdict::Suspect,
        // OpenSearch's security plug-in fails all of a shard's items for one forbidden op.
        403 if error.is(&["security_exception"]) => Verdict::Suspect,
        400 if refuses_id(&error) => Verdict::IdRefused,
        _ if error.is(&PIPELINE_FAILURES) => Verdict::Refused,
        404 | 500.. if error.is(&FAILOVERS) => Verdict::Unknown(UnknownCause::Failover),
        ..500 => Verdict::Refused,
        _ if wrote_nothing(&error) => Verdict::NotWritten(RetryCause::Unavailable),
        _ if error.is(&NO_PRIMARY) => Verdict::Unknown(UnknownCause::NoPrimary),
        _ if error.is(&SHARD_FAULTS) || error.shard.is_some() => {
            Verdict::Unknown(UnknownCause::ServerError)
        }
        // A document gets its id before it is sent to a shard.
        _ if item.id.is_none() => Verdict::Refused,
        _ => Verdict::Unknown(UnknownCause::Unexplained),
    }
}

/// Whether the item's error says that a document with its id exists. Other 409s, such as for an
/// inference model that is not deployed, say nothing of the kind.
pub fn is_existing_document(item: &Item) -> bool {
    item.error.and_then(ErrorDetail::read).is_some_and(|error| {
        error.kind == "version_conflict_engine_exception" && error.says("document already exists")
    })
}

/// Whether the item's error is about the action itself, so that an earlier attempt met it too.
pub fn is_about_document(item: &Item) -> bool {
    const KINDS: [&str; 4] = [
        "document_missing_exception",
        "document_parsing_exception",
        "mapper_parsing_exception",
        "strict_dynamic_mapping_exception",
    ];
    let error = item.error.and_then(ErrorDetail::read);
    error.is_some_and(|error| error.is(&KINDS) || error.is(&PIPELINE_FAILURES))
}

pub fn is_missing_index(item: &Item) -> bool {
    item.error.and_then(ErrorDetail::read).is_some_and(|it| it.kind == "index_not_found_exception")
}

/// Whether the item's error is a block on its index.
pub fn is_blocked(item: &Item) -> bool {
    item.error.and_then(ErrorDetail::read).is_some_and(|it| it.kind == "cluster_block_exception")
}

/// Whether the item's error is of a type that comes after the pipelines, on the way to a shard.
pub fn is_from_shard(item: &Item) -> bool {
    const REFUSALS: [&str; 8] = [
        "circuit_breaking_exception",
        "cluster_block_exception",
        "document_parsing_exception",
        "es_rejected_execution_exception",
        "mapper_parsing_exception",
        "opensearch_rejected_execution_exception",
        "rejected_execution_exception",
        "strict_dynamic_mapping_exception",
    ];
    item.error.and_then(ErrorDetail::read).is_some_and(|error| {
        let kinds = [&REFUSALS[..], &NO_PRIMARY, &FAILOVERS, &SHARD_FAULTS];
        error.shard.is_some() || kinds.iter().any(|kinds| kinds.contains(&&*error.kind))
    })
}

/// For a call that got no reply.
pub fn classify_error(error: &CallError) -> Verdict {
    match error {
        CallError::NeverSent(_) => Verdict::NotWritten(RetryCause::Unavailable),
        CallError::MaybeSent(_) => Verdict::Unknown(UnknownCause::ReplyLost),
        CallError::TimedOut(_) | CallError::ShutDown => {
            Verdict::Unknown(UnknownCause::StillRunning)
        }
        CallError::TooLarge(_) => Verdict::Unknown(UnknownCause::Unexplained),
    }
}

/// For any reply but a 200.
pub fn classify_whole(reply: &Reply, sent_bytes: usize) -> Verdict {
    let error = reply.error().and_then(ErrorDetail::read);
    let is_from_cluster = error.is_some();
    let error = error.unwrap_or_default();
    let may_have_run_in_parts = sent_bytes > PARSED_WHOLE_BYTES
        && reply.headers.contains_key("x-elastic-product")
        && !error.is(&["action_request_validation_exception"]);
    match reply.status.as_u16() {
        413 => Verdict::TooLarge,
        429 if !is_from_cluster && !reply.is_legible() => Verdict::Unknown(UnknownCause::Illegible),
        // OpenSearch checks shard indexing pressure between dispatching one shard and the next.
        429 if error.says("shard_detail") => Verdict::Unknown(UnknownCause::StillRunning),
        429 if exceeds_memory_alone(&error) => Verdict::TooLarge,
        429 if !is_from_cluster => Verdict::NotWritten(RetryCause::Throttled),
        429 => classify_rejection(&error),
        403 if is_throttled(reply.status, &reply.body) => {
            Verdict::NotWritten(RetryCause::Throttled)
        }
        404 if error.is(&FAILOVERS) => Verdict::Unknown(UnknownCause::Failover),
        400 if may_have_run_in_parts => Verdict::Unknown(UnknownCause::ServerError),
        // Every request of a batch has the same credentials and the same URL.
        300..400 | 401 | 405 | 406 | 407 | 415 => Verdict::Refused,
        // A gateway stopped waiting, for the client or for the cluster.
        408 | 499 => Verdict::Unknown(UnknownCause::StillRunning),
        400..500 => Verdict::Suspect,
        // An id-less action on an index that requires routing.
        500 if error.says("id must not be null") => Verdict::Suspect,
        500.. if wrote_nothing(&error) => Verdict::NotWritten(RetryCause::Unavailable),
        500.. if error.is(&NO_PRIMARY) => Verdict::Unknown(UnknownCause::NoPrimary),
        500.. if error.is(&FAILOVERS) => Verdict::Unknown(UnknownCause::Failover),
        500.. if !is_from_cluster || reply.status != StatusCode::INTERNAL_SERVER_ERROR => {
            Verdict::Unknown(UnknownCause::StillRunning)
        }
        _ => Verdict::Unknown(UnknownCause::ServerError),
    }
}

/// For any reply to a passthrough single-document call.
pub fn classify_single(reply: &Reply, has_timeout: bool) -> Verdict {
    if reply.is_document_written() {
        return Verdict::Stored;
    }
    let error = reply.error();
    let is_from_pipeline = reply.headers.contains_key("processor_type")
        || error.and_then(ErrorDetail::read).is_some_and(|error| error.is(&PIPELINE_FAILURES));
    match reply.status.as_u16() {
        500.. if is_from_pipeline => Verdict::Refused,
        _ => match classify_whole(reply, 0) {
            Verdict::Suspect => Verdict::Refused,
            Verdict::NotWritten(RetryCause::Unavailable) if has_timeout && error.is_some() => {
                Verdict::Refused
            }
            verdict => verdict,
        },
    }
}

fn classify_rejection(error: &ErrorDetail) -> Verdict {
    if error.says("Request contains an operation of size") {
        return Verdict::TooLarge;
    }
    Verdict::NotWritten(if error.is(&["cluster_block_exception"]) {
        RetryCause::IndexBlocked
    } else if wrote_nothing(error) {
        RetryCause::Unavailable
    } else if error.is(&["circuit_breaking_exception"]) || error.says("_operation_bytes=") {
        RetryCause::Memory
    } else if is_from_inference(error) {
        RetryCause::Inference
    } else {
        RetryCause::QueueFull
    })
}

/// For a 429. The servers' own queues have other types, but a local model's queue has theirs.
fn is_from_inference(error: &ErrorDetail) -> bool {
    error.is(&["inference_exception", "status_exception"])
        || error.says("inference process queue is full")
}

fn exceeds_memory_alone(error: &ErrorDetail) -> bool {
    let number = |name| {
        let digits = error.after(name)?.split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse::<u64>().ok()
    };
    let limit = number("max_coordinating_and_primary_bytes=").or(number("max_coordinating_bytes="));
    number("coordinating_operation_bytes=").zip(limit).is_some_and(|(size, limit)| size > limit)
}

/// The cluster stopped before it reached a shard, or the shard before it wrote.
fn wrote_nothing(error: &ErrorDetail) -> bool {
    const BEFORE_THE_WRITE: [&str; 4] = [
        "cluster_block_exception",
        "cluster_manager_not_discovered_exception",
        "master_not_discovered_exception",
        "process_cluster_event_timeout_exception",
    ];
    error.is(&BEFORE_THE_WRITE)
        || (error.is(&NO_PRIMARY) && error.says("Not enough active copies"))
        || (error.is(&["mapper_exception"])
            && error.says("timed out while waiting for a dynamic mapping update"))
}

fn refuses_id(error: &ErrorDetail) -> bool {
    error.says("_id must be unset or set to")
        || error.says("is not allowed with a custom document id")
        || error.says("Document ID is not supported in create/index operation request")
}

const PIPELINE_FAILURES: [&str; 3] =
    ["fail_processor_exception", "ingest_processor_exception", "script_exception"];

/// A shard's disk or engine failed, before or after the write.
const SHARD_FAULTS: [&str; 5] = [
    "already_closed_exception",
    "engine_exception",
    "file_system_exception",
    "i_o_exception",
    "translog_exception",
];

const NO_PRIMARY: [&str; 1] = ["unavailable_shards_exception"];

/// Those about a shard's state come with the status 404.
const FAILOVERS: [&str; 13] = [
    "connect_transport_exception",
    "illegal_index_shard_state_exception",
    "index_shard_closed_exception",
    "index_shard_not_started_exception",
    "index_shard_recovering_exception",
    "index_shard_relocated_exception",
    "no_shard_available_action_exception",
    "node_closed_exception",
    "node_disconnected_exception",
    "node_not_connected_exception",
    "retry_on_primary_exception",
    "shard_not_found_exception",
    "shard_not_in_primary_mode_exception",
];

#[cfg(test)]
mod tests {
    use RetryCause::*;
    use UnknownCause::*;
    use Verdict::*;

    use super::*;
    use crate::bulk::{error_body, error_object};

    const OVER_LIMIT: &str = "rejected execution of coordinating operation \
        [coordinating_and_primary_bytes=0, coordinating_operation_bytes=3000, \
        max_coordinating_and_primary_bytes=2000]";

    #[test]
    fn items_are_classified_by_type_and_reason() {
        for (status, kind, reason, verdict) in [
            (429, "es_rejected_execution_exception", "queue capacity = 4", NotWritten(QueueFull)),
            (429, "rejected_execution_exception", "primary_operation_bytes=9", NotWritten(Memory)),
            (429, "circuit_breaking_exception", "Data too large", NotWritten(Memory)),
            (429, "cluster_block_exception", "disk usage", NotWritten(IndexBlocked)),
            (429, "process_cluster_event_timeout_exception", "", NotWritten(Unavailable)),
            (429, "inference_exception", "Exception when running", NotWritten(Inference)),
            (429, "inference_exception", "primary_operation_bytes=9", NotWritten(Memory)),
            (429, "status_exception", "Request is throttled at model level", NotWritten(Inference)),
            (
                429,
                "es_rejected_execution_exception",
                "inference process queue is full",
                NotWritten(Inference),
            ),
            (429, "x", "Request contains an operation of size [9] bytes", TooLarge),
            (403, "cluster_block_exception", "FORBIDDEN/8/index write (api)", Refused),
            (403, "security_exception", "no permissions", Suspect),
            (400, "action_request_validation_exception", "id is missing", Suspect),
            (400, "mapper_parsing_exception", "failed to parse", Refused),
            (400, "x", "_id must be unset or set to [a] but was [b]", IdRefused),
            (500, "fail_processor_exception", "no", Refused),
            (500, "i_o_exception", "fsync", Unknown(ServerError)),
            (500, "runtime_exception", "Not enough active copies", Unknown(Unexplained)),
            (404, "illegal_index_shard_state_exception", "", Unknown(Failover)),
            (404, "index_shard_closed_exception", "", Unknown(Failover)),
            (404, "index_not_found_exception", "", Refused),
            (404, "shard_not_found_exception", "", Unknown(Failover)),
            (500, "node_closed_exception", "", Unknown(Failover)),
            (
                503,
                "unavailable_shards_exception",
                "primary shard is not active",
                Unknown(NoPrimary),
            ),
            (
                503,
                "unavailable_shards_exception",
                "Not enough active copies",
                NotWritten(Unavailable),
            ),
        ] {
            let error = error_object(kind, reason, None);
            let raw = format!(r#"{{"index":{{"_id":"a","status":{status},"error":{error}}}}}"#);
            assert_eq!(classify_item(&Item::read(&raw).unwrap()), verdict, "{raw}");
        }
    }

    #[test]
    fn an_item_without_an_error_is_a_success_only_if_it_says_so() {
        for (fields, verdict) in [
            (r#""result":"created","status":201"#, Stored),
            (r#""result":"not_found","status":404"#, Stored),
            (r#""status":404"#, Unknown(Unexplained)),
            (r#""status":503,"error":null"#, Unknown(Unexplained)),
        ] {
            let raw = format!(r#"{{"delete":{{{fields}}}}}"#);
            assert_eq!(classify_item(&Item::read(&raw).unwrap()), verdict, "{raw}");
        }
    }

    fn reply(status: u16, body: String) -> Reply {
        let status = StatusCode::from_u16(status).unwrap();
        Reply { status, headers: Default::default(), body: body.into() }
    }

    fn failure(status: u16, kind: &str, reason: &str) -> Reply {
        reply(status, error_body(status, &error_object(kind, reason, None)))
    }

    #[test]
    fn whole_replies_are_classified_by_type_and_reason() {
        let rejected = "rejected_execution_exception";
        for (reply, verdict) in [
            (reply(413, String::new()), TooLarge),
            (reply(429, "slow down".into()), NotWritten(Throttled)),
            (reply(429, r#"{"message":"slow down"}"#.into()), NotWritten(Throttled)),
            (reply(429, r#"{"error":{"type":"rejec"#.into()), Unknown(Illegible)),
            (reply(429, "---\nerror:".into()), Unknown(Illegible)),
            (
                reply(403, "403 Request throttled due to too many requests".into()),
                NotWritten(Throttled),
            ),
            (reply(403, "403 Forbidden".into()), Suspect),
            (failure(404, "illegal_index_shard_state_exception", ""), Unknown(Failover)),
            (failure(404, "index_not_found_exception", ""), Suspect),
            (reply(503, "<html>".into()), Unknown(StillRunning)),
            (reply(504, String::new()), Unknown(StillRunning)),
            (failure(429, rejected, OVER_LIMIT), TooLarge),
            (failure(429, rejected, &OVER_LIMIT.replace("3000", "1000")), NotWritten(Memory)),
            (failure(429, rejected, "[shard_detail=[a][0][C]]"), Unknown(StillRunning)),
            (failure(401, "security_exception", ""), Refused),
            (failure(400, "x_content_parse_exception", ""), Suspect),
            (failure(500, "null_pointer_exception", "id must not be null"), Suspect),
            (failure(500, "exception", ""), Unknown(ServerError)),
            (failure(503, "cluster_block_exception", "no master"), NotWritten(Unavailable)),
        ] {
            assert_eq!(classify_whole(&reply, 100), verdict, "{reply:?}");
        }
    }

    #[test]
    fn a_parse_error_in_a_large_body_proves_nothing_on_elasticsearch() {
        let mut reply = failure(400, "parse_exception", "");
        assert_eq!(classify_whole(&reply, 2 << 20), Suspect);
        reply.headers.insert("x-elastic-product", "Elasticsearch".parse().unwrap());
        assert_eq!(classify_whole(&reply, 2 << 20), Unknown(ServerError));
    }
}
