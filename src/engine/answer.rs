//! What a client is told, and what has to be remembered once it has been.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::payload::Payload;
use super::retry::{ActionOutcome, Progress};
use crate::bulk::{Failure, Item, Reply, Summary};
use crate::client::ItemErrors;

pub enum Outcome {
    AllStored {
        summary: Summary,
        items: Bytes,
        headers: Arc<HeaderMap>,
    },
    /// The items are in the request's progress. Any still open fail with their last setback, or
    /// else with `open`.
    Itemised {
        open: Option<Failure>,
    },
    Relayed(Arc<Reply>),
    Refused(Failure),
    Unknown(Failure),
}

impl Outcome {
    /// A single-document API words its errors in a way that cannot be told from a bulk's, apart
    /// from a version conflict. Where nothing was written, the original call can fetch them.
    pub fn lacks_original_error(&self, payload: &Payload, progress: Option<&Progress>) -> bool {
        if payload.original.is_none() || !payload.borrowed.is_empty() {
            return false;
        }
        let state = progress.map(|it| &it.states[0]).filter(|it| !it.is_overtaken);
        match (self, state.and_then(|state| state.outcome.as_ref())) {
            // A second try of a wrong password would bring a lock-out nearer.
            (Self::Relayed(reply), _) => !reply.refuses_credentials(),
            (Self::Itemised { .. }, Some((ActionOutcome::Refused, item))) => {
                // After a 503 the call would wait out its `timeout` a second time.
                Item::read_first(item).is_some_and(|item| !matches!(item.status, 409 | 503))
            }
            _ => false,
        }
    }
}

pub struct Answer {
    pub payload: Arc<Payload>,
    pub progress: Option<Box<Progress>>,
    pub outcome: Outcome,
}

/// An answer, ready to be put into HTTP.
pub enum Response {
    /// One item for each action, joined by commas.
    Items { summary: Summary, items: Bytes, headers: Arc<HeaderMap> },
    /// The cluster's own reply to the whole request.
    Relayed(Arc<Reply>),
    /// The client is to send the whole request again.
    Refused(Failure),
    /// An opaque request may have been written.
    Unknown(Failure),
    /// Either of the last two, for a client that sends a request again only if it gets no reply.
    Closed(Failure),
}

impl Answer {
    /// Does work for each action, so it belongs outside the lock.
    pub fn response(&self) -> Response {
        match (&self.outcome, &self.progress) {
            (Outcome::AllStored { summary, items, headers }, _) => Response::Items {
                summary: *summary,
                items: items.clone(),
                headers: headers.clone(),
            },
            (Outcome::Itemised { open }, Some(progress)) => {
                let summary = Summary {
                    errors: progress.summary.errors || open.is_some(),
                    ..progress.summary
                };
                let items =
                    progress.items(&self.payload, open.as_ref().unwrap_or(&Failure::unknown(None)));
                Response::Items { summary, items: items.into(), headers: progress.headers.clone() }
            }
            (Outcome::Itemised { .. }, None) => Response::Unknown(Failure::unknown(None)),
            (Outcome::Relayed(reply), _) => Response::Relayed(reply.clone()),
            (Outcome::Refused(failure) | Outcome::Unknown(failure), _)
                if self.retries_only_a_close() =>
            {
                Response::Closed(failure.clone())
            }
            (Outcome::Refused(failure), _) => Response::Refused(failure.clone()),
            (Outcome::Unknown(failure), _) => Response::Unknown(failure.clone()),
        }
    }

    /// Whether the client would give its request up on the error that it is due, although it
    /// sends it again after a broken connection. Few clients retry a 500.
    fn retries_only_a_close(&self) -> bool {
        let profile = &self.payload.client.profile;
        let is_unknown_bulk =
            matches!(self.outcome, Outcome::Unknown(_)) && self.payload.actions.list.is_empty();
        profile.drops_refusals || (is_unknown_bulk && profile.item_errors != ItemErrors::Retries)
    }

    /// If so, a delivered answer leaves nothing to remember, and the engine need not hear of it.
    pub fn is_all_stored(&self) -> bool {
        matches!(self.outcome, Outcome::AllStored { .. })
    }

    /// Whether the action may be in the cluster without its client having been told so.
    pub fn is_unacknowledged(&self, position: usize, was_delivered: bool) -> bool {
        let state = self.progress.as_ref().map(|progress| &progress.states[position]);
        let is_acknowledged = was_delivered
            && match self.outcome {
                Outcome::AllStored { .. } => true,
                Outcome::Itemised { .. } => state.is_some_and(|state| state.is_stored()),
                _ => false,
            };
        let may_be_stored = self.is_all_stored()
            || state.is_some_and(|state| state.may_be_stored())
            || self.payload.borrowed_id(position).is_some();
        may_be_stored && !is_acknowledged
    }

    /// How the request's actions ended, as runs.
    pub fn action_outcomes(&self, mut count: impl FnMut(ActionOutcome, usize)) {
        let actions = self.payload.actions.list.len();
        match (&self.outcome, &self.progress) {
            (Outcome::AllStored { .. }, _) => count(ActionOutcome::Stored, actions),
            (Outcome::Relayed(_), _) if !self.payload.is_passthrough() => {
                count(ActionOutcome::Refused, actions)
            }
            (_, None) => count(ActionOutcome::NotWritten, actions),
            (_, Some(progress)) => {
                for state in &progress.states {
                    let open = if state.maybe_written {
                        ActionOutcome::Unknown
                    } else {
                        ActionOutcome::NotWritten
                    };
                    count(state.outcome.as_ref().map_or(open, |(outcome, _)| *outcome), 1);
                }
            }
        }
    }
}
