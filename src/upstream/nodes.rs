//! Which node gets the next call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::config::NodeUrl;

pub(super) struct Node {
    pub url: NodeUrl,
    calls: AtomicUsize,
    is_ejected: AtomicBool,
}

impl Node {
    /// Tells whether it was in use until now.
    pub fn eject(&self) -> bool {
        !self.is_ejected.swap(true, Relaxed)
    }

    pub fn readmit(&self) {
        self.is_ejected.store(false, Relaxed);
    }

    pub fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }
}

/// Counts one call against a node for as long as it lives.
pub(super) struct Lease(pub Arc<Node>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Nodes {
    pub all: Vec<Arc<Node>>,
    turn: AtomicUsize,
}

impl Nodes {
    /// `urls` must not be empty.
    pub fn new(urls: &[NodeUrl]) -> Self {
        let node =
            |url: &NodeUrl| Node { url: url.clone(), calls: 0.into(), is_ejected: false.into() };
        Self { all: urls.iter().map(node).map(Arc::new).collect(), turn: 0.into() }
    }

    /// The node with the fewest calls under way; equals take turns. An ejected one is chosen only
    /// if all are, since trying is then better than waiting.
    pub fn lease(&self) -> Lease {
        let first = self.turn.fetch_add(1, Relaxed) % self.all.len();
        let in_turn = self.all[first..].iter().chain(&self.all[..first]);
        let node = in_turn
            .min_by_key(|node| (node.is_ejected(), node.calls.load(Relaxed)))
            .unwrap_or(&self.all[first]);
        node.calls.fetch_add(1, Relaxed);
        Lease(node.clone())
    }

    pub fn has_healthy(&self) -> bool {
        self.all.iter().any(|node| !node.is_ejected())
    }
}
