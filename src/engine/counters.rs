//! The engine's counters. They are plain numbers, read when someone asks for metrics.

use super::answer::{Answer, Outcome};
use super::retry::ActionOutcome;

#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub requests: Requests,
    pub actions: Actions,
    pub batches: u64,
    /// Requests that were sent in a batch with others, once for each attempt.
    pub merged_requests: u64,
    pub sent_actions: u64,
    pub retried_actions: u64,
    pub rejected_batches: u64,
    pub borrowed_ids: u64,
    /// Ids that were forgotten early for lack of room.
    pub evicted_ids: u64,
}

/// Every request that has been received ends in exactly one of the other counts.
#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub received: u64,
    pub itemised: u64,
    pub relayed: u64,
    pub refused: u64,
    pub unknown: u64,
    pub departed: u64,
}

/// Likewise. Opaque requests have no actions to count.
#[derive(Clone, Debug, Default)]
pub struct Actions {
    pub received: u64,
    pub stored: u64,
    pub refused: u64,
    pub not_written: u64,
    pub unknown: u64,
    pub departed: u64,
}

impl Requests {
    pub fn answered(&self) -> u64 {
        self.itemised + self.relayed + self.refused + self.unknown
    }
}

impl Counters {
    /// The one place where a request ends. `None` if its client has left.
    pub fn close(&mut self, actions: usize, answer: Option<&Answer>) {
        let Some(answer) = answer else {
            self.requests.departed += 1;
            self.actions.departed += actions as u64;
            return;
        };
        *match answer.outcome {
            Outcome::AllStored { .. } | Outcome::Itemised { .. } => &mut self.requests.itemised,
            Outcome::Relayed(_) => &mut self.requests.relayed,
            Outcome::Refused(_) => &mut self.requests.refused,
            Outcome::Unknown(_) => &mut self.requests.unknown,
        } += 1;
        answer.action_outcomes(|outcome, count| {
            *match outcome {
                ActionOutcome::Stored => &mut self.actions.stored,
                ActionOutcome::Refused => &mut self.actions.refused,
                ActionOutcome::NotWritten => &mut self.actions.not_written,
                ActionOutcome::Unknown => &mut self.actions.unknown,
            } += count as u64;
        });
    }
}
