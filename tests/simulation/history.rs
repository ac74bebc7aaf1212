//! All that the checkers get to see of a run: what clients sent and heard, what was on the wire,
//! and what the node wrote.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bulkweir::config::Limits;
use bulkweir::stats::Snapshot;
use bulkweir_loadtest::node;

use crate::actions::{Action, Flaw, Tag, tag_of, tags_in};
use crate::clients::Shipper;
use crate::driver::Trip;
use crate::metrics::Metrics;
use crate::told::{Claim, Told};

/// One request of a client's.
pub struct Call {
    pub shipper: usize,
    pub actions: Vec<Action>,
    pub is_passthrough: bool,
    pub arrived: Instant,
    /// As the engine gave them out. There should never be a second.
    pub answers: Vec<(Instant, Told)>,
    /// When its client went away without an answer, which may have been given out already.
    pub left: Option<Instant>,
    /// How many remembered ids the engine had dropped for lack of room when the call arrived.
    pub evicted_before: u64,
}

impl Call {
    pub fn told(&self) -> Option<&Told> {
        self.answers.first().map(|(_, told)| told)
    }

    pub fn heard(&self) -> Option<&Told> {
        self.told().filter(|_| self.left.is_none())
    }

    pub fn answered(&self) -> Option<Instant> {
        self.answers.first().map(|(at, _)| *at)
    }

    pub fn ended(&self) -> Option<Instant> {
        self.answered().or(self.left)
    }

    pub fn is_open_at(&self, at: Instant) -> bool {
        self.arrived <= at && self.ended().is_none_or(|ended| at <= ended)
    }

    pub fn claim(&self, position: usize) -> Claim {
        self.told().map_or(Claim::Unknown, |told| told.claim(position, self.is_passthrough))
    }

    /// Whether its items may stand in the cluster's order, as they would direct: it was not read,
    /// or there was no time left to tell them apart.
    pub fn may_be_permuted(&self, hold: Duration) -> bool {
        let is_late = |at| at >= self.arrived + (hold / 4).min(Duration::from_secs(5));
        let is_mixed = self.has_flaw(Flaw::Dropped) || self.has_flaw(Flaw::PipelineFails);
        is_mixed && (self.is_passthrough || self.answered().is_some_and(is_late))
    }

    pub fn has_flaw(&self, flaw: Flaw) -> bool {
        self.actions.iter().any(|action| action.flaw == Some(flaw))
    }
}

/// One action in one call.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Place {
    pub call: usize,
    pub position: usize,
}

pub struct Write {
    pub tag: Tag,
    pub trip: usize,
    pub id: String,
    pub at_node: node::Write,
}

/// All that bears one tag.
#[derive(Default)]
pub struct Trace {
    pub places: Vec<Place>,
    pub trips: Vec<usize>,
    pub writes: Vec<usize>,
    /// More than one for identical documents that were sent on purpose.
    pub events: usize,
}

pub struct History {
    pub start: Instant,
    pub limits: Limits,
    pub shippers: Vec<Shipper>,
    pub calls: Vec<Call>,
    pub trips: Vec<Trip>,
    /// The tags that each trip carried.
    pub cargo: Vec<Vec<Tag>>,
    /// In the order in which they took effect.
    pub writes: Vec<Write>,
    pub traces: BTreeMap<Tag, Trace>,
    /// From then on the proxy was shutting down.
    pub last_call: Option<Instant>,
    /// From then on the cluster had long been healthy.
    pub calm_from: Option<Instant>,
    pub peak_remembered_ids: usize,
    pub came_to_rest: bool,
    pub last_snapshot: Snapshot,
    pub metrics: Metrics,
}

impl History {
    pub fn new(start: Instant, limits: Limits, shippers: Vec<Shipper>, metrics: Metrics) -> Self {
        Self {
            start,
            limits,
            shippers,
            calls: Vec::new(),
            trips: Vec::new(),
            cargo: Vec::new(),
            writes: Vec::new(),
            traces: BTreeMap::new(),
            last_call: None,
            calm_from: None,
            peak_remembered_ids: 0,
            came_to_rest: false,
            last_snapshot: Snapshot::default(),
            metrics,
        }
    }

