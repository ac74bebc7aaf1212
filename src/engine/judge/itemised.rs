//! Rulings for a batch that got one item for each action.

use std::sync::Arc;

use super::attempt::Attempt;
use super::fates::{Fate, Sent, make_safe};
use super::{Finding, Lesson, Report};
use crate::bulk::{Identity, Item, Items, Reply, write_created};
use crate::engine::batch::Batch;
use crate::engine::failure::Failure;
use crate::engine::limiter::Signal;
use crate::engine::progress::Ending;
use crate::engine::verdict::{Pressure, Verdict, judge_item};
use crate::targets::minted_at;

const SUPERSEDED: &str =
    "not written, and not retried: a later action has already replaced this document";

pub(super) fn judge(batch: Batch, reply: &Reply, items: &Items) -> Report {
    let (summary, headers) = (items.summary, Arc::new(batch.shareable(&reply.headers)));
    let mut report = Report::new(&batch, Signal::Served);
    report.learn_from_last(&batch, &items.list[items.list.len() - 1]);

    let mut attempts = Attempt::all(batch.passengers, &batch.excerpts);
    let mut sent = Sent::all(&batch.excerpts, Verdict::Stored);
    for (it, item) in sent.iter_mut().zip(&items.list) {
        let attempt = &attempts[it.part];
        it.item = Some(item);
        it.verdict = verdict_for(it, item, attempt);
        it.fate = if attempt.is_worth_retrying(it.verdict) { Fate::Retry } else { Fate::End };
    }
    make_safe(&mut sent);

    for (it, item) in sent.iter().zip(&items.list) {
        let attempt = &mut attempts[it.part];
        if let Some(finding) = finding(it, item, attempt) {
            let payload = batch.excerpts[it.part].payload.clone();
            note(&mut report.lessons, Lesson { payload, target: it.action().target(), finding });
        }
        rule(attempt, it, item);
    }
    let pressure = |it: &Sent| match it.verdict {
        Verdict::NotWritten(pressure) => Some(pressure),
        _ => None,
    };
    report.signal = match sent.iter().filter_map(pressure).max() {
        None => Signal::Served,
        Some(Pressure::QueueFull) => Signal::QueueFull,
        Some(Pressure::Memory) => Signal::MemoryPressure,
        Some(_) => Signal::Nothing,
    };
    report.served =
        sent.iter().filter(|it| it.fate == Fate::End).count() as f64 / sent.len() as f64;
    for mut attempt in attempts {
        let progress = &mut attempt.progress;
        progress.headers = headers.clone();
        progress.summary.took = progress.summary.took.saturating_add(summary.took);
        progress.summary.ingest_took = summary.ingest_took.or(progress.summary.ingest_took);
        report.rulings.push(attempt.conclude(false));
    }
    report
}

fn verdict_for(it: &Sent, item: &Item, attempt: &Attempt) -> Verdict {
    let maybe_written = attempt.progress.standings[it.pick.position].maybe_written;
    match judge_item(item) {
        // Nobody else can have used an id that the proxy made.
        Verdict::Refused if item.status == 409 && has_assigned_id(it, item) => Verdict::Stored,
        Verdict::IdRefused if !it.pick.with_id || maybe_written => Verdict::Refused,
        // The client has said how long it will wait for shards, and the cluster has waited.
        Verdict::NotWritten(Pressure::Unavailable) if it.payload.route.endpoint.has_timeout => {
            Verdict::Refused
        }
        verdict => verdict,
    }
}

fn finding(it: &Sent, item: &Item, attempt: &Attempt) -> Option<Finding> {
    let position = it.pick.position;
    // An error can quote a document, so only a success without the id proves that it was the id.
    if it.verdict == Verdict::Stored && attempt.progress.standings[position].was_id_refused {
        return Some(Finding::RefusedId);
    }
    let is_repeat = attempt.progress.standings[position].maybe_written
        || it.payload.borrowed_id(position).is_some();
    if !is_repeat || item.result != Some("created") {
        return None;
    }
    let minted = minted_at(&it.payload.id(position)?);
    Some(Finding::RepeatCreated { index: item.index_name()?, minted, count: 1 })
}

/// Folds a run of like lessons into one.
fn note(lessons: &mut Vec<Lesson>, lesson: Lesson) {
    let is_same_target = |last: &&mut Lesson| {
        Arc::ptr_eq(&last.payload, &lesson.payload) && last.target == lesson.target
    };
    match (lessons.last_mut().filter(is_same_target).map(|last| &mut last.finding), &lesson.finding)
    {
        (Some(Finding::RefusedId), Finding::RefusedId) => {}
        (Some(Finding::RepeatCreated { count, .. }), Finding::RepeatCreated { .. }) => *count += 1,
        _ => lessons.push(lesson),
    }
}

fn has_assigned_id(it: &Sent, item: &Item) -> bool {
    it.pick.with_id && it.payload.id(it.pick.position).is_some_and(|id| item.has_id(&id))
}

fn rule(attempt: &mut Attempt, it: &Sent, item: &Item) {
    let position = it.pick.position;
    let failure = || Failure::relayed(item.status, item.error.map_or("{}", |error| error.get()));
    let standing = &mut attempt.progress.standings[position];
    standing.maybe_written |= matches!(it.verdict, Verdict::Unknown(_));
    standing.is_overtaken = it.is_overtaken;
    match (it.fate, it.verdict) {
        (Fate::Retry, verdict) => attempt.retry(position, verdict, failure),
        (_, Verdict::Stored) => attempt.progress.end(position, Ending::Stored, success(it, item)),
        (Fate::Superseded, _) => {
            let own =
                Failure::own(409, "bulkweir_superseded_exception", SUPERSEDED, Some(&failure()));
            attempt.progress.fail(it.payload, position, Ending::Refused, &own);
        }
        (Fate::End, verdict) if standing.maybe_written || verdict == Verdict::TooLarge => {
            attempt.fail(position, verdict, &failure());
        }
        (Fate::End, Verdict::NotWritten(_)) => {
            attempt.progress.end(position, Ending::NotWritten, item.raw.as_bytes().into());
        }
        (Fate::End, _) => attempt.progress.end(position, Ending::Refused, refusal(it, item)),
    }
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
    if item.status == 409 {
        let mut created = Vec::new();
        let id = it.payload.id(it.pick.position).unwrap_or_default();
        let index = item.index_name().unwrap_or_default();
        write_created(&mut created, it.action().op, &index, &String::from_utf8_lossy(&id));
        return created.into();
    }
    if item.result == Some("updated") && has_assigned_id(it, item) {
        let created = item.raw.replacen(r#""result":"updated""#, r#""result":"created""#, 1);
        return created.replacen(r#""status":200"#, r#""status":201"#, 1).into_bytes().into();
    }
    item.raw.as_bytes().into()
}
