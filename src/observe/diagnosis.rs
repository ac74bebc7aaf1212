//! Says in one sentence how things stand, and who loads the cluster most. Pure.

use std::collections::BTreeMap;

use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use crate::metadata::NodeLoad;
use crate::spool::{SpoolStatus, Wait};
use crate::stats::{AccountStatus, Count, Counts};

/// A write that takes longer is slow.
const SLOW_SECONDS: f64 = 1.0;
/// A spool whose oldest action is older has fallen behind.
const BEHIND_SECONDS: f64 = 5.0;
/// A queue is deep from this many entries for each of its threads.
const DEEP_PER_THREAD: u64 = 8;

#[derive(Clone, Copy, Debug, Eq, IntoStaticStr, PartialEq, Serialize, VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Healthy,
    Slow,
    Overloaded,
    Blocked,
    Unreachable,
    Held,
    Misconfigured,
    Spooling,
}

#[derive(Default)]
pub struct Signs<'a> {
    pub accounts: &'a [AccountStatus],
    pub nodes: &'a [NodeLoad],
    pub is_unreachable: bool,
    /// The URLs in `upstream` that lead to another cluster.
    pub foreign_nodes: &'a [String],
    /// Whether a batch has lately been rejected for load.
    pub was_rejected: bool,
    /// What the nodes rejected between the last two polls, whoever sent it.
    pub rejected_by_nodes: u64,
    /// The age of the oldest write that no cap holds.
    pub oldest_open_seconds: f64,
    pub capped_writes: usize,
    pub waiting_for_memory: usize,
    pub waiting_tasks: usize,
    pub running_tasks: usize,
    pub spool: Option<&'a SpoolStatus>,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub state: State,
    text: String,
    top_client: Option<Box<str>>,
    /// Whether a client that can wait would help by doing so.
    slow_down: bool,
}

