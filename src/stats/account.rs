//! The counters of one client on one index.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use strum::EnumCount;

use super::counts::{Count, Counts};

/// Stands for the names that did not fit a table. No index and no error type can have it.
pub const OTHER: &str = "(other names)";
const MAX_ERROR_TYPES: usize = 8;
const MAX_ERROR_TYPE_BYTES: usize = 80;

/// One client's dealings with one index.
#[derive(Debug, Default)]
pub struct Account {
    pub client: Box<str>,
    pub index: Box<str>,
    counts: [AtomicU64; Count::COUNT],
    pub(super) errors: Mutex<BTreeMap<Box<str>, u64>>,
}

impl Account {
    pub fn new(client: &str, index: &str) -> Self {
        Self { client: client.into(), index: index.into(), ..Self::default() }
    }

    pub fn add(&self, count: Count, amount: usize) {
        self.counts[count as usize].fetch_add(amount as u64, Relaxed);
    }

    pub fn add_time(&self, count: Count, time: Duration) {
        self.add(count, time.as_micros() as usize);
    }

    pub fn add_failures(&self, error_type: &str, amount: usize) {
        let mut errors = self.errors.lock();
        let has_room = errors.len() < MAX_ERROR_TYPES && error_type.len() <= MAX_ERROR_TYPE_BYTES;
        let name = if has_room || errors.contains_key(error_type) { error_type } else { OTHER };
        *errors.entry(name.into()).or_default() += amount as u64;
        self.add(Count::Failed, amount);
    }

    pub(super) fn counts(&self) -> Counts {
        Counts::from_raw(|count| self.counts[count as usize].load(Relaxed))
    }
}
