//! The set of nodes, and which one gets the next call.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tracing::info;

use super::client::Client;
use super::health::Condition;
use super::node::{Node, Source};
use super::roster::{Role, Roster};
use crate::config::{NodeUrl, Upstream};

/// One lost reply is no outage.
const FAILURES_FOR_OUTAGE: usize = 2;

pub struct Nodes {
    pub client: Arc<Client>,
    pub upstream: ArcSwap<Upstream>,
    /// Never empty. Replaced only under the roster's lock.
    all: ArcSwap<Vec<Arc<Node>>>,
    pub roster: Mutex<Roster>,
    /// How many times a node has been chosen.
    turn: AtomicUsize,
    pub failures_in_a_row: AtomicUsize,
}

impl Nodes {
    pub fn new(upstream: &Upstream, client: Arc<Client>) -> Arc<Self> {
        let nodes = Self {
            client,
            upstream: Arc::new(upstream.clone()).into(),
            all: ArcSwap::default(),
            roster: Mutex::default(),
            turn: 0.into(),
            failures_in_a_row: 0.into(),
        };
        nodes.update_roster(|roster| nodes.replace(roster, &[]));
        nodes.into()
    }

    pub fn all(&self) -> Arc<Vec<Arc<Node>>> {
        self.all.load_full()
    }

    /// Whether there is one address and no prospect of another. It is never checked or ejected.
    pub fn is_single(&self) -> bool {
        let upstream = self.upstream.load();
        upstream.nodes.len() == 1 && upstream.discover.is_empty()
    }

    pub fn has_been_called(&self) -> bool {
        self.turn.load(Relaxed) > 0
    }

    /// A change also forgets the discovered nodes, which may be those of another cluster now.
    pub fn set_upstream(&self, upstream: &Upstream) {
        self.update_roster(|roster| {
            if **self.upstream.load() != *upstream {
                self.upstream.store(upstream.clone().into());
                self.replace(roster, &[]);
            }
        });
    }

    /// `found` is what the cluster listed while `upstream` was in force.
    pub fn set_discovered(&self, upstream: &Upstream, found: &[NodeUrl]) {
        self.update_roster(|roster| {
            if **self.upstream.load() == *upstream {
                self.replace(roster, found);
            }
        });
    }

    /// Nodes that stay keep their health and their calls. Calls to one that goes finish there.
    fn replace(&self, roster: &mut Roster, discovered: &[NodeUrl]) {
        let (old, upstream) = (self.all(), self.upstream.load());
        let configured = upstream.nodes.iter().map(|url| (url, Source::Configured));
        let mut new: Vec<Arc<Node>> = Vec::new();
        for (url, source) in configured.chain(discovered.iter().map(|it| (it, Source::Discovered)))
        {
            if new.iter().any(|node| node.url == *url) {
                continue;
            }
            let kept = old.iter().find(|node| node.url == *url && node.source == source);
            if kept.is_none() && !old.is_empty() {
                info!(node = %url, "added a node");
            }
            new.push(kept.cloned().unwrap_or_else(|| Node::new(url.clone(), source)));
        }
        for gone in old.iter().filter(|node| new.iter().all(|it| it.id != node.id)) {
            info!(node = %gone.url, "removed a node");
        }
        roster.set_nodes(&new.iter().map(|node| node.id).collect::<Vec<_>>());
        self.client.set_node_count(new.len());
        self.all.store(new.into());
    }

    pub fn update_roster(&self, change: impl FnOnce(&mut Roster)) {
        let mut roster = self.roster.lock();
        change(&mut roster);
        for node in self.all().iter() {
            node.set_role(if self.is_single() { Role::Member } else { roster.role(node.id) });
        }
    }

    /// The usable node of the lowest rank; equals take turns. An ejected one is chosen only if all
    /// are, since trying is then better than waiting. With none usable, it is the first node.
    pub fn choose(&self) -> Arc<Node> {
        let (all, now) = (self.all.load(), Instant::now());
        let first = self.turn.fetch_add(1, Relaxed) % all.len();
        let usable = all.iter().enumerate().filter(|(_, node)| node.is_usable());
        let best = usable.min_by_key(|(position, node)| (node.rank(now), *position < first));
        best.map_or(&all[0], |(_, node)| node).clone()
    }

    pub fn has_healthy(&self) -> bool {
        self.all.load().iter().any(|node| node.is_usable() && !node.is_ejected())
    }

    /// Whether there are usable nodes, and none of them answers.
    pub fn is_cut_off(&self) -> bool {
        let all = self.all.load();
        let usable = all.iter().filter(|node| node.is_usable());
        usable.map(|node| node.health.lock().condition()).min() >= Some(Condition::Failing)
    }

    /// False while a node of another cluster answers, since the list of nodes is then at fault.
    pub fn is_unreachable(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= FAILURES_FOR_OUTAGE
            && self.all().iter().all(|node| node.role() != Role::Foreign || node.is_ejected())
    }

    /// Keeps calls off a node until it passes a check. No write is risked on finding out.
    pub fn eject(&self, node: &Node, condition: Condition, cause: &dyn Display) {
        if self.is_single() {
            return;
        }
        if node.eject(condition, cause) == Condition::Up && condition == Condition::Silent {
            // The fault may be in the path, and then the idle connections are dead too.
            self.client.close_idle();
        }
    }
}
