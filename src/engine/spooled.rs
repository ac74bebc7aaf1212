//! Ends a request in the spool: which of its actions go there, and what its client is told.

use std::sync::{Arc, LazyLock};

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::finished::{End, Finished};
use crate::bulk::{Document, Failure, Identity, Item, Summary, write_spooled_item};
use crate::request::{Payload, Response, record_item};
use crate::stats::Count;

static HEADERS: LazyLock<Arc<HeaderMap>> = LazyLock::new(|| {
    let ack = (HeaderName::from_static("x-bulkweir-ack"), HeaderValue::from_static("spooled"));
    HeaderMap::from_iter([
        ack,
        (CONTENT_TYPE, HeaderValue::from_static("application/json; charset=UTF-8")),
    ])
    .into()
});

impl Finished {
    /// A request that has its ids, and is kept from the engine.
    pub fn withheld(payload: Payload) -> Self {
        let end = End::Cancelled { was_in_flight: false };
        Self { payload: payload.into(), progress: None, end, was_overdue: false }
    }

    /// Whether it was ended before the cluster had answered for all of it, and the spool can take the rest.
    pub fn is_unfinished(&self) -> bool {
        matches!(self.end, End::Expired(_) | End::Cancelled { .. })
            && !self.payload.is_passthrough()
    }

    pub fn is_spooled(&self) -> bool {
        matches!(self.end, End::Spooled(Ok(_)))
    }

    /// Returns the positions of the actions to spool, each with whether it may be stored already.
    pub fn begin_spooling(&mut self) -> Vec<(usize, bool)> {
        let open = (0..self.payload.actions.list.len()).filter(|it| self.ending(*it).is_none());
        let open = open.map(|position| (position, self.may_be_stored(position))).collect();
        static INTERRUPTED: LazyLock<Failure> = LazyLock::new(|| Failure::incomplete(None));
        self.end = End::Spooled(Err(INTERRUPTED.clone()));
        open
    }

    pub fn end_spooling(&mut self, result: Result<(), Failure>) {
        self.end = End::Spooled(result.map(|()| self.acknowledge()));
    }

    /// The cluster's items for the actions that have ended, and successes for the others.
    fn acknowledge(&self) -> Response {
        let Payload { actions, body, .. } = &*self.payload;
        let names = actions.targets.iter().map(|it| serde_json::Value::from(&*it.name).to_string());
        let (names, mut items, mut summary) =
            (Vec::from_iter(names), Vec::new(), Summary::default());
        for (position, action) in actions.list.iter().enumerate() {
            if let Some((outcome, item)) = self.ending(position) {
                summary.errors |= *outcome != super::progress::ActionOutcome::Stored;
                items.extend_from_slice(item);
            } else {
                let promised = self.payload.promised_id(position);
                let id = match action.identity {
                    Identity::Named(_) => Document::of(&body[action.span()]).map(|it| it.id),
                    Identity::Unnamed { .. } => {
                        promised.as_ref().map(|id| String::from_utf8_lossy(id))
                    }
                };
                write_spooled_item(
                    &mut items,
                    action.op,
                    &names[action.target()],
                    &id.unwrap_or_default(),
                );
            }
            items.push(b',');
        }
        items.pop();
        Response::Items { summary, items: items.into(), headers: HEADERS.clone() }
    }

    /// Counts exactly one end for each action in its account.
    pub fn record_results(&self, response: &Response) {
        let payload = &*self.payload;
        if !self.is_spooled() {
            return response.record_results(payload);
        }
        for (position, action) in payload.actions.list.iter().enumerate() {
            match self.ending(position) {
                Some((_, item)) => record_item(payload, action.target(), Item::read_first(item)),
                None => payload.stats.add(action.target(), Count::Spooled, 1),
            }
        }
    }

    /// A request that is refused before it has got ids.
    pub fn turned_away(payload: Payload, response: Response) -> Self {
        Self { end: End::Answered(response), ..Self::withheld(payload) }
    }
}
