//! What recent replies say about the cluster, and about single targets.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::bulk::Digest;
use crate::engine::verdict::{RetryCause, Verdict};

/// For this long after a rejection or an outage, the cluster counts as troubled.
const TROUBLE_MEMORY: Duration = Duration::from_secs(2);
/// How long a target counts as stalled after an unbatched request was last a straggler on it.
const STALL_MEMORY: Duration = Duration::from_secs(5);
/// For this long after a batch was served, its credentials count as getting through.
const SERVED_MEMORY: Duration = Duration::from_secs(1);

/// A target here is the hash of a client and the targets of one of its unbatched requests.
#[derive(Default)]
pub struct Health {
    /// The last two credentials that had a batch served, and when.
    served: [Option<(Digest, Instant)>; 2],
    last_served_target: Option<u64>,
    last_rejection: Option<Instant>,
    /// When the cluster last rejected a batch or was out of reach, or memory was short.
    last_trouble: Option<Instant>,
    /// Until when each target counts as stalled.
    stalled: HashMap<u64, Instant>,
}

impl Health {
    /// Takes in a batch's verdict, and returns what it means for the cluster. A gateway's 429 is
    /// about load only if no other credentials are getting through.
    pub fn record(
        &mut self,
        now: Instant,
        credentials: Digest,
        target: Option<u64>,
        verdict: Verdict,
    ) -> Option<Verdict> {
        let other = self.served.into_iter().flatten().find(|(other, _)| *other != credentials);
        match verdict {
            Verdict::NotWritten(RetryCause::Throttled)
                if other.is_some_and(|(_, at)| now < at + SERVED_MEMORY) =>
            {
                return None;
            }
            Verdict::Stored => {
                self.served = [Some((credentials, now)), other];
                self.last_served_target = target;
                target.map(|target| self.stalled.remove(&target));
            }
            _ if verdict.is_rejection() => {
                self.last_rejection = Some(now);
                self.note_trouble(now);
            }
            _ if verdict.is_outage() => self.note_trouble(now),
            _ => {}
        }
        Some(verdict)
    }

    pub fn note_trouble(&mut self, now: Instant) {
        self.last_trouble = Some(now);
    }

    pub fn is_troubled(&self, now: Instant) -> bool {
        self.last_trouble.is_some_and(|at| now < at + TROUBLE_MEMORY)
    }

    pub fn last_rejection(&self) -> Option<Instant> {
        self.last_rejection
    }

    pub fn was_rejected_within(&self, now: Instant, span: Duration) -> bool {
        self.last_rejection.is_some_and(|at| now < at + span)
    }

    pub fn is_stalled(&self, target: u64) -> bool {
        self.stalled.contains_key(&target)
    }

    /// Each straggler comes as its target and the time when it became one. It is the target that
    /// stalls, and not the cluster, if others have been served since.
    pub fn note_stragglers(
        &mut self,
        now: Instant,
        stragglers: impl Iterator<Item = (u64, Instant)>,
    ) {
        self.stalled.retain(|_, until| now < *until);
        let Some((_, last_served)) = self.served[0] else { return };
        for (target, since) in stragglers {
            if self.last_served_target != Some(target) && last_served >= since {
                self.stalled.insert(target, now + STALL_MEMORY);
            }
        }
    }
}
