//! Which routes carry requests for different targets. The others need no lane for mixing them, and
//! without one, their requests share a batch whether or not they are safe to repeat.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::bulk::Digest;
use crate::request::Payload;

const MEMORY: Duration = Duration::from_secs(5);

struct Seen {
    targets_hash: u64,
    at: Instant,
    /// When a request last differed from the one before it.
    changed_at: Option<Instant>,
}

/// By the route's key.
#[derive(Default)]
pub struct Variety(HashMap<Digest, Seen>);

impl Variety {
    /// Takes in a request, and tells whether its route has lately had others with other targets.
    pub fn note(&mut self, now: Instant, payload: &Payload) -> bool {
        let targets_hash = payload.targets_hash;
        let first = Seen { targets_hash, at: now, changed_at: None };
        let seen = self.0.entry(payload.route.key).or_insert(first);
        let changed_at =
            if seen.targets_hash == targets_hash { seen.changed_at } else { Some(now) };
        *seen = Seen { targets_hash, at: now, changed_at };
        changed_at.is_some_and(|at| now < at + MEMORY)
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, seen| now < seen.at + MEMORY);
    }
}
