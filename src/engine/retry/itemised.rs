//! Decisions for a batch that got one item for each action.

use std::sync::Arc;

use super::attempt::Attempt;
use super::dead_shard;
use super::decisions::RetryDecision::{End, Retry, Superseded};
use super::decisions::{Sent, decide_retries};
use super::matching::match_items;
use super::report::{Report, TargetResult};
use super::rules::{
    classify_item, is_about_document, is_blocked, is_existing_document, is_missing_index,
};
use crate::bulk::{ErrorDetail, Failure, Identity, Item, Items, Reply, created_item};
use crate::engine::batch::Batch;
use crate::engine::progress::{ActionOutcome, FailedAs};
use crate::engine::verdict::{RetryCause, UnknownCause, Verdict};
use crate::targets::{Finding, minted_at};

const SUPERSEDED: &str =
    "not written, and not retried: a later action has already replaced this document";
const UNMATCHED: &str = "the cluster's reply did not show which of its errors was for this action";

pub fn decide(batch: Batch, reply: &Reply, items: &Items) -> Report {
    let (summary, headers) = (items.summary, Arc::new(batch.shareable(&reply.headers)));
    let mut report = Report::new(&batch);
    report.learn_from_last(&batch, &items.list[items.list.len() - 1]);

    let mut attempts = Attempt::all(&batch.entries, &batch.terms, batch.progress);
    let mut sent = Sent::all(&batch.entries, Verdict::Stored);
    let has_timed_out =
        batch.terms.short_timeout.is_some_and(|it| summary.took >= it.as_millis() as i64);
    let matching = match_items(&sent, items);
    for (it, &position) in sent.iter_mut().zip(&matching.items) {
        let item = &items.list[position];
        it.item = Some(item);
        it.verdict = verdict_for(it, item, &attempts[it.part], has_timed_out);
    }
    for group in &matching.ambiguous {
        mark_unmatched(&mut sent, group, &attempts);
    }
    decide_retries(&mut sent, &attempts);

    for (it, &position) in sent.iter().zip(&matching.items) {
        let (item, attempt) = (&items.list[position], &mut attempts[it.part]);
        if let Some(finding) = finding(it, item, attempt) {
            report.note(&attempt.entry.payload, it.action().target(), finding);
        }
        record(attempt, it, item);
    }
    for part in sent.chunk_by(|a, b| a.part == b.part) {
        let entry = &batch.entries[part[0].part];
        if entry.is_repeat {
            let keys = |it: &Sent| it.order_keys(it.item.and_then(Item::index_name).as_deref());
            report.repeated_documents.push((entry.request, part.iter().flat_map(keys).collect()));
        }
    }
    report.note_targets(sent.iter().filter_map(target_result));
    report.verdict = match sent.iter().filter_map(|it| it.verdict.retry_cause()).max() {
        None => Some(Verdict::Stored),
        Some(cause) => Some(Verdict::NotWritten(cause)).filter(|it| it.is_rejection()),
    };
    report.served = sent.iter().filter(|it| it.decision == End).count() as f64 / sent.len() as f64;
    for mut attempt in attempts {
        let progress = &mut attempt.progress;
        progress.headers = headers.clone();
        progress.summary.took = progress.summary.took.saturating_add(summary.took);
        progress.summary.ingest_took = summary.ingest_took.or(progress.summary.ingest_took);
        report.results.push(attempt.conclude(FailedAs::Item));
    }
    report
}

