//! One owner's spooled writes to one target. Queues are delivered apart, so one that is stuck holds
//! up no other.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use http::HeaderValue;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, watch};

use super::owner::Owner;
use crate::store::spool::{Envelope, Log};

/// Attempts that are older than the latest so many have ended, or will not matter.
const MAX_WITHDRAWN: usize = 1024;

/// Why a queue is not being delivered.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[serde(tag = "for", content = "cause", rename_all = "snake_case")]
pub enum Wait {
    /// Its user has not been seen since the start, or the cluster rejects the credentials.
    Credentials,
    Cluster(String),
    Disk(String),
}

pub struct Queue {
    pub log: Log,
    /// The backlog that an earlier process has left.
    pub recovered: Range<u64>,
    pub state: Mutex<State>,
    /// Every action before this number has been delivered, and will not be again.
    delivered: watch::Sender<u64>,
    pub appended: Notify,
    /// Somebody waits for its delivery.
    pub awaited: Notify,
    pub got_credentials: Notify,
    /// How many more documents all queues together may list.
    list_room: Arc<AtomicUsize>,
}

#[derive(Default)]
pub struct State {
    /// The target and the user, once a record has shown them.
    pub names: Option<(Box<str>, Option<Box<str>>)>,
    /// When its oldest record was spooled, since the Unix epoch.
    pub oldest: Option<Duration>,
    pub wait: Option<Wait>,
    /// The owner's latest accepted `Authorization`. It is kept only here.
    pub authorization: Option<HeaderValue>,
    /// By the hash of a document's id, the number after the last action on it.
    documents: HashMap<u64, u64>,
    /// The actions before this number may be on any document.
    unlisted_until: u64,
    /// The order keys that stand for the attempts which some of its actions had before they were spooled.
    withdrawn: VecDeque<u64>,
}

impl Queue {
    pub fn new(log: Log, list_room: Arc<AtomicUsize>) -> Self {
        let backlog = log.backlog();
        let state = State { unlisted_until: backlog.end, ..State::default() }.into();
        let (appended, awaited, got_credentials) = Default::default();
        let delivered = watch::Sender::new(backlog.start);
        Self {
            log,
            recovered: backlog,
            state,
            delivered,
            appended,
            awaited,
            got_credentials,
            list_room,
        }
    }

    pub fn owner(&self) -> Owner {
        Owner(self.log.key.owner)
    }

    pub fn has_backlog(&self) -> bool {
        !self.log.backlog().is_empty()
    }

    pub fn waits_for_credentials(&self) -> bool {
        let state = self.state.lock();
        state.wait == Some(Wait::Credentials)
            || (state.authorization.is_none() && self.owner().needs_credentials())
    }

    /// The cluster has accepted these credentials, which are the owner's.
    pub fn set_authorization(&self, authorization: Option<&HeaderValue>) {
        let state = &mut *self.state.lock();
        if state.authorization.as_ref() != authorization || state.wait == Some(Wait::Credentials) {
            state.authorization = authorization.cloned();
            self.got_credentials.notify_one();
        }
    }

    /// Actions on `documents` have been appended at `time`.
    pub fn note_appended(&self, documents: &[u64], time: Duration) {
        let (state, end) = (&mut *self.state.lock(), self.log.backlog().end);
        state.oldest.get_or_insert(time);
        let take = |room: usize| room.checked_sub(documents.len());
        if self.list_room.try_update(Relaxed, Relaxed, take).is_ok() {
            let most = state.documents.len() + documents.len();
            state.documents.extend(documents.iter().map(|document| (*document, end)));
            self.list_room.fetch_add(most - state.documents.len(), Relaxed);
        } else {
            state.unlisted_until = end;
        }
        self.appended.notify_one();
    }

    /// The record at the cursor was spooled at `time`.
    pub fn note_first(&self, envelope: &Envelope, time: Duration) {
        let state = &mut *self.state.lock();
        state.names.get_or_insert_with(|| (envelope.target.clone(), envelope.user.clone()));
        state.oldest = Some(time);
    }

    /// A request is being spooled while an attempt at it may be under way, which holds `order_key`.
    pub fn note_withdrawn(&self, order_key: u64) {
        let withdrawn = &mut self.state.lock().withdrawn;
        withdrawn.truncate(MAX_WITHDRAWN - 1);
        withdrawn.push_front(order_key);
    }

    pub fn withdrawn_keys(&self) -> VecDeque<u64> {
        self.state.lock().withdrawn.clone()
    }

    /// The log's cursor has been committed.
    pub fn note_delivered(&self) {
        let (state, backlog) = (&mut *self.state.lock(), self.log.backlog());
        let listed = state.documents.len();
        state.documents.retain(|_, end| *end > backlog.start);
        state.documents.shrink_to(2 * state.documents.len());
        self.list_room.fetch_add(listed - state.documents.len(), Relaxed);
        state.oldest.take_if(|_| backlog.is_empty());
        self.delivered.send_replace(backlog.start);
    }

    /// The number up to which it has to be delivered before a write to `document` may go.
    pub fn end_for(&self, document: u64) -> u64 {
        let unlisted_until = self.state.lock().unlisted_until;
        self.listed_end_for(document).max(unlisted_until)
    }

    /// The same, as far as the list of its documents shows.
    pub fn listed_end_for(&self, document: u64) -> u64 {
        self.state.lock().documents.get(&document).copied().unwrap_or(0)
    }

    pub async fn until_delivered(&self, end: u64) {
        self.awaited.notify_one();
        _ = self.delivered.subscribe().wait_for(|delivered| *delivered >= end).await;
    }
}
