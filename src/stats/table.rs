//! The table of accounts, and their recent rates.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use serde::Serialize;

use super::account::{Account, OTHER};
use super::counts::{Count, Counts};
use super::fold::fold;

const MAX_ACCOUNTS: usize = 512;
/// So that one client's thousand indices leave room for the other clients.
const MAX_INDICES_PER_CLIENT: usize = 32;
/// Rates are taken over this many samples.
const WINDOW: usize = 10;
const IDLE_LIFETIME: Duration = Duration::from_secs(15 * 60);

struct Row {
    account: Arc<Account>,
    /// The oldest first. Never empty.
    samples: VecDeque<(Instant, Counts)>,
    last_change: Instant,
}

impl Row {
    fn last(&self) -> Counts {
        self.samples[self.samples.len() - 1].1
    }
}

#[derive(Default)]
pub struct StatsTable {
    clients: HashMap<Box<str>, HashMap<Box<str>, Row>>,
    rows: usize,
    /// Up to the last sample, closed accounts included.
    written: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct AccountStatus {
    pub client: Box<str>,
    pub index: Box<str>,
    /// Actions that have been requested and not completed.
    pub open: u64,
    pub oldest_wait_seconds: f64,
    pub totals: Counts,
    pub per_second: Counts,
    pub errors: BTreeMap<Box<str>, u64>,
}

impl StatsTable {
    pub fn account(&mut self, now: Instant, client: &str, index: &str) -> Arc<Account> {
        let rows = self.clients.get(client);
        if let Some(row) = rows.and_then(|rows| rows.get(index).or_else(|| rows.get(&*fold(index))))
        {
            return row.account.clone();
        }
        let index = &*fold(index);
        let (client, index) = match rows {
            None if self.rows >= MAX_ACCOUNTS => (OTHER, OTHER),
            Some(rows) if self.rows >= MAX_ACCOUNTS || rows.len() >= MAX_INDICES_PER_CLIENT => {
                (client, OTHER)
            }
            _ => (client, index),
        };
        let rows = self.clients.entry(client.into()).or_default();
        let row = rows.entry(index.into()).or_insert_with(|| {
            self.rows += 1;
            Row {
                account: Account::new(client, index).into(),
                samples: [(now, Counts::default())].into(),
                last_change: now,
            }
        });
        row.account.clone()
    }

    /// Returns what all accounts together have gained since the last call, and closes idle ones.
    pub fn sample(&mut self, now: Instant) -> Counts {
        let mut gained = Counts::default();
        let mut sample = |row: &mut Row| {
            let (counts, last) = (row.account.counts(), row.last());
            if counts != last || Arc::strong_count(&row.account) > 1 {
                row.last_change = now;
            }
            gained += counts - last;
            row.samples.push_back((now, counts));
            row.samples.drain(..row.samples.len().saturating_sub(WINDOW));
            now < row.last_change + IDLE_LIFETIME
        };
        self.clients.values_mut().for_each(|rows| rows.retain(|_, row| sample(row)));
        self.clients.retain(|_, rows| !rows.is_empty());
        self.rows = self.clients.values().map(HashMap::len).sum();
        self.written += gained.sum(&Count::WRITTEN);
        gained
    }

    /// The actions so far that have changed an index.
    pub fn written(&self) -> u64 {
        let rows = self.clients.values().flat_map(HashMap::values);
        let unsampled: f64 =
            rows.map(|row| (row.account.counts() - row.last()).sum(&Count::WRITTEN)).sum();
        (self.written + unsampled) as u64
    }

    /// The busiest first.
    pub fn statuses(
        &self,
        now: Instant,
        oldest_wait: impl Fn(&Account) -> Duration,
    ) -> Vec<AccountStatus> {
        let status = |Row { account, samples, .. }: &Row| {
            // Failures are added under this lock, so their types add up to their count.
            let errors = account.errors.lock();
            let (totals, (since, earlier)) = (account.counts(), samples[0]);
            AccountStatus {
                client: account.client.clone(),
                index: account.index.clone(),
                open: totals.open() as u64,
                oldest_wait_seconds: oldest_wait(account).as_secs_f64(),
                totals,
                per_second: (totals - earlier).per((now - since).as_secs_f64().max(1.0)),
                errors: errors.clone(),
            }
        };
        let mut statuses: Vec<_> =
            self.clients.values().flat_map(HashMap::values).map(status).collect();
        statuses.sort_by(|a, b| {
            let by_load = b.per_second.load().total_cmp(&a.per_second.load());
            by_load.then_with(|| (&a.client, &a.index).cmp(&(&b.client, &b.index)))
        });
        statuses
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_loses_no_count_and_frees_idle_accounts() {
        let (mut stats_table, start) = (StatsTable::default(), Instant::now());
        for n in 0..100_000 {
            let (client, index) = (format!("c{}", n % 1000), format!("i{}", n / 1000));
            stats_table.account(start, &client, &index).add(Count::Searches, 1);
        }
        let statuses = stats_table.statuses(start, |_| Duration::ZERO);
        assert!(statuses.len() <= 2 * MAX_ACCOUNTS + 1);
        assert_eq!(statuses.iter().map(|it| it.totals[Count::Searches]).sum::<f64>(), 100_000.0);

        assert_eq!(stats_table.sample(start)[Count::Searches], 100_000.0);
        let in_use = stats_table.account(start, "c0", "i0");
        stats_table.sample(start + IDLE_LIFETIME);
        assert_eq!(stats_table.rows, 1);
        assert!(Arc::ptr_eq(&in_use, &stats_table.account(start, "c0", "i0")));
    }
}
