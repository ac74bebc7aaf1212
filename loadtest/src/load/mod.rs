//! The load generator: a closed loop of writers, each with one connection and one request out.

pub(crate) mod documents;
mod report;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hdrhistogram::Histogram;
use http::Method;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::documents::Documents;
pub use self::report::{Latency, Report};
use crate::client::Endpoint;
use crate::cluster::{Cluster, IndexPlan};
use crate::message::Request;
use crate::shipper::{self, Api, Behaviour, Fate, Shipper, add_errors};
use crate::{Error, process};

/// Enough variety that the node cannot compress or cache its way to a flattering figure.
const DISTINCT_DOCUMENTS: usize = 32_768;

#[derive(Clone, Debug)]
pub struct Load {
    pub writers: usize,
    pub api: Api,
    /// Documents per request.
    pub batch: usize,
    /// The run ends after this long, or once `count` documents are sent.
    pub duration: Duration,
    pub count: Option<u64>,
    pub own_ids: bool,
    pub behaviour: Behaviour,
    pub index: IndexPlan,
    /// Asks the node how many documents it holds afterwards.
    pub verify: bool,
    /// Ends the run early; its index is still checked and deleted.
    pub stop: CancellationToken,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            writers: 16,
            api: Api::Bulk,
            batch: 125,
            duration: Duration::from_secs(10),
            count: None,
            own_ids: false,
            behaviour: Behaviour::default(),
            index: IndexPlan::default(),
            verify: true,
            stop: CancellationToken::new(),
        }
    }
}

impl Load {
    /// Creates an index, loads it, checks it and deletes it. `watch` is a process to charge CPU to.
    pub async fn run(&self, endpoint: &Endpoint, watch: Option<u32>) -> Result<Report, Error> {
        let cluster = Cluster(endpoint.clone());
        let simulated = cluster.is_simulated().await?;
        let index = cluster.create_index(&self.index).await?;
        let checked = async {
            let report = self.write_to(endpoint, &index, watch).await?;
            let stored = if self.verify { Some(cluster.count(&index).await?) } else { None };
            Ok(Report { simulated, stored, ..report })
        };
        let report: Result<Report, Error> = checked.await;
        let deleted = cluster.delete_index(&index).await;
        report.and_then(|report| deleted.map(|()| report))
    }

    /// Only the writing, to an index that the caller looks after.
    pub async fn write_to(
        &self,
        endpoint: &Endpoint,
        index: &str,
        watch: Option<u32>,
    ) -> Result<Report, Error> {
        if self.writers == 0 || self.batch == 0 {
            return Err(Error::Setting("writers and batch must be at least 1".into()));
        }
        if self.api == Api::Document && self.batch != 1 {
            return Err(Error::Setting("the document API takes a batch of 1".into()));
        }
        let run = Arc::new(Run::new(self, endpoint, index));
        let cpu_before = watch.map(process::cpu_time).transpose()?;
        let started = Instant::now();
        let mut writers = JoinSet::new();
        for _ in 0..self.writers {
            let shipper =
                Shipper::new(endpoint, self.behaviour, started + self.duration, &self.stop);
            writers.spawn(run.clone().write(shipper));
        }
        writers.join_all().await;
        let seconds = started.elapsed().as_secs_f64();
        let cpu = watch.map(process::cpu_time).transpose()?.zip(cpu_before);
        let (report, latency) = &*run.tally.lock();
        let millis = |quantile| latency.value_at_quantile(quantile) as f64 / 1e3;
        let documents = report.acknowledged as f64;
        Ok(Report {
            seconds,
            documents_per_second: documents / seconds,
            latency_ms: Latency {
                p50: millis(0.5),
                p90: millis(0.9),
                p99: millis(0.99),
                max: millis(1.0),
            },
            cpu_micros_per_document: cpu.map(|(after, before)| {
                after.saturating_sub(before).as_secs_f64() * 1e6 / documents
            }),
            ..report.clone()
        })
    }
}

