//! Polls the cluster's task list into the task table, then starts and rethrottles tasks as it plans.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::call::ByQueryCall;
use super::status::TasksStatus;
use super::table::{Owner, Rethrottle, TaskTable};
use crate::config::{Rules, Settings};
use crate::metadata::{Api, Listing, Miss, Refusals, monitor};
use crate::stats::RateLimitedLog;
use crate::transport::{RETRY_FORBIDDEN, Transport};

const LEAST_PAUSE: Duration = Duration::from_millis(50);
/// Short, since a slot stays unused until a poll shows that its task has ended.
const WHILE_CALLS_WAIT: Duration = Duration::from_millis(150);
const WHILE_TASKS_RUN: Duration = Duration::from_secs(1);
const MAX_CREDENTIALS_TRIED: usize = 3;

/// Gives the rate at which the task may start.
type Waiter = oneshot::Sender<Option<f64>>;

pub struct Tasks {
    table: Mutex<TaskTable<Waiter>>,
    changed: Notify,
    rules: Arc<ArcSwap<Rules>>,
    upstream: Arc<Transport>,
    refusals: Refusals,
    poll_interval: Option<Duration>,
    is_forbidden: AtomicBool,
    unthrottled: RateLimitedLog,
}

/// A call's entry in the table. Once it is dropped, only polling follows the call's task.
pub(super) struct TaskGuard {
    tasks: Arc<Tasks>,
    serial: u64,
    pub task_id: Option<String>,
}

impl TaskGuard {
    /// Returns how many of its task's documents have been counted.
    pub fn end(self) -> u64 {
        self.tasks.table.lock().remove(self.serial)
    }
}

impl Drop for TaskGuard {
    fn drop(&mut self) {
        let mut table = self.tasks.table.lock();
        let is_first_to_follow = self.task_id.is_some() && !table.has_detached();
        table.leave(Instant::now(), self.serial, self.task_id.take());
        if is_first_to_follow || table.has_guarded(&self.tasks.rules.load()) {
            self.tasks.changed.notify_one();
        }
    }
}

impl Tasks {
    pub fn start(
        settings: &Settings,
        rules: Arc<ArcSwap<Rules>>,
        upstream: Arc<Transport>,
    ) -> Arc<Self> {
        let tasks = Arc::new(Self {
            table: Mutex::default(),
            changed: Notify::new(),
            rules,
            refusals: Refusals::new(RETRY_FORBIDDEN),
            upstream,
            poll_interval: settings.poll_interval,
            is_forbidden: false.into(),
            unthrottled: RateLimitedLog::default(),
        });
        tokio::spawn(tasks.clone().follow());
        tasks
    }

    pub fn status(&self) -> TasksStatus {
        self.table.lock().status(Instant::now(), &self.rules.load())
    }

    /// Queues a call that a rule limits. Returns its starting rate, or `None` if no slot came free.
    pub(super) async fn wait_for_slot(
        self: &Arc<Self>,
        call: ByQueryCall,
        owner: Owner,
        hold: Duration,
    ) -> Option<(TaskGuard, Option<f64>)> {
        let (waiter, granted) = oneshot::channel();
        let serial = {
            let mut table = self.table.lock();
            table
                .may_wait(&owner)
                .then(|| table.enter(Instant::now(), call, owner, Some(waiter)))?
        };
        let guard = TaskGuard { tasks: self.clone(), serial, task_id: None };
        self.changed.notify_one();
        let Ok(Ok(rate)) = timeout(hold, granted).await else {
            guard.end();
            return None;
        };
        Some((guard, rate))
    }

    /// Records a call that no rule limits, so that `/status` can name its task's client.
    pub(super) fn note(self: &Arc<Self>, call: ByQueryCall, owner: Owner) -> Option<TaskGuard> {
        let mut table = self.table.lock();
        (self.poll_interval.is_some() && !self.is_forbidden.load(Relaxed) && table.has_room()).then(
            || TaskGuard {
                tasks: self.clone(),
                serial: table.enter(Instant::now(), call, owner, None),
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
        let (table, is_forbidden) = (self.table.lock(), self.is_forbidden.load(Relaxed));
        match self.poll_interval {
            _ if table.waiting() > 0 && !is_forbidden => WHILE_CALLS_WAIT,
            _ if table.waiting() > 0 || table.has_guarded(&self.rules.load()) => WHILE_TASKS_RUN,
            Some(_) if is_forbidden => RETRY_FORBIDDEN,
            // What a detached task does between the last list and its end is never counted.
            Some(_) if table.has_detached() => WHILE_TASKS_RUN,
            interval => interval.unwrap_or(Duration::MAX),
        }
    }

    async fn round(&self) {
        let (asked, rules) = (Instant::now(), self.rules.load_full());
        let listing = match self.list(&rules).await {
            Ok(listing) => Some(listing),
            Err(Miss::Denied(cause)) => {
                if !self.is_forbidden.swap(true, Relaxed) {
                    let remedy = monitor::remedy(&cause);
                    tracing::info!("by-query tasks are not followed: {cause}{remedy}");
                }
                None
            }
            // Nothing starts while it is unknown what runs.
            Err(Miss::NoAnswer | Miss::Unreachable) => return,
        };
        self.is_forbidden.store(listing.is_none(), Relaxed);
        let plan = {
            let (mut table, now) = (self.table.lock(), Instant::now());
            table.reconcile(now, asked, listing.as_ref(), &rules);
            if self.poll_interval.is_none() {
                table.forget_unguarded(&rules);
            }
            table.plan(now, &rules)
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
        let clients = self.table.lock().credentials(rules);
        let list =
            |client| self.refusals.call(Api::new(&self.upstream, client), monitor::list_tasks);
        let mut result = list(clients.first().map(Arc::as_ref)).await;
        for client in clients.iter().take(MAX_CREDENTIALS_TRIED).skip(1) {
            if matches!(result, Err(Miss::Denied(_))) {
                result = list(Some(client)).await;
            }
        }
        result
    }

    async fn rethrottle(&self, Rethrottle { serial, kind, id, rate, credentials }: Rethrottle) {
        let api = Api::new(&self.upstream, credentials.as_deref());
        match monitor::rethrottle(api, kind, &id, rate).await {
            Ok(()) => self.table.lock().note_rate(serial, rate),
            Err(Miss::Denied(_)) => {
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
