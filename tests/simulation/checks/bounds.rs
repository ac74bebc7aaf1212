//! Bounded: limits are kept, holds end when they should, the counts add up, and nothing is left.

use std::time::{Duration, Instant};

use bulkweir::client::ItemErrors;
use bulkweir::stats::Snapshot;

use crate::actions::tags_in;
use crate::driver::{Return, Trip};
use crate::faults::QUEUE_FULL;
use crate::history::{History, Place};
use crate::seeds::Findings;
use crate::told::{Claim, Told};

/// How long the engine may take to notice that a hold has run out.
const NOTICE_TIME: Duration = Duration::from_millis(120);
/// An id with its key, quotes and comma.
const ID_BYTES: usize = r#""_id":"","#.len() + bulkweir::bulk::ID_LEN;
/// No remembered id can take less: the id, two fingerprints, a time and a name.
const REMEMBERED_ID_BYTES: usize = 100;

pub fn check(history: &History, findings: &mut Findings) {
    check_batches(history, findings);
    check_patience(history, findings);
    check_holds_end(history, findings);
    let peak = history.peak_remembered_ids;
    findings.require(
        "remembered ids stay within their memory",
        peak * REMEMBERED_ID_BYTES <= history.limits.resend_bytes,
        || format!("{peak} ids under {:?}", history.limits),
    );
    let last = &history.last_snapshot;
    let Snapshot {
        batches_in_flight, open_requests, lanes, ordered_documents, remembered_ids, ..
    } = *last;
    findings.require(
        "all queues and tables drain after healing",
        history.came_to_rest
            && batches_in_flight + open_requests + lanes + ordered_documents + remembered_ids == 0,
        || format!("at rest: {}, {last:?}", history.came_to_rest),
    );
    if history.came_to_rest {
        check_counters(history, findings);
    }
}

fn is_out_at(trip: &Trip, at: Instant) -> bool {
    trip.sent <= at && trip.back.as_ref().is_none_or(|(back, _)| at < *back)
}

fn check_batches(history: &History, findings: &mut Findings) {
    let limits = &history.limits;
    let mut out: Vec<&Trip> = Vec::new();
    for (number, trip) in history.trips.iter().enumerate() {
        let story =
            || format!("batch {number} at {:?} under {limits:?}", trip.sent - history.start);
        findings.require(
            "a merged batch stays within the batch size",
            trip.requests == 1
                || trip.request.body.len() <= limits.batch_bytes.end() + trip.actions * ID_BYTES,
            story,
        );
        if trip.request.query() == "refresh=wait_for" {
            findings.require("a wait for a refresh goes alone", trip.requests == 1, story);
            continue;
        }
        out.push(trip);
        out.retain(|it| is_out_at(it, trip.sent));
        let is_within = out.len() <= *limits.in_flight.end();
        findings.require("batches in flight stay within the limit", is_within, story);
    }
}

fn hold_ends(history: &History, call: usize) -> Instant {
    let own = history.calls[call].arrived + history.shipper(call).client.profile.hold;
    history.last_call.map_or(own, |last_call| own.min(last_call))
}

fn check_patience(history: &History, findings: &mut Findings) {
    for (place, action) in history.places() {
        let call = &history.calls[place.call];
        let Some((answered, told)) = call.answers.first() else { continue };
        // An action with an id may be overtaken, and an opaque request's items are not read.
        let has_timeout = history.shipper(place.call).head.uri.query() == Some("timeout=1s");
        let is_retriable = action.id.is_none() && !call.is_passthrough && !has_timeout;
        let may_be_overtaken = call.actions.iter().any(|action| action.id.is_some())
            && history.shipper(place.call).client.profile.item_errors == ItemErrors::Drops;
        let is_given_up = match told {
            // The end of the URL's own timeout is not waited out, nor is an overtaken action retried.
            Told::Refused => {
                !((has_timeout || may_be_overtaken)
                    && history.trips_of_call(place.call).any(|it| it.status() == Some(200)))
            }
            // It also follows at once on an outcome that the proxy may not repeat.
            Told::Incomplete => is_retriable && has_met_only_rejections(history, place.call),
            _ => {
                is_retriable
                    && told.status(place.position) == 429
                    && !history.trips_of(place).any(Trip::is_turned_down)
            }
        };
        findings.require(
            "the proxy does not give up before the hold has run out",
            !is_given_up || *answered >= hold_ends(history, place.call),
            || history.tell(place),
        );
    }
}

