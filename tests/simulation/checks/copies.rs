//! Once: no second copy, no script run twice, and no two documents folded into one.

use std::collections::{BTreeMap, BTreeSet};

use crate::history::{History, Place, Trace, Write};
use crate::seeds::Findings;
use crate::told::Claim;

pub fn check(history: &History, findings: &mut Findings) {
    for trace in history.traces.values() {
        let first = trace.places[0];
        let action = history.action(first);
        match action.id {
            Some(_) => findings.require(
                "a script, create or versioned write runs at most once",
                action.is_idempotent() || trace.writes.len() <= 1,
                || history.tell(first),
            ),
            None if trace.events == 1 => check_single(history, trace, findings),
            None => check_twins(history, trace, findings),
        }
    }
    check_ids(history, findings);
}

fn copies<'a>(writes: impl Iterator<Item = &'a Write>) -> usize {
    writes.map(|write| &write.id).collect::<BTreeSet<_>>().len()
}

fn check_single(history: &History, trace: &Trace, findings: &mut Findings) {
    let mut assigned: Option<(Place, &str)> = None;
    for &place in &trace.places {
        findings.require(
            "no retry by the proxy makes a second copy",
            copies(history.writes_of(place)) <= 1,
            || history.tell(place),
        );
        let Some(write) = history.writes_of(place).next() else { continue };
        // An id that had to make room is lost, and the engine counts that.
        let evictions = |place: Place| history.calls[place.call].evicted_before;
        if let Some((_, id)) = assigned.filter(|(at, _)| evictions(*at) == evictions(place)) {
            findings.reach("a re-send is written over its first copy", write.id == id);
            findings.require(
                "a re-send makes no second copy of a document whose id the proxy assigned",
                write.id == id,
                || history.tell(place),
            );
        }
        assigned = (!write.at_node.generated_id).then_some((place, &write.id));
    }
}

fn check_twins(history: &History, trace: &Trace, findings: &mut Findings) {
    let writes = || trace.writes.iter().map(|write| &history.writes[*write]);
    let may_have_written = |place: &&Place| {
        matches!(history.calls[place.call].claim(place.position), Claim::Stored | Claim::Unknown)
    };
    let assigned = copies(writes().filter(|write| !write.at_node.generated_id));
    findings.require(
        "identical documents have no more copies than were sent",
        copies(writes()) <= trace.places.iter().filter(may_have_written).count()
            && (assigned <= trace.events || history.metrics.get("evicted_ids") > 0),
        || trace.places.iter().map(|it| history.tell(*it)).collect::<Vec<_>>().join("\n  "),
    );
    findings.reach("identical documents get different ids", assigned > 1);
}

fn check_ids(history: &History, findings: &mut Findings) {
    let mut owners = BTreeMap::new();
    for (place, _) in history.places().filter(|(_, action)| action.id.is_none()) {
        let call = &history.calls[place.call];
        let item = call.heard().and_then(|told| told.item(place.position));
        let Some(item) = item.filter(|_| call.claim(place.position) == Claim::Stored) else {
            continue;
        };
        let other = owners.insert(&item.id, place);
        findings.require(
            "every acknowledged id-less action has an id of its own",
            other.is_none(),
            || format!("{}\n  {}", history.tell(other.unwrap()), history.tell(place)),
        );
    }
    let mut tags = BTreeMap::new();
    for write in &history.writes {
        let place = history.traces[&write.tag].places[0];
        findings.require(
            "no id is given to two different documents",
            history.action(place).id.is_some()
                || *tags.entry(&write.id).or_insert(write.tag) == write.tag,
            || history.tell(place),
        );
    }
}
