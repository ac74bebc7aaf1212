//! The health of each target, from replies and from batches that are late.
//!
//! Targets go by the keys of `Payload::target_keys`.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::stats::TroubleCause;

/// For this long after a target was served, its requests may merge with those for others.
const SERVED_MEMORY: Duration = Duration::from_secs(60);
/// Trouble ends this long after its last sign. Targets heard of within it count as in use.
const TROUBLE_MEMORY: Duration = Duration::from_secs(5);
/// Further targets are taken as never served, and get no pool of their own.
const MAX_SERVED: usize = 65_536;
const MAX_TROUBLED: usize = 1024;

/// For a target that is the only possible cause of a late batch. One of several causes has 1.
pub const MAX_SUSPICION: u8 = 4;

/// How things stand for a request, by the worst of its targets.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Condition {
    /// All have lately been served.
    Served,
    #[default]
    Untried,
    /// Some are in a late batch, and have not been served since. The number says how likely it is
    /// that the request would hang too, from 1 to [`MAX_SUSPICION`].
    Suspect(u8),
    /// `is_partial`: it serves some batches while others hang, as when one of its shards is down.
    Troubled { target: u64, is_partial: bool },
}

/// A batch that is late.
pub struct Straggler<'a> {
    pub targets: &'a [u64],
    pub sent_at: Instant,
    pub late_at: Instant,
    /// Its requests differ in their targets.
    pub is_mixed: bool,
    /// So late that a pause in the cluster no longer explains it.
    pub is_overdue: bool,
}

struct Trouble {
    cause: TroubleCause,
    name: Box<str>,
    until: Instant,
}

#[derive(Default)]
pub struct Health {
    /// When the latest batch was sent that each target has served.
    served: HashMap<u64, Instant>,
    /// The same for all targets together, and for those that are not in trouble.
    last_served: Option<Instant>,
    last_healthy_served: Option<Instant>,
    /// When each target last rejected an action.
    rejected: HashMap<u64, Instant>,
    troubled: HashMap<u64, Trouble>,
    /// Each with its suspicion.
    suspects: HashMap<u64, u8>,
    partial: HashSet<u64>,
    next_pruning: Option<Instant>,
    /// Whether the condition of any target has changed since this was last cleared.
    pub has_changed: bool,
}

impl Health {
    pub fn condition(&self, targets: &[u64]) -> Condition {
        let suspicions = targets.iter().filter_map(|it| self.suspects.get(it).copied());
        if let Some(&target) = targets.iter().filter(|it| self.troubled.contains_key(it)).min() {
            let is_partial = targets.iter().any(|it| self.partial.contains(it));
            Condition::Troubled { target, is_partial }
        } else if let Some(sum) = suspicions.reduce(u8::saturating_add) {
            Condition::Suspect(sum.min(MAX_SUSPICION))
        } else if targets.iter().all(|it| self.served.contains_key(it)) {
            Condition::Served
        } else {
            Condition::Untried
        }
    }

    pub fn is_troubled(&self, target: u64) -> bool {
        self.troubled.contains_key(&target)
    }

    /// The target has served actions of a batch that was sent at `sent_at`.
    pub fn note_served(&mut self, target: u64, sent_at: Instant) {
        self.last_served = self.last_served.max(Some(sent_at));
        if !self.is_troubled(target) {
            self.last_healthy_served = self.last_healthy_served.max(Some(sent_at));
        }
        if let Some(latest) = self.served.get_mut(&target) {
            *latest = sent_at.max(*latest);
        } else if self.served.len() < MAX_SERVED {
            self.served.insert(target, sent_at);
            self.has_changed = true;
        }
    }

    pub fn note_rejected(&mut self, now: Instant, target: u64) {
        self.rejected.insert(target, now);
    }

    pub fn has_rejected(&self, targets: &[u64], is_recent: impl Fn(Instant) -> bool) -> bool {
        targets.iter().filter_map(|it| self.rejected.get(it)).any(|at| is_recent(*at))
    }

    /// Whether most of the targets in use have rejected actions. A target that is the only one in
    /// use cannot be told from the cluster.
    pub fn is_rejection_general(&self, now: Instant) -> bool {
        let is_accepting = |(target, at): &(&u64, &Instant)| {
            now < **at + TROUBLE_MEMORY && !self.rejected.contains_key(target)
        };
        let rejecting = self.rejected.len();
        self.served.iter().filter(is_accepting).take(rejecting).count() < rejecting
    }

    /// The one target that has lately rejected actions, if no other has.
    pub fn only_rejecting(&self) -> Option<u64> {
        self.rejected.keys().next().copied().filter(|_| self.rejected.len() == 1)
    }

