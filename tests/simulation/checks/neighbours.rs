//! No bad neighbours: every error is the client's own or the cluster's, and credentials stay apart.

use http::header::AUTHORIZATION;

use crate::actions::{Flaw, Kind};
use crate::faults::NO_MODEL;
use crate::history::{History, Place};
use crate::seeds::Findings;
use crate::told::{Claim, SUPERSEDED, TOO_LARGE, Told};

pub fn check(history: &History, findings: &mut Findings) {
    for (place, _) in history.places() {
        let (call, head) = (&history.calls[place.call], &history.shipper(place.call).head);
        findings.require(
            "an action is sent with its own credentials and URL",
            history.trips_of(place).all(|trip| {
                trip.request.headers[AUTHORIZATION] == head.headers[AUTHORIZATION]
                    && head.uri == without_short_timeout(&trip.request.target)
            }),
            || history.tell(place),
        );
        let Some(told) = call.told() else { continue };
        if matches!(call.claim(place.position), Claim::Stored | Claim::Dropped)
            || is_own_error(history, place)
        {
            continue;
        }
        let is_passing = matches!(told.status(place.position), 429 | 500..)
            && told.error(place.position) != Some("null_pointer_exception")
            || told.error(place.position) == Some(NO_MODEL.1)
            || matches!(told, Told::Relayed { status: 404, .. });
        findings.require("nobody gets a neighbour's error", is_passing, || history.tell(place));
        let met_cap =
            told.status(place.position) == 429 && history.shipper(place.call).rate.is_some();
        findings.require(
            "a healthy cluster stores every sound action",
            met_cap || history.calm_from.is_none_or(|calm| call.arrived < calm),
            || history.tell(place),
        );
    }
}

/// No client of the simulation gives a timeout in milliseconds.
fn without_short_timeout(target: &str) -> &str {
    let cut =
        target.rsplit_once("timeout=").filter(|(_, value)| matches!(*value, "1000ms" | "100ms"));
    cut.map_or(target, |(rest, _)| &rest[..rest.len() - 1])
}

/// Whether the request could have got this error on its own from a healthy cluster.
fn is_own_error(history: &History, place: Place) -> bool {
    let (call, action) = (&history.calls[place.call], history.action(place));
    let Some(told) = call.told() else { return false };
    match (told.status(place.position), told.error(place.position).unwrap_or_default()) {
        (401, _) => !history.shipper(place.call).has_valid_credentials,
        (403, _) => call.has_flaw(Flaw::Forbidden),
        (404, "document_missing_exception") => action.kind == Kind::Merge,
        (409, SUPERSEDED) => action.id.is_some(),
        (409, _) => action.id.is_some() && !action.is_idempotent() && action.kind != Kind::Script,
        (413, _) => call.is_passthrough,
        (429, _) => call.is_passthrough && call.has_flaw(Flaw::Oversized),
        (400, TOO_LARGE) => action.flaw == Some(Flaw::Oversized),
        (400, "mapper_parsing_exception" | "document_parsing_exception") => {
            action.flaw == Some(Flaw::Unmappable)
        }
        (400, "routing_missing_exception") => action.flaw == Some(Flaw::Unrouted),
        (400, _) => call.has_flaw(Flaw::Poison) || call.has_flaw(Flaw::Malformed),
        (500, "fail_processor_exception") => call.has_flaw(Flaw::PipelineFails),
        // It shares its id with another that a pipeline ended, and a later write has overtaken it.
        (503, "bulkweir_unmatched_exception") => {
            action.id.is_some() && matches!(action.flaw, Some(Flaw::Dropped | Flaw::PipelineFails))
        }
        (500, "null_pointer_exception") => call.has_flaw(Flaw::Unrouted),
        _ => false,
    }
}
