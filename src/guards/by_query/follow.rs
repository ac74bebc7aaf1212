//! Keeps the board in step with the cluster's list of tasks, and carries out its plans.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::board::{Board, Owner, Rethrottle};
use super::call::Call;
use crate::config::{Rules, Settings};
use crate::observe::{Summarised, TasksStatus};
use crate::upstream::{Listing, Miss, RETRY_FORBIDDEN, Upstream};

const LEAST_PAUSE: Duration = Duration::from_millis(50);
/// A place that is free and unnoticed lowers the rate.
const WHILE_CALLS_WAIT: Duration = Duration::from_millis(150);
const WHILE_TASKS_RUN: Duration = Duration::from_secs(1);
const MAX_CREDENTIALS_TRIED: usize = 3;

/// Gives the rate at which the task may start.
type Waiter = oneshot::Sender<Option<f64>>;

pub struct Tasks {
    board: Mutex<Board<Waiter>>,
    changed: Notify,
    rules: Arc<ArcSwap<Rules>>,
    upstream: Arc<Upstream>,
    poll_interval: Option<Duration>,
    is_forbidden: AtomicBool,
    unthrottled: Summarised,
}

/// A call's entry on the board. Dropping it leaves its task, if any, to the cluster's list.
pub(super) struct Place {
    tasks: Arc<Tasks>,
    serial: u64,
    pub task_id: Option<String>,
}

impl Place {
    /// Returns how many of its task's documents have been counted.
    pub fn end(self) -> u64 {
        self.tasks.board.lock().remove(self.serial)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut board = self.tasks.board.lock();
        let is_first_to_follow = self.task_id.is_some() && !board.has_detached();
        board.leave(Instant::now(), self.serial, self.task_id.take());
        if is_first_to_follow || board.has_guarded(&self.tasks.rules.load()) {
            self.tasks.changed.notify_one();
        }
    }
}

impl Tasks {
    pub fn start(
        settings: &Settings,
        rules: Arc<ArcSwap<Rules>>,
        upstream: Arc<Upstream>,
    ) -> Arc<Self> {
        let tasks = Arc::new(Self {
            board: Mutex::default(),
            changed: Notify::new(),
            rules,
            upstream,
            poll_interval: settings.poll_interval,
            is_forbidden: false.into(),
            unthrottled: Summarised::default(),
        });
        tokio::spawn(tasks.clone().follow());
        tasks
    }

    pub fn status(&self) -> TasksStatus {
        self.board.lock().status(Instant::now(), &self.rules.load())
    }

    /// For a call under a rule. With the rate at which it may start, or `None` if no place came free.
    pub(super) async fn wait_for_place(
        self: &Arc<Self>,
        call: Call,
        owner: Owner,
        hold: Duration,
    ) -> Option<(Place, Option<f64>)> {
        let (waiter, turn) = oneshot::channel();
        let serial = {
            let mut board = self.board.lock();
            board
                .may_wait(&owner)
                .then(|| board.enter(Instant::now(), call, owner, Some(waiter)))?
        };
        let place = Place { tasks: self.clone(), serial, task_id: None };
        self.changed.notify_one();
        let Ok(Ok(rate)) = timeout(hold, turn).await else {
            place.end();
            return None;
        };
        Some((place, rate))
    }

    /// For any other call, so that its task is shown with its client. `None` if it cannot be.
    pub(super) fn note(self: &Arc<Self>, call: Call, owner: Owner) -> Option<Place> {
        let mut board = self.board.lock();
        (self.poll_interval.is_some() && !self.is_forbidden.load(Relaxed) && board.has_room()).then(
            || Place {
                tasks: self.clone(),
                serial: board.enter(Instant::now(), call, owner, None),
                task_id: None,
            },
        )
    }

    async fn follow(self: Arc<Self>) {
        if self.poll_interval.is_none() {
            self.changed.notified().await;
        }
        loop {
            self.round().await;
            sleep(LEAST_PAUSE).await;
            _ = timeout(self.pause(), self.changed.notified()).await;
        }
    }

    fn pause(&self) -> Duration {
        let (board, is_forbidden) = (self.board.lock(), self.is_forbidden.load(Relaxed));
        match self.poll_interval {
            _ if board.waiting() > 0 && !is_forbidden => WHILE_CALLS_WAIT,
            _ if board.waiting() > 0 || board.has_guarded(&self.rules.load()) => WHILE_TASKS_RUN,
            Some(_) if is_forbidden => RETRY_FORBIDDEN,
            // What a detached task does between the last list and its end is never counted.
            Some(_) if board.has_detached() => WHILE_TASKS_RUN,
            interval => interval.unwrap_or(Duration::MAX),
        }
    }

    async fn round(&self) {
        let (asked, rules) = (Instant::now(), self.rules.load_full());
        let listing = match self.list(&rules).await {
            Ok(listing) => Some(listing),
            Err(Miss::Exposed(cause)) => {
                if !self.is_forbidden.swap(true, Relaxed) {
                    tracing::info!(
                        "by-query tasks are not followed: {cause}; that needs the cluster privilege `monitor`"
                    );
                }
                None
            }
            // Nothing starts while it is unknown what runs.
            Err(Miss::NoAnswer | Miss::Unreachable) => return,
        };
        self.is_forbidden.store(listing.is_none(), Relaxed);
        let plan = {
            let (mut board, now) = (self.board.lock(), Instant::now());
            board.reconcile(now, asked, listing.as_ref(), &rules);
            if self.poll_interval.is_none() {
                board.forget_unguarded(&rules);
            }
            board.plan(now, &rules)
        };
        for rethrottle in plan.rethrottles {
            self.rethrottle(rethrottle).await;
        }
        for (waiter, rate) in plan.starts {
            _ = waiter.send(rate);
        }
    }

    /// Without a login of its own, the proxy asks in the name of the clients whose tasks it guards.
    async fn list(&self, rules: &Rules) -> Result<Listing, Miss> {
        let clients = self.board.lock().credentials(rules);
        let mut result = self.upstream.list_tasks(clients.first().map(Arc::as_ref)).await;
        for client in clients.iter().take(MAX_CREDENTIALS_TRIED).skip(1) {
            if matches!(result, Err(Miss::Exposed(_))) {
                result = self.upstream.list_tasks(Some(client)).await;
            }
        }
        result
    }

    async fn rethrottle(&self, Rethrottle { serial, kind, id, rate, credentials }: Rethrottle) {
        match self.upstream.rethrottle(kind, &id, rate, credentials.as_deref()).await {
            Ok(()) => self.board.lock().note_rate(serial, rate),
            Err(Miss::Exposed(_)) => {
                if let Some(times) = self.unthrottled.note() {
                    tracing::warn!(
                        times,
                        "the cluster refuses to rethrottle a by-query task, so `by_query_rate` may be passed"
                    );
                }
            }
            Err(Miss::NoAnswer | Miss::Unreachable) => {}
        }
    }
}
