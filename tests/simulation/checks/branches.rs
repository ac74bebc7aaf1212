//! Proof that the runs get to the rare cases. A check that never meets its case shows nothing.

use crate::actions::{Flaw, Kind};
use crate::cluster::{REFUSING, STEERED};
use crate::driver::{Return, Trip};
use crate::faults::NO_MODEL;
use crate::history::{History, Place};
use crate::seeds::Findings;
use crate::told::{Claim, SUPERSEDED, TOO_LARGE, Told};

pub fn count(history: &History, findings: &mut Findings) {
    let mut reach = |branch, is_taken| findings.reach(branch, is_taken);
    for (place, _) in history.places() {
        count_action(history, place, &mut reach);
    }
    for call in 0..history.calls.len() {
        count_call(history, call, &mut reach);
    }
    for (trip, tags) in history.trips.iter().zip(&history.cargo) {
        let is_merged = trip.requests > 1;
        let places = || tags.iter().map(|tag| history.traces[tag].places[0]);
        let follows = |first: Place, second: Place| {
            let document = |place| history.action(place).id.zip(Some(history.action(place).target));
            first.call < second.call
                && document(first).is_some()
                && document(first) == document(second)
        };
        reach("a batch is merged", is_merged);
        let target_sets = || places().map(|it| history.calls[it.call].actions[0].target);
        let is_mixed = is_merged && target_sets().min() != target_sets().max();
        let is_overtaken = |later: &Trip| {
            later.sent > trip.sent && trip.back.as_ref().is_some_and(|(back, _)| later.sent < *back)
        };
        reach("a batch merges requests for different targets", is_mixed);
        reach(
            "a request is repeated while its batch hangs",
            is_merged
                && places().any(|it| {
                    history.trace(it).events == 1 && history.trips_of(it).any(is_overtaken)
                }),
        );
        reach(
            "a batch waits only briefly for a dead shard",
            trip.request.query() == "timeout=100ms",
        );
        reach("a batch times out", matches!(trip.back, Some((_, Return::TimedOut))));
        reach(
            "two requests on one document share a batch",
            is_merged && places().any(|first| places().any(|second| follows(first, second))),
        );
    }
    reach("a remembered id has to make room", history.metrics.get("evicted_ids") > 0);
}

fn count_action(history: &History, place: Place, reach: &mut impl FnMut(&'static str, bool)) {
    let (call, action, trace) =
        (&history.calls[place.call], history.action(place), history.trace(place));
    let Some(told) = call.told().filter(|_| trace.events == 1 && !call.is_passthrough) else {
        return;
    };
    let (trips, writes) = (history.trips_of(place).count(), history.writes_of(place).count());
    let met =
        |wanted| history.trips_of(place).any(|it| it.requests > 1 && it.status() == Some(wanted));
    let error = told.error(place.position);
    let is_unnamed = action.id.is_none();
    match call.claim(place.position) {
        Claim::Stored => {
            let Some(first) = trace.writes.first().map(|it| &history.writes[*it]) else { return };
            let is_repeat =
                history.trips_of(place).any(|it| it.sent > history.trips[first.trip].sent);
            let is_assigned = is_unnamed && !first.at_node.generated_id;
            reach(
                "a repeated create meets its own 409",
                is_assigned && is_repeat && action.kind == Kind::Create,
            );
            reach("a repeated index overwrites its own copy", is_assigned && writes > 1);
            reach("a re-send is acknowledged for its first copy", is_assigned && writes == 0);
            reach("an action with the client's id is repeated", !is_unnamed && writes > 1);
            reach(
                "a script is retried after a rejection",
                action.kind == Kind::Script && trips > 1,
            );
            reach("a steered id is stored", is_assigned && action.target == STEERED);
            reach("a refused id is dropped", action.target == REFUSING && trips > 1);
            reach("an action is stored after a neighbour's 400", met(400));
            reach("an action is stored after its merged batch got 413", met(413));
            reach("an action is stored beside an oversized one", call.has_flaw(Flaw::Oversized));
        }
        Claim::Dropped => {
            let was_merged = history.trips_of(place).any(|trip| trip.requests > 1);
            reach("a dropped action is found in a merged batch", was_merged && trips == 1);
        }
        Claim::Unknown => {
            reach(
                "a partly written request is refused whole",
                *told == Told::Incomplete && writes > 0,
            );
            reach(
                "a script that ran is answered unknown",
                action.kind == Kind::Script && writes > 0,
            );
            reach(
                "an unprotected copy is answered unknown",
                history.writes_of(place).any(|it| it.at_node.generated_id),
            );
            reach(
                "an unknown outcome outlasts a later rejection",
                history.trips_of(place).last().and_then(Trip::status) == Some(429) && trips > 1,
            );
            reach(
                "a failed item was written",
                history.writes_of(place).any(|it| history.trips[it.trip].status() == Some(200)),
            );
        }
        Claim::NotApplied => {
            let is_early = call.answered()
                < Some(call.arrived + history.shipper(place.call).client.profile.hold);
            let is_rejected = told.item(place.position).is_some_and(|item| item.status == 429);
            reach("an action is superseded", error == Some(SUPERSEDED));
            reach(
                "an action is overtaken and not retried",
                is_rejected && is_early && history.last_call.is_none(),
            );
            reach("a hold ends item by item", is_rejected && is_unnamed);
            reach(
                "a hold ends on a blocked index",
                is_rejected && error == Some("cluster_block_exception"),
            );
            reach("an oversized action fails alone", error == Some(TOO_LARGE));
            reach(
                "a foreign 409 is relayed for an id-less action",
                is_unnamed && error == Some(NO_MODEL.1),
            );
            reach(
                "a pipeline's error is told apart by sending again",
                error == Some("fail_processor_exception") && is_unnamed && trips > 2,
            );
        }
    }
}

fn count_call(history: &History, number: usize, reach: &mut impl FnMut(&'static str, bool)) {
    let call = &history.calls[number];
    let trips = || history.trips_of(Place { call: number, position: 0 });
    let Some(told) = call.told() else {
        let is_out = |trip: &Trip| trip.back.as_ref().map(|(at, _)| *at) > call.left;
        reach("a client leaves before its request is sent", trips().count() == 0);
        reach("a client leaves while its request is in flight", trips().any(is_out));
        reach("a client leaves between attempts", trips().count() > 0 && !trips().any(is_out));
        return;
    };
    let is_relayed = |wanted| matches!(told, Told::Relayed { status, .. } if *status == wanted);
    let was_merged = trips().any(|trip| trip.requests > 1);
    let is_refused = *told == Told::Refused;
    let is_capped = history.shipper(number).rate.is_some();
    reach("a capped request is refused unsent", is_capped && is_refused && trips().count() == 0);
    reach("an answer is given out but not delivered", call.left.is_some());
    reach("poison is found in a merged batch", was_merged && is_relayed(400));
    reach("missing routing is found in a merged batch", was_merged && is_relayed(500));
    reach("a forbidden action is found in a merged batch", was_merged && told.status(0) == 403);
    reach("a merged batch has wrong credentials", was_merged && is_relayed(401));
    reach("an opaque request is retried", call.is_passthrough && trips().count() > 1);
    reach("an opaque request is answered unknown", *told == Told::Unknown);
    reach("a hold ends before the first attempt", is_refused && trips().count() == 0);
    reach(
        "a shutdown ends a hold",
        is_refused && history.last_call.is_some_and(|at| call.answered() >= Some(at)),
    );
}
