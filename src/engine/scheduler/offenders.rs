//! Clients whose requests keep failing whole stop sharing batches for a while.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::bulk::Digest;
use crate::request::Payload;

const STRIKES_TO_ISOLATE: u32 = 3;
const MEMORY: Duration = Duration::from_secs(60);
const MAX_OFFENDERS: usize = 4096;

/// Keyed by route too, so that taking another's name harms only those with the same credentials.
#[derive(Default)]
pub struct Offenders(HashMap<(Digest, Digest), (u32, Instant)>);

impl Offenders {
    pub fn strike(&mut self, now: Instant, payload: &Payload) {
        let key = (payload.client.key, payload.route.key);
        if self.0.len() < MAX_OFFENDERS || self.0.contains_key(&key) {
            let (strikes, until) = self.0.entry(key).or_insert((0, now));
            (*strikes, *until) = (strikes.saturating_add(1), now + MEMORY);
        }
    }

    pub fn contains(&self, now: Instant, payload: &Payload) -> bool {
        let record = self.0.get(&(payload.client.key, payload.route.key));
        record.is_some_and(|(strikes, until)| *strikes >= STRIKES_TO_ISOLATE && now < *until)
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (_, until)| now < *until);
    }
}
