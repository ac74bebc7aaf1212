//! The state of each action of a request that needs more than one attempt, or has errors.
//! A request whose first attempt goes well never has one.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderMap;

use super::verdict::RetryCause;
use crate::bulk::{Document, Failure, Id, Summary, failed_item};
use crate::client::ItemErrors;
use crate::request::Payload;

/// Items that the proxy words for one request give their causes up to this many.
const DETAILED_ITEMS: usize = 16;

/// How an action ends.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ActionOutcome {
    Stored,
    Refused,
    NotWritten,
    Unknown,
}

/// The shape in which an attempt failed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FailedAs {
    /// The action's item had an error, inside a 200.
    Item,
    /// The whole batch got an error, or no reply.
    Request,
}

/// What is known about one action so far.
#[derive(Clone, Default)]
pub struct ActionState {
    /// Set once the action has ended, with the item for the client.
    pub outcome: Option<(ActionOutcome, Box<[u8]>)>,
    /// Some attempt's outcome is unknown. From then on the action ends only as stored or unknown.
    pub maybe_written: bool,
    /// Set if its latest attempt failed for a passing reason, so that sending it again could help.
    pub failed_as: Option<FailedAs>,
    pub without_id: bool,
    /// An error said that the target takes no id from the proxy.
    pub was_id_refused: bool,
    /// Sending it again could undo a later action on its document.
    pub is_overtaken: bool,
    /// It has ended in doubt, on an error that may come every time.
    pub is_suspect: bool,
}

impl ActionState {
    pub fn is_stored(&self) -> bool {
        matches!(self.outcome, Some((ActionOutcome::Stored, _)))
    }

    pub fn outcome_so_far(&self) -> ActionOutcome {
        let open =
            if self.maybe_written { ActionOutcome::Unknown } else { ActionOutcome::NotWritten };
        self.outcome.as_ref().map_or(open, |(outcome, _)| *outcome)
    }

    pub fn may_be_stored(&self) -> bool {
        self.maybe_written || self.is_stored()
    }
}

/// One action of an attempt.
#[derive(Clone, Copy)]
pub struct ActionRef {
    pub position: usize,
    pub with_id: bool,
}

/// Everything that earlier attempts at a request have left behind.
#[derive(Clone, Default)]
pub struct Progress {
    pub states: Vec<ActionState>,
    pub summary: Summary,
    pub headers: Arc<HeaderMap>,
    /// The latest passing failure on each target, for the answer if the hold runs out.
    pub setbacks: BTreeMap<usize, Failure>,
    /// What the latest attempt ran into.
    pub retry_cause: Option<RetryCause>,
    /// Attempts in a row that were not written, or may not have been. Sets the back-off.
    pub failures: u32,
    /// Attempts that ended in an error that may come every time.
    pub server_errors: u32,
    /// The most requests that may be in its next batch, itself included.
    pub max_batch_requests: Option<usize>,
    /// Set once the cluster has refused the request for its size.
    pub max_bytes: Option<usize>,
    /// Set while actions go in small groups, to find out which item is whose.
    pub max_actions: Option<usize>,
    /// Some attempt has left items unmatched.
    pub was_unmatched: bool,
    /// Attempts whose actions were then sent to other shards.
    pub moves: u32,
    /// The ids that those actions get, by position. They take effect only with the next attempt,
    /// since the engine drops this progress if a repeat has gone out under the old ids meanwhile.
    pub other_ids: Vec<(usize, Id)>,
    /// Attempts for which the proxy's short `timeout` was not enough.
    pub timeouts: u32,
    /// Its attempts get as long in the cluster as they would direct.
    pub waits_for_shards: bool,
    /// Its latest attempt may have failed only for the short `timeout`, so it is owed such a one.
    pub is_owed_attempt: bool,
    pub next: Arc<[ActionRef]>,
    /// No action of the next attempt has had the proxy's id taken from it.
    pub next_keeps_ids: bool,
    pub next_bytes: usize,
    /// The driver's reservation for items that are longer than their request has reserved.
    pub reservation: Option<Arc<dyn Any + Send + Sync>>,
    /// Every action before this has ended.
    first_open: usize,
    worded_items: usize,
}

impl Progress {
    pub fn new(payload: &Payload) -> Self {
        let states = vec![ActionState::default(); payload.actions.list.len()];
        Self { states, next_bytes: payload.body.len(), ..Self::default() }
    }

    /// No action has been answered for, and none may have been written.
    pub fn is_untouched(&self) -> bool {
        self.states.iter().all(|state| state.outcome.is_none() && !state.maybe_written)
    }

