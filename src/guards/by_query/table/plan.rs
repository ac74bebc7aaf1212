//! Which tasks may start, and at what rate each runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use http::HeaderMap;

use super::Stage;
use super::Task;
use super::TaskTable;
use super::is_same;
use crate::config::{ByQueryRule, Rules};
use crate::metadata::TaskKind;

/// The part of a rule's rate that is shared out. It gives rates that no person would pick, so that
/// the proxy can tell its own from those that were asked for.
pub(super) const MARK: f64 = 0.99873;

pub struct Rethrottle {
    pub serial: u64,
    pub kind: TaskKind,
    pub id: String,
    pub rate: f64,
    pub credentials: Option<Arc<HeaderMap>>,
}

pub struct Plan<W> {
    /// With the rate of each.
    pub starts: Vec<(W, Option<f64>)>,
    pub rethrottles: Vec<Rethrottle>,
}

/// Whether another replica, or this one before a restart, has set the rate.
pub(super) fn is_share(rate: Option<f64>, rule: Option<ByQueryRule>) -> bool {
    rate.zip(rule.and_then(|rule| rule.rate)).is_some_and(|(rate, whole)| {
        let parts = whole as f64 * MARK / rate;
        (parts / parts.round() - 1.0).abs() < 1e-5
    })
}

impl<W> TaskTable<W> {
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
            // What the slow ones leave goes to the rest.
            let ceiling = |task: &Task<W>| task.call.ceiling.unwrap_or(f64::INFINITY);
            tasks.sort_by(|a, b| ceiling(a.1).total_cmp(&ceiling(b.1)));
            let mut unshared = rule.and_then(|rule| rule.rate).map(|rate| rate as f64 * MARK);
            for (left, (serial, task)) in (1..=tasks.len()).rev().zip(tasks) {
                let share = unshared.map(|unshared| (unshared / left as f64).min(ceiling(task)));
                unshared = unshared.zip(share).map(|(unshared, share)| unshared - share);
                plan.apply(now, serial, task, share);
            }
        }
        plan
    }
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
