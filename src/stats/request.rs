//! Counts one write request in the accounts of its targets.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::account::Account;
use super::counts::Count;

/// Actions that have not been settled when the last clone is dropped count as abandoned, so none
/// can slip out of the accounts.
#[derive(Clone, Default)]
pub struct RequestStats(Option<Arc<Shared>>);

struct Shared {
    /// For each target, its account and its number of actions. Never empty.
    targets: Vec<(Arc<Account>, usize)>,
    cluster_micros: AtomicU64,
    is_settled: AtomicBool,
}

impl RequestStats {
    /// What concerns the whole request goes to the account of its first target.
    pub fn open(targets: Vec<(Arc<Account>, usize)>, bytes: usize) -> Self {
        let Some((first, _)) = targets.first() else { return Self(None) };
        first.add(Count::Requests, 1);
        first.add(Count::Bytes, bytes);
        targets.iter().for_each(|(account, actions)| account.add(Count::Requested, *actions));
        Self(Some(Shared { targets, cluster_micros: 0.into(), is_settled: false.into() }.into()))
    }

    pub fn account(&self, target: usize) -> Option<&Arc<Account>> {
        Some(&self.0.as_ref()?.targets.get(target)?.0)
    }

    pub fn add(&self, target: usize, count: Count, amount: usize) {
        if let Some(account) = self.account(target) {
            account.add(count, amount);
        }
    }

    pub fn note_attempt(&self, took: Duration) {
        if let Some(shared) = &self.0 {
            shared.cluster_micros.fetch_add(took.as_micros() as u64, Relaxed);
        }
    }

    /// The caller has counted an end for every action.
    pub fn settle(&self, took: Duration) {
        let Some(shared) = &self.0 else { return };
        shared.is_settled.store(true, Relaxed);
        let in_cluster = Duration::from_micros(shared.cluster_micros.load(Relaxed));
        shared.targets[0].0.add_time(Count::ClusterSeconds, in_cluster);
        shared.targets[0].0.add_time(Count::ProxySeconds, took.saturating_sub(in_cluster));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !*self.is_settled.get_mut() {
            for (account, actions) in &self.targets {
                account.add(Count::Abandoned, *actions);
            }
        }
    }
}
