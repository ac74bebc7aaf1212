//! One batch's way to the cluster and back, and what is learnt from its reply.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use http::StatusCode;

use super::deliver::deliver;
use super::driver::Ingest;
use crate::bulk::{CallError, Reply};
use crate::engine::{Batch, Report, TargetFeedback, classify, classify_found};
use crate::memory::{ALLOWANCE_PER_ACTION, Memory};
use crate::offload::run_heavy;
use crate::request::Payload;
use crate::targets::Finding;

impl Ingest {
    pub(super) async fn attempt(self: Arc<Self>, mut batch: Batch) {
        let (started, abandon) = (Instant::now(), self.abandon.load_full());
        for index in self.ids.steer(&mut batch) {
            self.red_indices.note_written(started, &index, &batch.first().route);
        }
        self.write_journal();
        let doubts = self.ids.doubts(started, &batch);
        if !doubts.is_empty() {
            let search = Box::pin(self.rollovers.search(&batch.first().route, &doubts));
            let search = abandon.run_until_cancelled(search).await.unwrap_or_default();
            if !search.found.is_empty() {
                let work = batch.actions() * ALLOWANCE_PER_ACTION;
                let report = run_heavy(work, move || classify_found(batch, &search.found)).await;
                return self.drive(|engine, now| engine.handle_report(now, report));
            }
            if search.is_conclusive {
                batch.rule_out_copies();
            }
        }
        drop(doubts);
        self.counters.record_batch(&batch);
        let result = abandon.run_until_cancelled(deliver(&self.upstream, &batch)).await;
        let mut result = result.unwrap_or(Err(CallError::ShutDown));
        let mut work = batch.actions() * ALLOWANCE_PER_ACTION;
        if let Ok(reply) = &mut result
            && let Some(excess) = reply.body.len().checked_sub(work)
        {
            work += excess;
            reply.body = self.memory.charge(std::mem::take(&mut reply.body), excess);
        }
        let took = started.elapsed();
        batch.payloads().for_each(|payload| payload.stats.note_attempt(took));
        self.log.note_result(&batch, &result, took);
        self.note_writes(&batch, &result);
        let mut with_errors = None;
        if let Some(reply) = result.as_ref().ok().filter(|reply| reply.may_have_failed_items()) {
            batch = Box::pin(self.find_dead_shards(batch, reply.clone(), work)).await;
            with_errors = Some((self.memory.clone(), batch.shared_payloads()));
        }
        let payloads = self.ids.to_strike_together(&batch);
        let decide = move || {
            let mut report = classify(batch, result);
            if let Some((memory, payloads)) = with_errors {
                charge_kept_items(&memory, &payloads, &mut report);
            }
            report
        };
        let mut report = run_heavy(work, decide).await;
        report.feedback.drain(..).for_each(|feedback| self.learn(started, feedback));
        self.log.note_report(&report);
        self.ids.note_report(&payloads, &report);
        drop(payloads);
        self.drive(|engine, now| engine.handle_report(now, report));
    }

    /// If items found no primary, gives the batch what can be known about their shards.
    async fn find_dead_shards(self: &Arc<Self>, batch: Batch, reply: Reply, work: usize) -> Batch {
        let ingest = self.clone();
        let note = move || (ingest.ids.note_reply(Instant::now(), &batch, &reply), batch);
        let (indices, mut batch) = run_heavy(work, note).await;
        if !indices.is_empty() {
            self.drive(|engine, _| engine.handle_reply(batch.id()));
        }
        let unproven = indices.iter().filter(|(_, was_dead)| !**was_dead);
        let route = &batch.first().route;
        join_all(unproven.map(|(index, _)| self.red_indices.look_up(index, route))).await;
        self.ids.attach_dead_shards(Instant::now(), &mut batch);
        batch
    }

    fn learn(&self, now: Instant, TargetFeedback { payload, target, finding }: TargetFeedback) {
        let key = payload.target_key(target);
        if let Finding::WroteTo(index) = &finding
            && self.ids.dead_shards(now).name_for(key).is_some_and(|red| red != index)
        {
            self.ids.update_dead_shards(|dead| dead.forget_target(key));
        }
        self.cache.learn(&payload.route, &payload.actions.targets[target], finding);
    }

    /// Ends the search leases on the batch's targets.
    fn note_writes(&self, batch: &Batch, result: &Result<Reply, CallError>) {
        let was_kept_out = match result {
            Ok(reply) => reply.refuses_credentials() || reply.status == StatusCode::FORBIDDEN,
            Err(error) => matches!(error, CallError::NeverSent(_)),
        };
        // Or anyone could end the leases of others.
        if was_kept_out {
            return;
        }
        let (mut writes, now) = (self.recent_writes.lock(), Instant::now());
        let mut noted = None;
        for payload in
            batch.payloads().filter(|it| noted.replace(it.targets_hash) != Some(it.targets_hash))
        {
            match &payload.actions.targets[..] {
                [] => writes.note_anywhere(now),
                targets => targets.iter().for_each(|target| writes.note(now, &target.name)),
            }
        }
    }
}

/// Counts the long errors that requests keep, as they do while their other actions are retried.
/// `payloads` are those of the report's batch, in its order.
fn charge_kept_items(memory: &Memory, payloads: &[Arc<Payload>], report: &mut Report) {
    for (result, payload) in report.results.iter_mut().zip(payloads) {
        let Some(progress) = &mut result.progress else { continue };
        let reserved = payload.actions.list.len() * ALLOWANCE_PER_ACTION;
        if let Some(excess) = progress.item_bytes().checked_sub(reserved) {
            let permit = memory.charge_to(payload.client.key, &payload.actions.targets, excess);
            Arc::make_mut(progress).reservation = Some(Arc::new(permit));
        }
    }
}
