//! One address that calls may go to, with its load and health.

use std::error::Error;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

use super::health::{Condition, Health};
use super::roster::{NodeId, Role};
use crate::config::NodeUrl;

pub struct Node {
    pub id: NodeId,
    pub url: NodeUrl,
    pub source: Source,
    pub health: Mutex<Health>,
    /// Each call under way holds a clone.
    calls: Arc<()>,
    role: Mutex<Role>,
}

#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Configured,
    Discovered,
}

/// A node as `/status` shows it.
#[derive(Serialize)]
pub struct NodeStatus {
    pub url: String,
    pub source: Source,
    pub state: &'static str,
    #[serde(skip)]
    pub is_up: bool,
}

impl Node {
    pub fn new(url: NodeUrl, source: Source) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, health) = (NEXT_ID.fetch_add(1, Relaxed), Health::new(Instant::now()).into());
        Arc::new(Self {
            id,
            url,
            source,
            health,
            calls: Arc::default(),
            role: Role::Unknown.into(),
        })
    }

    /// Counts one call against the node until the result is dropped.
    pub fn count_call(&self) -> Arc<()> {
        self.calls.clone()
    }

    /// The lowest rank gets the next call.
    pub fn rank(&self, now: Instant) -> (Condition, Role, usize) {
        let (role, health) = (self.role(), self.health.lock());
        (health.condition(), role, Arc::strong_count(&self.calls) + health.penalty(now))
    }

    pub fn is_ejected(&self) -> bool {
        self.health.lock().condition() != Condition::Up
    }

    pub fn is_usable(&self) -> bool {
        matches!(self.role(), Role::Member | Role::Standby)
    }

    /// Returns the condition before.
    pub fn eject(&self, condition: Condition, cause: &dyn Display) -> Condition {
        let before = self.health.lock().set_condition(Instant::now(), condition);
        if before == Condition::Up {
            tracing::warn!(node = %self.url, "ejected: {cause}");
        }
        before
    }

    pub fn restore(&self) {
        if self.health.lock().set_condition(Instant::now(), Condition::Up) != Condition::Up {
            tracing::info!(node = %self.url, "answers again");
        }
    }

    pub fn role(&self) -> Role {
        *self.role.lock()
    }

    pub fn set_role(&self, role: Role) {
        let before = std::mem::replace(&mut *self.role.lock(), role);
        if role == Role::Foreign && before != role {
            tracing::error!(node = %self.url, "not used: it belongs to another cluster than the other nodes in `upstream`");
        }
    }

    pub fn status(&self) -> NodeStatus {
        let (role, condition) = (self.role(), self.health.lock().condition());
        let state = match (role, condition) {
            (Role::Foreign, _) => "foreign",
            (Role::Standby, Condition::Up) => "standby",
            (Role::Unknown, Condition::Up) => "unchecked",
            _ => condition.into(),
        };
        let is_up = condition == Condition::Up && role != Role::Foreign;
        NodeStatus { url: self.url.to_string(), source: self.source, state, is_up }
    }

    /// The node's URL and the root cause of `error`. The outer errors only say that there was one.
    pub fn describe(&self, error: &(dyn Error + 'static)) -> String {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        format!("{}: {}", self.url, chain.last().unwrap_or(error))
    }
}
