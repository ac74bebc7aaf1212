//! In order: within a request, after whatever was answered, and behind the writer's own earlier
//! requests.

use std::collections::BTreeMap;
use std::time::Duration;

use http::header::AUTHORIZATION;

use crate::cluster;
use crate::history::{History, Place, Write};
use crate::seeds::Findings;

/// How long the proxy keeps a document clear for an attempt that it has stopped waiting for.
const LANDING_TIME: Duration = Duration::from_secs(2);

pub fn check(history: &History, findings: &mut Findings) {
    let mut documents: BTreeMap<_, Vec<(Place, &Write)>> = BTreeMap::new();
    for write in &history.writes {
        let place = history.traces[&write.tag].places[0];
        let action = history.action(place);
        if let Some(id) = action.id {
            let document = (cluster::concrete(action.target), id);
            documents.entry(document).or_default().push((place, write));
        }
    }
    for writes in documents.values() {
        for (count, &(place, write)) in writes.iter().enumerate() {
            for &(ahead, _) in &writes[..count] {
                if let Some(rule) = rule_for(history, place, ahead) {
                    let is_excused = is_late_landing(history, write, place, ahead);
                    findings.reach("an abandoned attempt lands after a later write", is_excused);
                    findings.require(rule, is_excused, || {
                        format!(
                            "{}\n  landed after\n  {}",
                            history.tell(place),
                            history.tell(ahead)
                        )
                    });
                }
            }
        }
    }
}

/// The rule by which `first` has to take effect before `second`, if there is one.
fn rule_for(history: &History, first: Place, second: Place) -> Option<&'static str> {
    if first >= second {
        None
    } else if first.call == second.call {
        Some("actions on one document take effect in their request's order")
    } else if history.calls[first.call]
        .answered()
        .is_some_and(|at| at < history.calls[second.call].arrived)
    {
        Some("an action takes effect after those that were already answered")
    } else if share_a_line(history, first, second) {
        Some("requests on one document take effect in the order of their arrival")
    } else {
        None
    }
}

/// Whether the proxy can see, and may act on it, that two actions are on one document.
fn share_a_line(history: &History, first: Place, second: Place) -> bool {
    let line = |place: Place| {
        let head = &history.shipper(place.call).head;
        let goes_unseen = history.calls[place.call].is_passthrough
            || head.uri.query() == Some("refresh=wait_for");
        (!goes_unseen).then(|| (&head.headers[AUTHORIZATION], history.action(place).target))
    };
    // A request joins the line only once its cap has let it pass.
    let is_capped = history.shipper(first.call).rate.is_some();
    !is_capped && line(first).is_some() && line(first) == line(second)
}

/// The one edge: an attempt that met a gateway's timeout, or the proxy's, can land at any time.
fn is_late_landing(history: &History, write: &Write, place: Place, ahead: Place) -> bool {
    let is_guarded = place.call == ahead.call || share_a_line(history, place, ahead);
    history.lateness(write).is_some_and(|lateness| lateness >= LANDING_TIME || !is_guarded)
}
