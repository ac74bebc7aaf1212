//! A request that the engine has done with. What takes time for each action is worked out from it
//! afterwards, outside the engine's lock.

use std::sync::Arc;

use super::progress::{ActionState, Progress};
use super::retry::choose_shape;
use crate::bulk::Failure;
use crate::request::{Payload, Response};

pub struct Finished {
    pub payload: Arc<Payload>,
    pub(super) progress: Option<Arc<Progress>>,
    pub(super) end: End,
}

pub enum End {
    Answered(Response),
    /// Its hold ran out. The failure is for the actions that were never tried.
    Expired(Failure),
    /// Its client left.
    Cancelled {
        was_in_flight: bool,
    },
}

impl Finished {
    /// `None` if the client left before there was one.
    pub fn response(&self) -> Option<Response> {
        let choose =
            |progress: &Progress, failure| choose_shape(&self.payload, progress, Some(failure));
        match (&self.end, &self.progress) {
            (End::Answered(response), _) => Some(response.clone()),
            (End::Expired(failure), Some(progress)) => Some(choose(progress, failure)),
            (End::Expired(failure), None) => Some(choose(&Progress::new(&self.payload), failure)),
            (End::Cancelled { .. }, _) => None,
        }
    }

    /// Whether its first attempt stored every action.
    pub(super) fn is_all_stored(&self) -> bool {
        self.progress.is_none() && matches!(self.end, End::Answered(Response::Items { .. }))
    }

    /// The positions of the actions that may be stored under an id of the proxy's, without the
    /// client knowing. `got_items` tells whether a response with items reached the client.
    pub(super) fn unacknowledged(&self, got_items: bool) -> impl Iterator<Item = usize> {
        let Self { payload, progress, end } = self;
        let actions =
            if got_items && self.is_all_stored() { 0 } else { payload.actions.list.len() };
        let may_all_be_stored =
            self.is_all_stored() || matches!(end, End::Cancelled { was_in_flight: true });
        (0..actions).filter(move |&position| {
            let state = progress.as_ref().map(|progress| &progress.states[position]);
            let may_be_stored = may_all_be_stored
                || state.is_some_and(ActionState::may_be_stored)
                || payload.borrowed_id(position).is_some();
            let is_acknowledged = got_items && state.is_some_and(ActionState::is_stored);
            may_be_stored && !is_acknowledged && payload.has_id(position)
        })
    }
}
