//! The task that delivers one queue, round by round, through the engine.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{error, warn};

use super::queue::{Queue, Wait};
use super::round::{Round, RoundReader};
use super::send::Sender;
use super::state::{Spool, since_unix};
use super::tracker::{Step, Tracker};
use crate::offload::run_blocking;

/// The least time from one round to the next, unless the queue is long or somebody waits for it.
/// On 24 shards it gives a sixth more throughput than 100 ms, and is still less than a refresh interval.
const LINGER: Duration = Duration::from_millis(500);
/// An empty queue gives up its files after so long.
const IDLE: Duration = Duration::from_secs(2);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Each try of a rejected password brings a lock-out nearer.
const MAX_CREDENTIALS_BACKOFF: Duration = Duration::from_secs(60);
const LEAST_ROUND_KIB: usize = 256;

struct Deliverer {
    spool: Arc<Spool>,
    queue: Arc<Queue>,
    /// Shared only with the work that this task hands to other threads.
    tracker: Arc<Mutex<Tracker>>,
    sender: Sender,
}

/// Runs until the queue is empty and out of use.
pub async fn run(spool: Arc<Spool>, queue: Arc<Queue>) {
    let tracker = Mutex::new(Tracker::new(queue.log.key, queue.recovered.clone())).into();
    let mut this =
        Deliverer { sender: Sender::new(!queue.recovered.is_empty()), spool, queue, tracker };
    let (mut next_round, mut backoff) = (Instant::now(), FIRST_BACKOFF);
    loop {
        if !this.queue.has_backlog() {
            if timeout(IDLE, this.queue.appended.notified()).await.is_err() && this.retire().await {
                return;
            }
            continue;
        }
        _ = timeout_at(next_round, this.queue.awaited.notified()).await;
        next_round = Instant::now() + LINGER;
        let result = this.deliver_round().await;
        this.set_wait(result.clone().err());
        match result {
            Ok(is_full) => {
                backoff = FIRST_BACKOFF;
                next_round = if is_full { Instant::now() } else { next_round };
            }
            Err(wait) => {
                let most =
                    if wait == Wait::Credentials { MAX_CREDENTIALS_BACKOFF } else { MAX_BACKOFF };
                _ = timeout(backoff.min(most), this.queue.got_credentials.notified()).await;
                backoff = most.min(backoff * if wait == Wait::Credentials { 8 } else { 2 });
            }
        }
    }
}

impl Deliverer {
    /// Tells whether the round was full.
    async fn deliver_round(&mut self) -> Result<bool, Wait> {
        let spool = self.spool.clone();
        let (mut round, permit) =
            self.read(&spool).await.map_err(|cause| self.disk_failure(&cause))?;
        let _memory = spool.ingest.memory.charge_to(self.queue.log.key.owner, &[], round.cost);
        if let Some(first) = round.parts.first() {
            self.queue.note_first(&first.envelope, first.slots[0].time);
            if self.queue.owner().needs_credentials()
                && !first.route.headers.contains_key(AUTHORIZATION)
            {
                return Err(Wait::Credentials);
            }
        }
        let (results, wait) = self.sender.send(&spool, &self.queue, &mut round).await?;
        let (is_full, damaged, tracker) =
            (round.is_full, round.damaged.len(), self.tracker.clone());
        let (target, _) = self.queue.state.lock().names.clone().unwrap_or_default();
        let outcome =
            run_blocking(move || tracker.lock().conclude(&round, &results, &target, since_unix()))
                .await;
        // While the disk fails, other queues may need the memory in order to make room on it.
        drop(permit);
        for step in outcome.steps {
            self.persist(step).await;
        }
        if damaged > 0 {
            spool.counters.damaged.increment(damaged as u64);
            error!(
                places = damaged,
                "the spool is damaged: see `bulkweir dead-letters list --error '*damaged*'`"
            );
        }
        if outcome.is_complete { Ok(is_full) } else { Err(wait) }
    }

    /// Reads a round, within this queue's part of the memory for all.
    async fn read<'a>(&self, spool: &'a Spool) -> io::Result<(Round, Option<SemaphorePermit<'a>>)> {
        let is_paused = self.queue.owner().needs_credentials()
            && self.queue.state.lock().authorization.is_none();
        let share = spool.round_kib / spool.queues.lock().len().max(2);
        let mut kib = if is_paused { LEAST_ROUND_KIB } else { share.max(LEAST_ROUND_KIB) };
        loop {
            let mut permit = spool.round_memory.acquire_many(kib as u32).await.ok();
            let (queue, tracker) = (self.queue.clone(), self.tracker.clone());
            let (rules, part_bytes) = (spool.ingest.rules.load_full(), spool.part_bytes);
            let read = move || {
                let authorization = queue.state.lock().authorization.clone();
                let (history, authorization) = (&tracker.lock().history, authorization.as_ref());
                let reader = RoundReader {
                    history,
                    rules: &rules,
                    authorization,
                    max_cost: kib * 1024,
                    part_bytes,
                };
                let mut round = Round::default();
                queue.log.read(|entry| reader.add(&mut round, entry)).map(|()| round)
            };
            let round = run_blocking(read).await?;
            let needed = round.cost.div_ceil(1024).min(spool.round_kib);
            if needed <= kib {
                return Ok((round, permit.as_mut().and_then(|it| it.split(needed))));
            }
            kib = needed;
        }
    }

    /// Makes the letters durable, and then the cursor. It tries until the disk lets it, since sending
    /// the round again would help nothing.
    async fn persist(&self, Step { letters, cursor }: Step) {
        let letters = Arc::new(letters);
        while let Err(cause) = self.spool.keep_letters(letters.clone()).await {
            let volume = self.spool.volume.clone();
            if !run_blocking(move || volume.spend_reserve()).await {
                self.pause_after(&cause).await;
            }
        }
        let Some(cursor) = cursor else { return };
        let commit =
            |queue: Arc<Queue>| move || queue.log.commit(cursor).map(|()| queue.note_delivered());
        while let Err(cause) = run_blocking(commit(self.queue.clone())).await {
            self.pause_after(&cause).await;
        }
        self.spool.progress.notify_waiters();
    }

    async fn pause_after(&self, cause: &io::Error) {
        self.set_wait(Some(self.disk_failure(cause)));
        sleep(MAX_BACKOFF / 4).await;
    }

    fn disk_failure(&self, cause: &io::Error) -> Wait {
        self.spool.note_disk_failure(cause);
        Wait::Disk(cause.to_string())
    }

    fn set_wait(&self, wait: Option<Wait>) {
        let state = &mut *self.queue.state.lock();
        if wait == Some(Wait::Credentials) && state.wait != wait {
            let (index, user) = state.names.clone().unwrap_or_default();
            warn!(?index, user = ?user.unwrap_or_default(), "spooled writes wait for credentials that the cluster accepts");
        }
        state.wait = wait;
    }

    /// Removes the files of an empty queue, and then the queue unless a write has come to it.
    async fn retire(&self) -> bool {
        let queue = self.queue.clone();
        if let Err(cause) = run_blocking(move || queue.log.clear()).await {
            self.spool.note_disk_failure(&cause);
            return false;
        }
        // What has failed for lack of room may work now.
        self.spool.last_failure.lock().take();
        self.spool.progress.notify_waiters();
        let queues = &mut *self.spool.queues.lock();
        // One reference is the table's and one is this task's. A write can take another only under
        // the table's lock.
        let is_unused = Arc::strong_count(&self.queue) == 2 && !self.queue.log.has_segments();
        is_unused && queues.remove(&self.queue.log.key).is_some()
    }
}
