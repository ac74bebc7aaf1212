//! Rulings for a batch that got no items back.

use std::sync::Arc;

use http::StatusCode;

use super::attempt::Attempt;
use super::decisions::{RetryDecision, Sent, make_safe};
use super::progress::{ActionOutcome, FailedAs};
use super::shape;
use super::verdict::{RetryCause, UnknownCause, Verdict, classify_single, classify_whole};
use super::{Delivery, Report};
use crate::bulk::{Failure, Reply};
use crate::engine::answer::Outcome;
use crate::engine::batch::Batch;
use crate::engine::capacity::Signal;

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

    fn new(batch: &Batch, delivery: Delivery, sent_bytes: usize) -> Self {
        let unreachable = |verdict, cause: String| {
            let failure = Failure::own(503, "bulkweir_unreachable_exception", &cause, None);
            Self { verdict, failure, reply: None }
        };
        match delivery {
            Delivery::NeverSent(cause) => {
                unreachable(Verdict::NotWritten(RetryCause::Unavailable), cause)
            }
            Delivery::MaybeSent(unknown, cause) => unreachable(Verdict::Unknown(unknown), cause),
            Delivery::Replied(mut reply) => {
                let payload = &batch.ranges[0].payload;
                let verdict = match reply.status {
                    _ if payload.is_passthrough_single() => {
                        classify_single(&reply, payload.route.endpoint.timeout.is_some())
                    }
                    StatusCode::OK => Verdict::Stored,
                    _ => classify_whole(&reply, sent_bytes),
                };
                let failure = failure_of(&reply);
                if batch.requests() > 1 {
                    reply.headers = batch.shareable(&reply.headers);
                }
                Self { verdict, failure, reply: Some(Arc::new(reply)) }
            }
        }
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

pub fn classify(batch: Batch, delivery: Delivery) -> Report {
    let (sent_bytes, was_as_received) = (batch.body().remaining_bytes(), batch.is_as_received());
    let whole = BatchFailure::new(&batch, delivery, sent_bytes);
    // A document that is refused has been served, as it would have been in a bulk.
    let is_served = whole.verdict == Verdict::Stored
        || (whole.verdict == Verdict::Refused
            && batch.ranges[0].payload.is_passthrough_single()
            && !whole.reply.as_deref().is_some_and(Reply::refuses_credentials));
    let signal = if is_served { Signal::Served } else { Signal::of(whole.verdict, sent_bytes) };
    let mut report = Report::new(&batch, signal);
    report.served = f64::from(u8::from(is_served));
    report.may_be_running = whole.verdict == Verdict::Unknown(UnknownCause::StillRunning);

    let batch_requests = batch.requests();
    let mut attempts = Attempt::all(batch.entries, &batch.ranges);
    let mut sent = Sent::all(&batch.ranges, whole.verdict);
    for it in &mut sent {
        if attempts[it.part].is_worth_retrying(whole.verdict) {
            it.decision = RetryDecision::Retry;
        }
    }
    make_safe(&mut sent);

    let mut sent = sent.into_iter().peekable();
    for (part, mut attempt) in attempts.drain(..).enumerate() {
        let own: Vec<_> = std::iter::from_fn(|| sent.next_if(|it| it.part == part)).collect();
        let outcome = if attempt.payload().is_passthrough_single() {
            record_single(&mut attempt, &whole, &own[0])
        } else if attempt.payload().is_passthrough() {
            record_passthrough(&mut attempt, &whole)
        } else if is_own_error(&attempt, &whole, batch_requests) {
            relay_own_error(&mut attempt, &whole, was_as_received)
        } else if batch_requests == 1 && whole.is_about_body() {
            bisect(&mut attempt, &whole, &own);
            None
        } else {
            record_each(&mut attempt, &whole, &own);
            None
        };
        report.results.push(match outcome {
            Some(outcome) => attempt.answer(outcome),
            None => attempt.conclude(true),
        });
    }
    report
}

/// An opaque request cannot be cut or repeated, so it is retried only if nothing was written.
fn record_passthrough(attempt: &mut Attempt, whole: &BatchFailure) -> Option<Outcome> {
    match (whole.verdict, &whole.reply) {
        (Verdict::NotWritten(_), _) => {
            attempt.note_reason(whole.verdict);
            attempt.progress.setbacks.insert(0, whole.failure.clone());
            None
        }
        (_, None) => Some(Outcome::Unknown(Failure::unknown(Some(&whole.failure)))),
        (_, Some(reply)) => Some(Outcome::Relayed(reply.clone())),
    }
}

fn record_single(attempt: &mut Attempt, whole: &BatchFailure, sent: &Sent) -> Option<Outcome> {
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
            Some(shape::choose(attempt.payload(), &attempt.progress, None))
        }
        _ => record_passthrough(attempt, whole),
    }
}

/// Whether the reply is what this request would have got direct, as far as can be told.
fn is_own_error(attempt: &Attempt, whole: &BatchFailure, batch_requests: usize) -> bool {
    let is_bad_request =
        || whole.reply.as_ref().is_some_and(|it| it.status == StatusCode::BAD_REQUEST);
    let concerns_it = match whole.verdict {
        Verdict::Refused => true,
        Verdict::Suspect => batch_requests == 1,
        Verdict::Unknown(UnknownCause::ServerError) => batch_requests == 1 && is_bad_request(),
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
) -> Option<Outcome> {
    let reply = whole.reply.clone()?;
    let may_go_as_received = attempt.payload().borrowed.is_empty()
        && attempt.progress.max_bytes.is_none()
        && attempt.progress.is_untouched();
    if whole.is_about_body() && may_go_as_received && !was_as_received {
        let progress = &mut attempt.progress;
        progress.states.iter_mut().for_each(|state| state.without_id = true);
        (progress.max_batch_requests, progress.max_actions) = (1, None);
        return None;
    }
    Some(Outcome::Relayed(reply))
}

/// A request of which a part may be stored cannot be refused whole any more. So the rest goes in halves,
/// until the action that is to blame is alone.
fn bisect(attempt: &mut Attempt, whole: &BatchFailure, sent: &[Sent]) {
    match sent {
        [only] => {
            let status = whole.reply.as_ref().map_or(400, |reply| reply.status.as_u16());
            let failure = Failure { status, ..whole.failure.clone() };
            attempt.fail(only.action_ref.position, whole.verdict, &failure);
        }
        _ => sent.iter().for_each(|it| attempt.retry(it.action_ref.position, Verdict::Unmatched)),
    }
}

fn record_each(attempt: &mut Attempt, whole: &BatchFailure, sent: &[Sent]) {
    for it in sent {
        let position = it.action_ref.position;
        attempt.progress.states[position].maybe_written |=
            matches!(it.verdict, Verdict::Unknown(_));
        if it.verdict != Verdict::TooLarge {
            attempt.note_setback(position, FailedAs::Request, || whole.failure.clone());
        }
        match it.decision {
            RetryDecision::Retry => attempt.retry(position, it.verdict),
            RetryDecision::End | RetryDecision::Superseded => {
                attempt.fail(position, it.verdict, &whole.failure)
            }
        }
    }
}
