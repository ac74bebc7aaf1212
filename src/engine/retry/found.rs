//! Decisions for a batch that is not sent, since some of its documents have been found stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::attempt::Attempt;
use super::decisions::Sent;
use super::report::Report;
use crate::bulk::{Failure, created_item};
use crate::engine::batch::Batch;
use crate::engine::progress::{ActionOutcome, FailedAs};
use crate::engine::verdict::{UnknownCause, Verdict};

const UNCONFIRMED: &str = "an earlier attempt has not been confirmed yet";

/// The index that has each document, by its request's position in the batch and its own in that.
pub type Found = BTreeMap<(usize, usize), Arc<str>>;

/// The other actions go in the next batch, at once.
pub fn classify_found(batch: Batch, found: &Found) -> Report {
    // It says nothing about the cluster's load.
    let mut report = Report { verdict: None, ..Report::new(&batch) };
    let mut attempts = Attempt::all(&batch.entries, &batch.terms, batch.progress);
    let mut repeated_documents: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
    for it in Sent::all(&batch.entries, Verdict::Stored) {
        let Some((index, id)) = found.get(&(it.part, it.position)).zip(it.assigned_id()) else {
            continue;
        };
        let attempt = &mut attempts[it.part];
        if attempt.entry.is_repeat {
            repeated_documents.entry(it.part).or_default().extend(it.order_keys(Some(index)));
        }
        if attempt.entry.trusts_conflicts {
            let item = created_item(it.action().op, index, &String::from_utf8_lossy(&id));
            attempt.progress.end(it.position, ActionOutcome::Stored, item.into_bytes().into());
        } else {
            let failure = || Failure::own(503, "bulkweir_upstream_exception", UNCONFIRMED, None);
            attempt.note_setback(it.position, FailedAs::Item, failure);
            attempt.retry(it.position, Verdict::Unknown(UnknownCause::Unconfirmed));
        }
    }
    let of_request = |(part, keys): (usize, Vec<u64>)| (batch.entries[part].request, keys.into());
    report.repeated_documents = repeated_documents.into_iter().map(of_request).collect();
    report.results = attempts.into_iter().map(|it| it.conclude(FailedAs::Item)).collect();
    report
}
