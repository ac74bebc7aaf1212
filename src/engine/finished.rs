//! A request that the engine has done with. What takes time for each action is worked out from it
//! afterwards, outside the engine's lock.

use std::sync::Arc;

use super::progress::{ActionOutcome, ActionState, FailedAs, Progress};
use super::retry::choose_shape;
use crate::bulk::{Failure, Id, Identity, Item};
use crate::request::{Payload, Response};

const GIVEN_UP: &str =
    "this request outlived its hold, and its client has sent the same actions again";

#[derive(Clone)]
pub struct Finished {
    pub payload: Arc<Payload>,
    pub(super) progress: Option<Arc<Progress>>,
    pub(super) end: End,
    /// It had outlived its hold.
    pub(super) was_overdue: bool,
}

#[derive(Clone)]
pub enum End {
    Answered(Response),
    /// Its hold ran out. The failure is for the actions that were never tried.
    Expired(Failure),
    /// Its client left.
    Cancelled {
        was_in_flight: bool,
    },
    /// Its client seems to have left unseen. In case it has not, it is told to send all of it again.
    /// It is told of no success, so that every id is free for its re-send.
    GivenUp {
        was_in_flight: bool,
    },
    /// The actions that had not ended are on the disk, or may be in spite of this failure.
    Spooled(Result<Response, Failure>),
}

impl Finished {
    /// `None` if the client left before there was one.
    pub fn response(&self) -> Option<Response> {
        let choose =
            |progress: &Progress, failure| choose_shape(&self.payload, progress, Some(failure));
        match (&self.end, &self.progress) {
            (End::Answered(response) | End::Spooled(Ok(response)), _) => Some(response.clone()),
            (End::Spooled(Err(failure)), _) => Some(Response::Refused(failure.clone())),
            (End::Expired(failure), Some(progress)) => Some(choose(progress, failure)),
            (End::Expired(failure), None) => Some(choose(&Progress::new(&self.payload), failure)),
            (End::Cancelled { .. }, _) => None,
            (End::GivenUp { .. }, _) => {
                let failure = Failure::own(429, "bulkweir_overloaded_exception", GIVEN_UP, None);
                Some(choose(&self.without_outcomes(), &failure))
            }
        }
    }

    /// Whether its first attempt stored every action.
    pub(super) fn is_all_stored(&self) -> bool {
        self.progress.is_none() && matches!(self.end, End::Answered(Response::Items { .. }))
    }

    pub(super) fn is_given_up(&self) -> bool {
        matches!(self.end, End::GivenUp { .. })
    }

    pub(super) fn was_interrupted(&self) -> bool {
        matches!(self.end, End::GivenUp { was_in_flight: true })
    }

    /// Its progress, if nothing were known but which actions may be stored.
    pub(super) fn without_outcomes(&self) -> Progress {
        let mut progress = Progress::new(&self.payload);
        for (position, state) in progress.states.iter_mut().enumerate() {
            state.maybe_written = self.may_be_stored(position);
            state.failed_as = state.maybe_written.then_some(FailedAs::Request);
        }
        progress
    }

    /// How an action has ended, unless it is left for the spool. So is a document without an id whose
    /// outcome is unknown, since a loss is worse than a duplicate.
    pub(super) fn ending(&self, position: usize) -> Option<&(ActionOutcome, Box<[u8]>)> {
        let state = &self.progress.as_ref()?.states[position];
        let is_named = matches!(self.payload.actions.list[position].identity, Identity::Named(_));
        state.outcome.as_ref().filter(|_| is_named || state.failed_as.is_none())
    }

    fn is_in_spool(&self, position: usize) -> bool {
        matches!(self.end, End::Spooled(_)) && self.ending(position).is_none()
    }

    pub(super) fn may_be_stored(&self, position: usize) -> bool {
        self.is_all_stored()
            || self.is_in_spool(position)
            || matches!(
                self.end,
                End::Cancelled { was_in_flight: true } | End::GivenUp { was_in_flight: true }
            )
            || self.progress.as_ref().is_some_and(|it| it.states[position].may_be_stored())
            || self.payload.borrowed_id(position).is_some()
    }

    /// The positions of the actions that may be stored under an id that the proxy has minted, without
    /// the client knowing. `got_items` tells whether a response with items reached the client.
    pub(super) fn unacknowledged(&self, got_items: bool) -> impl Iterator<Item = usize> {
        let Self { payload, progress, .. } = self;
        let got_outcomes = got_items && !self.is_given_up();
        let actions =
            if got_outcomes && self.is_all_stored() { 0 } else { payload.actions.list.len() };
        (0..actions).filter(move |&position| {
            let state = progress.as_ref().map(|progress| &progress.states[position]);
            let is_acknowledged = got_outcomes
                && (state.is_some_and(ActionState::is_stored) || self.is_in_spool(position));
            self.may_be_stored(position)
                && !is_acknowledged
                && payload.has_id(position)
                && !payload.has_fixed_id(&payload.actions.list[position])
        })
    }

    /// The documents that the cluster has confirmed under the proxy's ids, each with its index, as far
    /// as their targets can roll over.
    pub(super) fn stored_behind_rolling_targets(&self) -> impl Iterator<Item = (Id, String)> {
        let all = match &self.end {
            End::Answered(Response::Items { items, .. }) if self.is_all_stored() => &items[..],
            _ => &[],
        };
        let states = self.progress.iter().flat_map(|it| it.states.iter().enumerate());
        let some = states.filter(|(_, state)| state.is_stored()).filter_map(|(position, state)| {
            Some((position, Item::read_first(&state.outcome.as_ref()?.1)?))
        });
        let items = Item::read_run(all).enumerate().chain(some);
        let (payload, may_roll_over) = (&self.payload, self.payload.may_roll_over());
        items.take_while(move |_| may_roll_over).filter_map(|(position, item)| {
            let is_document = item.failure_store != Some("used") && !item.is_dropped();
            let id = payload.id(position).filter(|id| is_document && item.has_id(id))?;
            Some((id, item.index_name()?))
        })
    }
}
