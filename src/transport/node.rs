//! One address in `upstream`, with its load and health.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use metrics::gauge;
use parking_lot::Mutex;

use super::roster::Role;
use crate::config::NodeUrl;

pub struct Node {
    pub url: NodeUrl,
    /// In the list of nodes.
    pub position: usize,
    /// Each call under way holds a clone.
    calls: Arc<()>,
    is_ejected: AtomicBool,
    role: Mutex<Role>,
}

impl Node {
    pub fn new(position: usize, url: NodeUrl, role: Role) -> Arc<Self> {
        let (calls, is_ejected) = Default::default();
        let node = Self { url, position, calls, is_ejected, role: role.into() };
        node.publish();
        node.into()
    }

    /// Counts one call against the node until the result is dropped.
    pub fn count_call(&self) -> Arc<()> {
        self.calls.clone()
    }

    /// The lowest rank gets the next call.
    pub fn rank(&self) -> (bool, Role, usize) {
        (self.is_ejected(), self.role(), Arc::strong_count(&self.calls))
    }

    pub fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    /// Returns whether that was a change.
    pub fn set_ejected(&self, is_ejected: bool) -> bool {
        let was_ejected = self.is_ejected.swap(is_ejected, Relaxed);
        self.publish();
        was_ejected != is_ejected
    }

    pub fn role(&self) -> Role {
        *self.role.lock()
    }

    pub fn set_role(&self, role: Role) {
        let before = std::mem::replace(&mut *self.role.lock(), role);
        if role == Role::Foreign && before != role {
            tracing::error!(node = %self.url, "not used: it belongs to another cluster than the other nodes in `upstream`");
        }
        self.publish();
    }

    /// The node's URL and the root cause of `error`. The outer errors only say that there was one.
    pub fn describe(&self, error: &(dyn Error + 'static)) -> String {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        format!("{}: {}", self.url, chain.last().unwrap_or(error))
    }

    fn publish(&self) {
        let is_up = !self.is_ejected() && self.role() != Role::Foreign;
        gauge!("bulkweir_node_up", "node" => self.url.to_string()).set(u8::from(is_up));
    }
}
