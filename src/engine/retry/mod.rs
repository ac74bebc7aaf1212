//! From what came back for a batch to a decision for each action. It needs nothing from the
//! engine's state, so it runs outside the lock.

mod attempt;
mod dead_shard;
mod decisions;
mod found;
mod itemised;
mod matching;
mod report;
mod rules;
mod shape;
mod whole;

use std::sync::Arc;

use http::StatusCode;

pub use self::dead_shard::missing_primaries;
pub use self::found::{Found, classify_found};
pub use self::report::{Next, Report, RequestResult, TargetFeedback, TargetResult};
pub use self::shape::choose_shape;
use super::batch::{Batch, BatchEntry};
use crate::bulk::{CallError, FastPath, Items, Reply, split_fast_path};
use crate::request::Response;

pub fn classify(batch: Batch, result: Result<Reply, CallError>) -> Report {
    let reply = match result {
        Ok(reply) if reply.status == StatusCode::OK && !batch.first().is_passthrough() => reply,
        other => return whole::decide(batch, other),
    };
    let is_first_attempt = batch.progress.iter().all(Option::is_none)
        && batch.entries.iter().all(|it| !it.is_repeat && it.payload.ids.borrowed.is_empty());
    if is_first_attempt
        && let Some(split) = split_fast_path(&reply.body, batch.entries.iter().map(BatchEntry::len))
    {
        return all_stored(batch, &reply, split);
    }
    match Items::read(&reply.body, batch.actions()) {
        Some(items) => itemised::decide(batch, &reply, &items),
        None => {
            let cause = "the cluster: it was cut off or had the wrong number of items";
            whole::decide(batch, Err(CallError::MaybeSent(cause.into())))
        }
    }
}

/// The fast path: no work for each action beyond finding where its item ends.
fn all_stored(batch: Batch, reply: &Reply, FastPath { summary, runs, last }: FastPath) -> Report {
    let headers = Arc::new(batch.shareable(&reply.headers));
    let mut report = Report::new(&batch);
    report.learn_from_last(&batch, &last);
    report.note_all_targets(&batch, true, None);
    report.results.extend(batch.entries.iter().zip(runs).map(|(entry, run)| {
        let (items, headers) = (reply.body.slice(run), headers.clone());
        let next = Next::Answer(Response::Items { summary, items, headers });
        RequestResult { request: entry.request, progress: None, next, is_offence: false }
    }));
    report
}