fn has_met_only_rejections(history: &History, call: usize) -> bool {
    history.calls[call].actions.iter().all(|action| action.id.is_none())
        && history.trips_of_call(call).all(|trip| trip.is_certain() && !trip.is_turned_down())
}

/// When the cluster turns a batch away, whatever is past its hold and not on the wire is answered.
/// A rejection may be one target's own, so it need only end the holds of that target's writers.
fn check_holds_end(history: &History, findings: &mut Findings) {
    let is_turned_away = |how: &Return| match how {
        Return::Replied(reply) => {
            reply.status == 429
                && memchr::memmem::find(&reply.body, QUEUE_FULL.2.as_bytes()).is_some()
        }
        how => *how == Return::NeverSent,
    };
    for trip in &history.trips {
        let Some(&(at, ref how)) = trip.back.as_ref().filter(|(_, how)| is_turned_away(how)) else {
            continue;
        };
        let tags: Vec<_> = tags_in(&trip.request.body).collect();
        let read = history.calls.iter().filter(|call| !call.is_passthrough);
        let sent = read.flat_map(|call| &call.actions).filter(|it| tags.contains(&it.tag));
        let rejecting: Vec<_> = sent.map(|action| action.target).collect();
        for (number, call) in history.calls.iter().enumerate() {
            let is_concerned = *how == Return::NeverSent
                || (!call.is_passthrough
                    && call.actions.iter().any(|it| rejecting.contains(&it.target)));
            if !is_concerned || !call.is_open_at(at) || at < hold_ends(history, number) {
                continue;
            }
            let is_awaited = history.trips_of_call(number).any(|trip| {
                trip.sent <= at + NOTICE_TIME
                    && trip.back.as_ref().is_none_or(|(back, _)| at < *back)
            });
            findings.require(
                "holds end under pressure",
                is_awaited || !call.is_open_at(at + NOTICE_TIME),
                || history.tell(Place { call: number, position: 0 }),
            );
        }
    }
}

fn check_counters(history: &History, findings: &mut Findings) {
    let counters = &history.metrics;
    let [mut sent, mut departed, mut stored, mut unknown, mut refused_whole] = [0; 5];
    for (place, _) in history.places().filter(|(it, _)| !history.calls[it.call].is_passthrough) {
        let call = &history.calls[place.call];
        sent += 1;
        match (call.told(), call.claim(place.position)) {
            (None, _) => departed += 1,
            (Some(Told::Refused | Told::Incomplete), _) => refused_whole += 1,
            (_, Claim::Stored | Claim::Dropped) => stored += 1,
            (_, Claim::Unknown) => unknown += 1,
            (_, Claim::NotApplied) => {}
        }
    }
    let answered = counters.get("requests itemised")
        + counters.get("requests relayed")
        + counters.get("requests refused")
        + counters.get("requests unknown");
    let ended = counters.get("actions stored")
        + counters.get("actions refused")
        + counters.get("actions not_written")
        + counters.get("actions unknown");
    let adds_up = counters.get("received_requests") == history.calls.len() as u64
        && counters.get("received_requests") == answered + counters.get("requests departed")
        && answered == history.calls.iter().filter(|call| call.told().is_some()).count() as u64
        && (counters.get("received_actions"), counters.get("actions departed")) == (sent, departed)
        && counters.get("received_actions") == ended + counters.get("actions departed")
        // A harmless refusal hides from the client what was stored or is in doubt.
        && (stored..=stored + refused_whole).contains(&counters.get("actions stored"))
        && (unknown..=unknown + refused_whole).contains(&counters.get("actions unknown"))
        && counters.get("batches") == history.trips.len() as u64
        && counters.get("sent_actions") == history.trips.iter().map(|trip| trip.actions as u64).sum::<u64>();
    findings.require("the counters add up", adds_up, || {
        format!(
            "{sent} sent, {departed} departed, {stored} stored, {unknown} unknown: {counters:?}"
        )
    });
}
