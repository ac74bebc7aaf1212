//! The task that delivers one queue, round by round, through the engine.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{error, warn};

use super::logins::Login;
use super::queue::{Queue, Wait};
use super::round::{Answer, Outcome, Part, Round, Terms, Tracker};
use super::state::{Spool, since_unix};
use crate::bulk::{Action, ErrorDetail, Identity, Item};
use crate::client::{Client, Profile};
use crate::offload::run_blocking;
use crate::request::{AssignedId, FirstSend, Kind, Payload, Response, hash};
use crate::targets::WriteIndices;

/// The least time from one round to the next, unless the queue is long or somebody waits for it.
/// Merging gains more from that than a reader loses, who sees documents only after a refresh.
const LINGER: Duration = Duration::from_millis(100);
/// An empty queue gives up its files after so long.
const IDLE: Duration = Duration::from_secs(2);
/// The engine retries a round for so long. Then its memory is freed for other queues.
const HOLD: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// Each try of a rejected password brings a lock-out nearer.
const MAX_CREDENTIALS_BACKOFF: Duration = Duration::from_secs(60);
/// How long documents wait for a look-up that a reachable cluster does not answer. They then go
/// without ids.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(60);
const LEAST_ROUND_KIB: usize = 256;

struct Deliverer {
    spool: Arc<Spool>,
    queue: Arc<Queue>,
    tracker: Arc<Tracker>,
    /// Since when a reachable cluster has left the look-up of the target unanswered.
    unanswered_since: Option<Instant>,
}