    /// Puts [`Self::other_ids`] in force.
    pub fn move_ids(&self, payload: &Payload) {
        self.other_ids.iter().for_each(|(position, id)| payload.move_id(*position, id));
    }

    /// The size of the items that are kept for the client.
    pub fn item_bytes(&self) -> usize {
        self.states.iter().filter_map(|state| Some(state.outcome.as_ref()?.1.len())).sum()
    }

    pub fn may_have_written(&self) -> bool {
        self.states.iter().any(ActionState::may_be_stored)
    }

    pub fn end(&mut self, position: usize, outcome: ActionOutcome, item: Box<[u8]>) {
        self.summary.errors |= outcome != ActionOutcome::Stored;
        self.states[position].outcome = Some((outcome, item));
    }

    /// Ends an action with an item in the proxy's words.
    pub fn fail(&mut self, payload: &Payload, position: usize, failure: &Failure) {
        let state = &self.states[position];
        let outcome =
            if state.maybe_written { ActionOutcome::Unknown } else { ActionOutcome::Refused };
        let item = self.item(payload, position, failure, self.worded_items);
        self.worded_items += 1;
        self.end(position, outcome, item.into());
    }

    /// All items, joined by commas. An action that is still open fails with its target's last failure.
    pub fn items(&self, payload: &Payload, otherwise: &Failure) -> Vec<u8> {
        let mut items = Vec::new();
        let mut worded = self.worded_items;
        for (position, (state, action)) in self.states.iter().zip(&payload.actions.list).enumerate()
        {
            if let Some((_, item)) = &state.outcome {
                items.extend_from_slice(item);
            } else {
                // Another action's lasting error would make the client give this one up.
                let is_passing = |failure: &&Failure| matches!(failure.status, 429 | 500..);
                let failure =
                    self.setbacks.get(&action.target()).filter(is_passing).unwrap_or(otherwise);
                items.extend(self.item(payload, position, &retriable(payload, failure), worded));
                worded += 1;
            }
            items.push(b',');
        }
        items.pop();
        items
    }

    /// An item in the proxy's words. `nth` counts those that it has worded for this request.
    fn item(&self, payload: &Payload, position: usize, failure: &Failure, nth: usize) -> Vec<u8> {
        let (state, action) = (&self.states[position], &payload.actions.list[position]);
        let is_detailed = nth < DETAILED_ITEMS;
        let failure = match state.maybe_written {
            true => &Failure::unknown(is_detailed.then_some(failure)),
            false if state.failed_as.is_some() => &retriable(payload, failure),
            false => failure,
        };
        let assigned = payload.id(position).filter(|_| state.maybe_written && !state.without_id);
        let id = match &assigned {
            Some(id) => Some(String::from_utf8_lossy(id)),
            None => Document::of(&payload.body[action.span()]).map(|document| document.id),
        };
        let error = if is_detailed { &failure.error } else { &failure.brief };
        let index = &payload.target_of(action).name;
        failed_item(action.op, index, id.as_deref(), failure.status, error).into()
    }

    /// Chooses the actions of the next attempt, and tells whether there are any. They are always
    /// the first that are open, so the parts of a split request keep their order.
    pub fn plan_next(&mut self, payload: &Payload) -> bool {
        let mut action_refs = Vec::new();
        let mut bytes = 0;
        for (position, state) in self.states.iter().enumerate().skip(self.first_open) {
            if state.outcome.is_some() {
                continue;
            }
            let size = payload.actions.list[position].span().len();
            let is_full = self.max_bytes.is_some_and(|max| bytes + size > max)
                || self.max_actions.is_some_and(|max| action_refs.len() >= max);
            if is_full && !action_refs.is_empty() {
                break;
            }
            bytes += size;
            action_refs.push(ActionRef { position, with_id: !state.without_id });
        }
        self.first_open =
            action_refs.first().map_or(self.first_open, |action_ref| action_ref.position);
        self.next_keeps_ids = action_refs.iter().all(|it| it.with_id);
        (self.next, self.next_bytes) = (action_refs.into(), bytes);
        !self.next.is_empty()
    }
}

/// A passing failure, with a status on which this client sends an item again.
fn retriable(payload: &Payload, failure: &Failure) -> Failure {
    let retries_only_429 = payload.client.profile.item_errors == ItemErrors::Retries429;
    Failure { status: if retries_only_429 { 429 } else { failure.status }, ..failure.clone() }
}
