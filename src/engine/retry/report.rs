//! What one attempt has shown: about each request, about the cluster's load, and about targets.

use std::sync::Arc;
use std::time::Duration;

use crate::bulk::Item;
use crate::engine::batch::{Batch, BatchEntry, BatchId, RequestId};
use crate::engine::progress::{ActionRef, Progress};
use crate::engine::verdict::{RetryCause, Verdict};
use crate::request::{Payload, Response};
use crate::targets::Finding;

pub struct Report {
    pub batch: BatchId,
    pub results: Vec<RequestResult>,
    /// For the batch as a whole. `None` if its trouble concerns one index and not the cluster.
    pub verdict: Option<Verdict>,
    /// The size of the body, if the batch got no items.
    pub sent_bytes: usize,
    /// The part of the batch's actions that needs no other attempt, from 0 to 1.
    pub served: f64,
    /// One for each target about whose health the attempt says anything.
    pub targets: Vec<TargetResult>,
    /// For each request that is a repeat, the order keys of the documents that it has stored under
    /// the proxy's ids. Its client may go on to change them while the first attempt is still out.
    pub repeated_documents: Vec<(RequestId, Arc<[u64]>)>,
    pub feedback: Vec<TargetFeedback>,
}

#[derive(Clone, Copy)]
pub struct TargetResult {
    /// One of a payload's target keys.
    pub target: u64,
    /// It has dealt with at least one action.
    pub is_served: bool,
    /// The worst reason for which it has turned one away.
    pub setback: Option<RetryCause>,
}

pub struct RequestResult {
    pub request: RequestId,
    pub progress: Option<Arc<Progress>>,
    pub next: Next,
    /// The request would have failed any batch that it was in.
    pub is_offence: bool,
}

/// What the engine is to do with a request.
pub enum Next {
    Answer(Response),
    /// `done_with` has the order keys of the documents that no further attempt will touch.
    Retry {
        backoff: Option<Duration>,
        done_with: Arc<[u64]>,
    },
    /// Send this passthrough request in its stead.
    Restart(Box<Payload>),
}

/// Something that a reply showed about a target of an id-less action.
pub struct TargetFeedback {
    pub payload: Arc<Payload>,
    /// A position in the payload's targets.
    pub target: usize,
    pub finding: Finding,
}

impl Report {
    pub(super) fn new(batch: &Batch) -> Self {
        Self {
            batch: batch.id,
            results: Vec::with_capacity(batch.requests()),
            verdict: Some(Verdict::Stored),
            sent_bytes: 0,
            served: 1.0,
            targets: Vec::new(),
            repeated_documents: Vec::new(),
            feedback: Vec::new(),
        }
    }

    /// Folds results into one for each target.
    pub(super) fn note_targets(&mut self, results: impl Iterator<Item = TargetResult>) {
        self.targets.extend(results);
        self.targets.sort_unstable_by_key(|it| it.target);
        self.targets.dedup_by(|next, kept| {
            if next.target == kept.target {
                kept.is_served |= next.is_served;
                kept.setback = kept.setback.max(next.setback);
            }
            next.target == kept.target
        });
    }

    pub(super) fn note_all_targets(
        &mut self,
        batch: &Batch,
        is_served: bool,
        setback: Option<RetryCause>,
    ) {
        let runs = batch.entries.chunk_by(|a, b| a.payload.targets_hash == b.payload.targets_hash);
        let targets = runs.flat_map(|run| run[0].payload.target_keys());
        self.note_targets(targets.map(|&target| TargetResult { target, is_served, setback }));
    }

    /// One item a batch is enough to notice a rollover, or a pipeline that replaces ids.
    pub(super) fn learn_from_last(&mut self, batch: &Batch, item: &Item) {
        let entry @ BatchEntry { payload, .. } = &batch.entries[batch.requests() - 1];
        let ActionRef { position, with_id } = entry.action_ref(entry.len() - 1);
        let id = payload.id(position).filter(|_| with_id);
        let finding = match item.index_name() {
            _ if payload.id_policies.is_empty() => return,
            _ if item.error.is_some() || item.result == Some("noop") => return,
            // The record of a failure has an index and an id of its own.
            _ if item.failure_store == Some("used") => return,
            _ if id.is_some_and(|id| !item.has_id(&id)) => Finding::ReplacedId,
            Some(index) => Finding::WroteTo(index),
            None => return,
        };
        self.note(payload, payload.actions.list[position].target(), finding);
    }

    /// Folds a run of like findings into one.
    pub(super) fn note(&mut self, payload: &Arc<Payload>, target: usize, finding: Finding) {
        let is_same =
            |it: &&mut TargetFeedback| Arc::ptr_eq(&it.payload, payload) && it.target == target;
        let last = self.feedback.last_mut().filter(is_same);
        match (last.map(|last| &mut last.finding), &finding) {
            (Some(Finding::RefusedId), Finding::RefusedId) => {}
            (Some(Finding::RepeatCreated { count, .. }), Finding::RepeatCreated { .. }) => {
                *count += 1
            }
            _ => self.feedback.push(TargetFeedback { payload: payload.clone(), target, finding }),
        }
    }
}