/// `has_timed_out`: the reply took as long as the proxy's `timeout` allowed.
fn verdict_for(it: &Sent, item: &Item, attempt: &Attempt, has_timed_out: bool) -> Verdict {
    let maybe_written =
        attempt.progress.states[it.position].maybe_written && !attempt.is_first_repeat(it.position);
    let verdict = match classify_item(item) {
        Verdict::Unknown(UnknownCause::NoPrimary) => dead_shard::verdict(it, item, attempt),
        // The cluster retries this too, for a node that has not heard of a new index yet.
        Verdict::Refused if has_timed_out && is_missing_index(item) => Verdict::CutShort,
        verdict => attempt.given_timeout(verdict),
    };
    match verdict {
        // Nobody else can have used an id that the proxy made. Even a first attempt can meet its
        // own copy, since the cluster repeats writes in a failover.
        Verdict::Refused if is_existing_document(item) && has_assigned_id(it, item) => {
            match attempt.entry.trusts_conflicts {
                true => Verdict::Stored,
                false => Verdict::Unknown(UnknownCause::Unconfirmed),
            }
        }
        // A block that an operator has set is a 403, which other clients retry or report. It may
        // last for ever, so it is waited out only where the re-sends make no copies.
        Verdict::Refused if is_blocked(item) && attempt.waits_out_write_blocks() => {
            Verdict::NotWritten(RetryCause::IndexBlocked)
        }
        Verdict::IdRefused if !it.with_id || maybe_written => Verdict::Refused,
        Verdict::NotWritten(RetryCause::Unavailable) if attempt.has_run_to_clients_timeout() => {
            Verdict::Refused
        }
        verdict => verdict,
    }
}

fn has_no_primary(item: &Item) -> bool {
    classify_item(item) == Verdict::Unknown(UnknownCause::NoPrimary)
}

/// What an action's item says about the health of its target.
fn target_result(it: &Sent) -> Option<TargetResult> {
    let item = it.item?;
    let setback = match it.verdict {
        Verdict::Stored | Verdict::Unknown(UnknownCause::Unconfirmed) => None,
        _ if has_no_primary(item) => Some(RetryCause::Unavailable),
        // A client that may not write there has not reached the target.
        Verdict::Refused if item.status != 403 => None,
        verdict => Some(verdict.retry_cause()?),
    };
    let target = it.payload.target_key(it.action().target());
    Some(TargetResult { target, is_served: setback.is_none(), setback })
}

/// Has the actions of an ambiguous `group` sent again apart, since none of them was written.
///
/// Within one request, the cluster's order stands if the items differ only in their wording, or
/// if the client cannot wait any longer. Writing direct, it would get that order too.
fn mark_unmatched(sent: &mut [Sent], group: &[usize], attempts: &[Attempt]) {
    let gist = |it: &Sent| {
        let error = |item: &Item| Some(ErrorDetail::read(item.error?)?.kind.into_owned());
        it.item.map(|item| (item.op, item.status, error(item)))
    };
    let members = || group.iter().map(|position| &sent[*position]);
    let first = &sent[group[0]];
    let first_gist = gist(first);
    if members().all(|it| it.part == first.part)
        && (attempts[first.part].entry.is_late || members().all(|it| gist(it) == first_gist))
    {
        return;
    }
    let verdict = match members().any(|it| matches!(it.verdict, Verdict::Unknown(_))) {
        true => Verdict::Unknown(UnknownCause::ServerError),
        false => Verdict::Unmatched,
    };
    for &position in group {
        sent[position].verdict = verdict;
        sent[position].is_unmatched = true;
    }
}

fn finding(it: &Sent, item: &Item, attempt: &Attempt) -> Option<Finding> {
    let position = it.position;
    // An error can quote a document, so only a success without the id proves that it was the id.
    if it.verdict == Verdict::Stored && attempt.progress.states[position].was_id_refused {
        return Some(Finding::RefusedId);
    }
    let is_repeat = attempt.progress.states[position].maybe_written
        || it.payload.borrowed_id(position).is_some();
    let is_known_new = attempt.terms.has_ruled_out_copies || it.payload.has_content_id(it.action());
    if !is_repeat || is_known_new || item.result != Some("created") {
        return None;
    }
    let minted = minted_at(&it.payload.id(position)?);
    Some(Finding::RepeatCreated { index: item.index_name()?, minted, count: 1 })
}

fn has_assigned_id(it: &Sent, item: &Item) -> bool {
    it.assigned_id().is_some_and(|id| item.has_id(&id))
}

