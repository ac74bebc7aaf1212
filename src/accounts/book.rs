//! The table of accounts, and their recent rates.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use serde::Serialize;

use super::fold::fold;
use super::{Account, Count, Counts, OTHER};

const MAX_ACCOUNTS: usize = 512;
/// So that one client's thousand indices leave room for the other clients.
const MAX_INDICES_PER_CLIENT: usize = 32;
/// Rates are taken over this many samples.
const WINDOW: usize = 10;
const IDLE_LIFETIME: Duration = Duration::from_secs(15 * 60);

struct Page {
    account: Arc<Account>,
    /// The oldest first. Never empty.
    samples: VecDeque<(Instant, Counts)>,
    last_change: Instant,
}

impl Page {
    fn last(&self) -> Counts {
        self.samples[self.samples.len() - 1].1
    }
}

#[derive(Default)]
pub struct Book {
    clients: HashMap<Box<str>, HashMap<Box<str>, Page>>,
    pages: usize,
    /// Up to the last sample, closed accounts included.
    written: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Statement {
    pub client: Box<str>,
    pub index: Box<str>,
    /// Actions that have been requested and not completed.
    pub open: u64,
    pub oldest_wait_seconds: f64,
    pub totals: Counts,
    pub per_second: Counts,
    pub errors: BTreeMap<Box<str>, u64>,
}

impl Book {
    pub fn account(&mut self, now: Instant, client: &str, index: &str) -> Arc<Account> {
        let pages = self.clients.get(client);
        if let Some(page) =
            pages.and_then(|pages| pages.get(index).or_else(|| pages.get(&*fold(index))))
        {
            return page.account.clone();
        }
        let index = &*fold(index);
        let (client, index) = match pages {
            None if self.pages >= MAX_ACCOUNTS => (OTHER, OTHER),
            Some(pages) if self.pages >= MAX_ACCOUNTS || pages.len() >= MAX_INDICES_PER_CLIENT => {
                (client, OTHER)
            }
            _ => (client, index),
        };
        let pages = self.clients.entry(client.into()).or_default();
        let page = pages.entry(index.into()).or_insert_with(|| {
            self.pages += 1;
            let account =
                Account { client: client.into(), index: index.into(), ..Account::default() };
            Page {
                account: account.into(),
                samples: [(now, Counts::default())].into(),
                last_change: now,
            }
        });
        page.account.clone()
    }

    /// Returns what all accounts together have gained since the last call, and closes idle ones.
    pub fn sample(&mut self, now: Instant) -> Counts {
        let mut gained = Counts::default();
        let mut sample = |page: &mut Page| {
            let (counts, last) = (page.account.counts(), page.last());
            if counts != last || Arc::strong_count(&page.account) > 1 {
                page.last_change = now;
            }
            gained += counts - last;
            page.samples.push_back((now, counts));
            page.samples.drain(..page.samples.len().saturating_sub(WINDOW));
            now < page.last_change + IDLE_LIFETIME
        };
        self.clients.values_mut().for_each(|pages| pages.retain(|_, page| sample(page)));
        self.clients.retain(|_, pages| !pages.is_empty());
        self.pages = self.clients.values().map(HashMap::len).sum();
        self.written += gained.sum(&Count::WRITTEN);
        gained
    }

    /// The actions so far that have changed an index.
    pub fn written(&self) -> u64 {
        let pages = self.clients.values().flat_map(HashMap::values);
        let unsampled: f64 =
            pages.map(|page| (page.account.counts() - page.last()).sum(&Count::WRITTEN)).sum();
        (self.written + unsampled) as u64
    }

    /// The busiest first.
    pub fn statements(
        &self,
        now: Instant,
        oldest_wait: impl Fn(&Account) -> Duration,
    ) -> Vec<Statement> {
        let statement = |Page { account, samples, .. }: &Page| {
            // Failures are added under this lock, so their types add up to their count.
            let errors = account.errors.lock();
            let (totals, (since, earlier)) = (account.counts(), samples[0]);
            Statement {
                client: account.client.clone(),
                index: account.index.clone(),
                open: totals.open() as u64,
                oldest_wait_seconds: oldest_wait(account).as_secs_f64(),
                totals,
                per_second: (totals - earlier).per((now - since).as_secs_f64().max(1.0)),
                errors: errors.clone(),
            }
        };
        let mut statements: Vec<_> =
            self.clients.values().flat_map(HashMap::values).map(statement).collect();
        statements.sort_by(|a, b| {
            let by_load = b.per_second.load().total_cmp(&a.per_second.load());
            by_load.then_with(|| (&a.client, &a.index).cmp(&(&b.client, &b.index)))
        });
        statements
    }
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_loses_no_count_and_frees_idle_accounts() {
        let (mut book, start) = (Book::default(), Instant::now());
        for n in 0..100_000 {
            let (client, index) = (format!("c{}", n % 1000), format!("i{}", n / 1000));
            book.account(start, &client, &index).add(Count::Searches, 1);
        }
        let statements = book.statements(start, |_| Duration::ZERO);
        assert!(statements.len() <= 2 * MAX_ACCOUNTS + 1);
        assert_eq!(statements.iter().map(|it| it.totals[Count::Searches]).sum::<f64>(), 100_000.0);

        assert_eq!(book.sample(start)[Count::Searches], 100_000.0);
        let in_use = book.account(start, "c0", "i0");
        book.sample(start + IDLE_LIFETIME);
        assert_eq!(book.pages, 1);
        assert!(Arc::ptr_eq(&in_use, &book.account(start, "c0", "i0")));
    }
}
