//! Caps in documents per second. A request waits here before it joins the order of its documents,
//! so that a slow maintenance pass holds up nobody else's writes to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::RequestId;
use super::queue::Turn;

/// Time that a cap may make up for, so that late timers and short pauses do not lower the rate.
const SLACK: Duration = Duration::from_millis(100);

/// What the operator's rules say about one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// A client with twice the weight gets twice the bytes when both have work waiting.
    pub weight: u32,
    pub cap: Option<Cap>,
}

impl Default for Share {
    fn default() -> Self {
        Self { weight: 1, cap: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cap {
    /// Requests under the same rule share its rate.
    pub rule: usize,
    /// How much of the rule's time this request uses up.
    pub cost: Duration,
}

struct Gate {
    opens: Instant,
    waiting: BTreeSet<(Turn, RequestId, Duration)>,
}

#[derive(Default)]
pub(super) struct Caps(BTreeMap<usize, Gate>);

impl Caps {
    pub fn push(&mut self, now: Instant, cap: Cap, turn: Turn, id: RequestId) {
        let gate = self.0.entry(cap.rule).or_insert(Gate { opens: now, waiting: BTreeSet::new() });
        gate.waiting.insert((turn, id, cap.cost));
    }

    pub fn remove(&mut self, cap: Cap, turn: Turn, id: RequestId) {
        if let Some(gate) = self.0.get_mut(&cap.rule) {
            gate.waiting.remove(&(turn, id, cap.cost));
        }
    }

    /// A request goes whole, and the gate then stays shut for as long as it cost.
    pub fn pop_due(&mut self, now: Instant) -> Option<RequestId> {
        self.0.values_mut().filter(|gate| gate.opens <= now).find_map(|gate| {
            let (_, id, cost) = gate.waiting.pop_first()?;
            gate.opens = gate.opens.max(now.checked_sub(SLACK).unwrap_or(now)) + cost;
            Some(id)
        })
    }

    pub fn next_opening(&self) -> Option<Instant> {
        self.0.values().filter(|gate| !gate.waiting.is_empty()).map(|gate| gate.opens).min()
    }
}
