//! The totals of requests, actions and batches on the metrics page.

use metrics::Counter;

use super::batch::{Batch, BatchEntry};
use super::finished::Finished;
use super::progress::ActionOutcome;
use crate::request::{Payload, Response};
use crate::stats::{Count, counter};

const SPOOLED: usize = 5;

/// Every request that is received ends in exactly one outcome, and so does each of its actions.
pub struct Counters {
    received_requests: Counter,
    received_actions: Counter,
    /// In the order of `Response`'s variants, then for a client that has left, and for the spool.
    requests: [Counter; 6],
    /// In the order of `ActionOutcome`'s variants, then for a client that has left, and for the spool.
    actions: [Counter; 6],
    batches: Counter,
    merged_requests: Counter,
    sent_actions: Counter,
    retried_actions: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        let by_outcome = |name: &'static str, help: &'static str, outcomes: [&'static str; 6]| {
            metrics::describe_counter!(name, help);
            outcomes.map(|outcome| metrics::counter!(name, "outcome" => outcome))
        };
        Self {
            received_requests: counter(
                "bulkweir_received_requests_total",
                "Bulk requests taken in",
            ),
            received_actions: counter("bulkweir_received_actions_total", "Actions taken in"),
            requests: by_outcome(
                "bulkweir_requests_total",
                "Bulk requests that have ended, by outcome",
                ["itemised", "relayed", "refused", "unknown", "departed", "spooled"],
            ),
            actions: by_outcome(
                "bulkweir_actions_total",
                "Actions that have ended, by outcome",
                ["stored", "refused", "not_written", "unknown", "departed", "spooled"],
            ),
            batches: counter("bulkweir_batches_total", "Batches sent, retries included"),
            merged_requests: counter(
                "bulkweir_merged_requests_total",
                "Requests sent in a batch with others",
            ),
            sent_actions: counter("bulkweir_sent_actions_total", "Actions sent, retries included"),
            retried_actions: counter("bulkweir_retried_actions_total", "Actions sent again"),
        }
    }
}

impl Counters {
    pub fn record_request(&self, payload: &Payload) {
        self.received_requests.increment(1);
        self.received_actions.increment(payload.actions.list.len() as u64);
    }

    /// Also counts the batch's actions as offered in their accounts.
    pub fn record_batch(&self, batch: &Batch) {
        self.batches.increment(1);
        self.sent_actions.increment(batch.actions() as u64);
        if batch.requests() > 1 {
            self.merged_requests.increment(batch.requests() as u64);
        }
        for BatchEntry { payload, refs, .. } in &*batch.entries {
            let offer = |(target, actions)| payload.stats.add(target, Count::Offered, actions);
            let Some(refs) = refs else {
                payload.actions.runs().for_each(offer);
                continue;
            };
            self.retried_actions.increment(refs.len() as u64);
            refs.iter().map(|it| (payload.actions.list[it.position].target(), 1)).for_each(offer);
        }
    }

    /// The one place where a request's end is counted. Returns its response.
    pub fn record_end(&self, finished: &Finished) -> Option<Response> {
        let (response, actions) = (finished.response(), finished.payload.actions.list.len());
        let outcome = match response {
            _ if finished.is_spooled() => SPOOLED,
            Some(Response::Items { .. }) => 0,
            Some(Response::Relayed(_)) => 1,
            Some(Response::Refused(_)) => 2,
            Some(Response::Unknown(_)) => 3,
            None => 4,
        };
        self.requests[outcome].increment(1);
        let count = |outcome: ActionOutcome, actions| {
            self.actions[outcome as usize].increment(actions as u64)
        };
        match (&response, &finished.progress) {
            (None, _) => self.actions[outcome].increment(actions as u64),
            _ if finished.is_spooled() => {
                (0..actions).for_each(|position| match finished.ending(position) {
                    Some((outcome, _)) => count(*outcome, 1),
                    None => self.actions[SPOOLED].increment(1),
                })
            }
            _ if finished.is_all_stored() => count(ActionOutcome::Stored, actions),
            _ if finished.is_given_up() => {
                let states = finished.without_outcomes().states;
                states.iter().for_each(|it| count(it.outcome_so_far(), 1))
            }
            (Some(Response::Relayed(_)), _) if !finished.payload.is_passthrough() => {
                count(ActionOutcome::Refused, actions)
            }
            (_, None) => count(ActionOutcome::NotWritten, actions),
            (_, Some(progress)) => {
                progress.states.iter().for_each(|it| count(it.outcome_so_far(), 1))
            }
        }
        response
    }
}
