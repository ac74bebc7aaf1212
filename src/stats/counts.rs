//! What is counted for each account.

use std::ops::{AddAssign, Index, Sub};

use serde::{Serialize, Serializer};
use strum::{EnumCount, IntoStaticStr, VariantArray};

/// Those that end in `Seconds` are kept in microseconds.
#[derive(Clone, Copy, Debug, EnumCount, Eq, IntoStaticStr, PartialEq, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Count {
    Requests,
    Bytes,
    /// Actions, as clients sent them.
    Requested,
    /// Actions, once for each attempt.
    Offered,
    /// Attempts at an action that met a 429 for load.
    Rejected,
    /// Attempts at an action that met a block on its index.
    Blocked,
    Created,
    Updated,
    Noop,
    Deleted,
    NotFound,
    Failed,
    /// The client left before its answer.
    Abandoned,
    /// Answered from the spool. Its delivery counts in another account.
    Spooled,
    ProxySeconds,
    ClusterSeconds,
    Searches,
    EmptySearches,
    ReusedSearches,
    PartialSearches,
    FailedSearches,
    SearchSeconds,
    ByQueryCalls,
    ByQueryRefused,
    ByQueryDocuments,
}

impl Count {
    /// The ends of an action that changed an index.
    pub const WRITTEN: [Self; 4] = [Self::Created, Self::Updated, Self::Deleted, Self::NotFound];
    /// The other ends. Each requested action meets exactly one of all these.
    pub const UNWRITTEN: [Self; 4] = [Self::Noop, Self::Failed, Self::Abandoned, Self::Spooled];

    fn unit(self) -> f64 {
        match self {
            Self::ProxySeconds | Self::ClusterSeconds | Self::SearchSeconds => 1e6,
            _ => 1.0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts([f64; Count::COUNT]);

impl Counts {
    pub(super) fn from_raw(raw: impl Fn(Count) -> u64) -> Self {
        Self(std::array::from_fn(|at| raw(Count::VARIANTS[at]) as f64 / Count::VARIANTS[at].unit()))
    }

    pub fn sum(&self, counts: &[Count]) -> f64 {
        counts.iter().map(|count| self[*count]).sum()
    }

    /// Actions that the cluster has carried out.
    pub fn goodput(&self) -> f64 {
        self.sum(&Count::WRITTEN) + self[Count::Noop]
    }

    pub fn open(&self) -> f64 {
        (self[Count::Requested] - self.sum(&Count::WRITTEN) - self.sum(&Count::UNWRITTEN)).max(0.0)
    }

    /// What reaches the cluster, in documents and searches.
    pub fn load(&self) -> f64 {
        self.sum(&[Count::Offered, Count::Searches, Count::ByQueryDocuments])
            - self[Count::ReusedSearches]
    }

    pub fn per(self, seconds: f64) -> Self {
        Self(self.0.map(|value| value / seconds))
    }
}

impl Index<Count> for Counts {
    type Output = f64;

    fn index(&self, count: Count) -> &f64 {
        &self.0[count as usize]
    }
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] - earlier.0[at]))
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.0.iter_mut().zip(more.0).for_each(|(value, more)| *value += more);
    }
}

/// Leaves out what is zero, and writes whole numbers as such.
impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let number = |value: f64| match value.fract() == 0.0 {
            true => serde_json::Value::from(value as u64),
            false => ((value * 1e6).round() / 1e6).into(),
        };
        let counts = Count::VARIANTS.iter().filter(|count| self[**count] != 0.0);
        out.collect_map(counts.map(|count| (<&str>::from(count), number(self[*count]))))
    }
}
