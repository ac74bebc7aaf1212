//! Says for each action of a finished request whether sending it again could help.

use http::StatusCode;

use super::finished::Finished;
use super::progress::{ActionOutcome, ActionState};
use crate::bulk::{Failure, Item, Reply};
use crate::request::{Delivery, Response};

impl Finished {
    /// `response` is its own.
    pub fn deliveries(&self, response: &Response) -> Vec<Delivery> {
        let for_all = |delivery| vec![delivery; self.payload.actions.list.len()];
        match (response, &self.progress) {
            (Response::Relayed(reply), progress) => {
                for_all(of_reply(reply, progress.as_ref().is_some_and(|it| it.may_have_written())))
            }
            _ if self.is_all_stored() => for_all(Delivery::Stored),
            (_, Some(progress)) => progress.states.iter().map(of_action).collect(),
            (_, None) => for_all(Delivery::Open),
        }
    }
}

fn of_reply(reply: &Reply, may_have_written: bool) -> Delivery {
    let status = reply.status;
    match reply.error() {
        _ if reply.refuses_credentials() => Delivery::Open,
        Some(error) if !may_have_written => {
            Delivery::Refused(Failure::relayed(status.as_u16(), error.get()))
        }
        None if reply.is_document_written() => Delivery::Stored,
        // A gateway that has lost its way to the cluster. Any other status may be about the body.
        None if status.is_redirection() || status == StatusCode::NOT_FOUND => Delivery::Open,
        _ => {
            let reason = format!("the cluster, or a gateway before it, answered {status}");
            Delivery::Suspect(Failure::own(
                status.as_u16(),
                "bulkweir_upstream_exception",
                &reason,
                None,
            ))
        }
    }
}

fn of_action(state: &ActionState) -> Delivery {
    let Some((outcome, item)) = &state.outcome else { return Delivery::Open };
    let failure = || {
        let item = Item::read_first(item);
        let error = item.as_ref().and_then(|it| it.error).map_or("{}", |error| error.get());
        Failure::relayed(item.as_ref().map_or(500, |it| it.status), error)
    };
    match outcome {
        ActionOutcome::Stored => Delivery::Stored,
        _ if state.is_suspect => Delivery::Suspect(failure()),
        _ if state.is_overtaken || state.failed_as.is_some() => Delivery::Open,
        _ => Delivery::Refused(failure()),
    }
}
