//! Workloads that can tell, by reading everything back, what faults did to the data.

mod audit;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::audit::{History, Stored};
use crate::Error;
use crate::client::Endpoint;
use crate::cluster::{Cluster, IndexPlan};
use crate::load::documents::Documents;
use crate::message::Request;
use crate::node::COUNTER_SCRIPT;
use crate::shipper::{self, Api, Backoff, Behaviour, Errors, Shipper, add_errors};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    /// Id-less documents; each must be stored exactly once.
    Documents,
    /// Five indexes and deletes per document, one after another; the last must be what is stored.
    Sequences,
    /// Ten scripted increments per document, never retried; each must count once at most.
    Counters,
}

impl Workload {
    fn steps(self) -> u8 {
        match self {
            Self::Documents => 1,
            Self::Sequences => 5,
            Self::Counters => 10,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Chaos {
    pub workload: Workload,
    /// Rounded up to whole documents.
    pub actions: u64,
    pub writers: usize,
    /// Actions per request, each on a different document.
    pub batch: usize,
    /// [`Workload::Counters`] ignores its `retry`.
    pub behaviour: Behaviour,
    /// Writing ends after this long, finished or not.
    pub time_limit: Duration,
    pub index: IndexPlan,
    /// Chooses which steps of a sequence are deletes.
    pub seed: u64,
    /// Ends the writing early; the index is still read back and deleted.
    pub stop: CancellationToken,
}

/// The first four figures count actions. The others count documents, or increments for counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Findings {
    pub acknowledged: u64,
    /// Refused, and known not to be written.
    pub failed: u64,
    /// Never acknowledged, but possibly written.
    pub unknown: u64,
    /// Left when the time ran out.
    pub unsent: u64,
    pub stored: u64,
    /// Stored more often than the client's answers allow.
    pub duplicated: u64,
    /// Acknowledged but not stored.
    pub lost: u64,
    /// Left as an earlier action made them, although a later one was acknowledged.
    pub misordered: u64,
    pub errors: Errors,
}

impl Findings {
    /// Nothing is duplicated, lost or misordered.
    pub fn is_clean(&self) -> bool {
        self.duplicated + self.lost + self.misordered == 0
    }
}

impl Chaos {
    /// With a client that retries as Logstash does.
    pub fn new(workload: Workload, actions: u64) -> Self {
        Self {
            workload,
            actions,
            writers: 16,
            batch: 125,
            behaviour: Behaviour { retry: Some(Backoff::default()), ..Behaviour::default() },
            time_limit: Duration::from_secs(900),
            index: IndexPlan::default(),
            seed: 1,
            stop: CancellationToken::new(),
        }
    }

    /// Writes to `entry`, which is a proxy or an injector. The index is created, read back and
    /// deleted on `node`, past both.
    pub async fn run(&self, entry: &Endpoint, node: &Endpoint) -> Result<Findings, Error> {
        if self.writers == 0 || self.batch == 0 {
            return Err(Error::Setting("writers and batch must be at least 1".into()));
        }
        let cluster = Cluster(node.clone());
        let index = cluster.create_index(&self.index).await?;
        let (histories, mut findings) = self.write(entry, &index).await;
        let stored = cluster.read_all::<Stored>(&index, &["serial", "n"]).await;
        let deleted = cluster.delete_index(&index).await;
        audit::audit(self, &histories, &stored?, &mut findings);
        deleted.map(|()| findings)
    }

    /// Returns what happened to each document, by serial.
    async fn write(&self, entry: &Endpoint, index: &str) -> (Vec<History>, Findings) {
        let documents = self.actions.div_ceil(self.workload.steps().into());
        let run = Arc::new(Run {
            chaos: self.clone(),
            entry: entry.clone(),
            index: index.to_owned(),
            documents,
            filler: Documents::logs(documents.clamp(1, 4096) as usize),
            next_serial: AtomicU64::new(0),
        });
        let retry = self.behaviour.retry.filter(|_| self.workload != Workload::Counters);
        let behaviour = Behaviour { retry, ..self.behaviour };
        let deadline = Instant::now() + self.time_limit;
        let mut writers = JoinSet::new();
        for _ in 0..self.writers {
            writers.spawn(run.clone().write(Shipper::new(entry, behaviour, deadline, &self.stop)));
        }
        let mut histories = vec![History::default(); documents as usize];
        let mut findings = Findings::default();
        for (groups, errors) in writers.join_all().await {
            add_errors(&mut findings.errors, errors);
            for (first, group) in groups {
                histories[first as usize..][..group.len()].copy_from_slice(&group);
            }
        }
        (histories, findings)
    }

    /// A third of the steps of a sequence are deletes, but never the first.
    fn deletes(&self, serial: u64, step: u8) -> bool {
        let mut rng =
            fastrand::Rng::with_seed(self.seed.rotate_left(40) ^ (serial << 4 | u64::from(step)));
        step > 0 && rng.u8(..3) == 0
    }
}

struct Run {
    chaos: Chaos,
    entry: Endpoint,
    index: String,
    documents: u64,
    filler: Documents,
    next_serial: AtomicU64,
}

impl Run {
    /// Takes a group of documents at a time through all steps, one request per step.
    async fn write(self: Arc<Self>, mut shipper: Shipper) -> (Vec<(u64, Vec<History>)>, Errors) {
        let batch = self.chaos.batch as u64;
        let mut groups = Vec::new();
        while !shipper.is_due_to_stop() {
            let first = self.next_serial.fetch_add(batch, Ordering::Relaxed);
            if first >= self.documents {
                break;
            }
            let mut group = vec![History::default(); batch.min(self.documents - first) as usize];
            for step in 0..self.chaos.workload.steps() {
                if shipper.is_due_to_stop() {
                    break;
                }
                let encode = |positions: &[usize]| self.encode(first, step, positions).into();
                let fates = shipper.deliver(Api::Bulk, group.len(), encode).await;
                group.iter_mut().zip(fates).for_each(|(history, fate)| history.record(step, *fate));
            }
            groups.push((first, group));
        }
        (groups, shipper.errors)
    }

    fn encode(&self, first: u64, step: u8, positions: &[usize]) -> Vec<u8> {
        let mut body = Vec::with_capacity(positions.len() * 384);
        for &position in positions {
            self.append(first + position as u64, step, &mut body).expect("writing to memory");
        }
        shipper::encode(&self.entry, self.chaos.behaviour, Request::bulk(body))
    }

    fn append(&self, serial: u64, step: u8, body: &mut Vec<u8>) -> std::io::Result<()> {
        let index = &self.index;
        match self.chaos.workload {
            Workload::Documents => writeln!(body, r#"{{"index":{{"_index":"{index}"}}}}"#)?,
            Workload::Sequences if self.chaos.deletes(serial, step) => {
                return writeln!(body, r#"{{"delete":{{"_index":"{index}","_id":"{serial}"}}}}"#);
            }
            Workload::Sequences => {
                writeln!(body, r#"{{"index":{{"_index":"{index}","_id":"{serial}"}}}}"#)?
            }
            Workload::Counters => {
                writeln!(body, r#"{{"update":{{"_index":"{index}","_id":"{serial}"}}}}"#)?;
                return writeln!(
                    body,
                    r#"{{"script":{{"source":"{COUNTER_SCRIPT}"}},"upsert":{{"serial":{serial},"n":1}}}}"#
                );
            }
        }
        write!(body, r#"{{"serial":{serial},"n":{step},"#)?;
        body.write_all(&self.filler.source(serial)[1..])?;
        writeln!(body)
    }
}