    /// Starts or prolongs a target's trouble. Returns false if the table has no room for it.
    pub fn note_trouble(
        &mut self,
        now: Instant,
        target: u64,
        cause: TroubleCause,
        name: impl FnOnce() -> Box<str>,
    ) -> bool {
        let until = now + TROUBLE_MEMORY;
        if let Some(trouble) = self.troubled.get_mut(&target) {
            (trouble.cause, trouble.until) = (cause, until);
        } else if self.troubled.len() < MAX_TROUBLED {
            self.troubled.insert(target, Trouble { cause, name: name(), until });
            self.has_changed = true;
        }
        self.is_troubled(target)
    }

    pub fn is_served_since(&self, target: u64, since: Instant) -> bool {
        self.served.get(&target).is_some_and(|sent_at| *sent_at > since)
    }

    fn is_known_to_hang(&self, target: u64) -> bool {
        let hangs =
            |it: &Trouble| matches!(it.cause, TroubleCause::Stalled | TroubleCause::DeadShard);
        self.troubled.get(&target).is_some_and(hangs)
    }

    /// Whether any batch that was sent after `since` has been served.
    pub fn is_anything_served_since(&self, since: Instant) -> bool {
        self.last_served > Some(since)
    }

    /// Whether a request that was sent at `sent_at` would only hang again if it were repeated.
    pub fn would_hang(&self, targets: &[u64], sent_at: Instant) -> bool {
        targets.iter().any(|it| self.is_known_to_hang(*it) && !self.is_served_since(*it, sent_at))
    }

    /// Finds out by elimination which targets hold up the late batches: one that has served a
    /// later batch is cleared. Returns the stalled targets, each with its straggler's position.
    pub fn blame(&mut self, stragglers: &[Straggler]) -> Vec<(usize, u64)> {
        let (mut suspects, mut partial) = (HashMap::default(), HashSet::default());
        let mut stalled = Vec::new();
        for (at, batch) in stragglers.iter().enumerate() {
            let Straggler { targets, sent_at, late_at, is_mixed, is_overdue } = *batch;
            let (cleared, open): (Vec<u64>, Vec<u64>) =
                targets.iter().partition(|it| self.is_served_since(**it, sent_at));
            let known = |targets: &[u64]| -> Vec<u64> {
                targets.iter().copied().filter(|it| self.is_known_to_hang(*it)).collect()
            };
            let are_others_served = self.last_healthy_served > Some(late_at);
            let culprits = match (&open[..], known(&open)) {
                (_, known) if !known.is_empty() && (is_overdue || are_others_served) => known,
                (_, known) if !known.is_empty() => continue,
                ([_], _) if are_others_served && (is_overdue || !is_mixed) => open,
                ([], _) if is_overdue && !is_mixed => {
                    let culprits = Some(known(&cleared)).filter(|it| !it.is_empty());
                    let culprits = culprits.unwrap_or(cleared);
                    partial.extend(&culprits);
                    culprits
                }
                _ => {
                    let suspicion = if open.len() == 1 { MAX_SUSPICION } else { 1 };
                    for target in open {
                        let known = suspects.entry(target).or_default();
                        *known = suspicion.max(*known);
                    }
                    continue;
                }
            };
            stalled.extend(culprits.into_iter().map(|target| (at, target)));
        }
        // It lasts as long as the trouble, so that no gap between two hanging batches ends it.
        partial.extend(self.partial.iter().filter(|it| self.troubled.contains_key(it)));
        self.has_changed |= suspects != self.suspects || partial != self.partial;
        (self.suspects, self.partial) = (suspects, partial);
        stalled
    }

    /// Forgets what is old. A target whose trouble ends has to be served again before it merges.
    pub fn expire(&mut self, now: Instant) {
        self.rejected.retain(|_, at| now < *at + TROUBLE_MEMORY);
        for (target, _) in self.troubled.extract_if(|_, trouble| now >= trouble.until) {
            self.served.remove(&target);
            self.has_changed = true;
        }
        if self.next_pruning.is_none_or(|due| due <= now) {
            self.served.retain(|_, at| now < *at + SERVED_MEMORY);
            self.next_pruning = Some(now + TROUBLE_MEMORY);
        }
    }

    /// The targets in trouble, sorted.
    pub fn troubled(&self) -> Vec<u64> {
        let mut targets: Vec<_> = self.troubled.keys().copied().collect();
        targets.sort_unstable();
        targets
    }

    /// The names of the targets in trouble, each with the cause.
    pub fn troubles(&self, now: Instant) -> impl Iterator<Item = (Box<str>, TroubleCause)> {
        let current = self.troubled.values().filter(move |trouble| now < trouble.until);
        current.map(|trouble| (trouble.name.clone(), trouble.cause))
    }
}
