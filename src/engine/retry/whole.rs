//! Decisions for a batch that got no items back: one error for all of it, or no reply.

use std::sync::Arc;

use http::StatusCode;

use super::attempt::Attempt;
use super::decisions::{RetryDecision, Sent, decide_retries};
use super::report::Report;
use super::rules::{classify_error, classify_single, classify_whole};
use super::shape::choose_shape;
use crate::bulk::{CallError, Failure, Reply};
use crate::engine::batch::Batch;
use crate::engine::progress::{ActionOutcome, FailedAs};
use crate::engine::verdict::{RetryCause, UnknownCause, Verdict};
use crate::request::{Kind, Response};

/// An error that is copied into every item must not multiply the reply's size.
const MAX_ERROR_BYTES: usize = 4096;

struct BatchFailure {
    verdict: Verdict,
    failure: Failure,
    reply: Option<Arc<Reply>>,
}

impl BatchFailure {
    /// Whether the cluster itself has refused the batch for something in its body.
    fn is_about_body(&self) -> bool {
        let is_from_parser =
            |reply: &Reply| matches!(reply.status.as_u16(), 400 | 500) && reply.error().is_some();
        self.verdict == Verdict::Suspect && self.reply.as_deref().is_some_and(is_from_parser)
    }

    fn new(batch: &Batch, result: Result<Reply, CallError>, sent_bytes: usize) -> Self {
        let mut reply = match result {
            Ok(reply) => reply,
            Err(error) => {
                let failure =
                    Failure::own(503, "bulkweir_unreachable_exception", &error.to_string(), None);
                return Self { verdict: classify_error(&error), failure, reply: None };
            }
        };
        let verdict = match batch.first().kind {
            Kind::PassthroughSingle => {
                classify_single(&reply, batch.first().route.endpoint.timeout.is_some())
            }
            _ if reply.status == StatusCode::OK => Verdict::Stored,
            _ => classify_whole(&reply, sent_bytes),
        };
        if batch.requests() > 1 {
            reply.headers = batch.shareable(&reply.headers);
        }
        Self { verdict, failure: failure_of(&reply), reply: Some(Arc::new(reply)) }
    }
}

fn failure_of(reply: &Reply) -> Failure {
    // Shippers retry a whole request after most statuses, but an item only after these.
    let status = match reply.status.as_u16() {
        status @ (429 | 500..) => status,
        _ => 503,
    };
    let error = (!reply.status.is_success()).then(|| reply.error()).flatten();
    match error.filter(|error| error.get().len() <= MAX_ERROR_BYTES) {
        Some(error) => Failure::relayed(status, error.get()),
        None => {
            let reason = format!("the cluster, or a gateway before it, answered {}", reply.status);
            Failure::own(status, "bulkweir_upstream_exception", &reason, None)
        }
    }
}

pub fn decide(batch: Batch, result: Result<Reply, CallError>) -> Report {
    let (sent_bytes, was_as_received) = (batch.bytes(), batch.is_as_received());
    let whole = BatchFailure::new(&batch, result, sent_bytes);
    // A document that is refused has been served, as it would have been in a bulk.
    let is_served = whole.verdict == Verdict::Stored
        || (whole.verdict == Verdict::Refused
            && batch.first().is_passthrough_single()
            && !whole.reply.as_deref().is_some_and(Reply::refuses_credentials));
    let mut report = Report::new(&batch);
    report.verdict = Some(if is_served { Verdict::Stored } else { whole.verdict });
    report.sent_bytes = sent_bytes;
    report.served = f64::from(u8::from(is_served));
    let rejection = whole.verdict.retry_cause().filter(|_| whole.verdict.is_rejection());
    if is_served || rejection.is_some() {
        report.note_all_targets(&batch, is_served, rejection);
    }

    let attempts = Attempt::all(&batch.entries, &batch.terms, batch.progress);
    let mut sent = Sent::all(&batch.entries, whole.verdict);
    decide_retries(&mut sent, &attempts);

    let mut sent = &sent[..];
    for mut attempt in attempts {
        let own = sent.split_off(..attempt.entry.len()).unwrap_or_default();
        // The whole cluster waits for something, as for a master. Direct, it would wait longer.
        attempt.progress.waits_for_shards |= whole.reply.is_some()
            && matches!(
                whole.verdict,
                Verdict::NotWritten(RetryCause::Unavailable)
                    | Verdict::Unknown(UnknownCause::NoPrimary)
            );
        let response = match attempt.payload().kind {
            Kind::PassthroughSingle => record_single(&mut attempt, &whole, &own[0]),
            Kind::PassthroughBulk => record_passthrough(&mut attempt, &whole),
            _ if is_own_error(&attempt, &whole) => {
                relay_own_error(&mut attempt, &whole, was_as_received)
            }
            _ => {
                record_each(&mut attempt, &whole, own);
                None
            }
        };
        report.results.push(match response {
            Some(response) => attempt.answer(response),
            None => attempt.conclude(FailedAs::Request),
        });
    }
    report
}

