//! Gathers what the admin port shows: samples the accounts, and polls the cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::diagnosis::Signs;
use super::history::History;
use super::poll::poll;
use super::status::{ClusterStatus, Polling, Status};
use crate::config::Settings;
use crate::guards::Tasks;
use crate::ingest::Ingest;
use crate::spool::Spool;
use crate::stats::{Account, HeaderChurn, Snapshot, Unanswered};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// For this long after a rejection, the cluster counts as overloaded.
const REJECTION_MEMORY: Duration = Duration::from_secs(10);

pub struct Watch {
    ingest: Arc<Ingest>,
    spool: Option<Arc<Spool>>,
    tasks: Arc<Tasks>,
    header_churn: Arc<HeaderChurn>,
    history: Mutex<History>,
    cluster: Arc<Mutex<ClusterStatus>>,
}

impl Watch {
    pub fn start(
        settings: &Settings,
        ingest: Arc<Ingest>,
        spool: Option<Arc<Spool>>,
        tasks: Arc<Tasks>,
        header_churn: Arc<HeaderChurn>,
    ) -> Arc<Self> {
        let (history, cluster) = Default::default();
        let watch = Arc::new(Self { ingest, spool, tasks, header_churn, history, cluster });
        tokio::spawn(watch.clone().sample());
        tokio::spawn(watch.clone().confirm_outages());
        if let Some(interval) = settings.poll_interval {
            watch.cluster.lock().polling = Polling::On;
            let (table, upstream) =
                (watch.ingest.stats_table.clone(), watch.ingest.upstream.clone());
            let written = move || table.lock().written();
            tokio::spawn(poll(upstream, interval, written, watch.cluster.clone()));
        }
        watch
    }

    pub fn status(&self) -> (Status, Snapshot) {
        let (now, snapshot) = (Instant::now(), self.ingest.snapshot());
        let mut oldest: HashMap<*const Account, Duration> = HashMap::default();
        for Unanswered { account, age, .. } in snapshot.waiting() {
            let Some(account) = account else { continue };
            let oldest = oldest.entry(Arc::as_ptr(account)).or_default();
            *oldest = (*age).max(*oldest);
        }
        let capped_writes = snapshot.waiting().filter(|it| it.is_capped).count();
        // Time under a cap is part of a request's age, and says nothing about the cluster.
        let uncapped = snapshot.unanswered.iter().filter(|it| !it.has_cap && !it.is_capped);
        let oldest_open = uncapped.map(|it| it.age).max().unwrap_or_default();
        let oldest_wait = |account: &Account| {
            oldest.get(&std::ptr::from_ref(account)).copied().unwrap_or_default()
        };
        let accounts = self.ingest.stats_table.lock().statuses(now, oldest_wait);
        let (memory, tasks) = (self.ingest.memory.usage(), self.tasks.status());
        let targets = self.ingest.cache.targets();
        let spool = self.spool.as_ref().map(|it| it.status(&targets));
        let cluster = self.cluster.lock();
        let signs = Signs {
            accounts: &accounts,
            nodes: &cluster.nodes,
            is_unreachable: self.ingest.upstream.is_unreachable(),
            foreign_nodes: &self.ingest.upstream.foreign_nodes(),
            was_rejected: snapshot.last_rejection.is_some_and(|at| now < at + REJECTION_MEMORY),
            rejected_by_nodes: cluster.newly_rejected,
            oldest_open_seconds: oldest_open.as_secs_f64(),
            capped_writes,
            waiting_for_memory: memory.waiters,
            waiting_tasks: tasks.waiting,
            running_tasks: tasks.running.len(),
            spool: spool.as_ref(),
        };
        let status = Status {
            diagnosis: signs.diagnose(),
            limit: snapshot.limit,
            unmerged_limit: snapshot.unmerged_limit,
            troubled_targets: snapshot.troubled_targets.clone(),
            batches_in_flight: snapshot.batches_in_flight,
            waiting_requests: snapshot.waiting().count(),
            oldest_wait_seconds: snapshot.oldest_wait().as_secs_f64(),
            memory,
            journal: self.ingest.journal.as_ref().map(|it| it.status()),
            splitting_headers: self.header_churn.headers(),
            spool,
            targets,
            accounts,
            tasks,
            cluster: cluster.clone(),
            upstream: self.ingest.upstream.nodes(),
            history: self.history.lock().clone(),
        };
        (status, snapshot)
    }

    async fn sample(self: Arc<Self>) {
        let (mut since, mut answered_before) = (Instant::now(), 0);
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let (now, snapshot) = (Instant::now(), self.ingest.snapshot());
            let (seconds, answered) = ((now - since).as_secs_f64(), self.ingest.answered());
            let rates = self.ingest.stats_table.lock().sample(now).per(seconds);
            let answers_per_second = (answered - answered_before) as f64 / seconds;
            self.history.lock().push(&rates, answers_per_second, &snapshot);
            (since, answered_before) = (now, answered);
        }
    }

    /// Without calls, nobody would notice that the cluster is back.
    async fn confirm_outages(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            if self.ingest.upstream.is_unreachable() {
                self.ingest.upstream.probe().await;
            }
        }
    }
}