fn record(attempt: &mut Attempt, it: &Sent, item: &Item) {
    let position = it.position;
    let failure = || match it.is_unmatched {
        true => Failure::own(503, "bulkweir_unmatched_exception", UNMATCHED, None),
        false => Failure::relayed(item.status, item.error.map_or("{}", |error| error.get())),
    };
    match it.verdict {
        Verdict::DeadShard if it.decision == Retry => {
            dead_shard::choose_other_id(it, item, attempt)
        }
        // It can go to no other shard, so it waits for this one.
        _ if has_no_primary(item) => attempt.progress.waits_for_shards = true,
        // With the client's `timeout`, the cluster might have got past this by itself.
        Verdict::Unknown(UnknownCause::Failover | UnknownCause::ServerError) => {
            attempt.progress.waits_for_shards = true
        }
        Verdict::Refused if is_about_document(item) => attempt.note_invalid(position),
        _ => {}
    }
    let state = &mut attempt.progress.states[position];
    let was_in_doubt = state.maybe_written;
    state.maybe_written |= matches!(it.verdict, Verdict::Unknown(_));
    state.is_overtaken = it.is_overtaken;
    let is_in_doubt = state.maybe_written;
    let is_passing = match it.verdict {
        Verdict::Stored | Verdict::Unknown(UnknownCause::Unexplained) => false,
        Verdict::NotWritten(_) | Verdict::Unknown(_) | Verdict::CutShort | Verdict::DeadShard => {
            true
        }
        // One that is refused now is in doubt only for an attempt that the client may repeat.
        _ => {
            was_in_doubt
                || matches!(
                    classify_item(item),
                    Verdict::NotWritten(_) | Verdict::Unknown(UnknownCause::NoPrimary)
                )
        }
    };
    if is_passing && it.decision != Superseded {
        attempt.note_setback(position, FailedAs::Item, failure);
    }
    let is_unexplained = it.verdict == Verdict::Unknown(UnknownCause::Unexplained);
    let raw = || item.raw.as_bytes().into();
    let (outcome, item) = match (it.decision, it.verdict) {
        (Retry, verdict) => return attempt.retry(position, verdict),
        (_, Verdict::Stored) => (ActionOutcome::Stored, success(it, item)),
        (Superseded, _) => {
            let own =
                Failure::own(409, "bulkweir_superseded_exception", SUPERSEDED, Some(&failure()));
            return attempt.progress.fail(it.payload, position, &own);
        }
        _ if is_unexplained && !was_in_doubt && item.error.is_some() => {
            (ActionOutcome::Unknown, raw())
        }
        (_, verdict) if is_in_doubt || it.is_unmatched || verdict == Verdict::TooLarge => {
            return attempt.fail(position, verdict, &failure());
        }
        (_, Verdict::NotWritten(_)) => (ActionOutcome::NotWritten, raw()),
        _ => (ActionOutcome::Refused, refusal(it, item)),
    };
    attempt.progress.end(position, outcome, item);
}

/// Whether an action got an id tells something about its index, which a client that may not write
/// there must not learn from a look-up under the proxy's credentials.
fn refusal(it: &Sent, item: &Item) -> Box<[u8]> {
    let is_forbidden = item.status == 403 && it.verdict == Verdict::Suspect;
    match (it.action().identity, item.id) {
        (Identity::Unnamed { .. }, Some(id)) if is_forbidden => {
            item.raw.replacen(&format!("\"_id\":{id}"), "\"_id\":null", 1).into_bytes().into()
        }
        _ => item.raw.as_bytes().into(),
    }
}

/// A repeat that meets its own first attempt is, to the client, one document created.
fn success(it: &Sent, item: &Item) -> Box<[u8]> {
    if item.error.is_some() {
        let id = it.payload.id(it.position).unwrap_or_default();
        let index = item.index_name().unwrap_or_default();
        let created = created_item(it.action().op, &index, &String::from_utf8_lossy(&id));
        return created.into_bytes().into();
    }
    if item.result == Some("updated") && has_assigned_id(it, item) {
        let created = item.raw.replacen(r#""result":"updated""#, r#""result":"created""#, 1);
        return created.replacen(r#""status":200"#, r#""status":201"#, 1).into_bytes().into();
    }
    item.raw.as_bytes().into()
}