/// A passthrough request cannot be split or repeated, so it is retried only if nothing was written.
fn record_passthrough(attempt: &mut Attempt, whole: &BatchFailure) -> Option<Response> {
    match (whole.verdict, &whole.reply) {
        (Verdict::NotWritten(_), _) => {
            attempt.note_reason(whole.verdict);
            attempt.progress.setbacks.insert(0, whole.failure.clone());
            None
        }
        (_, None) => Some(Response::Unknown(Failure::unknown(Some(&whole.failure)))),
        (_, Some(reply)) => Some(Response::Relayed(reply.clone())),
    }
}

fn record_single(attempt: &mut Attempt, whole: &BatchFailure, sent: &Sent) -> Option<Response> {
    attempt.note_setback(0, FailedAs::Request, || whole.failure.clone());
    let state = &mut attempt.progress.states[0];
    let was_in_doubt = state.maybe_written;
    state.maybe_written |= matches!(whole.verdict, Verdict::Unknown(_));
    if sent.decision == RetryDecision::Retry {
        attempt.retry(0, whole.verdict);
        return None;
    }
    let outcome = match whole.verdict {
        Verdict::Stored => ActionOutcome::Stored,
        _ if state.maybe_written => ActionOutcome::Unknown,
        _ => ActionOutcome::Refused,
    };
    attempt.progress.end(0, outcome, Box::default());
    match outcome {
        ActionOutcome::Unknown if was_in_doubt || whole.reply.is_none() => {
            Some(choose_shape(attempt.payload(), &attempt.progress, None))
        }
        _ => record_passthrough(attempt, whole),
    }
}

/// Whether the reply is what this request would have got direct, as far as can be told.
fn is_own_error(attempt: &Attempt, whole: &BatchFailure) -> bool {
    let is_bad_request =
        || whole.reply.as_ref().is_some_and(|it| it.status == StatusCode::BAD_REQUEST);
    let concerns_it = match whole.verdict {
        Verdict::Refused => true,
        Verdict::Suspect => attempt.batch_requests == 1,
        Verdict::Unknown(UnknownCause::ServerError) => {
            attempt.batch_requests == 1 && is_bad_request()
        }
        _ => false,
    };
    concerns_it && !attempt.progress.may_have_written()
}

/// An id can change where the cluster finds a fault in a body, so the last word on that goes to the
/// client's own bytes. Any other error says nothing against the ids, and they stay.
fn relay_own_error(
    attempt: &mut Attempt,
    whole: &BatchFailure,
    was_as_received: bool,
) -> Option<Response> {
    let reply = whole.reply.clone()?;
    let may_go_as_received = attempt.payload().ids.borrowed.is_empty()
        && attempt.progress.max_bytes.is_none()
        && attempt.progress.is_untouched();
    if whole.is_about_body() && may_go_as_received && !was_as_received {
        let progress = &mut attempt.progress;
        progress.states.iter_mut().for_each(|state| state.without_id = true);
        (progress.max_batch_requests, progress.max_actions) = (Some(1), None);
        return None;
    }
    let payload = attempt.payload();
    let url =
        payload.original().map_or(&*payload.route.endpoint.path_and_query, |it| &it.path_and_query);
    Some(Response::Relayed(reply.for_call_to(url).map_or(reply, Arc::new)))
}

/// A request of which a part may be stored cannot be refused whole any more. So the rest goes in halves,
/// until the action that is to blame is alone.
fn bisect(attempt: &mut Attempt, whole: &BatchFailure, sent: &[Sent]) {
    match sent {
        [only] => {
            let status = whole.reply.as_ref().map_or(400, |reply| reply.status.as_u16());
            let failure = Failure { status, ..whole.failure.clone() };
            attempt.fail(only.position, whole.verdict, &failure);
        }
        _ => sent.iter().for_each(|it| attempt.retry(it.position, Verdict::Unmatched)),
    }
}

fn record_each(attempt: &mut Attempt, whole: &BatchFailure, sent: &[Sent]) {
    if attempt.batch_requests == 1 && whole.is_about_body() {
        return bisect(attempt, whole, sent);
    }
    for it in sent {
        let position = it.position;
        attempt.progress.states[position].maybe_written |=
            matches!(it.verdict, Verdict::Unknown(_));
        if it.verdict != Verdict::TooLarge {
            attempt.note_setback(position, FailedAs::Request, || whole.failure.clone());
        }
        match it.decision {
            RetryDecision::Retry => attempt.retry(position, it.verdict),
            _ => attempt.fail(position, it.verdict, &whole.failure),
        }
    }
}
