//! The by-query tasks that wait or run, and what is known of each. Pure.
//!
//! The cluster's own list is the truth, so tasks that were started without the proxy, or before it
//! was restarted, count like its own.
#![deny(clippy::disallowed_methods)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderMap;

use super::call::ByQueryCall;
use super::status::{TaskStatus, TasksStatus};
use crate::config::{ByQueryRule, Rules};
use crate::metadata::{Listed, Listing, TaskKind};
use crate::stats::{Account, Count};

/// A task that cannot be followed counts against its rule's limit for this long.
const UNSEEN_LIFETIME: Duration = Duration::from_secs(60);
/// Beyond this, tasks under no rule are not shown, and no more calls wait.
const MAX_TASKS: usize = 1024;
const MAX_WAITING_PER_ACCOUNT: usize = 64;
/// Rates within this part of each other are the same: the cluster rounds them.
const RATE_TOLERANCE: f64 = 0.02;
/// A rule's rate is multiplied by this before it is shared out, which gives rates that no person
/// would pick. The cluster does not record who set a task's rate, and after a restart the proxy has
/// to tell its own shares, which it may raise, from a client's rate, which it may not.
const WATERMARK: f64 = 0.99873;

pub(super) struct Owner {
    pub account: Arc<Account>,
    pub credentials: Arc<HeaderMap>,
}

enum Stage<W> {
    Waiting(W),
    /// The client's call is with the cluster.
    Calling,
    /// No call is waiting on it, so only the list shows whether it runs. Holds when it was last seen.
    Unattended(Instant),
}

struct Task<W> {
    call: ByQueryCall,
    /// `None` if it was not started through this process.
    owner: Option<Owner>,
    stage: Stage<W>,
    started: Instant,
    id: Option<String>,
    /// As it was last set or seen.
    rate: Option<f64>,
    progress: (u64, u64),
    slices: Option<usize>,
}

/// `W` is whatever wakes a call that waits.
pub(super) struct TaskTable<W> {
    /// By order of arrival.
    tasks: BTreeMap<u64, Task<W>>,
    last_serial: u64,
}

pub struct Rethrottle {
    pub serial: u64,
    pub kind: TaskKind,
    pub id: String,
    pub rate: f64,
    pub credentials: Option<Arc<HeaderMap>>,
}

pub struct Plan<W> {
    /// The calls that may start, with the rate of each.
    pub starts: Vec<(W, Option<f64>)>,
    pub rethrottles: Vec<Rethrottle>,
}

impl<W> Plan<W> {
    fn apply(&mut self, now: Instant, serial: u64, task: &mut Task<W>, share: Option<f64>) {
        if task.is_waiting()
            && let Stage::Waiting(waiter) = std::mem::replace(&mut task.stage, Stage::Calling)
        {
            (task.started, task.rate) = (now, share.or(task.rate));
            self.starts.push((waiter, share));
        } else if let Some((rate, id)) = share.zip(task.id.clone())
            && !task.rate.is_some_and(|now| is_same(now, rate))
        {
            let credentials = task.owner.as_ref().map(|owner| owner.credentials.clone());
            self.rethrottles.push(Rethrottle {
                serial,
                kind: task.call.kind,
                id,
                rate,
                credentials,
            });
        }
    }
}

impl<W> Default for TaskTable<W> {
    fn default() -> Self {
        Self { tasks: BTreeMap::new(), last_serial: 0 }
    }
}

impl<W> Task<W> {
    fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting(_))
    }

    /// Whether `listed` could be this task. A blocking call never learns its task's id.
    fn may_be(&self, listed: &Listed, now: Instant) -> bool {
        let is_about_to_learn_id = self.call.is_detached && matches!(self.stage, Stage::Calling);
        self.id.is_none()
            && !self.is_waiting()
            && !is_about_to_learn_id
            && self.call.kind == listed.kind
            && (self.call.indices == listed.indices || self.call.kind == TaskKind::Reindex)
            && listed.age <= now - self.started
    }

    fn update(&mut self, listed: &Listed, now: Instant, rule: Option<ByQueryRule>) {
        if let Some(owner) = &self.owner {
            owner
                .account
                .add(Count::ByQueryDocuments, listed.done.saturating_sub(self.progress.0) as usize);
        }
        if let Stage::Unattended(seen) = &mut self.stage {
            *seen = now;
        }
        (self.id, self.progress) =
            (Some(listed.id.clone()), (listed.done.max(self.progress.0), listed.total));
        let is_as_set = match (listed.rate, self.rate) {
            (Some(seen), Some(set)) => is_same(seen, set),
            (seen, set) => seen == set,
        };
        // The rates of slices add up to less while they start and finish.
        let is_steady = std::mem::replace(&mut self.slices, listed.slices) == listed.slices;
        if is_steady && !is_as_set && !is_share(listed.rate, rule) {
            // Somebody has rethrottled it on purpose.
            self.call.ceiling = listed.rate;
        }
        self.rate = listed.rate;
    }
}

