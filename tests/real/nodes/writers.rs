//! Clients that write until they are stopped, and the audit of what they were told.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::support::{PATIENCE, Reply, Request, eventually, ndjson};

const WRITERS: usize = 6;
const DOCUMENTS_PER_REQUEST: usize = 3;
/// Keeps one writer's documents within a page of hits for ten minutes.
const PAUSE: Duration = Duration::from_millis(200);
/// That of the Python clients.
const DIRECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Documents without ids, each of which must be stored once.
    Logs,
    /// Writes each of its documents as a draft and then as final, so a late draft shows.
    Revisions,
}

/// Writers of one kind, with an index of their own.
pub struct Writers {
    kind: Kind,
    index: String,
    /// For each writer, how many of its requests have been acknowledged.
    progress: Arc<[AtomicUsize; WRITERS]>,
    stop: CancellationToken,
    tasks: JoinSet<Waits>,
}

#[derive(Default)]
pub struct Waits {
    /// From a request's first sending until it was acknowledged.
    pub longest: Duration,
    pub resends: usize,
}

impl Writers {
    /// Each stays with one of `hosts` until a request fails there, and then re-sends to the next.
    pub fn start(kind: Kind, index: String, hosts: &[SocketAddr]) -> Self {
        let (progress, stop, tasks) = Default::default();
        let mut writers = Self { kind, index, progress, stop, tasks };
        // A client that re-sent a revision after a timeout would misorder it by itself.
        let limit = if kind == Kind::Logs && hosts.len() > 1 { DIRECT_TIMEOUT } else { PATIENCE };
        for writer in 0..WRITERS {
            let (progress, stop) = (writers.progress.clone(), writers.stop.clone());
            let target = format!("/{}/_bulk", writers.index);
            let mut hosts = Vec::from(hosts).into_iter().cycle().skip(writer).peekable();
            writers.tasks.spawn(async move {
                let mut waits = Waits::default();
                for step in (0..).take_while(|step| step % 2 == 1 || !stop.is_cancelled()) {
                    let request = Request::bulk(&target, body(kind, writer, step));
                    let began = Instant::now();
                    loop {
                        let reply = timeout(limit, request.try_send(*hosts.peek().unwrap())).await;
                        if reply.is_ok_and(|reply| reply.is_ok_and(is_acknowledged)) {
                            break;
                        }
                        assert!(began.elapsed() < PATIENCE, "never stored: {request:?}");
                        hosts.next();
                        waits.resends += 1;
                        sleep(PAUSE).await;
                    }
                    waits.longest = waits.longest.max(began.elapsed());
                    progress[writer].fetch_add(1, Relaxed);
                    sleep(PAUSE).await;
                }
                waits
            });
        }
        writers
    }

    /// Returns once every writer has had ten more requests acknowledged.
    pub async fn until_progress(&self) {
        let before = self.acknowledged();
        let has_moved =
            async || self.acknowledged().iter().zip(before).all(|it| *it.0 >= it.1 + 10);
        eventually(&format!("the writers to {} get on", self.index), has_moved).await;
    }

    fn acknowledged(&self) -> [usize; WRITERS] {
        self.progress.each_ref().map(|count| count.load(Relaxed))
    }

    pub async fn stop(&mut self) -> Waits {
        self.stop.cancel();
        let all = std::mem::take(&mut self.tasks).join_all().await;
        let longest = all.iter().map(|it| it.longest).max().unwrap();
        Waits { longest, resends: all.iter().map(|it| it.resends).sum() }
    }

    pub async fn audit(&self, cluster: Cluster) -> Audit {
        let mut audit = Audit::default();
        for (writer, steps) in self.acknowledged().into_iter().enumerate() {
            let hits =
                cluster.hits(&self.index, json!({"query": {"term": {"writer": writer}}})).await;
            let mut copies: BTreeMap<&str, usize> = BTreeMap::new();
            for source in hits.iter().map(|hit| &hit["_source"]) {
                *copies.entry(source["name"].as_str().unwrap()).or_default() += 1;
                audit.misordered += usize::from(source["is_draft"] == true);
            }
            let sent =
                DOCUMENTS_PER_REQUEST * if self.kind == Kind::Logs { steps } else { steps / 2 };
            audit.documents += sent;
            audit.lost += sent - copies.len();
            audit.duplicated += hits.len() - copies.len();
        }
        audit
    }
}

#[derive(Debug, Default)]
pub struct Audit {
    pub documents: usize,
    pub lost: usize,
    pub duplicated: usize,
    pub misordered: usize,
}

fn body(kind: Kind, writer: usize, step: usize) -> String {
    let document = |n| -> [Value; 2] {
        let name = format!("{writer}-{}-{n}", if kind == Kind::Logs { step } else { step / 2 });
        match kind {
            Kind::Logs => [json!({"index": {}}), json!({"writer": writer, "name": name})],
            Kind::Revisions => [
                json!({"index": {"_id": name}}),
                json!({"writer": writer, "name": name, "is_draft": step.is_multiple_of(2)}),
            ],
        }
    };
    ndjson((0..DOCUMENTS_PER_REQUEST).flat_map(document))
}

fn is_acknowledged(reply: Reply) -> bool {
    reply.status == 200 && reply.json()["errors"] == false
}