/// Runs until the queue is empty and out of use.
pub async fn run(spool: Arc<Spool>, queue: Arc<Queue>) {
    let tracker = Tracker::new(queue.log.key, queue.log.backlog()).into();
    let mut this = Deliverer { spool, queue, tracker, unanswered_since: None };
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
        {
            let state = &mut *self.queue.state.lock();
            round.parts.iter().take(1).for_each(|part| state.name_after(&part.envelope));
            state.names.iter().for_each(|(target, _)| round.name_damage(target));
            state.oldest = round.oldest().or(state.oldest);
        }
        let needs_credentials = self.queue.owner().needs_credentials();
        let is_bare = |part: &Part| !part.route.headers.contains_key(http::header::AUTHORIZATION);
        if needs_credentials && round.parts.first().is_some_and(is_bare) {
            return Err(Wait::Credentials);
        }
        let (answers, wait) = self.send(&mut round).await?;
        let (is_full, damaged, tracker) =
            (round.is_full, round.damaged_entries(), self.tracker.clone());
        let mut outcome = run_blocking(move || tracker.conclude(round, &answers)).await;
        // While the disk fails, other queues may need the memory in order to make room on it.
        drop(permit);
        self.persist(&mut outcome).await;
        if let Some(tracker) = Arc::get_mut(&mut self.tracker) {
            tracker.apply(&outcome);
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
            let rules = spool.ingest.rules.load_full();
            let read = move || {
                let authorization = queue.state.lock().authorization.clone();
                let terms = Terms {
                    rules: &rules,
                    authorization: authorization.as_ref(),
                    max_cost: kib * 1024,
                    now: since_unix(),
                };
                let mut round = Round::default();
                queue.log.read(|entry| tracker.fill(&mut round, &terms, entry)).map(|()| round)
            };
            let round = run_blocking(read).await?;
            let needed = round.cost.div_ceil(1024).min(spool.round_kib);
            if needed <= kib {
                return Ok((round, permit.as_mut().and_then(|it| it.split(needed))));
            }
            kib = needed;
        }
    }

    /// Also returns what to say if the answers leave some action open.
    async fn send(&mut self, round: &mut Round) -> Result<(Vec<Answer>, Wait), Wait> {
        let (ingest, mut payloads) = (self.spool.ingest.clone(), Vec::new());
        for part in &mut round.parts {
            payloads.push(self.prepare(part).await?);
            tokio::task::yield_now().await;
        }
        // The engine orders only the clients' own ids, and only under the same headers.
        let is_ordered = payloads.len() > 1 && payloads.iter().any(|it| it.actions.has_named);
        let mut submitted = Vec::new();
        for payload in payloads {
            let keys = if is_ordered { self.order_keys(&payload) } else { Vec::new() };
            submitted.push(ingest.submit_spooled(payload, keys));
            tokio::task::yield_now().await;
        }
        let (mut answers, mut wait) = (Vec::new(), Wait::Cluster(String::new()));
        for mut submitted in submitted {
            let stopping = || Wait::Cluster("bulkweir is stopping".into());
            let receipt = submitted.finished().await.ok_or_else(stopping)?;
            let answer = receipt.into_answer().await.ok_or_else(stopping)?;
            let (payload, deliveries) =
                (answer.receipt.payload().clone(), answer.deliveries().await);
            let crate::ingest::Answer { receipt, response } = answer;
            match &response {
                Response::Relayed(reply) if reply.refuses_credentials() => {
                    self.spool
                        .logins
                        .note(payload.route.credentials, Login::Rejected(reply.clone()));
                    wait = Wait::Credentials;
                }
                Response::Items { summary, .. } if !summary.errors => {
                    self.spool.logins.note(payload.route.credentials, Login::Accepted);
                }
                _ if wait == Wait::Credentials => {}
                _ => wait = Wait::Cluster(cause_of(&response)),
            }
            answers.push(Answer {
                payload,
                deliveries,
                is_whole: matches!(response, Response::Relayed(_)),
            });
            receipt.confirm();
        }
        Ok((answers, wait))
    }

    /// Makes a request of a part, with the ids that it was given when it was spooled.
    async fn prepare(&mut self, part: &mut Part) -> Result<Box<Payload>, Wait> {
        let (body, actions) = part.take_body();
        let (ingest, envelope) = (&self.spool.ingest, &part.envelope);
        // As a client of its own, it shares the cluster fairly with the one that spooled it.
        let client = Client::new(
            &format!("{} (spool)", envelope.client),
            Profile { hold: HOLD, ..Profile::default() },
        );
        let mut payload =
            Box::new(Payload::new(client.into(), part.route.clone(), Kind::Bulk, body, actions));
        payload.share = ingest.rules.load().share(&envelope.client, &payload.actions);
        ingest.look_up(&mut payload).await;

        let is_unanswered = payload.id_policies.iter().any(|it| it.is_unanswered)
            && part.slots.iter().any(|it| it.marks.id.is_some() && !it.marks.is_promised);
        let since = self
            .unanswered_since
            .take()
            .filter(|_| !ingest.upstream.is_unreachable())
            .unwrap_or_else(Instant::now);
        self.unanswered_since = is_unanswered.then_some(since);
        if is_unanswered && since.elapsed() < LOOKUP_PATIENCE {
            return Err(Wait::Cluster("it has not answered the look-up of the target".into()));
        }
        let first_send = Arc::new(FirstSend {
            order_key: 0,
            indices: WriteIndices::UNKNOWN,
            credentials: Some(part.route.credentials),
            hides_leaving: false,
            interruptions: 0,
        });
        let mut ids = Vec::with_capacity(part.slots.len());
        for (position, (slot, action)) in part.slots.iter().zip(&payload.actions.list).enumerate() {
            let id = slot.marks.id.filter(|_| slot.marks.is_promised || payload.allows_id(action));
            ids.push(id);
            // As for a re-send, its first copy is then looked for behind a rollover.
            if let Some(id) = id.filter(|_| slot.marks.may_be_stored) {
                payload
                    .ids
                    .borrowed
                    .push((position, AssignedId { id, first_send: first_send.clone() }));
            }
        }
        payload.ids.from_spool = ids.into();
        Ok(payload)
    }

    fn order_keys(&self, payload: &Payload) -> Vec<u64> {
        let key = self.queue.log.key;
        let document = |(position, action): (usize, &Action)| match action.identity {
            Identity::Named(id) => Some(id),
            Identity::Unnamed { .. } => {
                payload.id(position).as_ref().map(Identity::hash_of_assigned)
            }
        };
        let documents = payload.actions.list.iter().enumerate().filter_map(document);
        documents.map(|id| hash((key.owner, key.target, id))).collect()
    }

    /// Makes the letters durable, and then the cursor. It tries until the disk lets it, since sending
    /// the round again would help nothing.
    async fn persist(&self, outcome: &mut Outcome) {
        let letters = Arc::new(std::mem::take(&mut outcome.letters));
        while let Err(cause) = self.spool.keep_letters(letters.clone()).await {
            let volume = self.spool.volume.clone();
            if !run_blocking(move || volume.release_reserve()).await {
                self.pause_after(&cause).await;
            }
        }
        let Some(cursor) = outcome.cursor else { return };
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
        self.spool.progress.notify_waiters();
        let queues = &mut *self.spool.queues.lock();
        // The table and this task are the two. Anybody else gets it under the table's lock.
        let is_unused = Arc::strong_count(&self.queue) == 2 && !self.queue.log.has_segments();
        is_unused && queues.remove(&self.queue.log.key).is_some()
    }
}

/// Says why some actions were not stored. It has only the error's type, since a reason can quote a document.
fn cause_of(response: &Response) -> String {
    let kind = |error: &str| {
        serde_json::from_str::<ErrorDetail>(error).unwrap_or_default().kind.into_owned()
    };
    match response {
        Response::Items { items, .. } => {
            let is_passing = |it: &Item| matches!(it.status, 429 | 500..);
            let error = Item::read_run(items).find(is_passing).and_then(|it| it.error);
            error.map(|it| kind(it.get())).unwrap_or_default()
        }
        Response::Relayed(reply) => format!("status {}", reply.status.as_u16()),
        Response::Refused(failure) | Response::Unknown(failure) => kind(&failure.error),
    }
}