fn is_same(rate: f64, other: f64) -> bool {
    (rate - other).abs() <= other * RATE_TOLERANCE
}

/// Whether `rate` is a watermarked share: set by another replica, or by this one before a restart.
fn is_share(rate: Option<f64>, rule: Option<ByQueryRule>) -> bool {
    rate.zip(rule.and_then(|rule| rule.rate)).is_some_and(|(rate, whole)| {
        let parts = whole as f64 * WATERMARK / rate;
        (parts / parts.round() - 1.0).abs() < 1e-5
    })
}

impl<W> TaskTable<W> {
    pub fn has_room(&self) -> bool {
        self.tasks.len() < MAX_TASKS
    }

    /// Without `waiter`, the call goes ahead at once.
    pub fn enter(
        &mut self,
        now: Instant,
        call: ByQueryCall,
        owner: Owner,
        waiter: Option<W>,
    ) -> u64 {
        self.add(now, call, Some(owner), waiter.map_or(Stage::Calling, Stage::Waiting))
    }

    fn add(
        &mut self,
        started: Instant,
        call: ByQueryCall,
        owner: Option<Owner>,
        stage: Stage<W>,
    ) -> u64 {
        self.last_serial += 1;
        let task = Task {
            rate: call.ceiling,
            call,
            owner,
            stage,
            started,
            id: None,
            progress: (0, 0),
            slices: None,
        };
        self.tasks.insert(self.last_serial, task);
        self.last_serial
    }

    /// The task has ended, or never began. Returns the documents that it was seen to handle.
    pub fn remove(&mut self, serial: u64) -> u64 {
        self.tasks.remove(&serial).map_or(0, |task| task.progress.0)
    }

    /// The call is over, and its task may be running still.
    pub fn leave(&mut self, now: Instant, serial: u64, id: Option<String>) {
        if id.is_some() {
            self.tasks.retain(|other, task| *other == serial || task.id != id);
        }
        match self.tasks.get_mut(&serial) {
            Some(task) if task.is_waiting() => _ = self.remove(serial),
            Some(task) => (task.stage, task.id) = (Stage::Unattended(now), id.or(task.id.take())),
            None => {}
        }
    }

    /// `asked` is when the list was asked for. Without one, tasks are only timed out.
    pub fn reconcile(
        &mut self,
        now: Instant,
        asked: Instant,
        listing: Option<&Listing>,
        rules: &Rules,
    ) {
        let mut listed: Vec<_> = listing.iter().flat_map(|listing| &listing.tasks).collect();
        listed.sort_by_key(|task| std::cmp::Reverse(task.age));
        let by_id: foldhash::HashMap<String, u64> = self
            .tasks
            .iter()
            .filter_map(|(serial, task)| Some((task.id.clone()?, *serial)))
            .collect();
        for listed in listed {
            let rule = rules.by_query(&listed.indices);
            let by_description =
                || self.tasks.iter().find(|(_, task)| task.may_be(listed, now)).map(|it| *it.0);
            let serial = match by_id.get(&listed.id).copied().or_else(by_description) {
                Some(serial) => serial,
                None if !self.has_room() && rule.is_none() => continue,
                None => {
                    let call = ByQueryCall {
                        kind: listed.kind,
                        indices: listed.indices.clone(),
                        is_detached: true,
                        ceiling: listed.rate.filter(|_| !is_share(listed.rate, rule)),
                    };
                    let started = now.checked_sub(listed.age).unwrap_or(now);
                    self.add(started, call, None, Stage::Unattended(now))
                }
            };
            self.tasks.entry(serial).and_modify(|task| task.update(listed, now, rule));
        }
        let is_complete = listing.is_some_and(|listing| listing.is_complete);
        self.tasks.retain(|_, task| match task.stage {
            Stage::Unattended(seen) if is_complete => seen >= asked,
            Stage::Unattended(seen) => {
                now < seen + UNSEEN_LIFETIME && rules.by_query(&task.call.indices).is_some()
            }
            Stage::Waiting(_) | Stage::Calling => true,
        });
    }

