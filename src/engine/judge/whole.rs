//! Rulings for a batch that got no items back.

use std::sync::Arc;

use http::StatusCode;

use super::attempt::Attempt;
use super::fates::{Fate, Sent, make_safe};
use super::{Delivery, Report};
use crate::bulk::Reply;
use crate::engine::answer::Outcome;
use crate::engine::batch::Batch;
use crate::engine::failure::Failure;
use crate::engine::limiter::Signal;
use crate::engine::progress::{Ending, FailedAs};
use crate::engine::shape;
use crate::engine::verdict::{Doubt, Pressure, Verdict, judge_single, judge_whole};

/// An error that is copied into every item must not multiply the reply's size.
const MAX_ERROR_BYTES: usize = 4096;

struct Trip {
    verdict: Verdict,
    failure: Failure,
    reply: Option<Arc<Reply>>,
}

impl Trip {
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
                unreachable(Verdict::NotWritten(Pressure::Unavailable), cause)
            }
            Delivery::MaybeSent(doubt, cause) => unreachable(Verdict::Unknown(doubt), cause),
            Delivery::Replied(mut reply) => {
                let payload = &batch.excerpts[0].payload;
                let verdict = match reply.status {
                    _ if payload.is_lone_single() => {
                        judge_single(&reply, payload.route.endpoint.timeout.is_some())
                    }
                    StatusCode::OK => Verdict::Stored,
                    _ => judge_whole(&reply, sent_bytes),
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

pub(super) fn judge(batch: Batch, delivery: Delivery) -> Report {
    let (sent_bytes, was_as_received) = (batch.body().remaining_bytes(), batch.is_as_received());
    let trip = Trip::new(&batch, delivery, sent_bytes);
    // A document that is refused has been served, as it would have been in a bulk.
    let is_served = trip.verdict == Verdict::Stored
        || (trip.verdict == Verdict::Refused
            && batch.excerpts[0].payload.is_lone_single()
            && !trip.reply.as_deref().is_some_and(Reply::refuses_credentials));
    let signal = if is_served { Signal::Served } else { Signal::of(trip.verdict, sent_bytes) };
    let mut report = Report::new(&batch, signal);
    report.served = f64::from(u8::from(is_served));
    report.may_be_running = trip.verdict == Verdict::Unknown(Doubt::StillRunning);

    let company = batch.requests();
    let mut attempts = Attempt::all(batch.passengers, &batch.excerpts);
    let mut sent = Sent::all(&batch.excerpts, trip.verdict);
    for it in &mut sent {
        if attempts[it.part].is_worth_retrying(trip.verdict) {
            it.fate = Fate::Retry;
        }
    }
    make_safe(&mut sent);

    let mut sent = sent.into_iter().peekable();
    for (part, mut attempt) in attempts.drain(..).enumerate() {
        let own: Vec<_> = std::iter::from_fn(|| sent.next_if(|it| it.part == part)).collect();
        let outcome = if attempt.payload().is_lone_single() {
            rule_single(&mut attempt, &trip, &own[0])
        } else if attempt.payload().is_opaque() {
            rule_opaque(&mut attempt, &trip)
        } else if is_own_error(&attempt, &trip, company) {
            relay_own_error(&mut attempt, &trip, was_as_received)
        } else if company == 1 && trip.is_about_body() {
            find_culprit(&mut attempt, &trip, &own);
            None
        } else {
            rule_each(&mut attempt, &trip, &own);
            None
        };
        report.rulings.push(match outcome {
            Some(outcome) => attempt.answer(outcome),
            None => attempt.conclude(true),
        });
    }
    report
}

/// An opaque request cannot be cut or repeated, so it is retried only if nothing was written.
fn rule_opaque(attempt: &mut Attempt, trip: &Trip) -> Option<Outcome> {
    match (trip.verdict, &trip.reply) {
        (Verdict::NotWritten(_), _) => {
            attempt.note_reason(trip.verdict);
            attempt.progress.setbacks.insert(0, trip.failure.clone());
            None
        }
        (_, None) => Some(Outcome::Unknown(Failure::unknown(Some(&trip.failure)))),
        (_, Some(reply)) => Some(Outcome::Relayed(reply.clone())),
    }
}

fn rule_single(attempt: &mut Attempt, trip: &Trip, sent: &Sent) -> Option<Outcome> {
    attempt.note_setback(0, FailedAs::Request, || trip.failure.clone());
    let standing = &mut attempt.progress.standings[0];
    let was_in_doubt = standing.maybe_written;
    standing.maybe_written |= matches!(trip.verdict, Verdict::Unknown(_));
    if sent.fate == Fate::Retry {
        attempt.retry(0, trip.verdict);
        return None;
    }
    let ending = match trip.verdict {
        Verdict::Stored => Ending::Stored,
        _ if standing.maybe_written => Ending::Unknown,
        _ => Ending::Refused,
    };
    attempt.progress.end(0, ending, Box::default());
    match ending {
        Ending::Unknown if was_in_doubt || trip.reply.is_none() => {
            Some(shape::choose(attempt.payload(), &attempt.progress, None))
        }
        _ => rule_opaque(attempt, trip),
    }
}

/// Whether the reply is what this request would have got direct, as far as can be told.
fn is_own_error(attempt: &Attempt, trip: &Trip, company: usize) -> bool {
    let is_bad_request =
        || trip.reply.as_ref().is_some_and(|it| it.status == StatusCode::BAD_REQUEST);
    let concerns_it = match trip.verdict {
        Verdict::Refused => true,
        Verdict::Suspect => company == 1,
        Verdict::Unknown(Doubt::ServerError) => company == 1 && is_bad_request(),
        _ => false,
    };
    concerns_it && !attempt.progress.may_have_written()
}

/// An id can change where the cluster finds a fault in a body, so the last word on that goes to the
/// client's own bytes. Any other error says nothing against the ids, and they stay.
fn relay_own_error(attempt: &mut Attempt, trip: &Trip, was_as_received: bool) -> Option<Outcome> {
    let reply = trip.reply.clone()?;
    let may_go_as_received = attempt.payload().borrowed.is_empty()
        && attempt.progress.max_bytes.is_none()
        && attempt.progress.is_untouched();
    if trip.is_about_body() && may_go_as_received && !was_as_received {
        let progress = &mut attempt.progress;
        progress.standings.iter_mut().for_each(|standing| standing.without_id = true);
        (progress.max_company, progress.max_actions) = (1, None);
        return None;
    }
    Some(Outcome::Relayed(reply))
}

/// A request of which a part may be stored cannot be refused whole any more. So the rest goes in halves,
/// until the action that is to blame is alone.
fn find_culprit(attempt: &mut Attempt, trip: &Trip, sent: &[Sent]) {
    match sent {
        [only] => {
            let status = trip.reply.as_ref().map_or(400, |reply| reply.status.as_u16());
            let failure = Failure { status, ..trip.failure.clone() };
            attempt.fail(only.pick.position, trip.verdict, &failure);
        }
        _ => sent.iter().for_each(|it| attempt.retry(it.pick.position, Verdict::Unmatched)),
    }
}

fn rule_each(attempt: &mut Attempt, trip: &Trip, sent: &[Sent]) {
    for it in sent {
        let position = it.pick.position;
        attempt.progress.standings[position].maybe_written |=
            matches!(it.verdict, Verdict::Unknown(_));
        if it.verdict != Verdict::TooLarge {
            attempt.note_setback(position, FailedAs::Request, || trip.failure.clone());
        }
        match it.fate {
            Fate::Retry => attempt.retry(position, it.verdict),
            Fate::End | Fate::Superseded => attempt.fail(position, it.verdict, &trip.failure),
        }
    }
}
