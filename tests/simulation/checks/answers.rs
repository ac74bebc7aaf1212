//! True answers: one for each action, and each says what the node did.

use bulkweir::client::ItemErrors;

use crate::actions::{Action, Flaw, Kind, tags_in};
use crate::cluster;
use crate::driver::Trip;
use crate::history::{History, Place, Write};
use crate::seeds::Findings;
use crate::told::{Claim, SUPERSEDED, Told};

pub fn check(history: &History, findings: &mut Findings) {
    for call in 0..history.calls.len() {
        check_form(history, call, findings);
    }
    for (place, action) in history.places() {
        let call = &history.calls[place.call];
        match call.claim(place.position) {
            Claim::Stored => check_success(history, place, findings),
            Claim::Dropped | Claim::NotApplied => check_denial(history, place, findings),
            Claim::Unknown => {}
        }
        check_ownership(history, place, findings);
        let trips = || history.trace(place).trips.iter().map(|trip| &history.trips[*trip]);
        let is_wanted = |sent| {
            history.trace(place).places.iter().any(|it| history.calls[it.call].is_open_at(sent))
        };
        findings.require(
            "nothing is sent once its client has been answered or has left",
            trips().all(|trip| is_wanted(trip.sent)),
            || history.tell(place),
        );
        findings.require(
            "an action reaches the node as its client wrote it",
            history.writes_of(place).all(|write| is_faithful(action, write)),
            || history.tell(place),
        );
    }
}

fn check_form(history: &History, number: usize, findings: &mut Findings) {
    let call = &history.calls[number];
    let story = || history.tell(Place { call: number, position: 0 });
    let is_answered_once = match call.left {
        Some(left) => call.answers.len() <= 1 && call.answered().is_none_or(|at| at <= left),
        None => call.answers.len() == 1,
    };
    findings.require("a request gets one answer", is_answered_once, story);

    if call.told() == Some(&Told::Incomplete) {
        check_resend_is_needed(history, number, findings);
    }

    // An opaque request gets the cluster's reply as it came, even a damaged one.
    let Some(Told::Items { errors, items }) = call.told().filter(|_| !call.is_passthrough) else {
        return;
    };
    let is_in_step = items.len() == call.actions.len()
        && items.iter().zip(&call.actions).all(|(item, action)| {
            item.op == action.op() && action.id.is_none_or(|id| item.id == Some(id.to_string()))
        });
    findings.require("one item for each action, in order, under its op", is_in_step, story);
    let has_errors = items.iter().any(|item| item.error.is_some());
    findings.require("`errors` agrees with the items", *errors == Some(has_errors), story);
}

/// A re-send can make second copies, so only a client that would lose data on items is asked for one.
fn check_resend_is_needed(history: &History, call: usize, findings: &mut Findings) {
    let item_errors = history.shipper(call).client.profile.item_errors;
    let mut scripts = history.places_of(call).filter(|it| history.action(*it).kind == Kind::Script);
    let ran_script = scripts.any(|place| history.writes_of(place).next().is_some());
    let is_harmless = |place| {
        let action = history.action(place);
        // Twins cannot be told apart at the node.
        history.trace(place).events > 1
            || history.writes_of(place).all(|write| match action.id {
                Some(_) => action.is_idempotent(),
                None => !write.at_node.generated_id,
            })
    };
    findings.require(
        "a request with no outcome in doubt is refused whole only if a re-send is harmless",
        item_errors == ItemErrors::Drops
            || !history.trips_of_call(call).all(Trip::is_certain)
            || history.places_of(call).all(is_harmless),
        || history.tell(Place { call, position: 0 }),
    );
    findings.require(
        "a request that was partly written is refused whole only to avoid a loss",
        item_errors != ItemErrors::Retries && (item_errors == ItemErrors::Drops || !ran_script),
        || history.tell(Place { call, position: 0 }),
    );
}

fn check_success(history: &History, place: Place, findings: &mut Findings) {
    let call = &history.calls[place.call];
    let item = call.told().and_then(|told| told.item(place.position)).unwrap();
    // The write may be that of an earlier send, whose id this one has borrowed.
    let mut writes = history.trace(place).writes.iter().map(|write| &history.writes[*write]);
    let is_stored =
        writes.any(|it| Some(&it.id) == item.id.as_ref() && Some(it.at_node.at) <= call.answered());
    findings.require("an acknowledged action is stored", is_stored, || history.tell(place));
    findings.require(
        "an id-less action is acknowledged as created",
        history.action(place).id.is_some()
            || (item.status, item.result.as_deref()) == (201, Some("created")),
        || history.tell(place),
    );
}

/// A pipeline's verdict goes to the action that it was about, and never to another request.
fn check_ownership(history: &History, place: Place, findings: &mut Findings) {
    let (call, action) = (&history.calls[place.call], history.action(place));
    let Some(item) = call.told().and_then(|told| told.item(place.position)) else { return };
    let may_be_permuted = call.may_be_permuted(history.shipper(place.call).client.profile.hold);
    let is_own = |flaw| action.flaw == Some(flaw) || (may_be_permuted && call.has_flaw(flaw));
    if call.claim(place.position) == Claim::Dropped {
        findings.require("only a dropped action is told `noop`", is_own(Flaw::Dropped), || {
            history.tell(place)
        });
    }
    if item.error.as_deref() == Some("fail_processor_exception") {
        let quoted = tags_in(item.reason.as_deref().unwrap_or_default().as_bytes()).next();
        findings.require(
            "a pipeline's error goes to an action that failed, in the request that it quotes",
            is_own(Flaw::PipelineFails)
                && quoted.is_none_or(|tag| call.actions.iter().any(|it| it.tag == tag)),
            || history.tell(place),
        );
    }
}

fn check_denial(history: &History, place: Place, findings: &mut Findings) {
    let call = &history.calls[place.call];
    // Twins cannot be told apart at the node, so their copies are counted instead.
    if history.trace(place).events > 1 {
        return;
    }
    findings.require(
        "an action that is answered as refused or not written was never applied",
        history.writes_of(place).next().is_none(),
        || history.tell(place),
    );
    if call.told().and_then(|told| told.error(place.position)) == Some(SUPERSEDED) {
        findings.require(
            "a superseded action's document was replaced by a later action",
            history.writes.iter().any(|write| supersedes(history, write, place)),
            || history.tell(place),
        );
    }
}

fn supersedes(history: &History, write: &Write, earlier: Place) -> bool {
    let later = history.traces[&write.tag].places[0];
    let document = |action: &Action| (cluster::concrete(action.target), action.id);
    // Requests that name a document differently are in no order but that of their batch.
    let is_behind = || {
        let tags = &history.cargo[write.trip];
        let position = |place| tags.iter().position(|tag| *tag == history.action(place).tag);
        position(earlier).is_some() && position(earlier) < position(later)
    };
    matches!(history.action(later).kind, Kind::Index | Kind::Delete)
        && document(history.action(later)) == document(history.action(earlier))
        && is_behind()
}

fn is_faithful(action: &Action, write: &Write) -> bool {
    let seen = &write.at_node.action;
    seen.op.name() == action.op()
        && seen.index.as_deref() == Some(cluster::concrete(action.target))
        && action.id.is_none_or(|id| write.id == id.to_string())
        && seen.source == action.source()
}