    /// Lets waiting calls start in their order, and shares each rule's rate among its tasks.
    pub fn plan(&mut self, now: Instant, rules: &Rules) -> Plan<W> {
        let mut groups: BTreeMap<Option<ByQueryRule>, Vec<_>> = BTreeMap::new();
        for (serial, task) in &mut self.tasks {
            groups.entry(rules.by_query(&task.call.indices)).or_default().push((*serial, task));
        }
        let mut plan = Plan { starts: Vec::new(), rethrottles: Vec::new() };
        for (rule, mut tasks) in groups {
            let running = tasks.iter().filter(|(_, task)| !task.is_waiting()).count();
            tasks.sort_by_key(|(_, task)| task.is_waiting());
            tasks.truncate(rule.and_then(|rule| rule.tasks).unwrap_or(usize::MAX).max(running));
            // Max-min fairness: what a task with a low ceiling cannot use goes to the others.
            let ceiling = |task: &Task<W>| task.call.ceiling.unwrap_or(f64::INFINITY);
            tasks.sort_by(|a, b| ceiling(a.1).total_cmp(&ceiling(b.1)));
            let mut unshared = rule.and_then(|rule| rule.rate).map(|rate| rate as f64 * WATERMARK);
            for (left, (serial, task)) in (1..=tasks.len()).rev().zip(tasks) {
                let share = unshared.map(|unshared| (unshared / left as f64).min(ceiling(task)));
                unshared = unshared.zip(share).map(|(unshared, share)| unshared - share);
                plan.apply(now, serial, task, share);
            }
        }
        plan
    }

    /// Drops the tasks under no rule, for when no further listing will report their end.
    pub fn forget_unguarded(&mut self, rules: &Rules) {
        self.tasks
            .retain(|_, task| task.is_waiting() || rules.by_query(&task.call.indices).is_some());
    }

    pub fn note_rate(&mut self, serial: u64, rate: f64) {
        self.tasks.entry(serial).and_modify(|task| task.rate = Some(rate));
    }

    /// The credentials of the clients with a task under a rule, the running ones first.
    pub fn credentials(&self, rules: &Rules) -> Vec<Arc<HeaderMap>> {
        let mut tasks: Vec<_> = self.guarded(rules).collect();
        tasks.sort_by_key(|task| task.is_waiting());
        let mut all: Vec<_> = tasks
            .iter()
            .filter_map(|task| Some(task.owner.as_ref()?.credentials.clone()))
            .collect();
        all.dedup();
        all
    }

    fn guarded(&self, rules: &Rules) -> impl Iterator<Item = &Task<W>> {
        self.tasks.values().filter(|task| rules.by_query(&task.call.indices).is_some())
    }

    pub fn has_guarded(&self, rules: &Rules) -> bool {
        self.guarded(rules).next().is_some()
    }

    /// Whether a client's task runs that only the list can tell about.
    pub fn has_detached(&self) -> bool {
        self.tasks.values().any(|it| it.owner.is_some() && matches!(it.stage, Stage::Unattended(_)))
    }

    /// Whether `owner` may queue another call. Each holds its body, so one client gets only a part.
    pub fn may_wait(&self, owner: &Owner) -> bool {
        let is_its = |other: &Owner| Arc::ptr_eq(&other.account, &owner.account);
        let its = self
            .tasks
            .values()
            .filter(|it| it.is_waiting() && it.owner.as_ref().is_some_and(is_its));
        its.count() < MAX_WAITING_PER_ACCOUNT && self.waiting() < MAX_TASKS
    }

    pub fn waiting(&self) -> usize {
        self.tasks.values().filter(|task| task.is_waiting()).count()
    }

    pub fn status(&self, now: Instant, rules: &Rules) -> TasksStatus {
        let status = |task: &Task<W>| TaskStatus {
            id: task.id.clone(),
            kind: task.call.kind.into(),
            indices: task.call.indices.split(',').map(Into::into).collect(),
            client: task.owner.as_ref().map(|owner| owner.account.client.clone()),
            guarded: rules.by_query(&task.call.indices).is_some(),
            rate: task.rate,
            done: task.progress.0,
            total: task.progress.1,
            seconds: (now - task.started).as_secs(),
        };
        let running = self.tasks.values().filter(|task| !task.is_waiting());
        TasksStatus { waiting: self.waiting(), running: running.map(status).collect() }
    }
}

#[cfg(test)]
mod tests;
