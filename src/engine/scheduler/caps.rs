//! Caps in documents per second, from the `rate` of the operator's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::lane::FinishTime;
use crate::bulk::Digest;
use crate::client::Cap;
use crate::engine::batch::RequestId;

/// Time that a cap may make up for, so that late timers and short pauses do not lower the rate.
const SLACK: Duration = Duration::from_millis(100);
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

/// The requests under one rule: a leaky bucket.
struct Bucket {
    rate: u32,
    opens: Instant,
    /// Each with its documents.
    waiting: BTreeSet<(FinishTime, RequestId, u32)>,
}

#[derive(Default)]
pub struct Caps(BTreeMap<Digest, Bucket>);

impl Caps {
    pub fn push(&mut self, now: Instant, cap: Cap, finish: FinishTime, id: RequestId) {
        let open = || Bucket { rate: cap.rate, opens: now, waiting: BTreeSet::new() };
        let bucket = self.0.entry(cap.rule).or_insert_with(open);
        // Documents that have gone already are paid off at the rate that holds now.
        if bucket.rate != cap.rate && bucket.opens > now {
            bucket.opens = now + (bucket.opens - now) * bucket.rate / cap.rate;
        }
        bucket.rate = cap.rate;
        bucket.waiting.insert((finish, id, cap.documents));
    }

    pub fn remove(&mut self, cap: Cap, finish: FinishTime, id: RequestId) {
        if let Some(bucket) = self.0.get_mut(&cap.rule) {
            bucket.waiting.remove(&(finish, id, cap.documents));
        }
    }

    /// The requests that wait, each rule's in their order.
    pub fn waiting(&self) -> Vec<RequestId> {
        self.0.values().flat_map(|bucket| &bucket.waiting).map(|(_, id, _)| *id).collect()
    }

    /// A request goes whole, and its rule then lets nothing through for as long as its documents take.
    pub fn pop_due(&mut self, now: Instant) -> Option<RequestId> {
        self.0.values_mut().filter(|bucket| bucket.opens <= now).find_map(|bucket| {
            let (_, id, documents) = bucket.waiting.pop_first()?;
            let cost = Duration::from_secs(documents.into()) / bucket.rate;
            bucket.opens = bucket.opens.max(now.checked_sub(SLACK).unwrap_or(now)) + cost;
            Some(id)
        })
    }

    pub fn next_opening(&self) -> Option<Instant> {
        self.0.values().filter(|bucket| !bucket.waiting.is_empty()).map(|bucket| bucket.opens).min()
    }

    /// Forgets the rules that have been idle, among them those that a reload has removed.
    pub fn sweep(&mut self, now: Instant) {
        self.0.retain(|_, bucket| !bucket.waiting.is_empty() || now < bucket.opens + IDLE_LIFETIME);
    }
}