impl Signs<'_> {
    pub fn diagnose(&self) -> Diagnosis {
        let mut clients: BTreeMap<&str, Counts> = BTreeMap::new();
        let mut all = Counts::default();
        for account in self.accounts {
            *clients.entry(&account.client).or_default() += account.per_second;
            all += account.per_second;
        }
        let busy = clients.into_iter().filter(|(_, rates)| rates.load() > 0.0);
        let top = busy.max_by(|a, b| a.1.load().total_cmp(&b.1.load()));
        let (state, finding) = self.finding(&all);
        let by = if state == State::Held { " by the proxy" } else { "" };
        let idle = || match all[Count::Spooled] {
            0.0 => "no client is active".into(),
            spooled => format!("{} writes a second go to the spool", rate(spooled)),
        };
        let who = top.map_or_else(idle, |(name, rates)| {
            format!("the top client is \"{name}\", with {}", describe(&rates))
        });
        let tasks = match self.running_tasks {
            0 => String::new(),
            1 => ", and 1 by-query task is running".into(),
            count => format!(", and {count} by-query tasks are running"),
        };
        let backlog = self
            .backlog()
            .filter(|_| state != State::Spooling)
            .map(|it| format!("; {it}"))
            .unwrap_or_default();
        let slow_down = match state {
            State::Healthy | State::Blocked | State::Misconfigured | State::Spooling => false,
            State::Held => self.waiting_for_memory > 0 || self.spool_trouble().is_some(),
            State::Slow | State::Overloaded | State::Unreachable => true,
        };
        Diagnosis {
            state,
            text: format!("{state:?}{by}: {finding}{backlog}; {who}{tasks}."),
            top_client: top.map(|it| it.0.into()),
            slow_down,
        }
    }

    fn finding(&self, all: &Counts) -> (State, String) {
        let blocked = self.accounts.iter().find(|it| it.per_second[Count::Blocked] > 0.0);
        let spool_trouble = self.spool_trouble();
        if self.is_unreachable {
            let fate = match &spool_trouble {
                Some(trouble) => format!("held, and {trouble}"),
                None if all[Count::Spooled] > 0.0 => "spooled".into(),
                None => "held".into(),
            };
            (State::Unreachable, format!("the cluster does not answer, so writes are {fate}"))
        } else if let Some(trouble) = spool_trouble {
            (State::Held, trouble)
        } else if self.was_rejected {
            let text = "the cluster is rejecting writes, which are held and retried";
            (State::Overloaded, text.into())
        } else if self.rejected_by_nodes > 0 {
            let count = self.rejected_by_nodes;
            (State::Overloaded, format!("the nodes have just rejected {count} writes or searches"))
        } else if let Some(AccountStatus { index, .. }) = blocked {
            (State::Blocked, format!("the index \"{index}\" takes no writes, as on a full disk"))
        } else if self.waiting_for_memory > 0 {
            let count = self.waiting_for_memory;
            (State::Held, format!("{count} waiting for room in its `memory` budget"))
        } else if !self.foreign_nodes.is_empty() {
            let nodes = self.foreign_nodes.join(", ");
            let text = format!("`upstream` names another cluster too, so nothing goes to {nodes}");
            (State::Misconfigured, text)
        } else if let Some(backlog) = self.backlog() {
            (State::Spooling, backlog)
        } else if let Some(sign) = self.slowness(all) {
            (State::Slow, sign + ", but nothing is rejected, so this is latency and not overload")
        } else if self.capped_writes + self.waiting_tasks > 0 {
            let (count, cap) = match self.capped_writes {
                0 => (self.waiting_tasks, "`by_query_tasks`"),
                writes => (writes, "a `rate`"),
            };
            (State::Held, format!("{count} waiting under {cap} in its settings"))
        } else {
            (State::Healthy, format!("{} writes a second go through", rate(all.goodput())))
        }
    }

    fn spool_trouble(&self) -> Option<String> {
        let spool = self.spool?;
        match &spool.disk_failure {
            Some(cause) => Some(format!("the spool cannot use its disk ({cause})")),
            None if !spool.is_full => None,
            None if spool.dead_letter_bytes > spool.max_bytes / 2 => {
                Some("dead letters have filled `spool_size`, and need a replay or a purge".into())
            }
            None => Some("the spool has reached `spool_size`".into()),
        }
    }

    /// Describes a spool that has fallen behind.
    fn backlog(&self) -> Option<String> {
        let SpoolStatus { actions, oldest_seconds, queues, .. } = self.spool?;
        let oldest = queues.first().filter(|_| *oldest_seconds >= BEHIND_SECONDS)?;
        let cause = match (&oldest.waits, &oldest.user) {
            (Some(Wait::Credentials), Some(user)) => {
                format!(" and waits for a call by the user \"{user}\" that the cluster accepts")
            }
            (Some(Wait::Credentials), None) => " and is refused for its credentials".into(),
            _ => String::new(),
        };
        Some(format!(
            "{actions} actions are in the spool, of which the oldest, for \"{}\", is {oldest_seconds:.0} s old{cause}",
            oldest.index
        ))
    }

    fn slowness(&self, all: &Counts) -> Option<String> {
        let pools = self
            .nodes
            .iter()
            .flat_map(|node| node.pools().map(move |(name, pool)| (node, name, pool)));
        let deep = pools
            .filter(|(.., pool)| pool.queue >= pool.threads.max(1).saturating_mul(DEEP_PER_THREAD));
        if let Some((node, name, pool)) = deep.max_by_key(|(.., pool)| pool.queue) {
            return Some(format!(
                "the {name} queue of \"{}\" holds {} entries",
                node.name, pool.queue
            ));
        }
        let usual = all[Count::ClusterSeconds] / all[Count::Requests].max(f64::MIN_POSITIVE);
        let seconds =
            self.oldest_open_seconds.max(if all[Count::Requests] > 0.0 { usual } else { 0.0 });
        (seconds >= SLOW_SECONDS).then(|| format!("writes wait {seconds:.1} s for the cluster"))
    }
}

/// The largest part of a client's load.
fn describe(rates: &Counts) -> String {
    let parts = [
        (rates[Count::Offered], "writes"),
        (rates[Count::Searches] - rates[Count::ReusedSearches], "searches"),
        (rates[Count::ByQueryDocuments], "documents by query"),
    ];
    let (value, what) = parts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    format!("{} {what} a second", rate(value))
}

fn rate(value: f64) -> String {
    let decimals = usize::from(value > 0.0 && value < 10.0);
    format!("{value:.decimals$}")
}