    pub fn close(&mut self, last: Snapshot, trips: Vec<Trip>, writes: &[node::Write]) {
        let mut traces: BTreeMap<Tag, Trace> = BTreeMap::new();
        for (place, action) in self.places() {
            let trace = traces.entry(action.tag).or_default();
            let is_known = trace.places.iter().any(|it| self.action(*it).event == action.event);
            trace.events += usize::from(!is_known);
            trace.places.push(place);
        }
        let mut trip_of = BTreeMap::new();
        for (number, trip) in trips.iter().enumerate() {
            trip_of.insert(trip.at_node, number);
            self.cargo.push(tags_in(&trip.request.body).collect());
            for tag in &self.cargo[number] {
                traces.get_mut(tag).expect("a batch holds what nobody sent").trips.push(number);
            }
        }
        for (number, write) in writes.iter().enumerate() {
            let (tag, id) = (tag_of(&write.action), write.action.id.clone().unwrap());
            traces.get_mut(&tag).expect("the node wrote what nobody sent").writes.push(number);
            let trip = trip_of[&Some(write.request)];
            self.writes.push(Write { tag, trip, id, at_node: write.clone() });
        }
        (self.last_snapshot, self.trips, self.traces) = (last, trips, traces);
    }

    pub fn places(&self) -> impl Iterator<Item = (Place, &Action)> {
        self.calls.iter().enumerate().flat_map(|(call, it)| {
            (0..).map(move |position| Place { call, position }).zip(&it.actions)
        })
    }

    pub fn action(&self, place: Place) -> &Action {
        &self.calls[place.call].actions[place.position]
    }

    pub fn trace(&self, place: Place) -> &Trace {
        &self.traces[&self.action(place).tag]
    }

    pub fn shipper(&self, call: usize) -> &Shipper {
        &self.shippers[self.calls[call].shipper]
    }

    /// The writes that this send of an action led to, and those of any twin that was open too.
    pub fn writes_of(&self, place: Place) -> impl Iterator<Item = &Write> {
        let writes = self.trace(place).writes.iter().map(|write| &self.writes[*write]);
        writes.filter(move |it| self.calls[place.call].is_open_at(self.trips[it.trip].sent))
    }

    /// Likewise, the batches that carried it.
    pub fn trips_of(&self, place: Place) -> impl Iterator<Item = &Trip> {
        let trips = self.trace(place).trips.iter().map(|trip| &self.trips[*trip]);
        trips.filter(move |trip| self.calls[place.call].is_open_at(trip.sent))
    }

    pub fn places_of(&self, call: usize) -> impl Iterator<Item = Place> {
        (0..self.calls[call].actions.len()).map(move |position| Place { call, position })
    }

    pub fn trips_of_call(&self, call: usize) -> impl Iterator<Item = &Trip> {
        self.places_of(call).flat_map(|place| self.trips_of(place))
    }

    /// How long after its batch had been given up the write landed, if it did.
    pub fn lateness(&self, write: &Write) -> Option<Duration> {
        let (back, _) = self.trips[write.trip].back.as_ref()?;
        (write.at_node.at > *back).then(|| write.at_node.at - *back)
    }

    /// The story of one action, for a failure's message.
    pub fn tell(&self, place: Place) -> String {
        let time = |at: Instant| at - self.start;
        let (call, shipper) = (&self.calls[place.call], self.shipper(place.call));
        let mut lines = vec![format!(
            "{place:?} {:?}\n    to {} with {:?}\n    arrived {:?}, answered {:?}, left {:?}",
            self.action(place),
            shipper.head.uri,
            shipper.client,
            time(call.arrived),
            call.answered().map(time),
            call.left.map(time),
        )];
        lines.extend(call.told().map(|told| match told.item(place.position) {
            Some(item) => format!("told {item:?}"),
            None => format!("told {told:?}"),
        }));
        for &number in &self.trace(place).trips {
            let Trip { sent, back, .. } = &self.trips[number];
            let back = back.as_ref().map(|(at, how)| format!("{:?} {how}", time(*at)));
            let (sent, tags, back) = (time(*sent), &self.cargo[number], back.unwrap_or_default());
            lines.push(format!("batch {number} {tags:?} sent {sent:?}, back {back}"));
        }
        for write in self.trace(place).writes.iter().map(|write| &self.writes[*write]) {
            let Write { trip, id, at_node: node::Write { at, result, .. }, .. } = write;
            lines.push(format!("{id} {result} at {:?} by batch {trip}", time(*at)));
        }
        lines.join("\n    ")
    }
}