/// What the writers of one run share.
struct Run {
    endpoint: Endpoint,
    behaviour: Behaviour,
    api: Api,
    index: String,
    batch: u64,
    count: u64,
    own_ids: bool,
    /// An action line up to where an id would go.
    action: String,
    documents: Documents,
    /// Whole encoded requests. Empty with own ids, which make every request different.
    ready: Vec<Vec<u8>>,
    next_request: AtomicU64,
    /// The histogram is in microseconds.
    tally: Mutex<(Report, Histogram<u64>)>,
}

impl Run {
    fn new(load: &Load, endpoint: &Endpoint, index: &str) -> Self {
        let count = load.count.unwrap_or(u64::MAX);
        let requests = (count.clamp(1, DISTINCT_DOCUMENTS as u64) as usize).div_ceil(load.batch);
        let latency = Histogram::new_with_max(3_600_000_000, 3).expect("valid bounds");
        let mut run = Self {
            endpoint: endpoint.clone(),
            behaviour: load.behaviour,
            api: load.api,
            index: index.to_owned(),
            batch: load.batch as u64,
            count,
            own_ids: load.own_ids,
            action: format!(r#"{{"index":{{"_index":{}"#, serde_json::Value::from(index)),
            documents: Documents::new(requests * load.batch),
            ready: Vec::new(),
            next_request: AtomicU64::new(0),
            tally: Mutex::new((Report::default(), latency)),
        };
        if !load.own_ids {
            let all: Vec<_> = (0..load.batch).collect();
            let encode = |request| run.encode(request * run.batch, &all);
            run.ready = (0..requests as u64).map(encode).collect();
        }
        run
    }

    fn encode(&self, first: u64, positions: &[usize]) -> Vec<u8> {
        let index = &self.index;
        let request = match self.api {
            Api::Bulk => {
                let mut body = Vec::with_capacity(positions.len() * 384);
                positions.iter().for_each(|&at| self.append(first + at as u64, &mut body));
                Request::bulk(body)
            }
            Api::Document => {
                let source = self.documents.line(first).trim_ascii_end().to_vec();
                match self.own_ids {
                    true => Request::new(Method::PUT, format!("/{index}/_doc/doc-{first}"), source),
                    false => Request::new(Method::POST, format!("/{index}/_doc"), source),
                }
            }
        };
        shipper::encode(&self.endpoint, self.behaviour, request)
    }

    fn append(&self, serial: u64, body: &mut Vec<u8>) {
        body.extend_from_slice(self.action.as_bytes());
        if self.own_ids {
            body.extend_from_slice(br#","_id":"doc-"#);
            body.extend_from_slice(itoa::Buffer::new().format(serial).as_bytes());
            body.push(b'"');
        }
        body.extend_from_slice(b"}}\n");
        body.extend_from_slice(self.documents.line(serial));
    }

    async fn write(self: Arc<Self>, mut shipper: Shipper) {
        while !shipper.is_due_to_stop() {
            let request = self.next_request.fetch_add(1, Ordering::Relaxed);
            let first = request * self.batch;
            let actions = self.count.saturating_sub(first).min(self.batch);
            if actions == 0 {
                break;
            }
            let ready =
                request.checked_rem(self.ready.len() as u64).filter(|_| actions == self.batch);
            let ready = ready.map(|slot| &*self.ready[slot as usize]);
            let sent = Instant::now();
            let encode = |positions: &[usize]| match ready {
                Some(wire) if positions.len() as u64 == actions => Cow::Borrowed(wire),
                _ => self.encode(first, positions).into(),
            };
            let fates = shipper.deliver(self.api, actions as usize, encode).await;
            let (report, latency) = &mut *self.tally.lock();
            latency.saturating_record(sent.elapsed().as_micros() as u64);
            report.requests += 1;
            for fate in fates {
                match fate {
                    Fate::Acknowledged => report.acknowledged += 1,
                    Fate::NotWritten => report.failed += 1,
                    Fate::Unknown => report.unknown += 1,
                }
            }
        }
        add_errors(&mut self.tally.lock().0.errors, shipper.errors);
    }
}
